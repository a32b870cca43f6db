"""Puts a running server under load."""
