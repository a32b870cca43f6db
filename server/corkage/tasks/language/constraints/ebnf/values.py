"""Rules for the JSON values that meet a schema's demands."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from corkage.tasks.language.constraints.ebnf.characters import ANY, Characters
from corkage.tasks.language.constraints.ebnf.keywords import Demands, Document
from corkage.tasks.language.constraints.ebnf.notation import Symbol
from corkage.tasks.language.constraints.ebnf.numbers import integers_between, numbers_from
from corkage.tasks.language.constraints.ebnf.patterns import ANY_TEXT, Pattern, Repeat, found_within, matching_all_of
from corkage.tasks.language.constraints.ebnf.rules import Alternatives, Rules, TooCostly
from corkage.tasks.language.constraints.ebnf.texts import bare_text, rest_of_other_name, rest_of_string

_DEEPEST_INDENT = 32
_AFTER_SPACE: Alternatives = [[Characters.of('"{}[]-0123456789')], ["true"], ["false"], ["null"]]
_MOST_ITEMS_COUNTED = 64
# For members in a free order, each subset of the optional ones needs rules of its own after each required one.
_MOST_SUBSETS = 128
# Options of the same type may all stay open at once, and a token's time can grow with the square of their number.
_MOST_OVERLAPS = 64
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_DAYS, _HOURS = (rf"(\d+{high}(\d+M(\d+{low})?)?|\d+M(\d+{low})?|\d+{low})" for high, low in ("YD", "HS"))
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P({_DAYS}(T{_HOURS})?|T{_HOURS}|\d+W)",
    "email": ".+@.+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "[0-9a-fA-F:.]+",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:[!-~]*",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Values:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._free = rules, Demands(Document({}, 2020))
        self._overlaps = 0
        self._after_space = rules.rule("after space", lambda: _AFTER_SPACE)
        self._space = rules.rule("space", lambda: [[], [" "], ["\n", self._indent(_DEEPEST_INDENT)]], self._after_space)

    def meeting(self, demands: Demands) -> int:
        def of_its_types() -> Alternatives:
            return [[self._any_of_type(name)] for name in demands.types()]

        return self._rules.first_affordable(demands.key, partial(self._write, demands), of_its_types)

    def _write(self, demands: Demands) -> Iterator[Sequence[Symbol]]:
        if (values := demands.values()) is not None:
            yield from map(self._constant, values)
        elif options := demands.options():
            yield from self._one_of(options)
        else:
            for name in demands.types():
                yield from self._of_type(name, demands)

    def _one_of(self, options: Iterator[Demands]) -> Iterator[Sequence[Symbol]]:
        overlaps, seen = self._overlaps, set[str]()
        for option in options:
            if option.values() is None:
                overlaps += not seen.isdisjoint(option.types())
                seen.update(option.types())
            if overlaps > _MOST_OVERLAPS:
                raise TooCostly
            yield [self.meeting(option)]
        self._overlaps = overlaps

    def _any_of_type(self, name: str) -> int:
        return self._rules.rule(("any", name), partial(self._of_type, name, self._free))

    def _of_type(self, name: str, demands: Demands) -> Alternatives:
        if name == "object":
            return _Object(self, self._rules, self._space, demands).write()
        if name == "array":
            return self._array(demands)
        if name == "string":
            return [['"', rest_of_string(self._rules, _pattern_of_string(demands))]]
        if name in ("number", "integer"):
            low, high = demands.bounds(of_integer=name == "integer")
            source = numbers_from(low) if name == "number" else integers_between(low, high)
            return (
                [[self._rules.rule(source, lambda: bare_text(self._rules, matching_all_of(source)))]] if source else []
            )
        return [["true"], ["false"]] if name == "boolean" else [["null"]]

    def _constant(self, value: Any) -> list[Symbol]:
        if isinstance(value, float) and value.is_integer():
            return [self._rules.rule(("whole", value), lambda: [[repr(value)], [str(int(value))]])]
        if not isinstance(value, dict | list):
            return [json.dumps(value, ensure_ascii=False)]
        symbols: list[Symbol] = ["{" if isinstance(value, dict) else "[", self._space]
        for index, each in enumerate(value):
            symbols += (",", self._space) * bool(index)
            symbols += self._constant(each)
            if isinstance(value, dict):
                symbols += [":", self._space, *self._constant(value[each])]
        return symbols + [self._space] * bool(value) + ["}" if isinstance(value, dict) else "]"]

    def _array(self, demands: Demands) -> Alternatives:
        least, most = demands.counts("Items")
        least, most = min(least, _MOST_ITEMS_COUNTED), None if (most or 0) > _MOST_ITEMS_COUNTED else most
        # From this count on, one more item changes nothing.
        last = max(least, most or 0, demands.listed_items(), 1)

        def after(count: int) -> int:
            return self._rules.rule((demands.key, "items", count), partial(write, count))

        def write(count: int) -> Iterator[Sequence[Symbol]]:
            if count >= least:
                yield self._space, "]"
            if count != most:
                item = self.meeting(demands.of_item(count))
                yield *[","] * bool(count), self._space, item, after(min(count + 1, last))

        return [["[", after(0)]]

    def _indent(self, most: int) -> int:
        """White space has an end, since a model that is kept from what it would write often fills the gap with it."""

        def write() -> Alternatives:
            return [[], [Characters.of(" \t"), self._indent(most - 1)]] if most else [[]]

        return self._rules.rule(("indent", most), write, self._after_space)


class _Object:
    """Members come in the schema's order, and those without a known name follow the required ones.

    Where there are few, an optional one may also come later, so that a model that passed over it can still write it.
    """

    def __init__(self, values: Values, rules: Rules, space: int, demands: Demands) -> None:
        self._values, self._rules, self._space, self._demands = values, rules, space, demands
        self._names = list(demands.names().items())
        self._required = [place for place, (_, is_required) in enumerate(self._names) if is_required]
        self._may_go_back = (len(self._required) + 1) << (len(self._names) - len(self._required)) <= _MOST_SUBSETS

    def write(self) -> Alternatives:
        return [["{", self._space, self._members(0, frozenset())], *[("{", self._space, "}")] * (not self._required)]

    def _members(self, place: int, passed: frozenset[str]) -> int:
        """One member or more and the end, from this place among the names on. Those in `passed` may still come."""

        def write() -> Iterator[Sequence[Symbol]]:
            if place < len(self._names):
                name, is_required = self._names[place]
                if is_required or not self._may_go_back:
                    yield self._member(name), self._rest(place + 1, passed)
                if not is_required:
                    yield [self._members(place + 1, passed | {name} if self._may_go_back else passed)]
                    return
            elif not self._demands.of_member(None).is_impossible:
                yield self._member(None), self._rest(place, passed)
            yield from ([self._member(each), self._rest(place, passed - {each})] for each in sorted(passed))

        return self._rules.rule((self, "members", place, passed), write)

    def _rest(self, place: int, passed: frozenset[str]) -> int:
        def write() -> Iterator[Sequence[Symbol]]:
            yield ",", self._space, self._members(place, passed)
            if not self._required or place > self._required[-1]:
                yield self._space, "}"

        return self._rules.rule((self, "rest", place, passed), write)

    def _member(self, name: str | None) -> int:
        def write() -> Alternatives:
            value = self._space, self._values.meeting(self._demands.of_member(name))
            if name is None:
                return [['"', rest_of_other_name(self._rules, frozenset(self._demands.names())), ":", *value]]
            return [[json.dumps(name, ensure_ascii=False) + ":", *value]]

        return self._rules.rule((self, "member", name), write)


def _pattern_of_string(demands: Demands) -> Pattern:
    """It follows just one keyword, which is the one that says most."""
    for source in demands.each("pattern"):
        return found_within(source)
    for name in filter(_FORMATS.__contains__, demands.each("format")):
        return matching_all_of(_FORMATS[name])
    least, most = demands.counts("Length")
    return ANY_TEXT if (least, most) == (0, None) else Repeat(ANY, least, most)
