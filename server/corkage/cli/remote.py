"""What the commands that talk to a running server share."""

import os
from typing import Any, TypeVar, cast

import corkage_client
from corkage.cli.flags import Parser
from corkage.errors import UsageError
from corkage_client.chat import ChatClient

Connected = TypeVar("Connected", bound=corkage_client.Client | corkage_client.AsyncClient)

_FILES_HELP = (
    "A .npy, .npz, .json, .txt or image file. Each is one request. "
    "Those written as NAME=FILE together make one request, with an input from each."
)


def add_connection_arguments(parser: Parser, timeout: float = 60, *, is_url_optional: bool = False) -> None:
    example = "Such as http://localhost:8000 or grpc://localhost:9000."
    parser.add_argument("url", metavar="URL", nargs="?" if is_url_optional else None, help=example)
    group = parser.add_argument_group("connection", "An API key is read from CORKAGE_API_KEY.")
    group.add_argument(
        "--timeout",
        type=positive(float),
        default=timeout,
        metavar="SECONDS",
        help=f"For each call. Default: {timeout}.",
    )
    group.add_argument("--tls_ca", metavar="FILE", help="The authority that signed the server's certificate.")
    group.add_argument("--tls_cert", metavar="FILE", help="This client's certificate, for mutual TLS.")
    group.add_argument("--tls_key", metavar="FILE", help="Its key.")


def add_request_arguments(parser: Parser, of_files: str = "") -> None:
    """Which server and model to ask, and what. `of_files` is what the command has to add to the help for FILE."""
    add_connection_arguments(parser)
    parser.add_argument("model", metavar="MODEL", help="The name of the model.")
    add_input_arguments(parser, of_files)
    parser.add_argument("--model_version", metavar="N", help="A number or a label. Default: the server's choice.")


def add_input_arguments(parser: Parser, of_files: str) -> None:
    parser.add_argument("files", metavar="FILE", nargs="*", help=f"{_FILES_HELP} {of_files}".strip())
    parser.add_argument("--text", action="append", default=[], help="A request with this text. May be repeated.")


def add_shape_argument(parser: Parser, flag: str) -> None:
    summary = "For made-up inputs, whose open sizes are 1."
    parser.add_argument(flag, action="append", default=[], metavar="[NAME=](1,16)", help=summary)


def positive(kind: type[int] | type[float]) -> Any:
    def positive_number(text: str) -> float:
        if not 0 < (number := kind(text)) < 10**9:
            raise ValueError
        return number

    positive_number.__name__ = "positive"
    return positive_number


def connect(
    client_class: type[Connected], given: dict[str, Any], key_variable: str = "CORKAGE_API_KEY", **options: Any
) -> Connected:
    files = {"ca_file": given["tls_ca"], "cert_file": given["tls_cert"], "key_file": given["tls_key"]}
    try:
        key = os.environ.get(key_variable, "").strip() or None
        client: Any = client_class(given["url"], timeout=given["timeout"], api_key=key, **files, **options)
        return cast(Connected, client)
    except (ValueError, OSError) as error:
        raise UsageError(f"cannot use {given['url']}: {error}") from None


def require_chat(client: ChatClient) -> None:
    if not client.can_chat:
        raise UsageError("a language model answers only on the REST port, as in http://localhost:8000")
