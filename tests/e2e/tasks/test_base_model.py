"""An export on the hub that does not say how to pool gets that from the model which it names as its base."""

import json

import numpy as np
import pytest

from harness.mock_hub import MockHub
from harness.server import Server, free_ports, run_corkage, wait_until, write_config
from harness.stand_ins import answering
from harness.text_models import TextModel, assert_close, embed, sentence, write_json

TEXTS = [sentence(length) for length in (2, 11, 5)]


class HubWithCards(MockHub):
    def __init__(self, root):
        super().__init__(root)
        self.cards, self.broken = {}, set()

    def _listing(self, repository):
        status, headers, body = super()._listing(repository)
        listing = json.dumps(json.loads(body) | {"cardData": self.cards.get(repository)}).encode()
        return (400 if repository in self.broken else status), headers, listing

    def export(self, name, card=None, **config):
        folder = TextModel(self.root / name, file="onnx/model.onnx").folder
        write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | config)
        self.cards[name] = card
        return folder


@pytest.fixture
def hub(tmp_path):
    with answering(running := HubWithCards(tmp_path / "hub")) as running.url:
        yield running


@pytest.fixture
def expected(hub):
    """Its pooling, normalisation, length and prompt each differ from any default."""
    keys = {"prompts": {"q": "query : "}, "default_prompt_name": "q"}
    base = TextModel(hub.root / "org/base").with_modules({"pooling_mode": "max"}, after=(), max_seq_length=9, **keys)
    return np.array([base.run(f"query : {text}", limit=9).max(axis=0) for text in TEXTS])


def without_hub(hub):
    return hub.environment | {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}


def test_a_pull_keeps_the_base_model_s_files(hub, expected, tmp_path):
    hub.export("org/export", {"base_model": "org/base"})
    flags = "--source_model", "org/export", "--model_repository_path", tmp_path / "models", "--truncate"
    pulled = run_corkage("--pull", *flags, env=hub.environment)
    assert "the settings of its base model org/base" in pulled.stderr
    assert hub.downloads.count("tokenizer.json") == 1
    with Server(*flags, env=without_hub(hub)) as server:
        assert_close(embed(server, "org/export", TEXTS), expected)


def test_straight_from_the_hub_and_again_without_it(hub, expected, tmp_path):
    hub.export("org/card", {"base_model": ["org/base"]}, _name_or_path="org/card")
    hub.export("org/config", _name_or_path="org/base")
    hub.export("org/silent")
    hub.export("org/local", _name_or_path="output/checkpoint")
    hub.export("org/tuned", {"base_model": "org/base", "base_model_relation": "finetune"})
    hub.export("org/merged", {"base_model": ["org/base", "org/card"]})
    hub.export("org/wider", {"base_model": "org/base"}, hidden_size=16)
    (hub.export("org/trained", {"base_model": "org/base"}) / "model.safetensors").touch()
    hub.export("org/unlucky", {"base_model": "org/down"})
    hub.broken.add("org/down")
    found, asked = ["card", "config"], ["silent", "local", "tuned", "merged", "wider", "trained"]
    entries = {name: {"base_path": f"hf://org/{name}", "truncate": True} for name in (*found, *asked, "unlucky")}
    entries["told"] = entries["unlucky"] | {"pooling": "MEAN", "normalize": True, "max_length": 32}
    config = tmp_path / "config.json"
    flags = "--config_path", write_config(config, entries), "--cache_dir", tmp_path / "cache"
    with Server(*flags, env=hub.environment) as server:
        for name in found:
            assert_close(embed(server, name, TEXTS), expected)
        assert [name for name in asked if "Set pooling to" not in server.failure(name)] == []
        assert "set pooling, normalize and max_length" in server.failure("unlucky")
        assert_close(embed(server, "told", TEXTS), TextModel(tmp_path / "twin").means(TEXTS))
    write_config(config, {"card": entries["card"]})
    with Server(*flags, env=without_hub(hub)) as server:
        assert_close(embed(server, "card", TEXTS), expected)


def test_a_folder_on_disk_never_asks_the_hub_and_an_overwrite_completes_it(hub, expected, tmp_path):
    """So it is with a folder that 0.2.0 pulled."""
    hub.export("org/export", _name_or_path="org/base")
    folder = TextModel(tmp_path / "models/org/export", file="onnx/model.onnx").folder
    write_json(folder / "config.json", {"architectures": ["BertModel"], "_name_or_path": "org/base"})
    config = write_config(tmp_path / "config.json", {"m": {"base_path": folder}})
    with Server("--config_path", config, env=hub.environment, wait=False) as server:
        wait_until(lambda: "--overwrite_models" in server.log, "the advice")
    assert not hub.authorizations
    flags = "--source_model", "org/export", "--model_repository_path", tmp_path / "models", "--truncate"
    with Server(*flags, "--overwrite_models", env=hub.environment) as server:
        assert_close(embed(server, "org/export", TEXTS), expected)
