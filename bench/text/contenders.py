"""What answers the calls to embed, to rerank and to chat: three servers, and openvino-genai in this process."""

import asyncio
import base64
import contextlib
import os
import subprocess
import tempfile
import time

import aiohttp
import numpy as np
import openvino_genai as genai
import orjson
import psutil

from harness.server import free_ports
from lab import LAB
from text.in_process_chat import ANSWER_TOKENS, Answer, Batching

HOME = LAB / "text"
MODELS = HOME / "models"
QUERY = "How many people live in Berlin?"
_LIMIT_BATCH_TOKENS = 256


def corkage(model, port, flags=""):
    place = ["--model_path", MODELS / model, "--model_name", model]
    return ["corkage", *place, "--rest_port", port, "--rest_bind_address", "127.0.0.1", *flags.split()]


def llama(model, port):
    # An input has to fit into one physical batch, and each slot gets an equal share of the context.
    encoder = "--parallel 16 --ctx-size 8192 --batch-size 512 --ubatch-size 512"
    own = {
        "chat": "--parallel 8 --ctx-size 4096",
        "embed": f"--embeddings {encoder}",
        "rerank": f"--reranking {encoder}",
    }
    flags = f"""{own[model]} --alias {model} --host 127.0.0.1 --port {port} --threads {len(os.sched_getaffinity(0))}
    --threads-http 20 --cache-ram 0 --offline --no-webui --log-verbosity 1"""
    return [HOME / "llama/bin/llama-server", "--model", MODELS / f"{model}.gguf", *flags.split()]


def infinity(model, port, batch="32"):
    flags = f"""v2 --model-id . --served-model-name {model} --engine optimum --device cpu --pooling-method mean
    --batch-size {batch} --no-bettertransformer --no-model-warmup --no-trust-remote-code --url-prefix /v1
    --host 127.0.0.1 --port {port} --log-level warning"""
    return [HOME / "infinity/bin/infinity_emb", *flags.split()]


COMMANDS = {"corkage": corkage, "llama": llama, "infinity": infinity}


class Server:
    def __init__(self, session, port, process):
        self._session, self._url, self._process = session, f"http://127.0.0.1:{port}/v1", psutil.Process(process.pid)

    async def _post(self, route, **body):
        async with self._session.post(f"{self._url}/{route}", json=body) as response:
            return orjson.loads(await response.read())

    async def embed(self, texts):
        reply = await self._post("embeddings", model="embed", input=texts, encoding_format="base64")
        return [np.frombuffer(base64.b64decode(each["embedding"]), "f") for each in reply["data"]]

    async def rerank(self, texts):
        reply = await self._post("rerank", model="rerank", query=QUERY, documents=texts)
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

    async def check_liveness(self):
        async with self._session.get(self._url.replace("/v1", "/v2/health/live")) as response:
            await response.read()

    def megabytes(self):
        return sum(each.memory_info().rss for each in (self._process, *self._process.children(recursive=True))) / 1e6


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


@contextlib.asynccontextmanager
async def running(contender, model):
    """`contender` is a name, and after a colon perhaps Corkage's flags or Infinity's batch size."""
    name, *options = contender.split(":", 1)
    if name == "limit":
        yield Batching(MODELS / model, {}) if model == "chat" else Limit(model)
        return
    (port,) = free_ports(1)
    # Infinity may keep an optimised copy of the model under HF_HOME, and finds an ONNX file only in the current folder.
    environment = os.environ | dict.fromkeys(["HF_HOME", "INFINITY_HOME"], str(HOME / "infinity-home" / model))
    environment |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
    command, folder = (
        COMMANDS[name](model, str(port), *options),
        MODELS / f"{model}-onnx" if name == "infinity" else None,
    )
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            # A server may close an idle connection just as the next round begins, so none is kept that long.
            connector = aiohttp.TCPConnector(keepalive_timeout=1)
            async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
                server, deadline = Server(session, port, process), time.monotonic() + 300
                while not await _answers(server, model):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise SystemExit(f"{log.read()[-900:].decode()}\n{contender} did not start")
                    await asyncio.sleep(0.2)
                yield server
        finally:
            process.kill()
            process.wait()


async def _answers(server, model):
    with contextlib.suppress(aiohttp.ClientError):
        return await getattr(server, model)("Is anyone there?" if model == "chat" else ["Is anyone there?"])
    return None
