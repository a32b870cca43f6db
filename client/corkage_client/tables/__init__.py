"""Tables as inputs and as answers. The server uses this for records too, and the command line for files."""
