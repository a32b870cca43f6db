"""KServe v2 as it travels: messages, datatypes and byte framing. Shared by client and server; not public."""
