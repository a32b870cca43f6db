"""The commands, on a language model."""

import json
import os
import pty
import subprocess

import pytest

from harness.generative import answers_of_transformers, language, serving, tiny
from harness.server import CORKAGE, run_corkage

QUESTION = "Which wine is red?"
GREEDY = "--temperature", "0"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("commands"), {"m": language()}) as started:
        started.url = f"http://{started.rest_address}"
        yield started


def test_chat_answers_what_is_piped_to_it(server):
    result = run_corkage("chat", server.url, "m", *GREEDY, "--max_tokens", 24, input=f"\ufeff{QUESTION}\r\n")
    assert (result.returncode, result.stdout) == (0, answers_of_transformers()[QUESTION]["text"] + "\n")


def test_chat_says_what_is_wrong(server):
    assert "did you mean 'm'" in run_corkage("chat", server.url, "M", input="x").stderr
    assert "REST port" in run_corkage("chat", f"grpc://{server.grpc_address}", "m", input="x").stderr
    result = run_corkage("chat", server.url, "m", input="x" * 20_000)
    assert (result.returncode, result.stderr.startswith("corkage: The prompt is too long")) == (1, True)


def test_chat_in_a_terminal_remembers_and_escapes(server):
    ours, theirs = pty.openpty()
    command = [*CORKAGE, "chat", server.url, "m", *GREEDY, "--max_tokens=24"]
    shown = b""

    def wait_for_prompts(count):
        nonlocal shown
        while shown.count(b"> ") < count:
            shown += os.read(ours, 4096)

    before = server.metric("corkage_prompt_tokens_total")
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            for count in (1, 2):
                wait_for_prompts(count)
                os.write(ours, f"{QUESTION}\n".encode())
            wait_for_prompts(3)
            os.write(ours, b"\x04")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(ours)
    assert b"\\x12" in shown
    assert b"\x12" not in shown
    first = answers_of_transformers()[QUESTION]
    assert server.metric("corkage_prompt_tokens_total") - before > 3 * len(first["prompt"]) + len(first["text"])


def test_bench_measures_tokens(server):
    result = run_corkage("bench", server.url, "m", "--concurrency=1,3", "--seconds=0.3", "--json")
    for step in json.loads(result.stdout):
        assert step["failed"] == 0
        assert step["tokens_per_second"] == pytest.approx(64 * step["requests_per_second"], rel=0.2)
        assert 0 < step["first_token_p50_ms"] <= step["p50_ms"]
    table = run_corkage("bench", server.url, "m", "--max_tokens=4", "--text=Hello", "--rate=20", "--seconds=0.2").stdout
    assert "First token p50 ms" in table


def test_inspect_loads_it_and_tune_declines():
    path = tiny("language.gguf")
    assert "text_generation: max_length 16384" in run_corkage("inspect", path).stdout
    result = run_corkage("tune", path)
    assert (result.returncode, "corkage bench" in result.stderr) == (1, True), result.stderr
