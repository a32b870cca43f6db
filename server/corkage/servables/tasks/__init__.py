"""Models that take text: embeddings and rerank."""
