"""What the tests share: real server processes, clients and small models."""
