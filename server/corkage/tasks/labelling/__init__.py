"""The tasks that name what is in a text or an image, and answer as the pipelines of transformers do."""
