"""Tells the control tokens that a chat template writes from those that a request spells.

A template's own control tokens are written in a second alphabet of lone surrogates, which no valid text has. They keep
that spelling through whatever the template does with them, and nothing that it does to a request's text can make one.
"""

import re
from collections.abc import Collection, Iterator
from itertools import cycle

from corkage.errors import UnreadableModel
from corkage.tasks.control_tokens import Stretch, any_of

# This stands for an image until the prompt is complete. The alphabet has the other surrogates.
IMAGE = "\udfff"
_ALPHABET = range(0xD800, ord(IMAGE))
_OWN_RUN = re.compile("([\ud800-\udffe]+)")
_MARKER = re.compile(r"\s*[^\w\s].*\w.*[^\w\s]\s*")


def is_marker(spelling: str, protocol: str) -> bool:
    """Whether an added token that is not special gives a chat its structure. `protocol` has those that are in use.

    Other added tokens are ordinary text, such as words, runs of spaces and Gemma's HTML tags.
    """
    return bool(_MARKER.fullmatch(spelling)) and (spelling in protocol or not {"|", "\uff5c"}.isdisjoint(spelling))


class OwnText:
    """A text keeps its length in the second alphabet, so a place in it means the same in both."""

    def __init__(self, control_tokens: Collection[str]) -> None:
        self.control_tokens, self._tokens = control_tokens, any_of(control_tokens)
        characters = sorted({*"".join(control_tokens)})
        if len(characters) > len(_ALPHABET):
            raise UnreadableModel(f"its control tokens have more than {len(_ALPHABET)} different characters")
        self._to_own = dict(zip(map(ord, characters), _ALPHABET, strict=False))
        self._to_plain = {own: plain for plain, own in self._to_own.items()}
        self._beginnings = {token[:end] for token in control_tokens for end in range(1, len(token))}
        # These are the control tokens that the template joins from pieces, as they come out of it.
        self._joined: dict[str, str] = {}

    def marked(self, text: str, only: re.Pattern[str] | None = None) -> str:
        """Makes the control tokens in a text count as such: all of them, or `only` some."""
        return (only or self._tokens).sub(lambda found: found[0].translate(self._to_own), text)

    def with_beginnings_marked(self, text: str) -> str:
        """Marks the beginning of a token where the text leaves the rest open, as `<|` and `<think{}>` do."""
        pieces = re.split("([{%])", text)
        for index, piece in enumerate(pieces):
            start = next((at for at in range(len(piece))[-64:] if piece[at:] in self._beginnings), len(piece))
            pieces[index] = piece[:start] + piece[start:].translate(self._to_own)
        return "".join(pieces)

    def learn_joined_tokens(self, trial: str) -> None:
        """`trial` is what the template makes of a chat that spells no control token."""
        plain = self.plain(trial)
        for found in self._tokens.finditer(plain):
            written, own = trial[found.start() : found.end()], found[0].translate(self._to_own)
            if written[0] != own[0]:
                raise UnreadableModel(f"its chat template writes {found[0]} in a way that a user's text could too")
            if written != own:
                self._joined[written] = own

    def with_joined_tokens(self, text: str) -> str:
        for written, own in self._joined.items():
            text = text.replace(written, own)
        return text

    def tokens_in(self, trial: str) -> set[str]:
        return set(self._tokens.findall(self.plain(trial)))

    def plain(self, text: str) -> str:
        return _OWN_RUN.sub(lambda found: found[0].translate(self._to_plain), text)

    def stretches(self, text: str) -> Iterator[Stretch]:
        for piece, is_own in zip(_OWN_RUN.split(text), cycle((False, True))):
            if piece:
                yield Stretch(piece.translate(self._to_plain) if is_own else piece, is_own)
