"""Tensors, and the types, shapes and layouts that describe them."""
