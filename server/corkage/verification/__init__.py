"""Compares a model's answers with those of a reference before it serves."""
