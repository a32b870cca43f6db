"""Alike requests that arrive together get exactly what each would get alone."""

import asyncio
import json
import random
import re
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from tritonclient.grpc.service_pb2 import ModelInferResponse

import corkage
from corkage.api import group
from corkage.api.tfs import messages
from corkage.scheduling import inline_policy
from corkage_client import Client
from harness import models
from harness.bursts import Post, burst, post_json, reply_on, send_together
from harness.calls import HEADER_LENGTH, grpc_request, head, infer_path
from harness.handlers import graph, handler, model_node
from harness.pipelines import node, pipeline
from harness.replicas import INFER
from harness.server import Server, wait_until, write_config

BATCHES = {"dynamic_batching": {"max_batch_size": 16}}
PREDICT = "/tensorflow.serving.PredictionService/Predict"
DECLARED = "declared_inputs = {'x': ('FP32', [-1, 4])}"
TAGS = 'tag_to_input_tensor_names { key: "X" value: "x" } tag_to_output_tensor_names { key: "Y" value: "y" }'
PICKY = """
x = np.asarray(inputs[0])
if (x == 50).any():
    meet('held', 'go')
if (x == 9).any():
    raise InvalidRequest('no nines')
return [Tensor('y', x + 1)]
"""
HANGS = """
x = np.asarray(inputs[0])
if (x == 60).any():
    Path(__file__).with_name('hung').touch()
    await asyncio.Event().wait()
return [Tensor('y', x + 1)]
"""
MODELS = ["batched", "alone", "openvino", "pipeline", "pipeline-alone", "graph", "handler", "words"]


def look_up(path):
    """Each value picks a number from a table of nine, so a 9 fails within the engine. `best` has one axis."""
    nodes = [
        ("Cast", "x", "places", {"to": models.onnx_type("INT64")}),
        ("Gather", "table places", "y"),
        ("ReduceMax", "y axes", "best", {"keepdims": 0}),
    ]
    outputs = {"y": ("FP32", [None, 4]), "best": ("FP32", [None])}
    constants = {"table": np.float32([0.1, 1, 2.5, 3, 4, 5, 6, 7, np.nan]), "axes": np.int64([1])}
    return models.save_onnx(path, nodes, {"x": ("FP32", [None, 4])}, outputs, constants)


def write_models(folder):
    table, adder = {"base_path": look_up(folder / "table.onnx"), "verify": "off"}, models.adder(folder / "add.onnx")
    words = "return [Tensor.from_elements('y', [str(row) for row in np.asarray(inputs[0])])]"
    for version in (1, 2):
        models.adder(folder / f"two/{version}/m.onnx", version)
    config = {
        "batched": table | BATCHES,
        "alone": table,
        "openvino": {"base_path": adder, "backend": "openvino"} | BATCHES,
        "graph": {"base_path": graph(folder / "graph", "x", "y", model_node("a", "batched", "X:x", "Y:y", TAGS))},
        "handler": {"base_path": handler(folder / "picky/h.py", PICKY, DECLARED)} | BATCHES,
        "narrow": {"base_path": handler(folder / "narrow/h.py", PICKY, DECLARED), "max_queue_size": 3} | BATCHES,
        "hangs": {"base_path": handler(folder / "hangs/h.py", HANGS, DECLARED, keyword="async def")} | BATCHES,
        "words": {"base_path": handler(folder / "words/h.py", words, DECLARED)} | BATCHES,
        "pair": {"base_path": models.sum_and_difference(folder / "pair.onnx")},
        "canary": {"base_path": folder / "two", "routing": {"weights": {"1": 1, "2": 1}}} | BATCHES,
    }
    pipelines = [
        pipeline(name, node("a", "openvino", x="request.x"), node("b", last, x="a.y"), y="b.y")
        for name, last in [("pipeline", "batched"), ("pipeline-alone", "alone")]
    ]
    return write_config(folder / "config.json", config, pipeline_config_list=pipelines)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    with Server("--config_path", write_models(folder), "--metrics_enable", "--workers=1") as running:
        running.folder = folder
        yield running


