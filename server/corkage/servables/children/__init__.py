"""Child processes that the server calls, and the channel to them."""
