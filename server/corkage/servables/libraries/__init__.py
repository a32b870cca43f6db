"""The handlers that serve other libraries' files. They run in a handler's process, which may lack our dependencies."""
