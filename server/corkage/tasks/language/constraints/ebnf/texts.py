"""Rules for the texts that fit a pattern, either bare or as the inside of a JSON string."""

import json
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from corkage.tasks.language.constraints.ebnf.automata import AutomatonState, automaton
from corkage.tasks.language.constraints.ebnf.characters import ANY, Characters
from corkage.tasks.language.constraints.ebnf.notation import Symbol
from corkage.tasks.language.constraints.ebnf.patterns import ANY_TEXT, Pattern, without_counts_above
from corkage.tasks.language.constraints.ebnf.rules import Alternatives, Rules, Writer

# A higher count can hardly ever be afforded, and finding that out takes up to half a second each time.
_LARGEST_COUNTS = (1000, 16, 1)
_SHARE_OF_A_LETTER = 0.1
# The notation cannot say that nothing follows, so this names a character that hardly any token has.
_NOTHING = "\x01"
_ASCII = Characters(((0, 0x7F),))
_NEED_ESCAPES = Characters(((0, 0x1F),)) | Characters.of('"\\')
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_HEX = Characters.of(string.hexdigits)
_LETTERS_OF_NAMES = f"{string.ascii_letters}{string.digits}_-"


def whole_answer(rules: Rules, pattern: Pattern) -> int:
    return rules.first_affordable("answer", *_forms(rules, pattern, in_string=False, followed_by=_NOTHING))


def bare_text(rules: Rules, pattern: Pattern) -> Alternatives:
    return _Automaton(rules, pattern, in_string=False).start()


def rest_of_string(rules: Rules, pattern: Pattern = ANY_TEXT) -> int:
    """What follows a string's first quote."""
    if pattern is ANY_TEXT:
        return rules.rule("any string", lambda: _Automaton(rules, ANY_TEXT, in_string=True).start())
    forms = _forms(rules, pattern, in_string=True)[:-1]
    return rules.first_affordable(repr(pattern), *forms, lambda: [[rest_of_string(rules)]], is_detail=True)


def rest_of_other_name(rules: Rules, names: frozenset[str]) -> int:
    """What follows the first quote of a string that is none of these names. It lets through those with odd letters."""

    def after(endings: frozenset[str]) -> int:
        return rules.rule(("none of", endings), partial(write, endings))

    def write(endings: frozenset[str]) -> Iterator[Sequence[Symbol]]:
        letters = "".join(sorted({ending[0] for ending in endings if ending}))
        rules.spend_on_tokens(Characters.of(letters))
        yield from ((each, after(frozenset(end[1:] for end in endings if end[:1] == each))) for each in letters)
        yield [_rest_starting_otherwise(rules, letters)]
        yield from [['"']] * ("" not in endings)

    if not (plain := frozenset(name for name in names if not name.strip(_LETTERS_OF_NAMES))):
        return rest_of_string(rules)
    forms = (lambda: [[after(plain)]], lambda: [[rest_of_string(rules)]])
    return rules.first_affordable(("other name", plain), *forms, is_detail=True)


def _rest_starting_otherwise(rules: Rules, letters: str) -> int:
    """Each first letter has a rule that all names share, so that the tokens are read once and not for every prefix."""

    def starting_with(characters: Characters) -> Alternatives:
        rules.spend_on_tokens(characters)
        return [[symbol, rest_of_string(rules)] for symbol in _in_string(rules, characters)]

    def write() -> Alternatives:
        starts = [Characters.of(each) for each in _LETTERS_OF_NAMES if each not in letters]
        starts.append(ANY - Characters.of(_LETTERS_OF_NAMES))
        return [[rules.rule(("starting with", each), partial(starting_with, each))] for each in starts]

    return rules.rule(("starting otherwise", letters), write)


def _forms(rules: Rules, pattern: Pattern, *, in_string: bool, followed_by: str | None = None) -> list[Writer]:
    def write(form: Pattern) -> Alternatives:
        return _Automaton(rules, form, in_string=in_string, followed_by=followed_by).start()

    forms = {repr(form): form for form in (without_counts_above(pattern, most) for most in _LARGEST_COUNTS)}
    return [partial(write, form) for form in (*forms.values(), ANY_TEXT)]


class _Automaton:
    """Each state becomes a rule, except within a run of fixed characters."""

    def __init__(self, rules: Rules, pattern: Pattern, *, in_string: bool, followed_by: str | None = None) -> None:
        self._rules, self._is_in_string, self._followed_by = rules, in_string, followed_by
        self._states = automaton(pattern)
        self._entries = Counter([0, *(number for state in self._states for number in state.moves)])
        self._openness = _openness(self._states)

    def start(self) -> Alternatives:
        return [[self._rule(0)]]

    def _rule(self, number: int) -> int:
        return self._rules.rule((self, number), partial(self._write, number), self._followed_by)

    def _write(self, number: int) -> Iterator[Sequence[Symbol]]:
        for target, characters in self._states[number].moves.items():
            self._rules.spend_on_tokens(characters, self._openness[target])
            run = []
            while self._entries[target] == 1 and (fixed := self._fixed_move(target)):
                character, target = fixed
                self._rules.spend_on_tokens(Characters.of(character), self._openness[target])
                run.append(character)
            text = json.dumps("".join(run), ensure_ascii=False)[1:-1] if self._is_in_string else "".join(run)
            for symbol in _in_string(self._rules, characters) if self._is_in_string else [characters]:
                yield [symbol, *filter(None, [text]), self._rule(target)]
        if self._states[number].is_final:
            yield ['"'] * self._is_in_string

    def _fixed_move(self, number: int) -> tuple[str, int] | None:
        is_final, moves = self._states[number]
        if is_final or len(moves) != 1:
            return None
        ((target, characters),) = moves.items()
        return (characters.only, target) if characters.only else None


def _openness(states: list[AutomatonState]) -> list[float]:
    """For each state, about what share of the tokens that arrive there can go on for two more characters."""
    shares = [1.0] * len(states)
    for _ in range(2):
        shares = [
            min(1, sum(min(1, _SHARE_OF_A_LETTER * len(each)) * shares[target] for target, each in moves.items()))
            for _, moves in states
        ]
    return shares


def _in_string(rules: Rules, characters: Characters) -> list[Symbol]:
    """The ways to write one of the characters within a JSON string."""
    symbols: list[Symbol] = [plain] if (plain := characters - _NEED_ESCAPES) else []
    if plain != characters or "/" in characters:
        symbols.append(rules.rule(("escapes", characters), partial(_escapes, characters)))
    return symbols


def _escapes(characters: Characters) -> Iterator[Sequence[Symbol]]:
    if letters := [letter for character, letter in _SHORT_ESCAPES.items() if character in characters]:
        yield "\\", Characters.of(letters)
    for high in range(8):
        if digits := "".join(f"{low:x}{low:X}" for low in range(16) if chr(16 * high + low) in characters):
            yield f"\\u00{high}", Characters.of(digits)
    if not ANY - _ASCII - characters:
        yield "\\u00", _HEX - Characters.of("01234567"), _HEX
        yield "\\u0", _HEX - Characters.of("0"), _HEX, _HEX
        yield "\\u", _HEX - Characters.of("0"), _HEX, _HEX, _HEX
