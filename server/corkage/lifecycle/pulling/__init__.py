"""Fetches a model from the hub into a folder of its own, as `--source_model` asks."""
