"""Tries grammars before the model's process sees them, and compares finished answers with what was asked for.

A grammar that the library refuses fails every request in its step, and both jobs can take any time or memory. So each
has a process of its own, which starts when it is first needed.
"""

import asyncio
import hashlib
from pathlib import Path

from corkage.engines.genai.messages import Grammar
from corkage.errors import InferenceFailed, InvalidField
from corkage.runtime.channel import Message
from corkage.runtime.child import Child, ChildEnded
from corkage.servables.generation.language.constraints import Constraint

OPEN, TRY_GRAMMAR, COMPARE = "open", "try grammar", "compare"
LONGEST_SECONDS = 10
_OPEN_SECONDS = 120
_GRAMMARS_KEPT = 1024


class Checker:
    def __init__(self, tokenizer: Path) -> None:
        # They are apart, so that a finished answer never waits for another client's grammar.
        self._trials, self._comparisons = _Process(str(tokenizer)), _Process(None)
        self._sound: dict[bytes, None] = {}

    async def check_grammar(self, grammar: Grammar, constraints: list[Constraint], field: str) -> None:
        """`constraints` are those within the grammar that answers will be compared with."""
        if (key := hashlib.sha256(ascii((grammar, constraints)).encode()).digest()) in self._sound:
            return
        if objection := await self._trials.ask(TRY_GRAMMAR, grammar, list(map(tuple, constraints))):
            raise InvalidField(f"Invalid {field} - it cannot be made into a grammar: {objection}", field)
        if len(self._sound) >= _GRAMMARS_KEPT:
            del self._sound[next(iter(self._sound))]
        self._sound[key] = None

    async def check_answer(self, constraint: Constraint, text: str, field: str) -> None:
        """The grammar leaves some keywords out, and lets anything through once nothing fits."""
        if objection := await self._comparisons.ask(COMPARE, *constraint, text):
            detail = f"the grammar cannot enforce all of it, and the model's answer does not fit: {objection}"
            raise InvalidField(f"Invalid {field} - {detail}", field)

    async def close(self) -> None:
        await asyncio.gather(self._trials.close(), self._comparisons.close())


class _Process:
    def __init__(self, tokenizer: str | None) -> None:
        self._tokenizer, self._turn = tokenizer, asyncio.Lock()
        self._child: Child | None = None

    async def ask(self, *call: object) -> str | None:
        await self._turn.acquire()
        # A call runs to its end although its client has left, so that the next need not wait for a new process.
        asking = asyncio.create_task(self._call(Message(call)))
        asking.add_done_callback(self._end_turn)
        return await asyncio.shield(asking)

    def _end_turn(self, asking: asyncio.Task[str | None]) -> None:
        self._turn.release()
        # This marks a failure as seen, in case nobody waits for it any more.
        _ = asking.cancelled() or asking.exception()

    async def _call(self, message: Message) -> str | None:
        if not (self._child and self._child.is_alive):
            self._child = Child(f"{__name__}_host")
            try:
                await self._child.call(Message((OPEN, self._tokenizer)), _OPEN_SECONDS)
            except ChildEnded as ending:
                raise InferenceFailed(f"Generation failed - the process that checks grammars {ending}") from None
        try:
            objection: str | None = (await self._child.call(message, LONGEST_SECONDS)).content
        except ChildEnded as ending:
            return f"the process that checks it {ending}. Large counts of repetitions are the usual cause"
        return objection

    async def close(self) -> None:
        if child := self._child:
            child.kill("is no longer needed")
            await child.ended
