"""No request harms another, and a model's process can end, or be replaced, without harm to the server."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from harness.generative import (
    CONTEXT,
    answers_of_transformers,
    asking,
    bystanders,
    chat,
    chat_request,
    content,
    endless,
    events,
    exactly,
    language,
    model_processes,
    refusal,
    reply,
    schema_format,
    serving,
    streamed_content,
    streaming,
    tiny,
    with_cache_of,
)
from harness.server import Server, run_corkage, wait_until, write_config

CACHE_BYTES_PER_TOKEN = 256
EXPECTED = answers_of_transformers()["Which wine is red?"]["text"]


def string_like(pattern):
    return {"response_format": schema_format({"type": "string", "pattern": pattern})}


def forced(parameters):
    return {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "m": language(),
        "unsplit": language(dynamic_split_fuse=False, max_num_batched_tokens=700),
        "narrow": language(max_num_seqs=1, max_queue_size=2),
        "vision": {"base_path": tiny("vision")},
    }
    # Each worker would have a queue of its own.
    with serving(tmp_path_factory.mktemp("isolation"), models, "--workers=1") as started:
        yield started


@contextmanager
def sent(server, model, **fields):
    """A request on a connection that reads nothing, and is closed after the block."""
    body = json.dumps(chat_request(model, **fields)).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", server.rest_port))
        connection.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        yield


def tokens(server, model):
    return server.metric("corkage_generated_tokens_total", name=model)


@pytest.mark.parametrize(
    ("model", "route", "fields", "complaint"),
    [
        ("m", "chat/completions", string_like("(a"), "regex"),
        ("m", "chat/completions", {"response_format": schema_format({"enum": []})}, "response_format"),
        ("m", "chat/completions", {"response_format": schema_format({"$ref": "#/$defs/gone"})}, "$defs"),
        ("m", "chat/completions", {"response_format": {"type": "regex", "pattern": "a)(b"}}, "response_format"),
        ("m", "chat/completions", forced({"properties": {"x": {"enum": []}}, "required": ["x"]}), "tools"),
        ("m", "completions", {"prompt": [5, 10**6], "repetition_penalty": 1.5}, "token ids from 0 to 261"),
        ("m", "completions", {"prompt": [-1, 2**63]}, "token ids"),
        ("m", "completions", {"prompt": ""}, "no tokens"),
        ("m", "completions", {"prompt": "x", "stop_token_ids": [10**6], "min_tokens": 5}, "stop_token_ids"),
        ("m", "chat/completions", {"best_of": 2, "frequency_penalty": 1}, "best_of"),
        ("m", "chat/completions", {"ignore_eos": True, "response_format": exactly("a")}, "ignore_eos"),
        ("unsplit", "completions", {"prompt": "x" * 701}, "fewer than 700 tokens"),
        ("vision", "completions", {"prompt": [5, 6]}, "not token ids"),
        ("vision", "completions", {"prompt": "x", "echo": True, "logprobs": 1}, "vision model"),
        ("vision", "chat/completions", {"messages": asking("<ov_genai_image_0>")}, "<ov_genai_"),
        ("vision", "completions", {"prompt": f"<ov_genai_image_{10**30}>"}, "<ov_genai_"),
        ("m", "chat/completions", {"best_of": 2, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_would_fail_the_others_or_kill_the_process_is_refused(server, model, route, fields, complaint):
    with bystanders(server, model):
        response = server.http.post(f"/v1/{route}", json=chat_request(model, **fields))
    assert complaint in refusal(response)["message"]


def test_requests_that_claim_one_id_are_all_answered(server):
    with bystanders(server, "m"), ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: content(server, "m", max_tokens=24, id="1", request_id=1), range(4))
        assert list(answers) == [EXPECTED] * 4


def test_a_vision_model_echoes_without_its_engine(server):
    with bystanders(server, "vision"):
        answer = server.http.post(
            "/v1/completions", json={"model": "vision", "prompt": "Red", "echo": True, "max_tokens": 0}
        )
    assert answer.json()["choices"][0]["text"] == "Red"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_place(server, stream):
    before = tokens(server, "narrow")
    with sent(server, "narrow", **endless(stream=stream)):
        wait_until(lambda: tokens(server, "narrow") > before, "the answer to begin")
        assert (
            0
            < server.metric("corkage_kv_cache_used_bytes", name="narrow")
            <= server.metric("corkage_kv_cache_bytes", name="narrow")
        )
    wait_until(lambda: server.metric("ovms_current_requests", name="narrow") == 0, "the call to end")
    # The model has one place, so this shows that the first answer has gone, and the cache's size shows how far it got.
    assert content(server, "narrow", max_tokens=24) == EXPECTED
    assert server.metric("corkage_kv_cache_bytes", name="narrow") < CONTEXT * CACHE_BYTES_PER_TOKEN
    assert server.metric("corkage_kv_cache_used_bytes", name="narrow") == 0


def test_the_queue_is_bounded_and_those_who_leave_it_make_room(server):
    def waiting():
        return server.metric("corkage_queue_depth", name="narrow")

    with ExitStack() as stack:
        for process in model_processes(server):
            process.suspend()
            stack.callback(process.resume)
        with ExitStack() as clients:
            for _ in range(3):
                clients.enter_context(sent(server, "narrow", **endless()))
            wait_until(lambda: waiting() == 3, "the queue to fill")
            assert refusal(chat(server, "narrow"), 503)["code"] == "queue_full"
        wait_until(lambda: waiting() == 0, "the queue to empty")
    assert content(server, "narrow", max_tokens=24) == EXPECTED


def test_a_client_that_reads_nothing_holds_nobody_up(server):
    before = tokens(server, "narrow")
    # The reply is far larger than the sockets' buffers, and the model has one place.
    with sent(server, "narrow", stream=True, ignore_eos=True, max_tokens=3000, logprobs=True, n=3):
        wait_until(lambda: tokens(server, "narrow") == before + 9000, "the whole answer to be generated")
        assert content(server, "narrow", max_tokens=24) == EXPECTED


def test_tokens_and_their_times_are_counted(server):
    names = ["prompt_tokens_total", "generated_tokens_total", "time_to_first_token_us_count", "time_per_token_us_count"]

    def counts():
        streams = server.metric("ovms_requests_accepted", name="m", method="Stream")
        return [*(server.metric(f"corkage_{name}", name="m") for name in names), streams]

    before = counts()
    streamed_content(server, "m", max_tokens=10)
    wait_until(lambda: [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [37, 10, 1, 9, 1])


def test_a_process_that_dies_is_replaced_and_all_workers_share_it(tmp_path):
    with serving(tmp_path, {"m": language()}, "--workers=2") as server:
        (process,) = model_processes(server)
        with streaming(server, "m", **endless()) as response:
            next(chunks := events(response))
            process.kill()
            *_, last = chunks
        assert "the model's process has ended" in last["error"]["message"]
        # These come while there is no process, and wait for the next.
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(lambda _: content(server, "m", max_tokens=24), range(8))) == {EXPECTED}
        (replacement,) = model_processes(server)
        assert "The process of 'm' ended with signal 9" in server.log
    assert not psutil.wait_procs([replacement], timeout=10)[1]


def test_a_reload_lets_an_answer_finish_and_then_ends_its_process(tmp_path):
    with serving(tmp_path, {"m": language()}, "--file_system_poll_wait_seconds=0.05") as server:
        (old,) = model_processes(server)
        with streaming(server, "m", ignore_eos=True, max_tokens=1500) as response:
            next(chunks := events(response))
            old.suspend()
            write_config(tmp_path / "config.json", {"m": language(max_length=64)})
            wait_until(lambda: server.runtime("m")["task"]["max_length"] == 64, "the new settings")
            assert reply(server, "m", max_tokens=None, ignore_eos=True)["usage"]["total_tokens"] == 64
            old.resume()
            *_, last = chunks
        assert last["choices"][0]["finish_reason"] == "length"
        wait_until(lambda: not old.is_running(), "the old process to end")


@pytest.mark.parametrize("has_graph", [False, True])
def test_a_running_model_does_not_need_its_files_and_nor_does_a_new_process(tmp_path, has_graph):
    folder = tiny("language", tmp_path / "m")
    flags = "--model_path", folder, "--task=text_generation"
    if has_graph:
        assert run_corkage("--configure", *flags).returncode == 0
        flags = flags[:2]
    with Server("--model_name=m", *flags, "--file_system_poll_wait_seconds=0") as server:
        for file in folder.iterdir():
            file.write_bytes(b"")
        assert content(server, "m", max_tokens=24) == EXPECTED
        assert content(server, "m", response_format=exactly("Still here.")) == "Still here."
        model_processes(server)[0].kill()
        wait_until(lambda: "starting another" in server.log, "the process to end")
        assert content(server, "m", max_tokens=24) == EXPECTED


@pytest.mark.parametrize("settings", [{"cache_size": 1}, {"enable_prefix_caching": False}])
def test_a_full_cache_fails_only_what_could_never_fit(tmp_path, settings):
    with serving(tmp_path, {"m": language(**settings)}, env=with_cache_of(16, tmp_path)) as server:
        text = "0123456789" * 8

        def ask(number):
            if number % 5 == 0:
                assert "cache_size" in refusal(chat(server, "m", messages=asking("x" * 600)))["message"]
            # Each fills most of the cache, and every other one ends early, as if its client had left.
            fields = {
                "messages": asking(f"{number:02} " * 130),
                "response_format": exactly(text),
                "stop": ["5"] * (number % 2),
            }
            return content(server, "m", **fields)

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, range(40))) == [text, "01234"] * 20
