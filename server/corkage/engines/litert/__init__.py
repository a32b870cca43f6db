"""LiteRT, which is the TFLite format's own library."""
