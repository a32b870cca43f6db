"""Grammars as openvino-genai takes them, and how many of them one step may begin."""

from typing import Any

import openvino_genai as genai

from corkage.tasks.genai.messages import Grammar

# The library reads this many characters of grammars in about a tenth of a second.
_CHARACTERS_A_STEP = 200_000
# The memory that a compiled grammar keeps grows with its text, and an ordinary one has about this many characters.
_ORDINARY_CHARACTERS = 5_000


def structured_output(grammar: Grammar) -> Any:
    config = genai.StructuredOutputConfig()
    config.structural_tags_config = _built(grammar)
    return config


def _built(part: Any) -> Any:
    if isinstance(part, tuple):
        return getattr(genai.StructuredOutputConfig, part[0])(*map(_built, part[1:]))
    return list(map(_built, part)) if isinstance(part, list) else part


class GrammarPace:
    """An answer's first step reads its grammar, and compiles it if it is new. All the other answers wait for that.

    The cost of one grammar is bounded where it is written. This keeps the costs of many from adding up in one step.
    """

    def __init__(self) -> None:
        self._compiled: set[int] = set()
        self._room = _CHARACTERS_A_STEP
        # A large grammar counts as several.
        self.compiled = 0

    def next_step(self) -> None:
        self._room = _CHARACTERS_A_STEP

    def admits(self, grammar: Grammar | None) -> bool:
        """Once it has said no, it says so to every grammar until the next step, which keeps them in order."""
        if not grammar or self._room <= 0:
            return not grammar
        text = repr(grammar)
        if hash(text) in self._compiled:
            self._room -= len(text)
        else:
            self._room -= _CHARACTERS_A_STEP
            self._compiled.add(hash(text))
            self.compiled += max(1, len(text) // _ORDINARY_CHARACTERS)
        return True
