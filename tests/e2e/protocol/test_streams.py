import re

import grpc
import numpy as np
import pytest

from harness.calls import grpc_request, read_grpc


def numbered(index, model="add", width=4):
    return grpc_request(model, {"x": np.full((1, width), index, "f")}, id=str(index))


def test_each_request_names_its_model_and_replies_keep_their_order(server):
    requests = [numbered(index, ("add", "FP32-openvino", "batched")[index % 3]) for index in range(300)]
    replies = [reply.infer_response for reply in server.stub.ModelStreamInfer(iter(requests))]
    assert [reply.id for reply in replies] == [request.id for request in requests]
    assert [read_grpc(reply)["y"][0, 0] for reply in replies] == [index + (index % 3 != 1) for index in range(300)]
    assert all(reply.parameters["triton_final_response"].bool_param for reply in replies)


def test_a_bad_request_gets_its_error_and_the_stream_goes_on(server):
    requests = [numbered(0, width=3), numbered(1, "unknown"), numbered(2)]
    first, second, third = server.stub.ModelStreamInfer(iter(requests))
    assert (first.infer_response.id, first.error_message[:19]) == ("0", "Invalid input shape")
    assert second.infer_response.id == "1"
    assert "not found" in second.error_message
    assert (third.error_message, read_grpc(third.infer_response)["y"][0, 0]) == ("", 3)


def test_errors_end_the_stream_on_request(server):
    requests = [numbered(0), numbered(1, width=3), numbered(2, width=3)]
    replies = server.stub.ModelStreamInfer(iter(requests), metadata=[("triton_grpc_error", "true")])
    assert next(replies).infer_response.id == "0"
    with pytest.raises(grpc.RpcError) as raised:
        next(replies)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_abandoned_streams_leave_no_trace(server):
    def log_without_access_lines():
        # h2corn's compiled code prints the second if a cancellation overtakes a reply, and nothing turns that off.
        return [
            line
            for line in server.log.splitlines()
            if not re.search(
                r" INFO 127\.0\.0\.1 |request failed: (stream channel|connection writer) was closed$", line
            )
        ]

    before = log_without_access_lines()
    for _ in range(20):
        replies = server.stub.ModelStreamInfer(numbered(index, width=4 - index % 2) for index in range(500))
        next(replies)
        replies.cancel()
    assert len(list(server.stub.ModelStreamInfer(iter([numbered(0)])))) == 1
    assert log_without_access_lines() == before
