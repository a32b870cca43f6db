import asyncio
import inspect

import pytest

from corkage_client import AsyncClient, Client
from harness import models
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import ROOT, Server, write_config


class Awaited:
    """Lets one test drive either client."""

    def __init__(self, url, **options):
        self._runner, self._client = asyncio.Runner(), AsyncClient(url, **options)

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return self._items(result) if inspect.isasyncgen(result) else self._runner.run(result)

        return call

    def _items(self, generator):
        run = self._runner.get_loop().run_until_complete
        try:
            while (item := run(anext(generator, None))) is not None:
                yield item
        finally:
            run(generator.aclose())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


@pytest.fixture(params=["http", "grpc"])
def scheme(request):
    return request.param


@pytest.fixture(params=[Client, Awaited])
def kind(request):
    return request.param


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("client")


@pytest.fixture(scope="package")
def server(folder):
    paths = {
        name: models.identity(folder / f"{name}.onnx", name, [None])
        for name in ("UINT8", "UINT64", "BF16", "BOOL", "BYTES")
    }
    endless = "try:\n    while True: yield inputs\nfinally:\n    Path(__file__).with_name('closed').touch()"
    paths |= {
        "a/dd": models.adder(folder / "add.onnx"),
        "pair": models.sum_and_difference(folder / "pair.onnx"),
        "image": models.identity(folder / "image.onnx", "UINT8", [None, 2, 2, 3]),
        "changing": models.identity(folder / "changing.onnx", "FP32", [None]),
        "iris": ROOT / "examples/iris.onnx",
        "primes": ROOT / "examples/streaming",
        "echo": handler(folder / "echo/h.py", "return inputs"),
        "endless": handler(folder / "endless/h.py", endless),
        "failing": handler(folder / "failing/h.py", "yield inputs\nraise InvalidRequest('no more')"),
        "held": handler(
            folder / "held/h.py",
            "meet(parameters['name'], parameters['name'] + '-go')\n1 / 0",
            signature="inputs, parameters",
        ),
    }
    (folder / "broken.onnx").write_text("no model")
    config = {name: {"base_path": path} for name, path in paths.items()} | {"broken": {"base_path": "broken.onnx"}}
    config["held"]["max_queue_size"] = 1
    split = pipeline("split", node("a", "a/dd", x="request.x"), options={"demultiply_count": -1}, y="a.y")
    flags = ["--allow_model_control", "--max_request_bytes", 2**25, "--file_system_poll_wait_seconds", 0]
    with Server(
        "--config_path", write_config(folder / "config.json", config, pipeline_config_list=[split]), *flags
    ) as running:
        yield running


@pytest.fixture
def address(server, scheme):
    return server.rest_address if scheme == "http" else server.grpc_address


@pytest.fixture
def client(kind, scheme, address):
    with kind(f"{scheme}://{address}") as connected:
        yield connected
