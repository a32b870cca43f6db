"""Users' Python code, run in child processes."""
