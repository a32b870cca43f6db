"""What a costly request takes of memory, and how long it holds up another caller's stream: costly_inputs [WORD...]

Each input gets a new server with SmolLM2 in 8 bits and whisper-tiny. The words choose inputs by their names. To see the
server under a limit on memory, run this in a container or with `systemd-run --user --scope -p MemoryMax=2G`.
"""

import asyncio
import io
import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from harness import hub
from harness.generative import asking, events, schema_format, serving, streaming
from harness.server import run_corkage
from lab import LAB
from load import beside, run
from memory import megabytes


def prompts(count, length):
    return np.random.default_rng(0).integers(200, 20_000, (count, length)).tolist()


def completing(prompt, **fields):
    return "completions", {"json": {"model": "chat", "prompt": prompt, "temperature": 0} | fields}


def formatting(response_format):
    fields = {"messages": asking(), "max_tokens": 40, "temperature": 0, "response_format": response_format}
    return "chat/completions", {"json": {"model": "chat"} | fields}


def tokenizing(characters):
    return "tokenize", {"json": {"model": "chat", "text": "🍷" * characters, "max_length": 4}}


def transcribing(minutes, rate, channels):
    with soundfile.SoundFile(file := io.BytesIO(), "w", rate, channels, format="FLAC") as sound:
        for _ in range(6 * minutes):
            sound.write(np.zeros((10 * rate, channels), np.int16))
    return "audio/transcriptions", {"data": {"model": "whisper"}, "files": {"file": file.getvalue()}}


BACKTRACKING = {"const": "a" * 40 + "!", "pattern": "^(a+)+$"}
INPUTS = {
    "13 prompts of 1,000 tokens, 300 more each": lambda: completing(prompts(13, 1000), max_tokens=300, ignore_eos=True),
    "128 prompts of 1,000 tokens, 300 more each": lambda: completing(
        prompts(128, 1000), max_tokens=300, ignore_eos=True
    ),
    "128 prompts of 1,000 tokens, 1 more each": lambda: completing(prompts(128, 1000), max_tokens=1),
    "128 answers to one prompt of 4,000 tokens": lambda: completing(prompts(1, 4000), n=128, max_tokens=10),
    "6 prompts with 20 beams each": lambda: completing(prompts(6, 20), best_of=20, max_tokens=10),
    "Tokenising 400,000 emoji": lambda: tokenizing(400_000),
    "Tokenising 4 million emoji": lambda: tokenizing(4_000_000),
    "A FLAC file of 3 minutes, 8 channels, 192 kHz": lambda: transcribing(3, 192_000, 8),
    "A FLAC file of 29 minutes, 8 channels, 192 kHz": lambda: transcribing(29, 192_000, 8),
    "A schema whose pattern backtracks": lambda: formatting(schema_format(BACKTRACKING)),
    "The regex [a-z ]{0,200}": lambda: formatting({"type": "regex", "pattern": "[a-z ]{0,200}"}),
    "The regex (\\w+\\s?){1,40}": lambda: formatting({"type": "regex", "pattern": r"(\w+\s?){1,40}"}),
}


def pulled(name, *flags):
    result = run_corkage("--pull", "--source_model", name, "--model_repository_path", LAB / "text/pulled", *flags)
    assert result.returncode == 0, result.stderr
    return {"base_path": result.stdout.strip()}


def longest_pause(server, costly):
    """Between two tokens of a stream that is already running, in seconds."""
    longest = 0
    while not costly.done():
        with streaming(server, "chat", ignore_eos=True, max_tokens=300) as response:
            times = [time.perf_counter() for _ in itertools.takewhile(lambda _: not costly.done(), events(response))]
        longest = max([longest, *np.diff(times)])
    return longest


def measure(server, route, request):
    """The status, the seconds, the megabytes before and at the most, and the longest pause."""
    with streaming(server, "chat", ignore_eos=True, max_tokens=4) as response:
        list(events(response))
    before = megabytes(server)

    def send():
        # This lets the other stream begin.
        time.sleep(0.5)
        started = time.perf_counter()
        return server.http.post(f"/v1/{route}", **request, timeout=1200).status_code, time.perf_counter() - started

    with ThreadPoolExecutor(2) as pool:
        costly = pool.submit(send)
        pause = pool.submit(longest_pause, server, costly)
        _, readings = run(beside(asyncio.to_thread(costly.result), partial(megabytes, server), itertools.repeat(0.05)))
    peak = max(before, *(reading.answer for reading in readings))
    return *costly.result(), before, peak, pause.result()


if __name__ == "__main__":
    models = {"chat": pulled(hub.SMOLLM, "--weight_format", "int8"), "whisper": pulled(hub.WHISPER)}
    print("| Input | Status | Seconds | MB before | Further MB at the peak | Longest pause of a stream, s |")
    for name, make in INPUTS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder, serving(Path(folder), models) as server:
                status, seconds, before, peak, pause = measure(server, *make())
            print(
                f"| {name} | {status} | {seconds:.1f} | {before:,.0f} | {peak - before:,.0f} | {pause:.2f} |",
                flush=True,
            )
