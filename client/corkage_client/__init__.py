"""A client for Corkage and other KServe v2 servers. The names here are the API.

The modules without an underscore are shared with Corkage's server, and change along with it.
"""

from corkage_client._async_client import AsyncClient
from corkage_client._client import Client
from corkage_client._errors import (
    ConnectionFailed,
    Error,
    Forbidden,
    InvalidRequest,
    NoContent,
    NotFound,
    ServerFailure,
    Timeout,
    Unavailable,
)
from corkage_client._results import ModelMetadata, ModelStatus, Outputs, ScoredClass, TensorMetadata

__all__ = [
    "AsyncClient",
    "Client",
    "ConnectionFailed",
    "Error",
    "Forbidden",
    "InvalidRequest",
    "ModelMetadata",
    "ModelStatus",
    "NoContent",
    "NotFound",
    "Outputs",
    "ScoredClass",
    "ServerFailure",
    "TensorMetadata",
    "Timeout",
    "Unavailable",
]
