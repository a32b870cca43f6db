"""Whatever reads a model's files a second time gets those that were loaded, whatever has become of them."""

import json
import shutil

import numpy as np
import psutil
import pytest
from openvino import opset15 as ops

from harness import models, pipelines
from harness.calls import grpc_raw
from harness.configurable_server import ConfigurableServer
from harness.generative import content, tiny
from harness.handlers import converter, graph, handler, model_node, python_node
from harness.server import Server, run_corkage, wait_until
from harness.text_models import TextModel, assert_close, embed
from harness.traffic import amount

DROWSY = {"idle_unload_seconds": 0.05}
READS_AMOUNT = """def initialize(self, kwargs):
    from helper import FACTOR
    self.amount = FACTOR * int(Path(kwargs["base_path"], "data/amount.txt").read_text())"""
ADDS_AMOUNT = 'return [Tensor("y", np.asarray(inputs[0]) + self.amount)]'


def running_site(folder, *flags):
    flags = "--cache_dir", folder / "cache", "--metrics_enable", "--file_system_poll_wait_seconds=0.05", *flags
    return ConfigurableServer(folder, *flags)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    site = running_site(tmp_path_factory.mktemp("last_good"), "--max_loaded_models=1")
    with site.server:
        yield site


@pytest.fixture
def site(running):
    running.serve()
    return running


def copies(site, pattern):
    return list(site.config.parent.glob(f"cache/copies/**/{pattern}"))


def falls_asleep(server, *names):
    wait_until(lambda: not any(server.metric("corkage_model_loaded", name=name) for name in names), "sleep")


def adding_handler(path, value):
    (path.parent / "data").mkdir(parents=True)
    (path.parent / "data/amount.txt").write_text(str(value))
    (path.parent / "helper.py").write_text("FACTOR = 1")
    return handler(path, ADDS_AMOUNT, READS_AMOUNT)


def write_junk(folder):
    """As `cp` does, this writes into the files that are there."""
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_text("junk (")


def test_a_sleeping_model_outlasts_junk_and_the_loss_of_its_path_and_then_takes_good_files(site, tmp_path):
    server, folder = site.server, tmp_path / "m"
    models.adder(folder / "1/model.onnx", 1)
    path = models.adder(folder / "2/model.onnx", 2)
    site.serve(junked={"base_path": folder} | DROWSY)
    falls_asleep(server, "junked")
    path.write_text("junk")
    for _ in range(2):
        assert amount(server, "junked") == 2
        assert (server.states("junked"), "model.onnx" in server.failure("junked")) == ({2: "AVAILABLE"}, True)
        falls_asleep(server, "junked")
    folder.rename(tmp_path / "away")
    assert amount(server, "junked") == 2
    falls_asleep(server, "junked")
    models.adder(tmp_path / "away/2/model.onnx", 3)
    (tmp_path / "away").rename(folder)
    assert (amount(server, "junked"), server.failure("junked")) == (3, "")
    falls_asleep(server, "junked")
    path.write_text("junk")
    assert (amount(server, "junked"), len(copies(site, "model.onnx"))) == (3, 1)
    site.serve()
    assert copies(site, "model.onnx") == []


def test_a_model_that_made_room_outlasts_a_broken_successor_and_a_wrong_setting(site, tmp_path):
    server = site.server
    entries = {name: {"base_path": tmp_path / name, "load": "on_demand"} for name in ("a", "b", "never")}
    for value, name in enumerate(entries, 1):
        models.adder_with_weights_in(tmp_path / name / "1/model.onnx", "parts/w", value)
    site.serve(**entries)
    assert [amount(server, name) for name in "ab"] == [1, 2]
    write_junk((tmp_path / "a/1").rename(tmp_path / "a/2"))
    site.serve(**entries | {"b": entries["b"] | {"shape": {"nope": "(1,4)"}}})
    assert [amount(server, name) for name in "abab"] == [1, 2, 1, 2]
    assert (server.states("a"), "nope" in server.failure("b")) == ({1: "AVAILABLE", 2: "LOADING"}, True)
    assert (server.metric("corkage_model_loaded", name="a"), len(copies(site, "w"))) == (0, 2)
    models.adder(tmp_path / "a/2/model.onnx", 7)
    assert amount(server, "a") == 7
    wait_until(lambda: len(copies(site, "w")) == 1, "the retired version's copy to go")


@pytest.mark.parametrize("workers", [1, 2])
def test_every_kind_wakes_from_its_last_good_files(tmp_path, workers):
    folder, names = tmp_path / "models", ["ir", "code", "graph", "pipeline"]
    models.ir(folder / "ir/m.xml", lambda x: ops.add(x, np.float32([1])), [-1, 4])
    adding_handler(folder / "code/1/model.py", 2)
    adding_handler(folder / "graph/h.py", 3)
    nodes = model_node("n", "inner", "x:x", "y:sum"), python_node("h", "IN:passed", "OUT:y")
    nodes += (converter("OVTENSOR:sum", "OVMS_PY_TENSOR:passed", "passed"),)
    models.adder(graph(folder / "graph", "x", "y", *nodes) / "inner/1/model.onnx", 10)
    subconfig = {"model_config_list": [{"config": {"name": "inner", "base_path": "inner"}}]}
    (folder / "graph/subconfig.json").write_text(json.dumps(subconfig))
    step = pipelines.node("n", str(adding_handler(folder / "step/h.py", 4)), x="request.x")
    embedder = TextModel(folder / "text").with_modules()
    assert run_corkage("--configure", "--model_path", embedder.folder).returncode == 0
    entries = {name: {"base_path": folder / name} for name in ("ir", "code", "graph", "text")}
    lists = {"pipeline_config_list": [pipelines.pipeline("pipeline", step, y="n.y")]}

    def answers_as_at_first():
        falls_asleep(server, *names, "inner", "text")
        assert [amount(server, name) for name in names] == [1, 2, 13, 4]
        assert_close(embed(server, "text", ["wine"]), embedder.means(["wine"]))

    site = running_site(tmp_path, f"--workers={workers}", "--idle_unload_seconds=0.05")
    with site.server as server:
        site.serve(lists, **entries).raise_for_status()
        write_junk(folder)
        answers_as_at_first()
        shutil.rmtree(folder)
        answers_as_at_first()


