"""Tiny generative models with random weights, and ways to call them. They write noise, unless a pattern forces them."""

import atexit
import json
import re
import shutil
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import openai

from harness.forking.patches import patched_with
from harness.server import ROOT, Server, wait_until, write_config

CONTEXT = 16384
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Köln", "Porto"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@cache
def _unpacked():
    folder = Path(tempfile.mkdtemp(prefix="generative-"))
    atexit.register(shutil.rmtree, folder)
    with tarfile.open(ROOT / "tests/data/generative.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def tiny(name, copy_to=None):
    """The path of language, language.gguf, vision, whisper, speech, speech_letters or diffusion."""
    return shutil.copytree(_unpacked() / name, copy_to) if copy_to else _unpacked() / name


def answers_of_transformers():
    return json.loads(tiny("answers.json").read_text())


def language(**settings):
    return {"base_path": tiny("language"), "task": "text_generation"} | settings


def serving(folder, models, *flags, **options):
    config = write_config(folder / "config.json", models)
    return Server("--config_path", config, "--metrics_enable", *flags, **options)


_SMALL_CACHE = """
import sys
if "corkage.tasks.genai.host" in sys.orig_argv:
    import openvino_genai
    usual = openvino_genai.SchedulerConfig

    def small():
        config = usual()
        config.num_kv_blocks = %d
        return config

    openvino_genai.SchedulerConfig = small
"""


def with_cache_of(blocks, folder):
    """The environment for a server whose KV caches have this many blocks of 32 tokens. No setting is so small."""
    return patched_with(_SMALL_CACHE % blocks, folder)


def client_of(server, prefix="/v1", key="unused"):
    return openai.OpenAI(base_url=f"http://{server.rest_address}{prefix}", api_key=key, max_retries=0, timeout=120)


def asking(content="Which wine is red?"):
    return [{"role": "user", "content": content}]


def exactly(text):
    """A response_format that makes a model write this text."""
    return {"type": "regex", "pattern": re.sub(r"[][(){}|\\^$.*+?]", r"\\\g<0>", text).replace("\n", r"\n")}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def chat_request(model, **fields):
    return {"model": model, "messages": asking(), "temperature": 0, "max_tokens": 200} | fields


def chat(server, model, **fields):
    return server.http.post("/v1/chat/completions", json=chat_request(model, **fields))


def reply(server, model, **fields):
    response = chat(server, model, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def content(server, model, **fields):
    return reply(server, model, **fields)["choices"][0]["message"]["content"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert not re.search(r"\.(cpp|cc|hpp)\b", response.text)
    return response.json()["error"]


def events(response):
    """The documents of a stream that is being read."""
    assert response.status_code == 200, response.read()
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def streaming(server, model, **fields):
    return server.http.stream("POST", "/v1/chat/completions", json=chat_request(model, stream=True, **fields))


def endless(**fields):
    """Fields for an answer that goes on for far longer than a test."""
    return {"ignore_eos": True, "max_tokens": None, "n": 1} | fields


def streamed_content(server, model, **fields):
    with streaming(server, model, **fields) as response:
        chunks = list(events(response))
    assert chunks[-1].get("choices", [{}])[0].get("finish_reason"), chunks[-1]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def model_processes(server, module="corkage.tasks.genai.host"):
    return server.children_running(module)


@contextmanager
def bystanders(server, model):
    """Streams overlap from before the block until after it. Each has to finish, with the answer that it has alone."""
    # The pattern leaves the model no choice, so no rounding in a batch can change the text.
    text, is_over, begun = "Zoë's 🍷 " * 40, threading.Event(), []
    processes = model_processes(server)

    def keep_streaming():
        while not is_over.is_set():
            with streaming(server, model, response_format=exactly(text), max_tokens=None) as response:
                begun.append(threading.get_ident())
                chunks = list(events(response))
            assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(keep_streaming) for _ in range(3)]
        try:
            wait_until(lambda: len(set(begun)) == 3 or any(each.done() for each in running), "the bystanders")
            yield
        finally:
            is_over.set()
        for each in running:
            each.result()
    assert model_processes(server) == processes
