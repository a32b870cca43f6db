"""Domain errors as OpenAI's error object."""

import re

import orjson

from corkage import errors
from corkage.api.transport.http.exchange import HttpResponse
from corkage.api.transport.http.statuses import error_response, response_to, status_of

# TensorFlow Serving has /v1/models and OVMS has /v1/config, and the clients of both expect their errors as strings.
_OPENAI_PATH = re.compile(r"/v3(/|$)|/v2/rerank$|/v1/(?!models|config)")
_CODES = {errors.NotKnown: "model_not_found", errors.Unauthenticated: "invalid_api_key"}


def error_for_path(error: errors.CorkageError, path: str) -> HttpResponse:
    if not _OPENAI_PATH.match(path):
        return error_response(error)
    return response_to(error, _status(error), orjson.dumps({"error": error_object(error)}))


def error_object(error: errors.CorkageError) -> dict[str, str | None]:
    return {
        "message": str(error),
        "type": "invalid_request_error" if _status(error) < 500 else "server_error",
        "param": error.field if isinstance(error, errors.InvalidField) else None,
        "code": _CODES.get(type(error), error.code),
    }


def _status(error: errors.CorkageError) -> int:
    # OpenAI's clients try again after a 503, which suits a model that is still loading.
    return 503 if isinstance(error, errors.NotLoaded) else status_of(error)