def test_a_language_model_wakes_from_its_last_good_files_and_is_copied_once(site, tmp_path):
    server, folder = site.server, tiny("language", tmp_path / "m")
    site.serve(talker={"base_path": folder, "task": "text_generation"})
    expected = content(server, "talker", max_tokens=8)
    site.serve(talker={"base_path": folder, "task": "text_generation", "idle_unload_seconds": 600})
    assert len({path.stat().st_ino for path in copies(site, "openvino_model.bin")}) == 1
    site.serve(talker={"base_path": folder, "task": "text_generation"} | DROWSY)
    falls_asleep(server, "talker")
    write_junk(folder)
    assert content(server, "talker", max_tokens=8) == expected


def test_a_handler_wakes_with_its_last_good_data_and_loses_nothing_that_it_writes(site, tmp_path):
    server = site.server
    adding_handler(tmp_path / "model.py", 5)
    handler(tmp_path / "model.py", f"Path(__file__).with_name('note').write_text('x')\n{ADDS_AMOUNT}", READS_AMOUNT)
    site.serve(reader={"base_path": tmp_path / "model.py", "idle_unload_seconds": 0.05})
    falls_asleep(server, "reader")
    (tmp_path / "data/amount.txt").write_text("junk")
    assert amount(server, "reader") == 5
    wait_until((tmp_path / "note").exists, "what it wrote")
    site.serve(reader={"base_path": tmp_path / "model.py", "idle_unload_seconds": 600})
    assert amount(server, "reader") == 5
    (tmp_path / "data/amount.txt").write_text("6")
    wait_until(lambda: amount(server, "reader") == 6, "the mended data")


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_handler_that_runs_from_its_copy_goes_on_with_the_state_that_it_saves(site, tmp_path, calls_before):
    server, path, state = site.server, adding_handler(tmp_path / "model.py", 0), tmp_path / "data/amount.txt"
    saves = 'self.amount += 1\nPath(__file__).with_name("data").joinpath("amount.txt").write_text(str(self.amount))'
    site.serve(counter={"base_path": handler(path, f"{saves}\n{ADDS_AMOUNT}", READS_AMOUNT)} | DROWSY)
    for count in range(1, 4):
        falls_asleep(server, "counter")
        if count == calls_before + 1:
            path.write_text("junk (")
        assert amount(server, "counter") == count
        wait_until(lambda count=count: state.read_text() == str(count), "its state")


def test_a_handler_s_new_process_finds_modules_that_have_been_deleted(site, tmp_path):
    (tmp_path / "m/package").mkdir(parents=True)
    (tmp_path / "m/package/part.py").write_text("AMOUNT = 8")
    members = "def initialize(self, kwargs):\n    from package.part import AMOUNT\n    self.amount = AMOUNT"
    handler(tmp_path / "m/model.py", 'return {"y": np.float32([[self.amount, os.getpid()]])}', members)
    site.serve(orphan={"base_path": tmp_path / "m"})
    process = psutil.Process(int(grpc_raw(site.server, "orphan", {"x": np.zeros(1)})["y"][0, 1]))
    shutil.rmtree(tmp_path / "m")
    process.kill()
    wait_until(lambda: site.server.runtime("orphan")["properties"]["restarts"], "a new process")
    assert amount(site.server, "orphan") == 8


def test_a_shadow_s_new_process_runs_what_was_loaded(unpolled, tmp_path):
    server = unpolled.server
    for version in (1, 2):
        models.adder(tmp_path / f"{version}/model.onnx", 1)
    unpolled.serve(copied={"base_path": tmp_path, "routing": {"shadow": 2}})

    def compared():
        amount(server, "copied")
        return (shadow := server.runtime("copied")["shadow"])["same"] + shadow["different"]

    wait_until(compared)
    models.adder(tmp_path / "2/model.onnx", 9)
    for child in server.children_running("corkage.serving.shadow_host"):
        child.kill()
        wait_until(lambda child=child: not child.is_running())
    before = compared()
    wait_until(lambda: compared() > before + 1)
    assert server.runtime("copied")["shadow"]["different"] == 0


def test_the_copies_of_a_killed_server_are_removed_by_the_next(tmp_path):
    flags = "--model_name=m", "--model_path", models.adder(tmp_path / "m.onnx"), "--cache_dir", tmp_path / "cache"
    with Server(*flags, "--idle_unload_seconds=600") as killed:
        (left,) = tmp_path.glob("cache/copies/**/m.onnx")
        killed.process.kill()
    with Server(*flags, "--idle_unload_seconds=600"):
        assert (left.exists(), len(list(tmp_path.glob("cache/copies/**/m.onnx")))) == (False, 1)
    assert list(tmp_path.glob("cache/copies/**/m.onnx")) == []
