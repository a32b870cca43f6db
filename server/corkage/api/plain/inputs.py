"""Makes a model's inputs from a file, a form, or an object of values by name."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from encodings import normalize_encoding
from encodings.aliases import aliases
from functools import partial
from typing import Any

from corkage.api.nested_json import is_base64, tensor_from_nested
from corkage.api.transport.http.multipart import Part
from corkage.config.text_files import decode_text, encoding_of
from corkage.errors import InvalidRequest, short_repr, suggestion
from corkage.servables.descriptions import tensor_metadata
from corkage.tensors.decoding import DecodeBudget, check_tensor_count, invalid_input, tensor_from_raw
from corkage.tensors.element_types import ANY_TYPE
from corkage.tensors.json_parsing import parse_json
from corkage.tensors.ports import Port, Ports
from corkage.tensors.tensor import Tensor
from corkage_client.tables.cells import takes_strings

# An answer may repeat an input's name in the title of each of its columns.
_LONGEST_NAME = 200
_TABLE_TYPES = ("text/csv", "text/tab-separated-values")
# Python has further codecs, such as punycode, which are no charsets and can take very long.
_CHARSETS = {*aliases, *aliases.values()}


def from_file(media_type: str, charset: str, content: bytes, ports: Ports, budget: DecodeBudget) -> list[Tensor]:
    if media_type in _TABLE_TYPES:
        raise InvalidRequest("Invalid Content-Type - send a table as a JSON list of records, or with `corkage infer`")
    if not content:
        raise InvalidRequest("Invalid request - the body is empty, as when curl cannot read the file that it is given")
    if not (port := _only_input(ports)):
        raise InvalidRequest(f"A bare file suits only a model with one input - {_name_them(ports)}")
    is_text = media_type.startswith("text/")
    # A browser's fetch calls every string text/plain.
    if is_text and re.match(rb'[\s\[]*\{\s*"%b"\s*:' % re.escape(port.name.encode()), content):
        raise InvalidRequest(f"Invalid Content-Type - the body is JSON with {port.name!r}; send it as application/json")
    return [_from_files(port.name, [_text_in(content, charset) if is_text else content], port, budget)]


def from_form(parts: list[Part], ports: Ports, budget: DecodeBudget) -> list[Tensor]:
    """A name that comes again adds a row. Files may have any one name if the model has only one input."""
    by_name: defaultdict[str, list[Part]] = defaultdict(list)
    for part in parts:
        by_name[part.name if ports.find(part.name) else part.name.removesuffix("[]")].append(part)
    if len(by_name) == 1 and all(part.file_name for part in parts) and (port := _only_input(ports)):
        return [_from_parts(port.name, parts, port, budget)]
    return [_from_parts(name, own, _port(name, ports), budget) for name, own in by_name.items()]


def from_json(document: Any, ports: Ports, budget: DecodeBudget) -> list[Tensor]:
    if type(document) is not dict or is_base64(document):
        if not (port := _only_input(ports)):
            raise InvalidRequest(f"Invalid JSON structure - Expected: an object by the names of the inputs, {ports}")
        document = {port.name: document}
    check_tensor_count(len(document))
    return [_from_values(name, values, _port(name, ports), budget) for name, values in document.items()]


def _from_parts(name: str, parts: list[Part], port: Port | None, budget: DecodeBudget) -> Tensor:
    if any(part.file_name for part in parts) or not port or _takes_strings(port):
        contents = [_text_in(part.content) if _is_text_file(part) else part.content for part in parts]
        return _from_files(name, contents, port, budget)
    try:
        values = [parse_json(part.content, budget) for part in parts]
    except InvalidRequest:
        detail = f"Expected: a number, or numbers as JSON; Actual: {short_repr([part.content[:99] for part in parts])}"
        raise invalid_input(name, "Invalid input value", detail) from None
    if len(values) == 1:
        return _from_values(name, values[0], port, budget)
    return tensor_from_nested(name, values, port, budget, partial(_as_rows, port=port))


def _from_files(name: str, contents: list[bytes], port: Port | None, budget: DecodeBudget) -> Tensor:
    if port and (port.datatype, port.shape.rank, len(contents)) == ("UINT8", 1, 1):
        return tensor_from_raw(name, "UINT8", budget.declare(name, "UINT8", [len(contents[0])]), contents[0])
    if port and not _takes_strings(port):
        detail = f'Expected: {port.datatype} {port.shape}, as in {{"{name}": [1, 2]}}; Actual: a file or text'
        raise invalid_input(name, "Invalid input value", detail)
    sizes = _as_rows([len(contents)], port) if port and port.datatype == "BYTES" else [len(contents)]
    if port and port.datatype == "BYTES" and port.shape.rank == 0 and len(contents) == 1:
        sizes = []
    budget.reserve(sum(map(len, contents)))
    return Tensor.from_elements(name, contents, budget.declare(name, "BYTES", sizes))


def _from_values(name: str, values: Any, port: Port | None, budget: DecodeBudget) -> Tensor:
    first = values
    while type(first) is list and first:
        first = first[0]
    if type(first) in (str, dict) and not (port and port.datatype == "BYTES"):
        if port and not _takes_strings(port):
            detail = f"Expected: numbers for {port.datatype}; Actual: {short_repr(first)}"
            raise invalid_input(name, "Invalid input value", detail)
        # Images, and strings for rows of bytes, come as a plain list.
        return tensor_from_nested(name, values, port, budget, lambda sizes: sizes or [1])
    return tensor_from_nested(name, values, port, budget, partial(_fitted, port=port), floats="FP64")


def _fitted(sizes: list[int], port: Port | None) -> list[int]:
    """Values may leave out the axes of one element at the end, and for a single row, the first axis."""
    declared = port.shape.sizes if port and port.shape.rank else []
    if len(sizes) >= len(declared):
        return sizes
    if all(size == 1 for size in declared[max(len(sizes), 1) :]):
        return sizes + [1] * (len(declared) - len(sizes))
    return [1] * (len(declared) - len(sizes)) + sizes if len(sizes) + 1 == len(declared) or not sizes else sizes


def _as_rows(sizes: list[int], port: Port) -> list[int]:
    return sizes + [1] * ((port.shape.rank or 0) - len(sizes))


def _text_in(content: bytes, charset: str = "UTF-8") -> bytes:
    """A text file is read as `corkage infer` reads it."""
    try:
        if (encoding := normalize_encoding(charset.lower())) not in _CHARSETS:
            raise LookupError
        # A byte-order mark declares the encoding too, and is all that an uploaded file has.
        encoding = encoding_of(content) if content.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE)) else encoding
        return decode_text(content, encoding).removesuffix("\n").encode()
    except LookupError:
        raise InvalidRequest(f"Invalid charset - Expected: one such as UTF-8; Actual: {short_repr(charset)}") from None
    except UnicodeError:
        raise InvalidRequest(f"Invalid text - Expected: {charset}; Actual: other bytes") from None


def _is_text_file(part: Part) -> bool:
    return (part.file_name or b"").lower().endswith(b".txt")


def _takes_strings(port: Port) -> bool:
    return port.element_type is ANY_TYPE or takes_strings(tensor_metadata(port))


def _only_input(ports: Ports) -> Port | None:
    meant = ports.required or list(ports)
    return meant[0] if len(meant) == 1 else None


def _port(name: str, ports: Ports) -> Port | None:
    """None for Python code that declares no inputs."""
    if ports and not ports.find(name):
        hint = suggestion(name, ports.names)
        raise InvalidRequest(
            f"Missing input with specific name - Expected: {ports}; there is no input {short_repr(name)}{hint}"
        )
    return ports.find(name if ports else checked_name(name))


def checked_name(name: str) -> str:
    if len(name) > _LONGEST_NAME or not name.isprintable():
        expected = f"at most {_LONGEST_NAME} printable characters"
        raise InvalidRequest(f"Invalid input name - Expected: {expected}; Actual: {short_repr(name)}")
    return name


def _name_them(ports: Ports) -> str:
    have = f"the inputs are {ports}" if ports else "this one declares none"
    return f"{have}. Name each in a form, as in curl -F NAME=@FILE"
