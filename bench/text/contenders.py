"""What answers the calls to embed, to rerank and to chat: three servers, and openvino-genai in this process."""

import asyncio
import base64
import contextlib
import subprocess
import time
from pathlib import Path

import aiohttp
import numpy as np
import openvino_genai as genai
import orjson

from lab import LAB
from launching import LAUNCHERS, Launched, launcher_and_switches
from load import run
from text.in_process_chat import ANSWER_TOKENS, Answer, Batching

HOME = LAB / "text"
MODELS = HOME / "models"
QUERY = "How many people live in Berlin?"
WORDS = "the old ship left port at night with wine and salt for a small town where people wait by cold water"
_LIMIT_BATCH_TOKENS = 256


def install():
    subprocess.run([Path(__file__).with_name("setup"), HOME], check=True)


class OverHttp:
    def __init__(self, session, server):
        self._session, self._url, self.server = session, f"http://{server.rest_address}/v1", server

    async def _post(self, route, **body):
        async with self._session.post(f"{self._url}/{route}", json=body) as response:
            return orjson.loads(await response.read())

    async def embed(self, texts):
        reply = await self._post("embeddings", model="embed", input=texts, encoding_format="base64")
        return [np.frombuffer(base64.b64decode(each["embedding"]), "f") for each in reply["data"]]

    async def rerank(self, texts, query=QUERY):
        reply = await self._post("rerank", model="rerank", query=query, documents=texts)
        return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]

    async def chat(self, text):
        body = {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": ANSWER_TOKENS}
        body |= {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        started, pieces, times = time.perf_counter(), [], []
        async with self._session.post(f"{self._url}/chat/completions", json=body) as response:
            async for line in response.content:
                chunk = orjson.loads(line[6:]) if line.startswith(b"data: {") else {}
                if chunk.get("choices") and (piece := chunk["choices"][0]["delta"].get("content")):
                    pieces.append(piece)
                    times.append(time.perf_counter() - started)
                if chunk.get("usage"):
                    tokens = chunk["usage"]["completion_tokens"]
        return Answer("".join(pieces), tokens, times[0])

    async def runtime(self, model):
        async with self._session.get(self._url.replace("/v1", f"/v2/models/{model}/runtime")) as response:
            return orjson.loads(await response.read())

    async def check_liveness(self):
        async with self._session.get(self._url.replace("/v1", "/v2/health/live")) as response:
            await response.read()


class Limit:
    """The same calls with no HTTP. Waiting texts are sorted by length and run in small batches, one at a time."""

    def __init__(self, model):
        self._waiting, self._done, fp32 = [], {}, {"INFERENCE_PRECISION_HINT": "f32"}
        if model == "embed":
            mean = genai.TextEmbeddingPipeline.PoolingType.MEAN
            self._pipeline = genai.TextEmbeddingPipeline(MODELS / model, "CPU", pooling_type=mean, **fp32)
        else:
            self._pipeline = genai.TextRerankPipeline(MODELS / model, "CPU", top_n=256, **fp32)

    async def _batched(self, texts, run):
        self._waiting += texts
        await asyncio.sleep(0)
        self._waiting.sort(key=lambda text: text.count(" "))
        while self._waiting:
            sizes = (count * (text.count(" ") + 3) for count, text in enumerate(self._waiting, 1))
            fit = sum(size <= _LIMIT_BATCH_TOKENS for size in sizes) or 1
            batch, self._waiting = self._waiting[:fit], self._waiting[fit:]
            self._done.update(zip(batch, run(batch), strict=True))
        return [self._done[text] for text in texts]

    async def embed(self, texts):
        return await self._batched(texts, self._pipeline.embed_documents)

    async def rerank(self, texts):
        return await self._batched(texts, lambda batch: [s for _, s in sorted(self._pipeline.rerank(QUERY, batch))])


@contextlib.contextmanager
def running(specs, model):
    """Gives the contenders by their specs, each of which is `limit` or names a launcher in servers/text."""

    def is_ready(server):
        with contextlib.suppress(aiohttp.ClientError):
            ask = getattr(OverHttp(session, server), model)
            return run(ask("Is anyone there?" if model == "chat" else ["Is anyone there?"]))

    def start(spec):
        if spec == "limit":
            return Batching(MODELS / model, {}) if model == "chat" else Limit(model)
        launcher, switches = launcher_and_switches(spec, [model], LAUNCHERS / "text")
        return OverHttp(session, servers.enter_context(Launched([launcher, MODELS], is_ready, switches)))

    with contextlib.ExitStack() as servers:
        session = run(_new_session())
        try:
            yield {spec: start(spec) for spec in specs}
        finally:
            run(session.close())


def over_http(contenders):
    return {name: each for name, each in contenders.items() if isinstance(each, OverHttp)}


async def _new_session():
    # A server may close an idle connection just as the next round begins, so none is kept that long.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=1), raise_for_status=True)
