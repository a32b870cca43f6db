"""Splits a multipart form into its parts."""

from typing import Any, NamedTuple

from python_multipart import FormParser
from python_multipart.multipart import parse_options_header

from corkage.api.transport.messages import Body
from corkage.errors import InvalidRequest, TooLarge, short_repr
from corkage.tensors.decoding import DecodeBudget

MULTIPART = b"multipart/form-data"
_MOST_PARTS = 256


class Part(NamedTuple):
    name: str
    content: bytes
    # This is None for a field, which has no file name.
    file_name: bytes | None


def form_parts(content_type: bytes, body: Body, budget: DecodeBudget) -> list[Part]:
    media_type, options = parse_options_header(content_type)
    if media_type.lower() != MULTIPART or not options.get(b"boundary"):
        actual = short_repr(content_type.decode("latin-1"))
        raise InvalidRequest(f"Invalid Content-Type - Expected: multipart/form-data with a boundary; Actual: {actual}")
    budget.reserve(2 * len(body))
    parts: list[Part] = []
    ends: list[None] = []

    def add(name: bytes, value: bytes | None, file_name: bytes | None) -> None:
        if len(parts) >= _MOST_PARTS:
            raise TooLarge(f"The form has too many parts - Expected: at most {_MOST_PARTS}")
        parts.append(Part(name.decode(errors="replace"), value or b"", file_name))

    def on_file(file: Any) -> None:
        add(file.field_name, file.file_object.getvalue(), file.file_name)

    def on_field(field: Any) -> None:
        add(field.field_name, field.value, None)

    # The body is in memory already, so no file needs to go to the disk.
    config: Any = {"MAX_MEMORY_FILE_SIZE": len(body)}
    try:
        parser = FormParser(
            "multipart/form-data", on_field, on_file, lambda: ends.append(None), options[b"boundary"], config=config
        )
        parser.write(bytes(body))
        parser.finalize()
    except ValueError as error:
        raise InvalidRequest(f"Invalid form - {str(error)[:200]}") from None
    if not ends:
        raise InvalidRequest("Invalid form - it lacks the closing boundary, so its last part may be cut off")
    return parts
