"""The client side of Corkage."""
