"""The processes that take requests: the server's own, or several workers behind the same ports."""
