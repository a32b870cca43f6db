"""A model's chat template, run in a sandbox as transformers would run it."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from corkage.errors import InvalidField, UnreadableModel

Message = dict[str, Any]

# These only mark the assistant's tokens for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class ChatTemplate:
    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str]) -> None:
        # Only a server with a language model has this library.
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= special_tokens | {"raise_exception": _raise, "strftime_now": _now}
        self.source = "".join(sources.values())
        try:
            self._templates = {
                name: environment.from_string(_GENERATION_TAG.sub(_as_plain_block, source))
                for name, source in sources.items()
            }
        except (TemplateError, RecursionError) as error:
            raise UnreadableModel(f"its chat template cannot be read: {error}") from None

    def render(self, messages: list[Message], variables: dict[str, Any], most_characters: int) -> str:
        """It stops just past `most_characters`."""
        template = (variables.get("tools") and self._templates.get("tool_use")) or self._templates["default"]
        pieces, length = [], 0
        try:
            for piece in template.generate(
                {"tools": None, "add_generation_prompt": True} | variables, messages=messages
            ):
                pieces.append(piece)
                if (length := length + len(piece)) > most_characters:
                    break
        except Exception as error:  # A template can raise whatever Python does.
            text = f"Invalid messages - the model's chat template refuses them: {str(error)[:300]}"
            raise InvalidField(text, "messages") from None
        return "".join(pieces)


def _as_plain_block(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
