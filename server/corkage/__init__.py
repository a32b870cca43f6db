"""Corkage, a model server. The names here are public, and every module is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from corkage.errors import ConfigError, InvalidRequest, LoadError
from corkage.tensors.tensor import Tensor

if TYPE_CHECKING:
    from corkage.servables.python.local_handler import LocalHandler
    from corkage.server import Server

__version__ = "0.3.0"
__all__ = ["ConfigError", "InvalidRequest", "LoadError", "LocalHandler", "Server", "Tensor"]

# Handlers import this package for `Tensor`, and must not need what these modules import.
_IMPORTED_ON_USE = {"LocalHandler": "corkage.servables.python.local_handler", "Server": "corkage.server"}


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return getattr(import_module(_IMPORTED_ON_USE[name]), name)
    raise AttributeError(f"module 'corkage' has no attribute {name!r}")
