"""Corkage, a model server. The names here are public, and every module is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from corkage.errors import ConfigError, InvalidRequest, LoadError
from corkage.tensors.tensor import Tensor

if TYPE_CHECKING:
    from corkage.server import Server

__version__ = "0.1.0"
__all__ = ["ConfigError", "InvalidRequest", "LoadError", "Server", "Tensor"]


def __getattr__(name: str) -> Any:
    """Handlers import this package for `Tensor`, and must not pay for the engines that `Server` needs."""
    if name == "Server":
        return import_module("corkage.server").Server
    raise AttributeError(f"module 'corkage' has no attribute {name!r}")
