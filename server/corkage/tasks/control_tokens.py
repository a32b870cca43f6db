"""Keeps control tokens, such as `[SEP]` and `<|im_start|>`, out of text that is not trusted to hold them."""

import re
import secrets
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from corkage.runtime.turns import Interruptible


class Stretch(NamedTuple):
    """A part of a text. A control token counts as one only if all of its characters are trusted."""

    text: str
    is_trusted: bool = False


# A string is plain text throughout.
Text = str | Sequence[Stretch]


def length_of(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(len(stretch.text) for stretch in text)


class ControlTokens:
    """The library knows each control token only by a secret alias, which replaces its spelling in trusted text.

    So a text is still tokenised as a whole, and nothing that a user writes can become such a token, not even through
    the normaliser or the vocabulary.
    """

    def __init__(self, document: dict[str, Any], is_control: Callable[[str], bool]) -> None:
        """Renames the tokens in `document`, which is a tokenizer.json."""
        added, secret = document.get("added_tokens") or [], secrets.token_hex(8)
        self._spellings = any_of({token["content"] for token in added} - {""})
        self._whole_words = {token["content"] for token in added if token.get("single_word")}
        self._after_spaces: set[str] = set()
        # The normaliser starts afresh after each of these.
        self._dividers = tuple(token["content"] for token in added if not token.get("normalized"))
        # A token of one character is that character, and plain text could not be written without it.
        self.aliases: dict[str, str] = {
            token["content"]: f"{secret}{token['id']}>"
            for token in added
            if len(token["content"]) > 1 and (token.get("special") or is_control(token["content"]))
        }
        for token in added:
            if alias := self.aliases.get(token["content"]):
                # Beside another alias the library would misjudge where a word ends, so that is settled here.
                token.update(content=alias, single_word=False)
        _rename_in_model(document["model"], self.aliases)

    def learn_places(self, library: Any) -> None:
        """Where the normaliser puts a space before every text, it may do so before a token's spelling too."""
        probes = library.encode_batch([f".{alias}" for alias in self.aliases.values()], add_special_tokens=False)
        for (spelling, alias), probe in zip(self.aliases.items(), probes, strict=True):
            if library.token_to_id(alias) not in probe.ids:
                self._after_spaces.add(spelling)

    def for_library(self, stretches: Sequence[Stretch]) -> Interruptible[str]:
        runs = [
            Stretch("".join(stretch.text for stretch in run), is_trusted)
            for is_trusted, run in groupby((each for each in stretches if each.text), lambda each: each.is_trusted)
        ]
        whole, parts, copied, end = "".join(run.text for run in runs), list[str](), 0, 0
        for run in runs:
            start, end = end, end + len(run.text)
            for found in self._spellings.finditer(whole, start, end) if run.is_trusted else ():
                if (alias := self.aliases.get(found[0])) and self._is_in_place(found):
                    parts += whole[copied : found.start()], alias
                    copied = found.end()
                yield
        return "".join([*parts, whole[copied:]])

    def _is_in_place(self, found: re.Match[str]) -> bool:
        """Some tokens count only as whole words, or only after a space. Elsewhere they are their characters."""
        if found[0] not in self._whole_words and found[0] not in self._after_spaces:
            return True
        before, after = found.string[found.start() - 1 : found.start()], found.string[found.end() : found.end() + 1]
        if found[0] in self._after_spaces and before not in ("", " "):
            return found.string.endswith(self._dividers, 0, found.start())
        return not (found[0] in self._whole_words and re.search(r"\w", before + after))


def _rename_in_model(model: dict[str, Any], aliases: dict[str, str]) -> None:
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        for entry in vocabulary:
            entry[0] = aliases.get(entry[0], entry[0])
        return
    renamed = aliases.keys() & vocabulary.keys()
    for spelling in renamed:
        vocabulary[aliases[spelling]] = vocabulary.pop(spelling)
    if model.get("unk_token") in renamed:
        model["unk_token"] = aliases[model["unk_token"]]
    if renamed and model.get("merges"):
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            merge
            for merge, pair in zip(model["merges"], pairs, strict=True)
            if renamed.isdisjoint(pair) and "".join(pair) not in renamed
        ]


def any_of(spellings: Collection[str]) -> re.Pattern[str]:
    """Where several begin at the same place, it finds the longest."""
    return re.compile(_longest_of(spellings) or "(?!)")


def _longest_of(words: Collection[str]) -> str:
    """A pattern in the form of a tree, since trying thousands of words in turn at each `<` would be slow."""
    branches = []
    for first, same_start in groupby(sorted(filter(None, words)), lambda word: word[0]):
        branches.append(re.escape(first) + _longest_of([word[1:] for word in same_start]))
    if not branches or (len(branches) == 1 and "" not in words):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' * ('' in words)}"