def kserve(model, rows, number=0, suffix="", **more):
    entry = {"name": "x", "datatype": "FP32", "shape": [len(rows), 4], "data": [v for row in rows for v in row]}
    return post_json(
        infer_path(model) + suffix, {"inputs": [entry], **({"id": f"%{number}é"} if number % 3 else {}), **more}
    )


def raw(rows):
    return np.float32([value if type(value) is int else 0 for row in rows for value in row]).tobytes()


def binary(model, rows, number):
    entry = {"name": "x", "datatype": "FP32", "shape": [len(rows), 4]}
    text = json.dumps({"inputs": [entry], "id": str(number % 10), "parameters": {"binary_data_output": True}}).encode()
    return Post(infer_path(model), text + raw(rows), ((HEADER_LENGTH, len(text)),))


def message(model, rows, number, *, typed):
    request = grpc_request(model, {"x": np.zeros((len(rows), 4), "f")}, typed=typed, id="é" * (number % 3))
    if typed:
        request.inputs[0].contents.fp32_contents[:] = np.frombuffer(raw(rows), "f")
    else:
        request.raw_input_contents[0] = raw(rows)
    return Post(INFER, request.SerializeToString())


def predict(model, rows, _):
    request = messages.PredictRequest()
    request.model_spec.name, tensor = model, request.inputs["x"]
    tensor.dtype, tensor.tensor_content = messages.DataType.Value("DT_FLOAT"), raw(rows)
    for size in (len(rows), 4):
        tensor.tensor_shape.dim.add(size=size)
    return Post(PREDICT, request.SerializeToString())


FORMS = {
    "kserve": kserve,
    "chosen output": lambda *request: kserve(*request, outputs=[{"name": "y"}]),
    "triton classes": lambda *request: kserve(*request, outputs=[{"name": "y", "parameters": {"classification": 2}}]),
    "events": lambda *request: kserve(*request, suffix="_stream"),
    "top_k": lambda *request: kserve(*request, suffix="?top_k=2&softmax"),
    "binary": binary,
    "by name": lambda model, rows, _: post_json(infer_path(model), {"x": rows}),
    "bare": lambda model, rows, _: post_json(infer_path(model), rows),
    "records": lambda model, rows, _: post_json(infer_path(model), [{"x": row} for row in rows]),
    "instances": lambda model, rows, _: post_json(
        f"/v1/models/{model}:predict", {"instances": [{"x": r} for r in rows]}
    ),
    "columns": lambda model, rows, _: post_json(f"/v1/models/{model}:predict", {"inputs": rows}),
    "grpc": lambda *request: message(*request, typed=False),
    "grpc, typed": lambda *request: message(*request, typed=True),
    "grpc, predict": predict,
}


def answers(server, posts):
    """What each request gets, apart from the time in a graph's reply."""
    if posts[0].path not in (INFER, PREDICT):
        return [(status, re.sub(rb'TIMESTAMP":\d+', b"", body)) for status, body in burst(server, posts)]
    with server.suspended():
        calls = [server.channel.unary_unary(path).future(body, timeout=60) for path, body, _ in posts]
    return [
        (call.code(), call.details()) if call.exception() else (200, in_order(path, call.result()))
        for call, (path, *_) in zip(calls, posts, strict=True)
    ]


def in_order(path, reply):
    if path == PREDICT:
        return messages.PredictResponse.FromString(reply)
    response = ModelInferResponse.FromString(reply)
    response.ClearField("parameters")
    return response


def spoil(members, fault, chance):
    one, other = (chance.choice(rows) for rows in chance.sample(members, 2))
    if fault == "one has a value of the other's":
        other.append(one.pop())
    elif fault:
        one[chance.randrange(4)] = {"the engine fails": 9, "the answer has NaN": 8, "true": True, "null": None}[fault]


