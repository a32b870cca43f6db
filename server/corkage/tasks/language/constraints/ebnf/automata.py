"""Makes a pattern deterministic. A text then has one way through it, and no token costs more than the one before."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from corkage.tasks.language.constraints.ebnf.characters import SURROGATES, Characters
from corkage.tasks.language.constraints.ebnf.patterns import Alternatives, Concatenation, Pattern, Repeat
from corkage.tasks.language.constraints.ebnf.rules import TooCostly

_MOST_STEPS = 200_000
# Merging takes up to the square of the number of states.
_MOST_STATES_TO_MERGE = 150


class AutomatonState(NamedTuple):
    is_final: bool
    # These are the characters that lead to each next state. No character is in two of them.
    moves: dict[int, Characters]


def automaton(pattern: Pattern) -> list[AutomatonState]:
    """The first state is the start. Raises TooCostly."""
    states = _without_dead_ends(_Moves(pattern).deterministic())
    return _merged(states) if len(states) <= _MOST_STATES_TO_MERGE else states


class _Moves:
    """A text may be at many places of this graph at once. It starts at place 0 and ends at place 1."""

    def __init__(self, pattern: Pattern) -> None:
        self._moves: defaultdict[int, list[tuple[Characters, int]]] = defaultdict(list)
        # These take no character. Each holds always, or only at the anchor that it names.
        self._jumps: defaultdict[int, list[tuple[str, int]]] = defaultdict(list)
        self._places, self._steps = 2, 0
        self._join(0, pattern, 1)

    def deterministic(self) -> list[AutomatonState]:
        found, states = [self._reach([0], "^")], list[AutomatonState]()
        numbers: dict[frozenset[int], int] = {}
        for places in found:
            ranges = defaultdict[int, list[tuple[int, int]]](list)
            for targets, more in self._moves_from(places).items():
                if (number := numbers.setdefault(following := self._reach(targets, ""), len(found))) == len(found):
                    found.append(following)
                ranges[number] += more
            moves = {number: Characters.within(each) - SURROGATES for number, each in ranges.items()}
            is_final = 1 in self._reach(places, "$" if states else "^$")
            states.append(AutomatonState(is_final, {number: each for number, each in moves.items() if each}))
        return states

    def _join(self, start: int, pattern: Pattern, end: int) -> None:
        """Adds no way into `start` and none out of `end`, so that other patterns can share them."""
        self._count(1)
        if isinstance(pattern, Characters):
            self._moves[start].append((pattern, end))
        elif isinstance(pattern, Alternatives):
            for option in pattern.options:
                self._join(start, option, end)
        elif isinstance(pattern, Concatenation):
            for part in pattern.parts:
                start = self._after(start, part)
            self._jumps[start].append(("", end))
        elif isinstance(pattern, Repeat):
            self._join_repeat(start, pattern, end)
        else:
            self._jumps[start].append((pattern, end))

    def _join_repeat(self, start: int, repeat: Repeat, end: int) -> None:
        for _ in range(repeat.least):
            start = self._after(start, repeat.part)
        if repeat.most is None:
            start = self._after(start, Concatenation(()))
            self._jumps[self._after(start, repeat.part)].append(("", start))
        for _ in range(repeat.least, repeat.most or 0):
            self._jumps[start].append(("", end))
            start = self._after(start, repeat.part)
        self._jumps[start].append(("", end))

    def _after(self, start: int, pattern: Pattern) -> int:
        end, self._places = self._places, self._places + 1
        self._join(start, pattern, end)
        return end

    def _reach(self, places: Iterable[int], anchors: str) -> frozenset[int]:
        reached = set(unread := list(places))
        while unread:
            for anchor, place in self._jumps.get(unread.pop(), ()):
                if anchor in anchors and place not in reached:
                    reached.add(place)
                    unread.append(place)
        self._count(len(reached))
        return frozenset(reached)

    def _moves_from(self, places: frozenset[int]) -> dict[frozenset[int], list[tuple[int, int]]]:
        """The ranges of characters that lead to each set of places."""
        moves = [move for place in places for move in self._moves.get(place, ())]
        spans = [(first, last + 1, target) for characters, target in moves for first, last in characters.ranges]
        cuts = sorted({cut for span in spans for cut in span[:2]})
        targets = defaultdict(set)
        for first, end, target in spans:
            self._count(len(covered := cuts[bisect_left(cuts, first) : bisect_left(cuts, end)]))
            for cut in covered:
                targets[cut].add(target)
        ranges = defaultdict(list)
        for first, end in pairwise(cuts):
            if first in targets:
                ranges[frozenset(targets[first])].append((first, end - 1))
        return ranges

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooCostly


def _without_dead_ends(states: list[AutomatonState]) -> list[AutomatonState]:
    sources = defaultdict(list)
    for number, state in enumerate(states):
        for target in state.moves:
            sources[target].append(number)
    alive = set(unread := [number for number, state in enumerate(states) if state.is_final])
    while unread:
        unread += (more := set(sources[unread.pop()]) - alive)
        alive |= more
    return [AutomatonState(is_final, {key: moves[key] for key in moves if key in alive}) for is_final, moves in states]


def _merged(states: list[AutomatonState]) -> list[AutomatonState]:
    """States that no text can tell apart become one."""
    groups = [0] * len(states)
    while True:
        numbers: dict[object, int] = {}
        renamed = [_renamed(state, groups) for state in states]
        finer = [numbers.setdefault((each.is_final, frozenset(each.moves.items())), len(numbers)) for each in renamed]
        if finer == groups:
            return list(dict(zip(groups, renamed, strict=True)).values())
        groups = finer


def _renamed(state: AutomatonState, groups: list[int]) -> AutomatonState:
    moves: dict[int, Characters] = {}
    for number, characters in state.moves.items():
        group = groups[number]
        moves[group] = moves[group] | characters if group in moves else characters
    return AutomatonState(state.is_final, moves)
