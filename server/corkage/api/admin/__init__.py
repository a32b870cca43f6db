"""The calls that operate the server: health, metrics, reloading and shared memory."""
