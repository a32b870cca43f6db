"""Moves bytes to and from clients, within their limits. It knows nothing of models."""
