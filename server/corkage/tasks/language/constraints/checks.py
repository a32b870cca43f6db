"""What is done with a client's schema or pattern. It can take any time or memory, so it runs in a checker's process."""

import json
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NoReturn

import jsonschema_rs

from corkage.tasks.language.constraints.ebnf.keywords import Demands, Document
from corkage.tasks.language.constraints.ebnf.patterns import matching_all_of
from corkage.tasks.language.constraints.ebnf.rules import MOST_MICROSECONDS, Alternatives, Rules
from corkage.tasks.language.constraints.ebnf.texts import whole_answer
from corkage.tasks.language.constraints.ebnf.values import Values

_DRAFTS = {
    jsonschema_rs.Draft4Validator: 4,
    jsonschema_rs.Draft6Validator: 6,
    jsonschema_rs.Draft7Validator: 7,
    jsonschema_rs.Draft201909Validator: 2019,
}
# The default size is too small for a pattern as ordinary as \p{L}{1,255}.
_PATTERNS = jsonschema_rs.FancyRegexOptions(size_limit=2**26)
_LONGEST_OBJECTION = 300
# The tools' names are the one part of a grammar that has no looser form.
_MOST_BYTES_OF_HEADINGS = 2**15


def grammar_of_pattern(source: str, token_bytes: Sequence[int], share: float) -> str:
    """`share` is the part of the time for compiling that this grammar may take."""
    _validator({"pattern": source})
    _validator(_matching(source))
    rules = Rules(token_bytes, share * MOST_MICROSECONDS)
    if not (text := rules.text(whole_answer(rules, matching_all_of(source)))):
        raise ValueError("no text fits it")
    return text


def grammar_of_schemas(
    choices: Sequence[tuple[str, str, bool]],
    framing: tuple[str, str | None, str],
    token_bytes: Sequence[int],
    share: float,
) -> str:
    """Each choice is a text, the schema of the JSON that follows it, and whether that schema has to be a valid one."""
    if sum(len(text.encode()) for text, _, _ in choices) > _MOST_BYTES_OF_HEADINGS:
        raise ValueError(f"the starts of their calls take more than {_MOST_BYTES_OF_HEADINGS} bytes, so offer fewer")
    rules = Rules(token_bytes, share * MOST_MICROSECONDS)
    values = Values(rules)
    # Rules know a schema by its id, so every document has to outlive them.
    documents = [_document(source, must_be_valid=must_be_valid) for _, source, must_be_valid in choices]
    bodies: Alternatives = [
        [text, values.meeting(Demands(document, document.root))]
        for (text, _, _), document in zip(choices, documents, strict=True)
    ]
    one, (opening, between, closing) = rules.rule("one", lambda: bodies), framing
    rest: int = rules.rule("rest", lambda: [[closing], [between, one, rest]] if between else [[closing]])
    root = rules.rule("root", lambda: [[opening, one, rest]])
    if not (text := rules.text(root)):
        raise ValueError("no value fits it, or a $ref makes every value contain another")
    return text


def compare(kind: str, source: str, text: str) -> None:
    if kind == "JSONSchema":
        value = json.loads(text, parse_float=Decimal, parse_constant=_no_number, object_pairs_hook=_object)
        _validator(json.loads(source)).validate(value)
    elif not _validator(_matching(source)).is_valid(text):
        raise ValueError("it does not match the pattern")


def objection_in(error: Exception) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return _shortened(str(error) or type(error).__name__)
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
    return f"{_shortened(error.message)}, at ${_shortened(path)}"


def _document(source: str, *, must_be_valid: bool) -> Document:
    try:
        _validator(schema := json.loads(source))
    except ValueError:
        if must_be_valid:
            raise
        schema = {"type": "object"}
    return Document(schema, _DRAFTS.get(jsonschema_rs.validator_cls_for(schema), 2020))


def _validator(schema: dict[str, Any]) -> Any:
    """Raises ValidationError for what is no schema. Patterns take linear time unless they look around or refer back."""
    return jsonschema_rs.validator_for(
        schema, validate_formats=True, retriever=_fetch_nothing, pattern_options=_PATTERNS
    )


def _matching(source: str) -> dict[str, Any]:
    return {"pattern": f"(?s)^(?:{source})$"}


def _fetch_nothing(uri: str) -> NoReturn:
    raise LookupError("a $ref cannot lead out of the schema")


def _no_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(named := dict(members)) < len(members):
        ((name, _),) = Counter(name for name, _ in members).most_common(1)
        raise ValueError(f"it has the member {name!r} twice")
    return named


def _shortened(text: str) -> str:
    """A message may begin with a long value, and give the reason at its end."""
    half = _LONGEST_OBJECTION // 2
    return text if len(text) <= _LONGEST_OBJECTION else f"{text[:half]}...{text[-half:]}"
