"""A grammar's rules, within a limit on what the library will need to compile them.

It compiles in the model's process, while every answer pauses. So each part of a grammar has a looser form that takes
its place once the limit is near. Costs are estimates in microseconds, and do not depend on how busy the machine is.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from corkage.tasks.language.constraints.ebnf.characters import Characters
from corkage.tasks.language.constraints.ebnf.notation import Symbol, written

Alternatives = Iterable[Sequence[Symbol]]
Writer = Callable[[], Alternatives]

MOST_MICROSECONDS = 200_000
_RULE, _SYMBOL, _BYTE, _BLOCK_BEYOND_ASCII = 20, 8, 5, 20
# For each place in a grammar, the library reads through every token that may begin there.
_BYTE_OF_A_TOKEN = 0.025
# Within a fixed text, it can skip all but about this share of them.
_SHARE_IN_FIXED_TEXT = 0.003


class TooCostly(Exception):
    """A looser form has to do."""


class Rules:
    def __init__(self, token_bytes: Sequence[int], most_microseconds: float) -> None:
        """`token_bytes` gives, for each byte, the total length of the model's tokens that begin with it."""
        self._token_bytes, self._left, self._may_give_up = token_bytes, most_microseconds, False
        self._numbers: dict[Hashable, int] = {}
        self._bodies: list[list[Sequence[Symbol]]] = []
        self._unwritten: list[tuple[int, Writer]] = []
        # The outer parts of a value are decided first, and details last.
        self._undecided: deque[tuple[int, Sequence[Writer]]] = deque()
        self._details: deque[tuple[int, Sequence[Writer]]] = deque()
        self._followers: dict[int, Symbol] = {}

    def rule(self, key: Hashable, write: Writer, followed_by: Symbol | None = None) -> int:
        """A rule that stands or falls with the one that is being written. Equal keys give the same rule.

        Unless the library is told what follows a rule, it keeps each token that runs past its end to try later.
        """
        if key not in self._numbers:
            self._unwritten.append((number := self._add(key), write))
            if followed_by is not None:
                self._followers[number] = followed_by
        return self._numbers[key]

    def first_affordable(self, key: Hashable, *forms: Writer, is_detail: bool = False) -> int:
        """The last form is taken whatever it costs, so it should use only rules that are shared."""
        if key not in self._numbers:
            (self._details if is_detail else self._undecided).append((self._add(key), forms))
        return self._numbers[key]

    def spend(self, microseconds: float) -> None:
        self._left -= microseconds
        if self._left < 0 and self._may_give_up:
            raise TooCostly

    def spend_on_tokens(self, first_characters: Characters, share: float = 1) -> None:
        """For a place where that share of the tokens that begin with one of these may be allowed."""
        leads = {
            lead
            for first, last in first_characters.ranges
            for lead in range(chr(first).encode()[0], chr(last).encode()[0] + 1)
        }
        self.spend(_BYTE_OF_A_TOKEN * share * sum(self._token_bytes[lead] for lead in leads))

    def text(self, root: int) -> str | None:
        """The grammar in EBNF, or None if no text fits it."""
        self._write_the_rest()
        while queue := self._undecided or self._details:
            self._decide(*queue.popleft())
        if root not in (finite := self._finite()):
            return None
        lines = [f"root ::= r{root}"]
        for number in sorted(finite):
            bodies = (body for body in self._bodies[number] if finite.issuperset(_rules_in(body)))
            following = f" (={written([self._followers[number]])})" if number in self._followers else ""
            lines.append(f"r{number} ::= " + " | ".join(map(written, bodies)) + following)
        return "\n".join(lines)

    def _add(self, key: Hashable) -> int:
        self.spend(_RULE + _SYMBOL)
        self._numbers[key] = len(self._bodies)
        self._bodies.append([])
        return self._numbers[key]

    def _decide(self, number: int, forms: Sequence[Writer]) -> None:
        known, left = len(self._bodies), self._left
        for form in forms if left > 0 else forms[-1:]:
            self._may_give_up, self._unwritten = form is not forms[-1], [(number, form)]
            try:
                self._write_the_rest()
                return
            except TooCostly:
                self._left = left
                self._forget_from(known)

    def _write_the_rest(self) -> None:
        while self._unwritten:
            number, write = self._unwritten.pop()
            self._bodies[number] = []
            for body in write():
                self.spend(sum(map(self._cost, body)))
                self._bodies[number].append(body)

    def _cost(self, symbol: Symbol) -> float:
        if isinstance(symbol, Characters):
            return _SYMBOL + sum(_BYTE if last < 0x80 else _BLOCK_BEYOND_ASCII for _, last in symbol.blocks())
        text = symbol.encode() if isinstance(symbol, str) else b""
        of_tokens = _BYTE_OF_A_TOKEN * _SHARE_IN_FIXED_TEXT * sum(self._token_bytes[byte] for byte in text)
        return _SYMBOL + _BYTE * len(text) + of_tokens

    def _forget_from(self, number: int) -> None:
        while len(self._bodies) > number:
            self._bodies.pop()
            self._followers.pop(self._numbers.popitem()[1], None)
        for queue in (self._undecided, self._details):
            while queue and queue[-1][0] >= number:
                queue.pop()

    def _finite(self) -> set[int]:
        """The rules that some text fits."""
        waiting, found, finite = defaultdict(list), [], set()
        for number, bodies in enumerate(self._bodies):
            for missing in map(_rules_in, bodies):
                for other in missing:
                    waiting[other].append((number, missing))
                if not missing:
                    found.append(number)
        while found:
            finite.add(done := found.pop())
            for number, missing in waiting.pop(done, ()):
                missing.remove(done)
                if not missing:
                    found.append(number)
        return finite


def _rules_in(body: Sequence[Symbol]) -> set[int]:
    return {symbol for symbol in body if isinstance(symbol, int)}
