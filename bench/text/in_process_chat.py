"""Chat on openvino-genai in this process, with no HTTP."""

import asyncio
import itertools
import time
from typing import NamedTuple

import openvino_genai as genai

ANSWER_TOKENS = 48


class Answer(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float


def _config_of(config):
    config.max_new_tokens, config.ignore_eos, config.apply_chat_template = ANSWER_TOKENS, True, False
    return config


def _prompt(pipeline, text):
    return pipeline.get_tokenizer().apply_chat_template([{"role": "user", "content": text}], True)


class Batching:
    """The pipeline that Corkage runs, with a prefix cache and 1 GB for it."""

    def __init__(self, folder, properties):
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.cache_size = True, 1
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._ids = itertools.count()
        self._config = _config_of(self._pipeline.get_config())

    async def chat(self, text):
        started, ids, times = time.perf_counter(), [], []
        handle = self._pipeline.add_request(next(self._ids), _prompt(self._pipeline, text), self._config)
        while len(ids) < ANSWER_TOKENS:
            # The other clients get their turn, and a client that then has nothing to read takes the next step.
            await asyncio.sleep(0)
            if not handle.can_read():
                self._pipeline.step()
            while handle.can_read():
                ids += handle.read()[0].generated_ids
                times.append(time.perf_counter() - started)
        return Answer(self._pipeline.get_tokenizer().decode(ids), len(ids), times[0])


class Stateful:
    """The library's other pipeline, which keeps the cache within the model and takes one request at a time."""

    def __init__(self, folder):
        self._pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA")
        self._config = _config_of(self._pipeline.get_generation_config())

    async def chat(self, text):
        result = self._pipeline.generate([_prompt(self._pipeline, text)], self._config)
        figures = result.perf_metrics
        return Answer(result.texts[0], figures.get_num_generated_tokens(), figures.get_ttft().mean / 1000)
