"""The keywords of JSON Schema that a grammar follows. No other is read, and leaving one out can only allow more."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any] | bool
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_MAY_WANT_MORE_MEMBERS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "if", "not", "oneOf", "$dynamicRef", "$recursiveRef"),
)
_LEAD_ELSEWHERE = {"$ref", "allOf", "anyOf", "oneOf", "title", "description", "default"}


class EndlessSchema(Exception):
    def __init__(self) -> None:
        super().__init__("a $ref leads back to itself before it has described anything")


class Document:
    """A valid schema as a whole. `draft` is 4, 6, 7, 2019 or 2020."""

    def __init__(self, root: dict[str, Any], draft: int) -> None:
        self.root, self.draft, self.dialect = root, draft, root.get("$schema")
        names = ("id" if draft == 4 else "$id", "$schema")
        inner = [each for each in _objects_in(root) if each is not root]
        # An id changes what the references below it mean.
        self._has_one_base = not any(isinstance(each.get(name), str) for each in inner for name in names)

    def target(self, reference: str) -> Schema:
        """A reference that is not a plain pointer allows anything."""
        if not self._has_one_base or reference.partition("/")[0] != "#":
            return True
        found: Any = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return True
        return found if isinstance(found, dict | bool) else True


class _Choice(NamedTuple):
    options: list[Schema]
    # These are the ids of the schemas that led to it, all for the same value.
    path: frozenset[int]


class Demands:
    """All the schemas that one value has to fit."""

    def __init__(self, document: Document, *schemas: Schema) -> None:
        self._document, self.is_impossible = document, False
        self._schemas: dict[int, dict[str, Any]] = {}
        self._choices: list[_Choice] = []
        for schema in schemas:
            self._gather(schema, frozenset())

    @property
    def key(self) -> Hashable:
        """Equal keys mean equal demands."""
        schemas = frozenset(number for number, schema in self._schemas.items() if schema.keys() - _LEAD_ELSEWHERE)
        return self.is_impossible, schemas, tuple(id(choice.options) for choice in self._choices)

    def options(self) -> Iterator["Demands"] | None:
        """The value has to meet one of these, if the schemas have an anyOf or a oneOf."""
        return map(self._choosing, self._choices[0].options) if self._choices else None

    def types(self) -> list[str]:
        """Where any number is allowed, integers are not named."""
        allowed = set(() if self.is_impossible else TYPES)
        for given in self.each("type"):
            names = {given} if isinstance(given, str) else set(given)
            allowed &= names | ({"integer"} if "number" in names else set())
        return [name for name in TYPES if name in allowed and not (name == "integer" and "number" in allowed)]

    def values(self) -> list[Any] | None:
        """The value has to be one of these, if the schemas have an enum or a const."""
        constants = [[each] for each in self.each("const") if self._document.draft > 4]
        if not (lists := constants + self.each("enum")):
            return None
        types = self.types()
        return [value for value in min(lists, key=len) if any(name in types for name in _types_of(value))]

    def bounds(self, *, of_integer: bool) -> tuple[float, float]:
        """No valid number lies outside these."""
        # In draft 4, the exclusive ones are flags.
        above, below = (self.each(f"exclusive{end}") * (self._document.draft > 4) for end in ("Minimum", "Maximum"))
        if of_integer:
            above, below = [math.floor(each) + 1 for each in above], [math.ceil(each) - 1 for each in below]
        return max([-math.inf, *above, *self.each("minimum")]), min([math.inf, *below, *self.each("maximum")])

    def counts(self, noun: str) -> tuple[int, int | None]:
        """The least and the most, for the noun Length or Items."""
        least, most = (map(int, self.each(f"{end}{noun}")) for end in ("min", "max"))
        return max(least, default=0), min(most, default=None)

    def names(self) -> dict[str, bool]:
        """The members that an object is known to have, in order, and whether each is required."""
        required = dict.fromkeys((name for names in self.each("required") for name in names), True)
        return {name: False for named in self.each("properties") for name in named} | required

    def of_member(self, name: str | None) -> "Demands":
        """None stands for any member that has no known name."""
        # Unless a schema speaks of further members, there are none, since a small model would invent them without end.
        schemas: list[Schema] = [bool(name is not None or not any(self.each("properties")) or self._speaks_of_more)]
        for schema in self._schemas.values():
            if name in schema.get("properties", ()):
                schemas.append(schema["properties"][name])
            elif not schema.get("patternProperties"):
                schemas.append(schema.get("additionalProperties", True))
        return Demands(self._document, *schemas)

    @property
    def _speaks_of_more(self) -> bool:
        return any(map(self.each, _MAY_WANT_MORE_MEMBERS))

    def listed_items(self) -> int:
        """After this many, all the items of an array have the same demands."""
        return max((len(self._items(schema)[0]) for schema in self._schemas.values()), default=0)

    def of_item(self, index: int) -> "Demands":
        lists = map(self._items, self._schemas.values())
        return Demands(self._document, *(listed[index] if index < len(listed) else rest for listed, rest in lists))

    def each(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self._schemas.values() if keyword in schema]

    def _items(self, schema: dict[str, Any]) -> tuple[list[Schema], Schema]:
        if isinstance(items := schema.get("items", True), list):
            return items, schema.get("additionalItems", True)
        return schema.get("prefixItems", []) if self._document.draft >= 2020 else [], items

    def _choosing(self, option: Schema) -> "Demands":
        narrower = Demands(self._document, not self.is_impossible)
        narrower._schemas, narrower._choices = dict(self._schemas), self._choices[1:]
        narrower._gather(option, self._choices[0].path)
        return narrower

    def _gather(self, schema: Schema, path: frozenset[int]) -> None:
        if isinstance(schema, bool):
            self.is_impossible |= not schema
            return
        if id(schema) in path:
            raise EndlessSchema
        if id(schema) in self._schemas or schema.get("$schema") not in (None, self._document.dialect):
            return
        path |= {id(schema)}
        # The old drafts ignore whatever stands beside a reference.
        self._schemas[id(schema)] = own = {} if "$ref" in schema and self._document.draft < 2019 else schema
        if "$ref" in schema:
            self._gather(self._document.target(schema["$ref"]), path)
        for part in own.get("allOf", ()):
            self._gather(part, path)
        self._choices += [_Choice(own[keyword], path) for keyword in ("anyOf", "oneOf") if keyword in own]


def _types_of(value: Any) -> tuple[str, ...]:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return ("number", "integer") if value % 1 == 0 else ("number",)
    return ({dict: "object", list: "array", str: "string", bool: "boolean"}.get(type(value), "null"),)


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    unread = [value]
    while unread:
        if isinstance(each := unread.pop(), dict):
            yield each
            unread += each.values()
        elif isinstance(each, list):
            unread += each
