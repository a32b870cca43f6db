"""The OpenAI-style API, under /v1 and /v3, with Cohere's shape for rerank."""
