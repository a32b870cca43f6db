"""Device names, their typed properties, and the CPU that the process may use."""
