"""Reads a multipart form, in which audio and images are sent."""

from typing import Any

from python_multipart import FormParser
from python_multipart.multipart import parse_options_header

from corkage.api.transport.messages import Body
from corkage.errors import InvalidField, InvalidRequest, TooLarge, short_repr
from corkage.tensors.decoding import DecodeBudget

_MOST_PARTS = 256
_FILE_FIELDS = ("file", "image", "mask")


def parse_form(content_type: bytes, body: Body, budget: DecodeBudget) -> dict[str, Any]:
    """Each field as text, or as bytes if it holds a file. A name that ends in [] gives a list."""
    media_type, options = parse_options_header(content_type)
    if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        actual = short_repr(content_type.decode("latin-1"))
        raise InvalidRequest(f"Invalid Content-Type - Expected: multipart/form-data with a boundary; Actual: {actual}")
    budget.reserve(2 * len(body))
    parts: list[tuple[bytes, bytes]] = []

    def add(name: bytes, value: bytes | None) -> None:
        if len(parts) >= _MOST_PARTS:
            raise TooLarge(f"The form has too many parts - Expected: at most {_MOST_PARTS}")
        parts.append((name, value or b""))

    def on_file(file: Any) -> None:
        add(file.field_name, file.file_object.getvalue())

    def on_field(field: Any) -> None:
        add(field.field_name, field.value)

    # The body is in memory already, so no file needs to go to the disk.
    config: Any = {"MAX_MEMORY_FILE_SIZE": len(body)}
    try:
        parser = FormParser("multipart/form-data", on_field, on_file, boundary=options[b"boundary"], config=config)
        parser.write(bytes(body))
        parser.finalize()
    except ValueError as error:
        raise InvalidRequest(f"Invalid form - {str(error)[:200]}") from None
    return _by_name(parts)


def _by_name(parts: list[tuple[bytes, bytes]]) -> dict[str, Any]:
    form: dict[str, Any] = {}
    for raw_name, content in parts:
        name = (written := raw_name.decode(errors="replace")).removesuffix("[]")
        try:
            value = content if name in _FILE_FIELDS else content.decode()
        except UnicodeDecodeError:
            raise InvalidField(f"Invalid form - the field {short_repr(name)} is not UTF-8") from None
        if written != name and name not in _FILE_FIELDS and isinstance(form.get(name, []), list):
            form.setdefault(name, []).append(value)
        elif name in form:
            raise InvalidField(f"Invalid form - the field {short_repr(name)} is given twice")
        elif value != "":
            form[name] = value
    return form
