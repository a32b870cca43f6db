"""What the server needs of the machine: threads, child processes and the budget of bytes."""
