"""The program of the process that checks grammars and answers. Each reply is an objection, or None."""

import json
import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

import jsonschema
from referencing import Registry

from corkage.runtime.channel import Message
from corkage.runtime.child_side import answer_parent
from corkage.servables.generation.language.checker import OPEN, TRY_GRAMMAR
from corkage.servables.generation.language.endless_schemas import why_endless

# Without a limit, a grammar that explodes could make the kernel kill the model's process for its memory.
_MOST_BYTES = 2**32


class _Host:
    def answer(self, message: Message) -> Message:
        call, *arguments = message.content
        if call == OPEN:
            if tokenizer := arguments[0]:
                # Importing this takes 100 MB, which a process that only compares has no need of.
                from corkage.engines.genai.grammars import GrammarTrial

                self._trial = GrammarTrial(Path(tokenizer))
            return Message(None)
        try:
            return Message(self._try(*arguments) if call == TRY_GRAMMAR else _compare(*arguments))
        except (jsonschema.SchemaError, jsonschema.ValidationError) as error:
            return Message(f"{error.message[:300]}, at {error.json_path[:100]}")
        except Exception as error:
            return Message(str(error)[:300] or type(error).__name__)

    def _try(self, grammar: Any, constraints: list[tuple[str, str]]) -> str | None:
        for kind, source in constraints:
            if kind == "Regex":
                re.compile(source)
            else:
                # Patterns are left to the grammar, whose dialect is not Python's.
                _validator(schema := json.loads(source)).check_schema(schema, format_checker=None)
                if reason := why_endless(schema):
                    return reason
        return self._trial.objection(grammar)


def _compare(kind: str, source: str, text: str) -> str | None:
    if kind == "Regex":
        return None if re.fullmatch(source, text, re.DOTALL) else "it does not match the pattern"
    # With an empty registry, no reference is ever fetched.
    _validator(schema := json.loads(source))(schema, registry=Registry()).validate(json.loads(text))
    return None


def _validator(schema: dict[str, Any]) -> Any:
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


if __name__ == "__main__":
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    answer_parent(_Host().answer)
