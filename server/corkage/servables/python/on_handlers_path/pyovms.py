"""OVMS's module for Python nodes. Only a handler's processes have this folder on their path."""

from corkage import Tensor

__all__ = ["Tensor"]
