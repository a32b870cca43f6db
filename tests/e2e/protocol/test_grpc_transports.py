"""What a transport does for the methods. CI also runs the other gRPC tests on grpcio; these always run on both."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import grpc
import h2.connection
import h2.events
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from corkage.config.server_settings import ServerSettings
from harness import models
from harness.calls import assert_same_bits, grpc_raw, grpc_request, read_grpc, refusal
from harness.handlers import Stream, handler
from harness.replicas import INFER
from harness.server import Connection, Server, wait_until, write_config
from harness.traffic import ZEROS

LIMIT = 2**24


@pytest.fixture(scope="module", params=["grpcio", "h2"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transport")
    config = {
        "same": {"base_path": models.identity(folder / "same.onnx")},
        "held": {"base_path": handler(folder / "h.py", "meet('held', 'go')\nreturn inputs")},
        "rude": {"base_path": handler(folder / "r.py", "raise InvalidRequest('100% żółć\\r\\nx: y')")},
    }
    flags = ["--grpc_transport", request.param, "--max_request_bytes", LIMIT, "--metrics_enable"]
    with Server("--config_path", write_config(folder / "config.json", config), *flags) as running:
        running.folder, running.transport = folder, request.param
        yield running


def code_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code().name


@pytest.mark.parametrize("compression", list(grpc.Compression))
@pytest.mark.parametrize("size", [0, 3, 2**21 + 1])
def test_any_size_with_any_compression_alone_and_on_a_stream(server, compression, size):
    x = np.arange(size, dtype="f")[None] % 7
    request = grpc_request("same", {"x": x})
    assert_same_bits(read_grpc(server.stub.ModelInfer(request, compression=compression))["y"], x)
    replies = list(server.stub.ModelStreamInfer(iter([request] * 3), compression=compression))
    assert [read_grpc(reply.infer_response)["y"].tobytes() for reply in replies] == [x.tobytes()] * 3


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_message_past_the_limit(server, compression):
    request = grpc_request("same", {"x": np.zeros((1, LIMIT // 4), "f")})
    assert code_of(lambda: server.stub.ModelInfer(request, compression=compression)) == "RESOURCE_EXHAUSTED"
    stream = server.stub.ModelStreamInfer(iter([request]), compression=compression)
    assert code_of(lambda: list(stream)) == "RESOURCE_EXHAUSTED"


def test_an_unknown_method_a_missing_message_and_an_awkward_text(server):
    assert code_of(lambda: server.channel.unary_unary(f"{INFER}ence")(b"")) == "UNIMPLEMENTED"
    assert code_of(lambda: server.channel.stream_unary(INFER)(iter([]))) == "INVALID_ARGUMENT"
    assert "100% żółć\r\nx: y" in refusal(grpc_raw, server, "rude", ZEROS).text


def header_blocks(server, path, message, metadata=(), flag=0):
    """Makes one call by hand, and gives each block of headers or trailers in its reply."""
    request = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "h", "te": "trailers"}
    peer, blocks = h2.connection.H2Connection(), []
    peer.initiate_connection()
    peer.send_headers(1, [*request.items(), ("content-type", "application/grpc"), *metadata])
    peer.send_data(1, bytes([flag]) + len(message).to_bytes(4) + message, end_stream=True)
    with socket.create_connection(("127.0.0.1", server.grpc_port), 30) as connection:
        while True:
            connection.sendall(peer.data_to_send())
            for event in peer.receive_data(connection.recv(2**16)):
                if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                    blocks.append({name.decode(): value.decode() for name, value in event.headers})
                elif isinstance(event, h2.events.StreamEnded):
                    return blocks


def test_an_error_comes_as_trailers_only(server):
    def statuses(path, model, *metadata):
        blocks = header_blocks(server, path, grpc_request(model, ZEROS).SerializeToString(), metadata)
        return [(block.get("grpc-status"), block.get("corkage-error-code")) for block in blocks]

    assert statuses(INFER, "same") == [(None, None), ("0", None)]
    assert statuses(INFER, "absent") == [("5", "not_found")]
    assert statuses(f"{INFER}ence", "same")[0][0] == "12"
    assert statuses(INFER.removesuffix("Infer") + "Metadata", "absent") == [("5", "not_found")]
    stream = INFER.removesuffix("Infer") + "StreamInfer"
    assert statuses(stream, "absent", ("triton_grpc_error", "true")) == [("5", "not_found")]


def test_an_unknown_compression(server):
    (block,) = header_blocks(server, INFER, b"squeezed", [("grpc-encoding", "zstd")], flag=1)
    if server.transport == "h2":
        assert (block["grpc-status"], block["grpc-accept-encoding"]) == ("12", "identity,deflate,gzip")
        assert "zstd" in block["grpc-message"]
    else:
        # grpcio answers this itself, as the manual says.
        assert (block["grpc-status"], "grpc-encoding" in block["grpc-message"]) == ("13", True)


def test_every_call_of_a_burst_is_served_or_refused_and_is_counted(server):
    def counted():
        names = ("ovms_requests_success", "ovms_requests_fail")
        return np.array([server.metric(name, name="same", method="ModelInfer") for name in names])

    request, stub = grpc_request("same", ZEROS), Connection(server).stub
    assert stub.ModelInfer(request)
    before = counted()
    # A server that has been held up finds the calls all there at once.
    with server.suspended():
        calls = [stub.ModelInfer.future(request, timeout=120) for _ in range(3500)]
    codes = Counter(call.code().name for call in calls)
    assert codes.keys() <= {"OK", "UNAVAILABLE"}, codes
    assert (counted() - before).tolist() == [codes["OK"], codes["UNAVAILABLE"]]


def test_hundreds_of_idle_streams_hold_up_no_call(server):
    connection = Connection(server)
    with ExitStack() as streams:
        for stream in [streams.enter_context(Stream(connection)) for _ in range(300)]:
            stream.send(grpc_request("same", ZEROS))
            assert stream.next()[0] == {"y": [[0] * 4]}
        assert grpc_raw(connection, "same", ZEROS)


def test_work_is_dropped_at_its_deadline_and_when_it_is_cancelled(server):
    def wait_for_depth(depth):
        wait_until(lambda: server.metric("corkage_queue_depth", name="held") == depth)

    request = grpc_request("held", ZEROS)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(grpc_raw, server, "held", ZEROS)
        wait_until((server.folder / "held").exists)
        assert code_of(lambda: server.stub.ModelInfer(request, timeout=0.2)) == "DEADLINE_EXCEEDED"
        wait_for_depth(0)
        call = server.stub.ModelInfer.future(request)
        with Stream(server) as stream:
            stream.send(request)
            wait_for_depth(2)
        call.cancel()
        wait_for_depth(0)
        (server.folder / "go").touch()
    assert running.result()
    assert server.metric("ovms_inference_time_us_count", name="held") == 1


def test_on_h2_an_unread_stream_is_reset_and_holds_up_no_other_connection(tmp_path):
    endless = handler(tmp_path / "e.py", "while True:\n    yield [Tensor('y', np.zeros(2**19, 'f'))]")
    flags = ["--grpc_transport", "h2", "--client_timeout_seconds", 2]
    with Server("--model_name", "endless", "--model_path", endless, *flags) as server, Stream(server) as unread:
        unread.send(grpc_request("endless", ZEROS))
        next(unread.call)
        with Stream(Connection(server)) as other:
            other.send(grpc_request("endless", ZEROS))
            assert [len(read_grpc(next(other.call).infer_response)["y"]) for _ in range(20)] == [2**19] * 20
        assert server.stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=30).live
        wait_until(unread.call.done)
        assert unread.call.code().name == "CANCELLED"


def test_on_h2_an_unread_stream_gives_way_to_the_other_calls_of_its_connection(tmp_path):
    endless = handler(tmp_path / "e.py", "while True:\n    yield [Tensor('y', np.zeros(2**15, 'f'))]")
    config = {"endless": {"base_path": endless}, "same": {"base_path": models.identity(tmp_path / "same.onnx")}}
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--client_timeout_seconds", 600]
    with Server(*flags, "--grpc_transport=h2") as server, Stream(server) as unread, Stream(server) as read:
        unread.send(grpc_request("endless", ZEROS))
        read.send(grpc_request("endless", ZEROS))

        def has_been_reset():
            assert read_grpc(next(read.call).infer_response)["y"].size == 2**15
            return "is reset, since it is not read" in server.log

        while not has_been_reset():
            pass
        assert grpc_raw(server, "same", ZEROS)
        assert len(list(islice(read.call, 100))) == 100
        assert code_of(lambda: list(unread.call)) == "INTERNAL"
        assert server.log.count("is reset") == 1


def test_hundreds_of_passed_deadlines_harm_no_other_call_of_their_connection(server):
    for name in ("held", "go"):
        (server.folder / name).unlink(missing_ok=True)
    stub, request = Connection(server, [("grpc.enable_retries", 0)]).stub, grpc_request("held", ZEROS)
    bystander = stub.ModelInfer.future(request, timeout=60)
    wait_until((server.folder / "held").exists)
    # They come in waves, so that one pause of a busy machine cannot make the server late for all of them.
    calls = []
    for _ in range(7):
        calls += [stub.ModelInfer.future(request, timeout=0.4) for _ in range(32)]
        assert {call.code().name for call in calls} == {"DEADLINE_EXCEEDED"}
    # Only a status that came from the server has trailers.
    assert server.transport == "grpcio" or any(call.trailing_metadata() for call in calls)
    (server.folder / "go").touch()
    assert bystander.code().name == "OK"


@pytest.mark.parametrize(("given", "expected"), [({}, "h2"), ({"grpc_channel_arguments": "grpc.a=1"}, "grpcio")])
def test_the_default_transport(given, expected):
    assert ServerSettings(**given).grpc_transport == expected
