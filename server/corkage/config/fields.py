"""Building blocks for settings, which arrive as JSON values or as the strings of a command line."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetPydanticSchema,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError, core_schema

from corkage.errors import short_repr, suggestion

# In a setting that is given per port, this key holds a value that names no port.
EVERY_PORT = ""


def decoded(value: object) -> object:
    """Parses a JSON object that was written as a string, as on a command line. Other values pass unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith("{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{short_repr(value)} is not valid JSON: {error}") from None


def is_off(value: object) -> bool:
    return not value or (isinstance(value, str) and value.lower() == "false")


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]


def quoting(parse: Callable[[Any], object]) -> Callable[[object], object]:
    """Wraps a parser so that its error message quotes the value."""

    def parse_quoting(value: object) -> object:
        try:
            return parse(value if isinstance(value, list) else str(value))
        except ValueError as error:
            raise ValueError(f"{short_repr(value)}: {error}") from None

    return parse_quoting


def per_port(parse: Callable[[Any], object]) -> Callable[[object], object]:
    parse_one = quoting(parse)

    def parse_each(value: object) -> object:
        value = decoded(value)
        given = value if isinstance(value, dict) else {EVERY_PORT: value} if value != "" else {}
        return {name: parse_one(own) for name, own in given.items()}

    return parse_each


def grammar(parse: Callable[[Any], object], *json_types: str) -> GetPydanticSchema:
    """Hands a field's whole validation to a parser. The published schema allows the `json_types` for it."""
    return GetPydanticSchema(
        lambda *_: core_schema.no_info_plain_validator_function(parse), lambda *_: {"type": list(json_types)}
    )


class Section(BaseModel):
    """An object in a config file. It refuses unknown keys, each with a suggestion or a reason."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), use_attribute_docstrings=True)

    # These keys of OVMS are refused, each with its reason, unless they are false or empty and so ask for nothing.
    unsupported_keys: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def refusal(cls, key: str) -> str:
        return cls.unsupported_keys.get(key) or f"unknown key{suggestion(key, cls.model_fields)}"

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, given: object, validate: Callable[[object], Any]) -> Any:
        given = decoded(given)
        if isinstance(given, dict):
            # Tools that write JSON often put null for a setting that they leave alone.
            given = {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}
            given = {key: value for key, value in given.items() if key not in cls.unsupported_keys or not is_off(value)}
        try:
            return validate(given)
        except ValidationError as failure:
            raise ValidationError.from_exception_data(
                cls.__name__, [cls._explained(error) for error in failure.errors()]
            ) from None

    @classmethod
    def _explained(cls, error: ErrorDetails) -> InitErrorDetails:
        kind, message = error["type"], error["msg"].removeprefix("Value error, ")
        if kind == "extra_forbidden":
            kind, message = "unknown_key", cls.refusal(str(error["loc"][-1]))
        elif kind == "missing":
            message = "this key is required"
        elif kind == "model_type":
            message = f"expected an object, not {short_repr(error['input'])}"
        elif message.startswith("Input should"):
            message = f"{short_repr(error['input'])}{message.removeprefix('Input')}"
        explanation = PydanticCustomError(kind, "{message}", {"message": message})
        return {"type": explanation, "loc": error["loc"], "input": error["input"]}
