"""Reads a language model's recipe and tokenizer from a GGUF file."""
