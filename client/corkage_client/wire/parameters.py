"""Request and response parameters, and their form in gRPC messages."""

from collections.abc import Mapping
from typing import Any

# A request that has this parameter gets it back, with the names of each output's classes as JSON.
CLASS_NAMES = "corkage_class_names"

_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def read_parameters(message_map: Mapping[str, Any]) -> dict[str, bool | int | float | str]:
    return {
        key: getattr(value, field)
        for key, value in message_map.items()
        if (field := value.WhichOneof("parameter_choice"))
    }


def write_parameters(message_map: Any, parameters: Mapping[str, bool | int | float | str]) -> None:
    for key, value in parameters.items():
        setattr(message_map[key], _FIELDS[type(value)], value)
