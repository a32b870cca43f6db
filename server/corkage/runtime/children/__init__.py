"""Child processes: their sockets, the calls to them, and their replacement when they end."""
