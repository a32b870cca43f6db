from types import SimpleNamespace

import pytest

from harness import models, pipelines
from harness.server import Server, write_config
from harness.text_models import TextModel


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """One server with a task of each kind. The embedding model is ONNX, and the cross-encoder is IR."""
    folder = tmp_path_factory.mktemp("tasks")
    prompts = {"prompts": {"query": "query : ", "document": ""}}
    embedder = TextModel(folder / "embedder").with_modules(max_seq_length=24, **prompts)
    reranker = TextModel(folder / "reranker", ranks=True, file="openvino_model.xml")
    entries = {
        "org/embedder": {"base_path": "embedder", "task": "embeddings"},
        "reranker": {"base_path": "reranker", "task": "rerank", "max_allowed_chunks": 40},
        "adder": {"base_path": models.adder(folder / "adder.onnx", shape=(None, 8))},
    }
    nodes = (
        pipelines.node("e", "org/embedder", "embeddings", text="request.x"),
        pipelines.node("a", "adder", x="e.embeddings"),
    )
    chain = pipelines.pipeline("chain", *nodes, y="a.y")
    config = write_config(folder / "config.json", entries, pipeline_config_list=[chain])
    with Server("--config_path", config, "--metrics_enable") as server:
        yield SimpleNamespace(server=server, embedder=embedder, reranker=reranker, url=f"http://{server.rest_address}")
