"""Several serving processes behind the same ports. A supervisor decides, and each worker applies."""
