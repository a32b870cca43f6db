"""The retry policy of the manual closes each gap in which gRPC loses a call. Without it, the gap is seen."""

from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from harness import models
from harness.calls import grpc_request
from harness.handlers import handler
from harness.replicas import INFER, RETRIES, Callers, balanced_channel
from harness.server import Connection, Server, wait_until, write_config
from harness.traffic import ZEROS

REQUEST = grpc_request("m", ZEROS)
MESSAGE = REQUEST.SerializeToString()
HELD = "meet('held', 'go')\nreturn inputs"


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    return ["--model_name", "m", "--model_path", models.adder(tmp_path_factory.mktemp("adder") / "m.onnx")]


@pytest.fixture(scope="module")
def spare(adder):
    with Server(*adder) as running:
        yield running


@pytest.mark.parametrize("transport", ["grpcio", "h2"])
def test_overload_moves_to_another_replica(spare, tmp_path, transport):
    config = {"m": {"base_path": handler(tmp_path / "h.py", HELD), "max_queue_size": 1}}
    flags = ["--config_path", write_config(tmp_path / "config.json", config), "--grpc_transport", transport]
    with Server(*flags, "--metrics_enable", "--workers=1") as full:

        def refusals():
            return full.metric("corkage_requests_refused_total", reason="queue_full")

        held = [full.stub.ModelInfer.future(REQUEST) for _ in range(2)]
        wait_until(lambda: full.metric("corkage_queue_depth") == 1 and (tmp_path / "held").exists())
        with pytest.raises(grpc.RpcError) as refused:
            Connection(full, RETRIES["policy"]).stub.ModelInfer(REQUEST)
        assert (refused.value.code().name, refusals()) == ("UNAVAILABLE", 5)

        infer = balanced_channel([full.grpc_address, spare.grpc_address], "policy").unary_unary(INFER)
        wait_until(lambda: infer(MESSAGE) and refusals() >= 8)
        (tmp_path / "go").touch()
        assert all(call.result() for call in held)


@pytest.mark.slow
@pytest.mark.parametrize(("buffer", "attempts"), [([], 1), ([("grpc.per_rpc_retry_buffer_size", 2**24)], 5)])
def test_tritonclient_retries_a_large_request_only_with_a_larger_buffer(tmp_path, buffer, attempts):
    (tmp_path / "m.onnx").write_text("not a model")
    config = write_config(tmp_path / "config.json", {"m": {"base_path": "m.onnx"}})
    x = tritonclient.grpc.InferInput("x", [2**18], "FP32").set_data_from_numpy(np.zeros(2**18, "f"))
    with Server("--config_path", config, "--access_log") as server:
        client = tritonclient.grpc.InferenceServerClient(server.grpc_address, channel_args=RETRIES["policy"] + buffer)
        with client, pytest.raises(InferenceServerException, match="not loaded yet"):
            client.infer("m", [x])
    assert server.log.count("ModelInfer UNAVAILABLE") == attempts


@pytest.mark.slow
def test_no_call_is_lost_as_connections_are_renewed(adder):
    renewing = ["--grpc_transport=grpcio", "--grpc_channel_arguments=grpc.max_connection_age_ms=20"]
    with Server(*adder, *renewing) as server, ExitStack() as stack:
        bare, retrying = (stack.enter_context(Callers([server.grpc_address], r, MESSAGE)) for r in ("off", "policy"))
        wait_until(lambda: bare.failures.total() >= 5, "calls to be lost without retries")
        stack.close()
    assert all(text.startswith("UNAVAILABLE") for text in bare.failures)
    assert (retrying.failures, len(retrying.outcomes) > 0) == ({}, True)


def test_no_call_is_lost_as_a_replica_stops(adder, spare):
    def loses_calls_only_without_the_policy():
        with Server(*adder, "--grpc_transport=grpcio", "--workers=1", "--metrics_enable") as leaving:
            addresses = [leaving.grpc_address, spare.grpc_address]
            infer = {each: balanced_channel(addresses, each).unary_unary(INFER) for each in ("default", "policy")}
            for call in infer.values():
                served = leaving.metric("ovms_requests_success")
                wait_until(lambda c=call, n=served: c(MESSAGE) and leaving.metric("ovms_requests_success") > n)
            with leaving.suspended():
                calls = {each: [call.future(MESSAGE, timeout=60) for _ in range(300)] for each, call in infer.items()}
                leaving.process.terminate()
            codes = {each: {call.code().name for call in sent} for each, sent in calls.items()}
            assert leaving.process.wait(60) == 0
        assert codes["policy"] == {"OK"}
        return "CANCELLED" in codes["default"]

    wait_until(loses_calls_only_without_the_policy, "a call to be lost without the policy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "retries", "status"), [("grpcio", "off", "OK"), ("h2", "off", "UNAVAILABLE"), ("h2", "policy", "OK")]
)
def test_a_bystander_of_hundreds_of_abandoned_calls(tmp_path, transport, retries, status):
    """h2corn takes more than 200 within ten seconds for an attack, and closes the connection."""
    flags = ["--model_name", "m", "--model_path", handler(tmp_path / "h.py", HELD), "--grpc_transport", transport]
    with Server(*flags, "--metrics_enable", "--workers=1") as server:
        stub = Connection(server, RETRIES[retries]).stub
        bystander = stub.ModelInfer.future(REQUEST, timeout=60)
        wait_until((tmp_path / "held").exists)
        abandoned = [stub.ModelInfer.future(REQUEST) for _ in range(220)]
        wait_until(lambda: server.metric("corkage_queue_depth") == 220)
        for call in abandoned:
            call.cancel()
        wait_until(lambda: server.metric("corkage_queue_depth") <= 1)
        (tmp_path / "go").touch()
        assert bystander.code().name == status
