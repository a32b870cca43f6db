"""The requests that `corkage bench` sends to a language model, and what it measures of them."""

import random
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from itertools import cycle
from typing import Any

import numpy as np

from corkage.config.tasks import Task
from corkage_client import Error
from corkage_client.chat import ChatClient, delta_of

DEFAULT_TOKENS = 64
_WORDS = ("a", "cart", "rolled", "down", "the", "lane", "past", "vines", "and", "barns", "while", "rain", "fell")
_PROMPT_WORDS = 32


class TokenLoad:
    """Every answer is greedy and has the same number of tokens, so that runs can be compared."""

    def __init__(self, client: ChatClient, model: str, texts: Sequence[str], tokens: int, timeout: float) -> None:
        self._client, self._texts, self._timeout = client, cycle(texts), timeout
        self._request = {"model": model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        self.start_counting()

    def start_counting(self) -> None:
        self._started, self._tokens, self._first_tokens = time.perf_counter(), 0, list[float]()

    async def call(self) -> None:
        # A made-up prompt is new each time, so that the model's prefix cache cannot flatter it.
        text = next(self._texts, None) or f"{' '.join(random.choices(_WORDS, k=_PROMPT_WORDS))}. Go on."
        request = self._request | {"messages": [{"role": "user", "content": text}]}
        started, first_token = time.perf_counter(), None
        async with aclosing(self._client.chunks(request, self._timeout)) as chunks:
            async for chunk in chunks:
                delta = delta_of(chunk)
                if first_token is None and (delta.get("content") or delta.get("reasoning_content")):
                    self._first_tokens.append(first_token := time.perf_counter() - started)
                self._tokens += (chunk.get("usage") or {}).get("completion_tokens", 0)

    def figures(self) -> dict[str, Any]:
        seconds, times = time.perf_counter() - self._started, self._first_tokens
        firsts = {f"first_token_p{p}_ms": float(np.percentile(times, p)) * 1000 if times else None for p in (50, 95)}
        return {"tokens_per_second": self._tokens / seconds, **firsts}


async def only_generates_text(client: ChatClient, model: str, version: str | None) -> bool:
    if (await client.model_metadata(model, version=version)).inputs:
        return False
    # Only Corkage has this route.
    with suppress(Error):
        return bool((await client.runtime(model)).get("task", {}).get("name") == Task.TEXT_GENERATION)
    return False
