"""What the server can be asked to do, independent of any protocol."""
