"""The tasks that run on a tensor engine: embeddings and rerank."""