@pytest.mark.parametrize("form", FORMS)
def test_each_member_gets_what_it_would_get_alone(server, form):
    chance, statuses = random.Random(form), []
    faults = [
        "",
        "",
        "",
        "the engine fails",
        "the engine fails",
        "the answer has NaN",
        "one has a value of the other's",
    ]
    for model, fault in zip(MODELS * 2, chance.sample([*faults, *faults, "true", "null"], 16), strict=True):
        count = chance.choice([1, 1, 3])
        members = [[[chance.randrange(7) for _ in range(4)] for _ in range(count)] for _ in range(7)]
        spoil(members, fault, chance)
        posts = [FORMS[form](model, rows, number) for number, rows in enumerate(members)]
        alone = [alone_answer(server, post) for post in posts]
        assert answers(server, posts) == alone, (model, fault)
        statuses += [status == 200 for status, _ in alone]
    assert 0.5 < np.mean(statuses) < 1
    wait_until(lambda: server.metric("corkage_bytes_in_flight") == server.metric("ovms_current_requests") == 0)


def alone_answer(server, post):
    if post.path in (INFER, PREDICT):
        return answers(SimpleNamespace(channel=server.channel, suspended=nullcontext), [post])[0]
    response = server.http.post(
        post.path, content=post.body, headers={name: str(value) for name, value in post.headers}
    )
    return response.status_code, re.sub(rb'TIMESTAMP":\d+', b"", response.content)


def odd_tensors(name, number):
    return {
        "id": str(number),
        "inputs": [{"b64": 0, "name": name, "datatype": "FP32", "shape": [1, 4], "data": [1] * 4}],
    }


@pytest.mark.parametrize(
    "bodies",
    [
        [json.dumps(odd_tensors(name, number)).encode() for number, name in enumerate(["x", "other", "x"])],
        [json.dumps([{"x": [1] * 4, "unused": {"b64": text}}]).encode() for text in ("AAAA", "!!", "AAAA")],
        # They fill more than one turn, and one of these depths is just what the interpreter's stack holds.
        [b'{"x":' * depth + b"1" + b"}" * depth for depth in range(930, 1000) for _ in range(2)],
    ],
    ids=["a stray key", "an unused column", "deep nesting"],
)
def test_odd_requests_that_look_alike(server, bodies):
    posts = [Post(infer_path("batched"), body) for body in bodies]
    assert burst(server, posts) == [alone_answer(server, post) for post in posts]


def test_inputs_in_any_order_and_form_stay_with_their_names(server):
    def request(number):
        a, b = np.full((1, 2), number, "f"), np.full((1, 2), 100 * number, "f")
        text = json.dumps({"inputs": [head("b", b), head("a", a) | {"data": a.tolist()}]}).encode()
        return Post(infer_path("pair"), text + b.tobytes(), ((HEADER_LENGTH, len(text)),))

    # Only once the model has proved quick do its requests stay together.
    for _ in range(2):
        for number, (_, body) in enumerate(burst(server, list(map(request, range(6))))):
            assert [output["data"][0] for output in json.loads(body)["outputs"]] == [-99 * number, 101 * number]


def test_each_member_is_counted_and_draws_its_own_version(server):
    def counted(name):
        stats = server.get(f"/v2/models/{name}/stats")["model_stats"]
        kinds = ("success", "fail", "queue")
        return np.sum(
            [[each["inference_count"], *(each["inference_stats"][k]["count"] for k in kinds)] for each in stats], 0
        )

    for name in ("batched", "alone", "handler"):
        before = counted(name)
        burst(server, [kserve(name, [[value] * 4]) for value in (1, 2, 9, 3, 4)])
        assert (counted(name) - before).tolist() == [5, 4, 1, 5], name
    replies = [json.loads(body) for _, body in burst(server, [kserve("canary", [[0] * 4])] * 40)]
    assert {(each["model_version"], each["outputs"][0]["data"][0]) for each in replies} == {("1", 1), ("2", 2)}


