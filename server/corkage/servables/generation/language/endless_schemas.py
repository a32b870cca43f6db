"""Finds a JSON schema whose references never come to an end. The grammar would take it, and then hold to nothing."""

from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012


class _Links(NamedTuple):
    """What one schema leads to. Each schema is known by its `id`."""

    # These apply to the very same value.
    in_place: list[int]
    # A value has to fit at least one schema of each list, itself or in a member that it cannot leave out.
    needs: list[list[int]]


def why_endless(schema: dict[str, Any]) -> str | None:
    links = _links_from(schema)
    try:
        TopologicalSorter({key: each.in_place for key, each in links.items()}).prepare()
    except CycleError:
        return "a $ref leads back to itself before it has described anything"
    finite: set[int] = set()
    while more := {key for key in links.keys() - finite if not any(map(finite.isdisjoint, links[key].needs))}:
        finite |= more
    return None if id(schema) in finite else "a $ref makes every value contain another, without end"


def _links_from(root: dict[str, Any]) -> dict[int, _Links]:
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
    links: dict[int, _Links] = {}
    unread: list[Any] = [root]
    while unread:
        if id(schema := unread.pop()) in links:
            continue
        keywords = schema if isinstance(schema, dict) else {}
        same = list(keywords.get("allOf", ()))
        if "$ref" in keywords:
            # A reference that leads nowhere is refused by the grammar, or else when the answer is compared.
            with suppress(Unresolvable):
                same.append(resolver.lookup(keywords["$ref"]).contents)
        choices = [keywords[key] for key in ("anyOf", "oneOf") if key in keywords]
        in_place = [*same, *(each for choice in choices for each in choice)]
        required, optional = _members(keywords)
        needs = [*choices, *([each] for each in (*same, *required))]
        links[id(schema)] = _Links(list(map(id, in_place)), [list(map(id, each)) for each in needs])
        unread += [*in_place, *required, *optional]
    return links


def _members(schema: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The schemas of the members that a value has to have, and those of all that it may have."""
    named, listed = schema.get("properties", {}), [*schema.get("prefixItems", ()), schema.get("items", True)]
    required = []
    if (kind := schema.get("type", "object" if named else "array")) == "object":
        required = [named[name] for name in schema.get("required", ()) if name in named]
    elif kind == "array":
        required = listed[: int(schema.get("minItems", 0))]
    return required, [*named.values(), *listed, schema.get("additionalProperties", True)]
