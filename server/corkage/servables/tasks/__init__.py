"""What the tasks of the OpenAI-style API share, and the two that run on an encoder: embeddings and rerank."""
