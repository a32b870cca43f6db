"""Reads a multipart form, in which audio and images are sent."""

from typing import Any

from corkage.api.transport.http.multipart import form_parts
from corkage.api.transport.messages import Body
from corkage.errors import InvalidField, short_repr
from corkage.tensors.decoding import DecodeBudget

_FILE_FIELDS = ("file", "image", "mask")


def parse_form(content_type: bytes, body: Body, budget: DecodeBudget) -> dict[str, Any]:
    """Each field as text, or as bytes if it holds a file. A name that ends in [] gives a list.

    OpenAI's clients write an object's members as in `name[member]`. No field takes one, so one member stands for all.
    """
    form: dict[str, Any] = {}
    for written, content, _ in form_parts(content_type, body, budget):
        name = written.partition("[")[0]
        try:
            value = content if name in _FILE_FIELDS else content.decode()
        except UnicodeDecodeError:
            raise InvalidField(f"Invalid form - the field {short_repr(name)} is not UTF-8") from None
        if written not in (name, f"{name}[]"):
            form[name] = {written: value}
        elif written != name and name not in _FILE_FIELDS and isinstance(form.get(name, []), list):
            form.setdefault(name, []).append(value)
        elif name in form:
            raise InvalidField(f"Invalid form - the field {short_repr(name)} is given twice")
        elif value != "":
            form[name] = value
    return form
