"""What a handler gets, what it may give, and what it may declare."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import cv2
import grpc
import numpy as np
import pytest

from harness.calls import (
    BOTH_PROTOCOLS,
    DTYPES,
    EVERY_TRANSPORT,
    assert_same_bits,
    flat_json,
    grpc_raw,
    grpc_request,
    grpc_typed,
    post,
    refusal,
    strings,
)
from harness.handlers import graph, handler, python_node
from harness.server import Server, write_config

X = {"x": np.float32([[1, 2]])}
DECLARED = 'declared_inputs = {"x": ("FP32", [-1, 2])}\ndeclared_outputs = {"y": ("FP32", [-1, 2])}'
REPORT = """
import json, corkage
views = [memoryview(t) for t in inputs]
facts = [
    dict(name=t.name, datatype=t.datatype, shape=t.shape, size=t.size, format=v.format, strides=v.strides,
         readonly=v.readonly, bytes=bytes(t)[:16].hex(), aligned=t.ptr % 64 == 0)
    for t, v in zip(inputs, views)
]
report = dict(inputs=facts, parameters=parameters, kwargs=self.kwargs, same=Tensor is corkage.Tensor)
return [Tensor.from_elements("report", [json.dumps(report)])]
"""
# Each way to go wrong: the handler's body, the status and the text.
FAILURES = {
    "raises": ("raise KeyError('żółć')", 500, "KeyError (see the server's log)"),
    "refuses": ("raise InvalidRequest('x must be sorted')", 400, "x must be sorted"),
    "tuple": ("return (inputs[0],)", 500, "a list of Tensor, not tuple"),
    "none": ("pass", 500, "not NoneType"),
    "bare": ("return inputs[0]", 500, "not Tensor"),
    "arrays": ("return [np.zeros(1)]", 500, "not a list of ndarray"),
    "unnamed": ("return {0: [1]}", 500, "the name of an output is a str, not 0"),
    "mixed": ("return {'y': [1, 'a']}", 500, "the output 'y' cannot be sent: expected only numbers"),
    "relabelled": ("return {'y': Tensor('z', np.zeros(2), datatype='FP32')}", 500, "16 bytes are not FP32"),
    "empty": ("return {'y': None}", 500, "the output 'y' cannot be sent"),
    "twice": ("return inputs * 2", 500, "two outputs called 'x'"),
    "mislabelled": ("return [Tensor('y', np.zeros(3), [4])]", 500, "24 bytes are not FP64 of shape (4)"),
    "surrogate": ("return [Tensor('\\udc80', b'')]", 500, "surrogates not allowed"),
    "writes": ("np.asarray(inputs[0])[0] = 0", 500, "ValueError"),
}
BROKEN = {
    "syntax": ({"execute": "return ]"}, {}, "SyntaxError"),
    "imports": ({"members": "import not_installed"}, {}, "No module named 'not_installed'"),
    "initialize": ({"members": "def initialize(self, kwargs): 1 / 0"}, {}, "ZeroDivisionError"),
    "exits": ({"members": "os._exit(3)"}, {}, "ended with exit code 3 while it started"),
    "declaration": ({"members": "declared_inputs = ['x']"}, {}, "declared_inputs must look like"),
    "undeclared": ({}, {"dynamic_batching": {}}, "give the handler declared_inputs"),
    "arguments": ({"signature": "inputs, context"}, {}, "cannot be called (missing a required argument: 'context')"),
    "inputless": ({"signature": ""}, {}, "execute cannot be called (too many positional arguments)"),
    "nireq": ({}, {"nireq": 2}, "nireq does not apply to Python code that is not async"),
    "awaited": ({"members": "async def initialize(self, kwargs): [][1]"}, {}, "IndexError"),
    "streams": (
        {"execute": "yield inputs", "members": DECLARED, "keyword": "async def"},
        {"dynamic_batching": {}},
        "dynamic_batching cannot be used with a handler that yields",
    ),
    "device": ({}, {"target_device": "CPU"}, "target_device does not apply to Python code"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("handlers")


@pytest.fixture(scope="module")
def server(folder):
    cases = "\n".join(f"if parameters['case'] == {name!r}:\n    {body}" for name, (body, *_) in FAILURES.items())
    remember = "def initialize(self, kwargs): self.kwargs = kwargs"
    rows = "x = np.asarray(inputs[0])\nif (x < 0).any(): raise InvalidRequest('negative')\n"
    rows += "return [Tensor('y', np.float32(x * 0 + [len(x), parameters.get('tag', 0)]))]"
    with_parameters = {"signature": "inputs, parameters"}
    paths = {
        "echo": handler(folder / "echo/3/model.py", "print('printed by echo')\nreturn inputs").parents[1],
        "report": handler(folder / "report/json.py", REPORT, remember, **with_parameters),
        "transpose": handler(
            folder / "t/t.py", "return [Tensor(np.str_('y'), np.arange(6).reshape(2, 3).T), Tensor('b', b'ab')]"
        ),
        "failing": handler(folder / "f/f.py", cases, **with_parameters),
        "declared": handler(
            folder / "d/d.py", "return [Tensor('y', np.asarray(inputs[0])[:, : int(inputs[0][0, 1])])]", DECLARED
        ),
        "image": handler(folder / "i/i.py", "return inputs", 'declared_inputs = {"x": ("UINT8", [1, 2, 2, 3])}'),
        "batched": handler(folder / "b/b.py", rows, DECLARED, **with_parameters),
        "keeps": handler(
            folder / "k/k.py",
            "self.kept += inputs\nreturn [Tensor('y', np.array([t.max() for t in self.kept]))]",
            "kept = []",
        ),
    }
    config = {name: {"base_path": path} for name, path in paths.items()}
    config["batched"]["dynamic_batching"] = {"max_batch_size": 3, "max_queue_delay_microseconds": 50_000_000}
    for name, (parts, settings, _) in BROKEN.items():
        config[name] = {"base_path": handler(folder / name / "h.py", **{"execute": "return inputs"} | parts)} | settings
    (folder / "classless.py").write_text("x = 1")
    config["classless"] = {"base_path": "classless.py"}
    with Server("--config_path", write_config(folder / "config.json", config)) as running:
        yield running


def report(reply):
    return json.loads(reply.raw_output_contents[0][4:])


@pytest.mark.parametrize("datatype", DTYPES)
@pytest.mark.parametrize("count", [0, 6, 100_000])
def test_any_tensor_goes_there_and_back(server, datatype, count):
    values = np.arange(count) % 100
    x = (
        strings(*map(str, values))
        if datatype == "BYTES"
        else values.astype(DTYPES[datatype]).reshape(2, -1 if count else 0)
    )
    for call in BOTH_PROTOCOLS:
        answer = call(server, "echo", {"x": x, "scalar": np.array(1.5), "a": x})
        assert (list(answer), answer.version, answer["scalar"].shape) == (["a", "scalar", "x"], "3", ())
        assert_same_bits(answer["x"], x)


@pytest.mark.slow
def test_a_tensor_larger_than_a_containers_dev_shm(server):
    x = np.random.default_rng(0).integers(0, 255, 80 * 2**20, np.uint8)
    assert np.array_equal(grpc_raw(server, "echo", {"x": x})["x"], x)


def test_what_the_handler_sees(server, folder):
    inputs = {"z": np.ones((100, 100), np.int64), "m": np.uint8([1, 2, 3]), "a": np.ones((2, 3), "f")}
    parameters = {"flag": True, "count": 3, "rate": 0.5, "word": "żółć"}
    seen = report(server.stub.ModelInfer(grpc_request("report", inputs, parameters=parameters)))
    assert seen["parameters"] == parameters
    assert seen["same"] is True
    assert seen["kwargs"] == {
        "node_name": "report",
        "input_names": [],
        "output_names": [],
        "base_path": str(folder / "report"),
    }
    assert [(t["name"], t["shape"], t["size"], t["format"], t["strides"]) for t in seen["inputs"]] == [
        ("a", [2, 3], 24, "f", [12, 4]),
        ("m", [3], 3, "B", [1]),
        ("z", [100, 100], 80000, "q", [800, 8]),
    ]
    assert all(tensor["readonly"] and tensor["aligned"] for tensor in seen["inputs"])


@pytest.mark.parametrize(
    ("datatype", "shape", "raw"),
    [("BYTES", [5], b"hello"), ("BYTES", [5], struct.pack("<I", 5) + b"hello"), ("my_string_type", [3, 9], b"abcd")],
)
def test_raw_bytes_and_custom_datatypes_arrive_and_leave_as_sent(server, datatype, shape, raw):
    entry = {"name": "x", "datatype": datatype, "shape": shape}
    request = grpc_request("report", {}, raw_input_contents=[raw])
    request.inputs.add(**entry)
    (seen,) = report(server.stub.ModelInfer(request))["inputs"]
    assert (seen["datatype"], seen["shape"], seen["format"], seen["bytes"]) == (datatype, shape, "B", raw.hex())
    request.model_name = "echo"
    reply = server.stub.ModelInfer(request)
    assert (reply.outputs[0].datatype, reply.outputs[0].shape, reply.raw_output_contents) == (datatype, shape, [raw])
    document = {"inputs": [entry | {"parameters": {"binary_data_size": len(raw)}}]}
    assert post(server, "echo", document | {"parameters": {"binary_data_output": True}}, raw).content.endswith(raw)
    assert "binary data" in post(server, "echo", document, raw).json()["error"]


@pytest.mark.parametrize("call", [flat_json, grpc_typed])
def test_strings_arrive_with_their_length_prefixes(server, call):
    (seen,) = json.loads(call(server, "report", {"x": strings("ab", "")})["report"][0])["inputs"]
    assert seen["bytes"] == "02000000616200000000"


@pytest.mark.parametrize("call", EVERY_TRANSPORT)
def test_a_transposed_array_and_plain_bytes(server, call):
    answer = call(server, "transpose", X)
    assert_same_bits(answer["y"], np.int64([[0, 3], [1, 4], [2, 5]]))
    assert_same_bits(answer["b"], np.uint8([97, 98]))


def test_requested_outputs_need_no_declaration(server):
    assert list(grpc_raw(server, "transpose", X, ["y"])) == ["y"]
    assert "Expected: b, y; Actual: 'z'" in refusal(grpc_raw, server, "transpose", X, ["z"]).text


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
@pytest.mark.parametrize("case", FAILURES)
def test_failures_reach_the_client_and_cost_no_restart(server, call, case):
    refused = refusal(call, server, "failing", X, parameters={"case": case})
    assert refused.status == FAILURES[case][1], refused
    assert FAILURES[case][2] in refused.text
    assert "Traceback" not in refused.text
    assert (f"A request to 'failing' failed: {refused.text}" in server.log) == (
        case not in ("raises", "refuses", "writes")
    )
    assert server.runtime("failing")["properties"]["restarts"] == 0


def test_the_log_has_tracebacks_and_prints(server):
    refusal(grpc_raw, server, "failing", X, parameters={"case": "raises"})
    grpc_raw(server, "echo", X)
    assert "in execute\n    raise KeyError('żółć')" in server.log
    assert "in initialize\n    def initialize(self, kwargs): 1 / 0" in server.log
    assert "A request to 'failing' failed: Python code failed - «KeyError: 'żółć'»" in server.log
    assert "printed by echo" in server.log


def test_code_that_cannot_start_says_why(server):
    for name, (*_, reason) in BROKEN.items():
        assert server.failure(name)
        assert reason in next(line for line in server.log.splitlines() if f"Cannot load {name!r}" in line)
    assert "needs a class OvmsPythonModel" in server.failure("classless")


def test_declared_ports_give_metadata_and_checks_both_ways(server):
    metadata = server.get("/v2/models/declared")
    assert (metadata["platform"], metadata["inputs"]) == (
        "Python",
        [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}],
    )
    assert server.get("/v2/models/echo")["inputs"] == []
    assert grpc_raw(server, "declared", X)["y"].tolist() == [[1, 2]]
    assert refusal(grpc_raw, server, "declared", {"x": np.ones((1, 3), "f")}).status == 400
    refused = refusal(grpc_raw, server, "declared", {"x": np.ones((1, 2), "f")})
    assert refused.status == 500, refused.text
    assert "but declares FP32 (-1,2)" in refused.text


def test_a_declared_image_input_takes_encoded_files(server):
    file = cv2.imencode(".png", np.full((5, 5, 3), 7, np.uint8))[1].tobytes()
    assert_same_bits(grpc_raw(server, "image", {"x": strings(file)})["x"], np.full((1, 2, 2, 3), 7, np.uint8))


def test_batches_form_only_among_equal_parameters_and_a_refusal_spoils_no_other(server):
    def call(value, tag):
        try:
            return grpc_raw(server, "batched", {"x": np.float32([[value, 0]])}, parameters={"tag": tag})["y"].tolist()
        except Exception as error:
            return str(error)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, [1, 2, 3], [7] * 3)) == [[[3, 7]]] * 3
        assert list(pool.map(call, [1, -2, 3], [7] * 3)) == [[[1, 7]], "400 negative", [[1, 7]]]
        first = pool.submit(call, 1, 8)
        while not first.done():
            full = grpc_raw(server, "batched", {"x": np.ones((3, 2), "f")}, parameters={"tag": 9})
            assert full["y"].tolist() == [[3, 9]] * 3
        assert first.result() == [[1, 8]]


def test_shared_memory_that_a_handler_keeps_is_not_written_over(server):
    for count in range(1, 100):
        y = grpc_raw(server, "keeps", {"x": np.full(2**16, count, np.int32)})["y"]
        assert y.tolist() == list(range(1, count + 1))
    with open(f"/proc/{server.process.pid}/maps") as mappings:
        assert mappings.read().count("memfd:corkage") < 60


@pytest.mark.parametrize("members", ["", "declared_outputs = {'y': ('BYTES', [-1])}"], ids=["undeclared", "declared"])
@pytest.mark.parametrize("dtype", ["'U'", "'S'", "np.dtypes.StringDType()"])
def test_an_array_of_strings_is_a_tensor_of_strings(unpolled, tmp_path, dtype, members):
    path = handler(tmp_path / "h.py", f"return [Tensor('y', np.array(['NO', 'YES'], {dtype}))]", members)
    unpolled.serve(words={"base_path": path})
    for call in (flat_json, grpc_raw):
        assert call(unpolled.server, "words", {"x": np.zeros(1)})["y"].tolist() == [b"NO", b"YES"]


def test_a_dict_of_arrays_strings_and_lists(unpolled, tmp_path):
    values = """return {
    "array": np.int8([[1, 2]]), "word": "żółć", "words": [["a", ""]], "objects": np.array(["b"], object),
    "numbers": [1, 2], "number": 0.5, "flags": [True], "passed": inputs[0], "texts": inputs[0].texts(),
}"""
    declared = "declared_outputs = {'y': ('FP16', [-1]), 'label': ('BYTES', [-1, 1])}"
    unpolled.serve(
        free={"base_path": handler(tmp_path / "free/h.py", values)},
        typed={"base_path": handler(tmp_path / "typed/h.py", "return {'y': [1, 2], 'label': 'a'}", declared)},
    )
    answer = grpc_raw(unpolled.server, "free", {"x": strings("é")})
    assert {name: (array.dtype.name, array.tolist()) for name, array in answer.items()} == {
        "array": ("int8", [[1, 2]]),
        "word": ("object", ["żółć".encode()]),
        "words": ("object", [[b"a", b""]]),
        "objects": ("object", [b"b"]),
        "numbers": ("int64", [1, 2]),
        "number": ("float64", 0.5),
        "flags": ("bool", [True]),
        "passed": ("object", ["é".encode()]),
        "texts": ("object", ["é".encode()]),
    }
    refused = refusal(grpc_raw, unpolled.server, "free", {"x": strings(b"\xff")})
    assert (refused.status, "Expected: UTF-8 text in 'x'" in refused.text) == (400, True)
    answer = grpc_raw(unpolled.server, "typed", X)
    assert_same_bits(answer["y"], np.float16([1, 2]))
    assert answer["label"].tolist() == [[b"a"]]


def test_a_failure_that_only_the_server_sees_is_logged_too(unpolled, tmp_path):
    handler(tmp_path / "node.py", "return {'stray': [1]}")
    unpolled.serve(straying={"base_path": graph(tmp_path, "x", "y", python_node("node", "IN:x", "OUT:y"))})
    line = "A request to 'straying' failed: Python code failed - it gave 'stray'"
    assert refusal(grpc_raw, unpolled.server, "straying", X).status == 500
    assert unpolled.server.log.count(line) == 1
    with pytest.raises(grpc.RpcError):
        list(unpolled.server.stub.ModelStreamInfer(iter([grpc_request("straying", X)])))
    assert unpolled.server.log.count(line) == 2


def test_an_output_that_breaks_its_declaration_is_logged(unpolled, tmp_path):
    path = handler(tmp_path / "h.py", "return [Tensor('y', np.zeros(2))]", "declared_outputs = {'y': ('BYTES', [-1])}")
    unpolled.serve(untrue={"base_path": path})
    assert refusal(grpc_raw, unpolled.server, "untrue", {"x": np.zeros(1)}).status == 500
    assert "'untrue' failed: Python code failed - it gave <Tensor 'y' FP64 (2)>" in unpolled.server.log
