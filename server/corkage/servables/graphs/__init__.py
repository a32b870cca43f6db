"""Graphs of models and Python code: two formats, one description, one executor."""