@contextmanager
def held(server, name, folder):
    """The model's one slot is busy meanwhile."""
    for file in ("held", "go"):
        (server.folder / folder / file).unlink(missing_ok=True)
    (holder,) = send_together(server, [kserve(name, [[50] * 4])])
    wait_until((server.folder / folder / "held").exists)
    try:
        yield lambda depth: wait_until(lambda: server.metric("corkage_queue_depth", name=name) == depth)
    finally:
        (server.folder / folder / "go").touch()
    assert reply_on(holder)[0] == 200


def first_values(connections):
    return [json.loads(reply_on(each)[1])["outputs"][0]["data"][0] for each in connections]


def test_a_queue_takes_as_many_of_a_group_as_it_has_room_for(server):
    with held(server, "narrow", "narrow") as wait_for_depth:
        connections = send_together(server, [kserve("narrow", [[1] * 4])] * 5)
        wait_for_depth(3)
    assert sorted(reply_on(each)[0] for each in connections) == [200, 200, 200, 503, 503]


def test_a_member_that_leaves_disturbs_nobody_and_a_group_that_leaves_is_dropped(server):
    with held(server, "handler", "picky") as wait_for_depth:
        gone = send_together(server, [kserve("handler", [[1] * 4])] * 3)
        leaving, *staying = send_together(server, [kserve("handler", [[value] * 4]) for value in range(4)])
        wait_for_depth(7)
        for connection in (leaving, *gone):
            connection.close()
        wait_until(lambda: server.metric("corkage_queue_depth", name="handler") <= 4)
    assert first_values(staying) == [2, 3, 4]


def test_the_others_are_answered_once_the_member_that_hangs_their_batch_has_left(server):
    first, hanging, last = send_together(server, [kserve("hangs", [[value] * 4]) for value in (1, 60, 2)])
    wait_until((server.folder / "hangs/hung").exists)
    hanging.close()
    assert first_values([first, last]) == [2, 3]


def test_every_form_really_travels_as_one_group(tmp_path, monkeypatch):
    """Otherwise the tests above would pass even if each request went alone."""
    sizes, loops, run = [], set(), group.Group.run

    async def noting_its_size(self, *task):
        loops.add(asyncio.get_running_loop())
        sizes.append(len(self._members))
        await run(self, *task)

    @contextmanager
    def suspended():
        """The event loop stands still."""
        stopped, release = threading.Event(), threading.Event()
        next(iter(loops)).call_soon_threadsafe(lambda: (stopped.set(), release.wait(60)))
        stopped.wait(60)
        yield
        release.set()

    def travels_as_one(form, model):
        sizes.clear()
        assert [status for status, _ in answers(own, [FORMS[form](model, [[n] * 4], n) for n in range(4)])] == [200] * 4
        return sizes == [4]

    monkeypatch.setattr(group.Group, "run", noting_its_size)
    # A model without batches takes groups only while its runs are quick, which a busy machine must not decide.
    monkeypatch.setattr(inline_policy, "_QUICK_SECONDS", 1e-3)
    monkeypatch.setattr(inline_policy, "_SLOW_SECONDS", 600)
    with (
        corkage.Server(config_path=write_models(tmp_path)) as running,
        grpc.insecure_channel(running.grpc_url[7:]) as channel,
    ):
        Client(running.url).infer("batched", np.zeros((1, 4), "f"))
        own = SimpleNamespace(rest_address=running.url[7:], channel=channel, suspended=suspended)
        cases = [(form, "batched") for form in FORMS if form != "triton classes"]
        for case in [*cases, *(("kserve", model) for model in MODELS if model != "words")]:
            # A graph and a model without batches have to be called once first, and gRPC's thread may lag behind.
            wait_until(partial(travels_as_one, *case), f"a group of {case}", 20)
