import numpy as np
import psutil
import pytest

from harness.calls import grpc_raw, grpc_request, refusal
from harness.handlers import Stream, event_stream, handler
from harness.server import Connection, Server, wait_until, write_config

# Yields `count` times, `width` copies of each number, and keeps how far it got and whether it was closed in files.
COUNTER = """
count, width, fail_at = np.asarray(inputs[0])
here = Path(__file__).parent
try:
    for number in range(count):
        if number == fail_at:
            raise InvalidRequest("not that far")
        with open(here / "steps", "a") as steps:
            steps.write(".")
        yield [Tensor("n", np.full(width, number))]
finally:
    (here / "closed").touch()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generators")


@pytest.fixture(scope="module")
def server(folder):
    config = {
        "counter": {"base_path": handler(folder / "counter.py", COUNTER), "max_queue_size": 3},
        "plain": {"base_path": handler(folder / "plain.py", "return inputs")},
        "pids": {
            "base_path": handler(folder / "pids.py", "while True: yield [Tensor('n', np.full(2**16, os.getpid()))]"),
            "instances": 2,
        },
    }
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


@pytest.fixture(autouse=True)
def fresh_marks(folder):
    (folder / "closed").unlink(missing_ok=True)
    (folder / "steps").write_text("")


def counting(count, width=1, fail_at=-1):
    return {"x": np.array([count, width, fail_at])}


def test_timestamps_count_on_and_the_end_is_marked_only_on_request(server):
    with Stream(server) as stream:
        stream.send(grpc_request("counter", counting(2), parameters={"OVMS_MP_TIMESTAMP": 10}))
        marked = {"OVMS_MP_TIMESTAMP": 50, "triton_enable_empty_final_response": True}
        stream.send(grpc_request("counter", counting(1), parameters=marked))
        stream.send(grpc_request("plain", {"n": np.array([9])}, parameters=marked))
        assert stream.rest() == [
            *[({"n": [0]}, 10, False), ({"n": [1]}, 11, False)],
            *[({"n": [0]}, 50, False), ({}, 51, True)],
            ({"n": [9]}, 50, True),
        ]
    assert server.get("/v2/models/counter/config")["model_transaction_policy"] == {"decoupled": True}


def test_a_failure_midway_follows_what_was_yielded_and_the_stream_goes_on(server):
    with Stream(server) as stream:
        for inputs in (counting(5, fail_at=1), counting(1)):
            stream.send(grpc_request("counter", inputs))
        first, failure, last = stream.rest()
    assert (first[0], failure, last[0]) == ({"n": [0]}, "not that far", {"n": [0]})


def test_server_sent_events(server):
    with event_stream(server, "counter", counting(2)) as (response, events):
        assert response.headers["content-type"] == "text/event-stream"
        documents = [document for _, document in events]
    assert [[output["data"] for output in each["outputs"]] for each in documents] == [[[0]], [[1]], []]
    assert [each["parameters"]["triton_final_response"] for each in documents] == [False, False, True]
    with event_stream(server, "counter", counting(5, fail_at=1)) as (_, events):
        assert list(events)[1:] == [("error", {"error": "not that far", "status": 400, "code": "invalid_request"})]
    with event_stream(server, "counter", counting(5, fail_at=0)) as (response, _):
        assert response.status_code == 400
    with event_stream(server, "plain", counting(1)) as (_, events):
        assert [document["parameters"]["triton_final_response"] for _, document in events] == [True]


def test_a_single_call_is_pointed_to_streaming(server):
    refused = refusal(grpc_raw, server, "counter", counting(2))
    assert refused.status == 400, refused.text
    assert "infer_stream" in refused.text


def check_that_it_pauses_and_lets_others_in(server, folder):
    """Other calls take turns with a running generator, so one that is still running shows in the count."""
    counts = []

    def has_paused():
        with Stream(server) as other:
            other.send(grpc_request("counter", counting(0)))
            assert other.rest() == []
        counts.append((folder / "steps").stat().st_size)
        return len(counts) > 20 and counts[-20] == counts[-1]

    wait_until(has_paused)
    assert counts[-1] < 200
    (folder / "closed").unlink()


def test_a_grpc_client_that_stops_reading_pauses_it_and_one_that_leaves_ends_it(server, folder):
    with Stream(server) as stream:
        stream.send(grpc_request("counter", counting(10**9, width=2**16)))
        stream.next()
        check_that_it_pauses_and_lets_others_in(server, folder)
    wait_until((folder / "closed").exists)


def test_so_does_a_rest_client(server, folder):
    with event_stream(server, "counter", counting(10**9, width=2**16)) as (_, events):
        next(events)
        check_that_it_pauses_and_lets_others_in(server, folder)
    wait_until((folder / "closed").exists)


def test_open_generators_are_bounded_and_abandoned_ones_do_not_count(server):
    def open_one():
        stream = Stream(Connection(server))
        stream.send(grpc_request("counter", counting(10**9, width=2**16)))
        return stream, stream.next()

    for _ in range(3):
        wait_until(lambda: "streams its answer" in refusal(grpc_raw, server, "counter", counting(0)).text)
        opened = []
        while not isinstance((attempt := open_one())[1], str):
            opened.append(attempt[0])
        assert len(opened) <= 3
        assert "3 answers are being streamed" in attempt[1]
        for stream in (*opened, attempt[0]):
            stream.__exit__()


def test_generators_spread_over_instances_and_a_crash_fails_only_its_own(server):
    # Each is left unread for a while, which on h2 would hold up the other on a shared connection.
    with Stream(Connection(server)) as one, Stream(Connection(server)) as other:
        pids = []
        for stream in (one, other):
            stream.send(grpc_request("pids", counting(0)))
            pids.append(stream.next()[0]["n"][0])
        assert pids[0] != pids[1]
        psutil.Process(pids[0]).kill()
        assert "ended with signal 9" in next(reply.error_message for reply in one.call if reply.error_message)
        assert {other.next()[0]["n"][0] for _ in range(50)} == {pids[1]}
