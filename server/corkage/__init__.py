"""Corkage, a model server. The names here are what served Python code may import; the rest is private."""

from corkage.errors import InvalidRequest
from corkage.tensors.tensor import Tensor

__version__ = "0.1.0"
__all__ = ["InvalidRequest", "Tensor"]
