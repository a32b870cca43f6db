"""A request's answers while they are being generated."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol

from corkage.runtime.byte_budget import ByteReservation
from corkage.tasks.genai.messages import CacheUse, TextOrder, Tokens
from corkage.tasks.generative import OpenOrder
from corkage.tasks.language.replies.decoding import Decoder, Delta

# A token takes about this many bytes, from when it is read until the reply has been sent.
_TOKEN_BYTES = 256


class Model(Protocol):
    """What a generation needs of its model."""

    def replies(self, exchange: OpenOrder) -> AsyncGenerator[Tokens, None]: ...

    def count_tokens(self, tokens: Tokens, seconds: float, *, is_first: bool) -> None: ...

    def count_prompt(self, tokens: int) -> None: ...


class TextJob(NamedTuple):
    """One request to the engine. It has one decoder, or with beam search one for each answer."""

    request: TextOrder
    decoders: list[Decoder]
    # Of the jobs for one prompt, only the first counts the prompt's tokens.
    counts_prompt: bool


class Generation:
    """The engine's tokens are read as they come, whether or not the client keeps up. So nobody waits for a client."""

    def __init__(
        self, model: Model, jobs: list[TextJob], verify: Callable[[Decoder], Awaitable[None]], memory: ByteReservation
    ) -> None:
        self._model, self._jobs, self._verify, self._memory = model, jobs, verify, memory
        self._news: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._decoders = [decoder for job in jobs for decoder in job.decoders]
        # Both counts are complete once the deltas have ended.
        self.prompt_tokens = 0

    @property
    def completion_tokens(self) -> int:
        return sum(decoder.tokens for decoder in self._decoders)

    @property
    def reasoning_tokens(self) -> int:
        return sum(decoder.reasoning_tokens for decoder in self._decoders)

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Closing the generator stops the work."""
        tasks, unfinished = [asyncio.create_task(self._run(job)) for job in self._jobs], len(self._decoders)
        try:
            while unfinished:
                if isinstance(delta := await self._news.get(), Exception):
                    raise delta
                unfinished -= bool(delta.finish)
                yield delta
        finally:
            for task in tasks:
                task.cancel()

    async def whole(self) -> list[Delta]:
        """Each answer as the sum of its deltas."""
        sums = [Delta(index, [], [], None) for index in range(len(self._decoders))]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                (so_far := sums[delta.choice]).parts.extend(delta.parts)
                so_far.probabilities.extend(delta.probabilities)
                sums[delta.choice] = so_far._replace(finish=delta.finish)
        return sums

    async def _run(self, job: TextJob) -> None:
        try:
            last_deltas = await self._read(job)
            for decoder in job.decoders:
                await self._verify(decoder)
            for delta in last_deltas:
                self._news.put_nowait(delta)
        except Exception as error:
            self._news.put_nowait(error)

    async def _read(self, job: TextJob) -> list[Delta]:
        """Passes on every delta but each answer's last, which it returns."""
        request, last_deltas = job.request, []
        prompt_tokens = None if isinstance(request.prompt, str) else len(request.prompt)
        if not request.max_tokens and not request.scores_prompt:
            # Only the prompt's text is wanted, so the engine has nothing to do.
            self.prompt_tokens += len(request.prompt) * job.counts_prompt
            return [decoder.add(Tokens(0, [], [], CacheUse(), "length")) for decoder in job.decoders]
        exchange = OpenOrder(request, sum(image.nbytes for image in request.images))
        since = exchange.queued_at
        async with aclosing(self._model.replies(exchange)) as replies:
            async for tokens in replies:
                now, decoder = time.monotonic(), job.decoders[tokens.sequence]
                self._model.count_tokens(tokens, now - since, is_first=since == exchange.queued_at)
                self._memory.add(_TOKEN_BYTES * len(tokens.ids))
                since, prompt_tokens = now, prompt_tokens or tokens.prompt_tokens
                if not decoder.finish:
                    if (delta := decoder.add(tokens)).finish:
                        last_deltas.append(delta)
                    elif delta.parts or delta.probabilities:
                        self._news.put_nowait(delta)
                if len(last_deltas) == len(job.decoders):
                    if prompt_tokens:
                        break
                    # A vision model tells the length of its prompt only when it has stopped.
                    exchange.stop()
        if job.counts_prompt and prompt_tokens:
            self.prompt_tokens += prompt_tokens
            self._model.count_prompt(prompt_tokens)
        return last_deltas


class BestOf(Generation):
    """Of each prompt's candidates, it keeps those whose tokens are the likeliest on average. It cannot be streamed."""

    def __init__(self, *arguments: Any, candidates: int, kept: int) -> None:
        super().__init__(*arguments)
        self._candidates, self._kept = candidates, kept

    async def whole(self) -> list[Delta]:
        def unlikeliness(answer: Delta) -> float:
            decoder = self._decoders[answer.choice]
            return -decoder.log_probability / max(1, decoder.tokens)

        answers, best = await super().whole(), []
        for first in range(0, len(answers), self._candidates):
            best += sorted(answers[first : first + self._candidates], key=unlikeliness)[: self._kept]
        return [answer._replace(choice=index) for index, answer in enumerate(best)]
