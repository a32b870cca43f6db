"""The kinds of file that can be served, and how each is found in a folder."""
