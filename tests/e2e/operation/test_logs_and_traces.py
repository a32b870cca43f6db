import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from harness import models
from harness.bursts import burst, post_json
from harness.calls import grpc_raw, grpc_request, head, infer_path
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import ROOT, Server, run_corkage, wait_until, write_config
from harness.text_models import TextModel

KEY, SECRET_VALUE, PARENT = "key-7f3a9c", 31337.25, "00f067aa0ba902b7"
INPUTS = {"x": np.full((1, 4), SECRET_VALUE, "f")}


class Collector:
    """Takes OTLP on either protocol."""

    def __init__(self):
        self.spans, self.services, collector = [], set(), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self.http, self.grpc = HTTPServer(("127.0.0.1", 0), Handler), grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self.grpc)
        self.ports = {"http/protobuf": self.http.server_port, "grpc": self.grpc.add_insecure_port("127.0.0.1:0")}
        threading.Thread(target=self.http.serve_forever).start()
        self.grpc.start()

    def Export(self, request, _):
        for each in request.resource_spans:
            self.services |= {a.value.string_value for a in each.resource.attributes if a.key == "service.name"}
            self.spans += [span for scope in each.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def environment(self, protocol):
        endpoint = f"http://127.0.0.1:{self.ports[protocol]}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "no_proxy": "*"}

    def tree(self, trace, parent=PARENT):
        children = [s for s in self.spans if (s.trace_id.hex(), s.parent_span_id.hex()) == (trace, parent)]
        return {span.name: self.tree(trace, span.span_id.hex()) for span in children}


@pytest.fixture(scope="module")
def collector():
    yield (running := Collector())
    running.http.shutdown()
    running.grpc.stop(0)


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("observed")
    handler(folder / "same.py", "return [Tensor('y', inputs[0])]")
    chain = pipeline("chain", node("a", "add", x="request.x"), node("b", "same.py", x="a.y"), y="b.y")
    config = {"add": {"base_path": models.adder(folder / "add.onnx")}}
    config["text"] = {"base_path": TextModel(folder / "text").with_modules().folder, "task": "embeddings"}
    flags = ["--config_path", write_config(folder / "config.json", config, pipeline_config_list=[chain])]
    flags += ["--log_format", "json", "--access_log", "--log_level", "TRACE", "--log_path", folder / "server.log"]
    environment = collector.environment("http/protobuf") | {"CORKAGE_API_KEY": KEY, "OTEL_BSP_SCHEDULE_DELAY": "20"}
    with Server(*flags, env=environment) as running:
        running.log_file = folder / "server.log"
        yield running


def headers(trace):
    return {"authorization": f"Bearer {KEY}", "traceparent": f"00-{trace}-{PARENT}-01"}


def over_rest(server, model, trace, datatype="FP32"):
    document = {"inputs": [head("x", INPUTS["x"]) | {"data": INPUTS["x"].tolist(), "datatype": datatype}]}
    return server.http.post(f"{infer_path(model)}?token={KEY}", json=document, headers=headers(trace))


def over_grpc(server, model, trace):
    return server.stub.ModelInfer(grpc_request(model, INPUTS), metadata=tuple(headers(trace).items()))


def access_line(server, trace):
    lines = (json.loads(line) for line in server.log.splitlines())
    return next((line for line in lines if line.get("trace_id") == trace), None)


@pytest.mark.parametrize(
    ("call", "root", "trace"),
    [(over_rest, "POST chain", "a" * 32), (over_grpc, "inference.GRPCInferenceService/ModelInfer chain", "b" * 32)],
)
def test_the_callers_trace_goes_on_through_nodes_queues_and_inferences(server, collector, call, root, trace):
    call(server, "chain", trace)
    wait_until(lambda: collector.tree(trace))
    step = {"queue": {}, "inference": {}}
    assert collector.tree(trace) == {root: {"node a": step, "node b": step}}
    spans = {span.span_id: span for span in collector.spans if span.trace_id.hex() == trace}
    for span in spans.values():
        parent, slack = spans.get(span.parent_span_id, span), 10**6
        assert parent.start_time_unix_nano - slack <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= parent.end_time_unix_nano + slack
    assert collector.services == {"corkage"}


def test_a_task_is_traced_and_logged_under_its_name(server, collector):
    trace = "9" * 32
    server.http.post("/v1/embeddings", json={"model": "text", "input": "a"}, headers=headers(trace))
    assert wait_until(lambda: collector.tree(trace)) == {"POST text": {"queue": {}, "inference": {}}}
    assert wait_until(lambda: access_line(server, trace))["model"] == "text"


def test_the_access_log_has_a_line_for_each_call(server):
    over_rest(server, "add", "c" * 32)
    with pytest.raises(grpc.RpcError):
        over_grpc(server, "none", "d" * 32)
    rest, failed = (wait_until(lambda trace=trace: access_line(server, trace * 32)) for trace in "cd")
    expected = {"client": "127.0.0.1", "target": "/v2/models/add/infer", "status": 200, "model": "add", "version": "1"}
    assert expected.items() <= rest.items()
    assert {"client": "127.0.0.1", "method": "gRPC", "status": "NOT_FOUND", "level": "INFO"}.items() <= failed.items()
    assert "c" * 32 in server.log_file.read_text()


def test_neither_the_key_nor_a_value_is_logged_or_traced(server, collector):
    assert str(SECRET_VALUE) in over_rest(server, "add", "e" * 32, "INT8").text
    over_grpc(server, "chain", "f" * 32)
    wait_until(lambda: collector.tree("f" * 32))
    for text in (server.log, str(collector.spans)):
        assert KEY not in text
        assert str(SECRET_VALUE) not in text


def test_spans_go_over_grpc_and_are_flushed_at_exit_and_the_plain_log_stays_one_line(collector):
    environment = collector.environment("grpc") | {"OTEL_SERVICE_NAME": "mine", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    flags = ["--config_path", ROOT / "config.json", "--access_log", "--log_level", "ERROR"]
    with Server(*flags, env=environment) as server:
        server.http.get("/v2/models/a%0Ab", headers=headers("1" * 32))
    assert collector.tree("1" * 32) == {"GET": {}}
    collector.services.remove("mine")
    assert " INFO 127.0.0.1 GET /v2/models/a%0Ab 404 " in server.log.splitlines()[-1]


def test_an_unknown_exporter_stops_the_start():
    result = run_corkage("--config_path", ROOT / "config.json", env=os.environ | {"OTEL_TRACES_EXPORTER": "zipkin"})
    assert result.returncode == 1, result.stderr
    assert "expected otlp, console or none" in result.stderr


def test_a_propagator_that_is_not_installed_is_left_out(collector, tmp_path):
    wanted = {"OTEL_PROPAGATORS": "tracecontext, baggage,b3"}
    body = "return [Tensor.from_elements('y', [os.environ['OTEL_PROPAGATORS']])]"
    flags = ["--model_name", "m", "--model_path", handler(tmp_path / "h.py", body)]
    with Server(*flags, env=wanted) as server:
        assert grpc_raw(server, "m", INPUTS)["y"].tolist() == [b"tracecontext, baggage,b3"]
        assert "b3" not in server.log
    with Server(*flags, env=collector.environment("grpc") | wanted) as server:
        server.http.get("/v2", headers=headers("2" * 32))
        assert "OTEL_PROPAGATORS: 'b3' is left out" in server.log
    assert collector.tree("2" * 32) == {"GET": {}}


def test_each_member_of_a_group_has_its_own_spans_and_its_own_line(server, collector):
    traces, document = [f"{number:032x}" for number in range(1, 31)], {"x": INPUTS["x"].tolist()}
    posts = [post_json(infer_path("add"), document, **headers(trace)) for trace in traces]
    assert {status for status, _ in burst(server, posts)} == {200}
    for trace in traces:
        wait_until(lambda trace=trace: collector.tree(trace) == {"POST add": {"queue": {}, "inference": {}}})
        assert wait_until(lambda trace=trace: access_line(server, trace))["model"] == "add"
