"""What a transport does for the methods. CI also runs the other gRPC tests on h2; these always run on both."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from harness import models
from harness.calls import assert_same_bits, grpc_raw, grpc_request, read_grpc, refusal
from harness.handlers import Stream, handler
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
        running.folder = folder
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
    infer = "/inference.GRPCInferenceService/ModelInfer"
    assert code_of(lambda: server.channel.unary_unary(f"{infer}ence")(b"")) == "UNIMPLEMENTED"
    assert code_of(lambda: server.channel.stream_unary(infer)(iter([]))) == "INVALID_ARGUMENT"
    assert "100% żółć\r\nx: y" in refusal(grpc_raw, server, "rude", ZEROS).text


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
