"""Models that are loaded when they are called, and freed when they are idle or in the way."""

import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import models, pipelines
from harness.calls import BOTH_PROTOCOLS, EVERY_TRANSPORT, grpc_raw, grpc_request, refusal, rest_binary
from harness.configurable_server import ConfigurableServer
from harness.handlers import handler
from harness.server import Server, run_corkage, wait_until, write_config
from harness.text_models import TextModel, assert_close, embed
from harness.traffic import ZEROS, amount

ADDS_ONE = 'return [Tensor("y", np.asarray(inputs[0]) + 1)]'


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    flags = ("--load=on_demand", "--max_loaded_models=2", "--metrics_enable", "--file_system_poll_wait_seconds=0.05")
    site = ConfigurableServer(tmp_path_factory.mktemp("on_demand"), *flags)
    with site.server:
        yield site


@pytest.fixture
def site(running):
    running.serve()
    return running


def adders(folder, *names, **settings):
    """The first adds 1, the second 2, and so on."""
    paths = {name: models.adder(folder / name / "1/model.onnx", index + 1) for index, name in enumerate(names)}
    return {name: {"base_path": path.parents[1], **settings} for name, path in paths.items()}


def in_memory(server):
    return {labels["name"] for name, labels, value in server.series() if name == "corkage_model_loaded" and value}


def loads(server, name):
    return server.metric("corkage_loads_total", name=name)


def test_it_is_listed_and_ready_and_loads_when_it_is_called(site, tmp_path):
    server, names = site.server, [call.__name__ for call in EVERY_TRANSPORT]
    site.serve(**adders(tmp_path, *names))
    for name in names:
        assert (server.states(name), server.runtime(name)["loaded"]) == ({1: "AVAILABLE"}, False)
        assert server.http.get(f"/v2/models/{name}/ready").status_code == 200
    assert in_memory(server) == set()
    for index, (name, call) in enumerate(zip(names, EVERY_TRANSPORT, strict=True)):
        assert call(server, name, ZEROS)["y"][0, 0] == index + 1
        assert in_memory(server) == set(names[max(0, index - 1) : index + 1])
        assert server.metric("corkage_load_wait_time_us_count", name=name) == 1
    assert server.metric("corkage_evictions_total", name=names[0], reason="limit") == 1


def test_the_least_recently_used_goes_and_metadata_needs_no_second_load(site, tmp_path):
    server = site.server
    site.serve(**adders(tmp_path, "a", "b", "c"), **adders(tmp_path, "always", load="at_start"))
    metadata = server.get("/v2/models/b")
    assert metadata["inputs"][0]["name"] == "x"
    for name in "abac":
        amount(server, name)
    assert in_memory(server) == {"a", "c", "always"}
    assert server.get("/v2/models/b") == metadata
    assert server.get("/v2/models/b/config")["input"][0]["name"] == server.runtime("b")["inputs"][0]["name"] == "x"
    assert (in_memory(server), loads(server, "b")) == ({"a", "c", "always"}, 1)


def test_callers_share_one_load_and_wait_within_their_deadlines(site, tmp_path):
    server = site.server
    handler(tmp_path / "1/model.py", ADDS_ONE, 'def initialize(self, kwargs):\n    meet("loading", "go")')
    outer = pipelines.pipeline("outer", pipelines.node("n", "slow", x="request.x"), y="n.y")
    site.serve({"pipeline_config_list": [outer]}, slow={"base_path": tmp_path}, **adders(tmp_path, "quick"))
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(BOTH_PROTOCOLS[index % 2], server, "slow", ZEROS) for index in range(8)]
        wait_until((tmp_path / "1/loading").exists)
        for call in BOTH_PROTOCOLS:
            assert "for 'slow' to load" in refusal(call, server, "slow", ZEROS, parameters={"timeout": 1000}).text
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            server.stub.ModelInfer(grpc_request("slow", ZEROS), timeout=0.05)
        assert amount(server, "quick") == 1
        (tmp_path / "1/go").touch()
        assert [each.result()["y"][0, 0] for each in waiting] == [1] * 8
    assert (loads(server, "slow"), amount(server, "outer")) == (1, 1)

    (tmp_path / "1/go").unlink()
    amount(server, "quick")
    assert "for 'slow' to load" in refusal(grpc_raw, server, "outer", ZEROS, parameters={"timeout": 1000}).text
    (tmp_path / "1/go").touch()
    assert amount(server, "outer") == 1


def test_a_failed_load_answers_with_its_reason_until_the_files_are_mended(site, tmp_path):
    server = site.server
    handler(tmp_path / "1/model.py", ADDS_ONE, 'def initialize(self, kwargs):\n    raise OSError("no vocabulary")')
    site.serve(broken={"base_path": tmp_path})
    for call in BOTH_PROTOCOLS:
        assert "OSError" in refusal(call, server, "broken", ZEROS).text
    assert "OSError" in server.failure("broken")
    handler(tmp_path / "1/model.py", ADDS_ONE)
    wait_until(lambda: server.http.get("/v2/models/broken/ready").is_success, "the mended model")
    assert (amount(server, "broken"), server.failure("broken")) == (1, "")


def test_a_model_with_a_request_running_is_never_freed(site, tmp_path):
    server = site.server
    handler(tmp_path / "1/model.py", f'meet("running", "go")\n{ADDS_ONE}')
    site.serve(busy={"base_path": tmp_path, "idle_unload_seconds": 0.05}, **adders(tmp_path, "p", "q", "r"))
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(amount, server, "busy")
        wait_until((tmp_path / "1/running").exists)
        for name in "pqrpqr":
            amount(server, name)
            assert in_memory(server) == {"busy", name}
        (tmp_path / "1/go").touch()
        assert answer.result() == 1
    wait_until(lambda: in_memory(server) == {"r"}, "the idle model to be freed")
    assert (server.metric("corkage_evictions_total", name="busy", reason="idle"), loads(server, "busy")) == (1, 1)
    assert amount(server, "busy") == 1


def test_a_sleeping_model_follows_its_files_and_its_routing(site, tmp_path):
    server, entries = site.server, adders(tmp_path, "moving", idle_unload_seconds=0.05)
    site.serve(**entries)
    assert amount(server, "moving") == 1
    wait_until(lambda: not in_memory(server))
    models.adder(tmp_path / "new/model.onnx", 7).parent.rename(tmp_path / "moving/2")
    wait_until(lambda: server.states("moving") == {1: "END", 2: "AVAILABLE"})
    site.serve(moving=entries["moving"] | {"version_labels": {"old": 1}})
    assert loads(server, "moving") == 1
    assert (amount(server, "moving"), amount(server, "moving", version="old")) == (7, 1)


def test_a_shadow_that_hangs_as_it_loads_delays_no_caller(site, tmp_path):
    handler(tmp_path / "1/model.py", ADDS_ONE)
    handler(tmp_path / "2/model.py", ADDS_ONE, 'def initialize(self, kwargs):\n    meet("loading", "go")')
    site.serve(held={"base_path": tmp_path, "routing": {"shadow": 2}})
    assert grpc_raw(site.server, "held", ZEROS).version == "1"
    (tmp_path / "2/go").touch()
    assert grpc_raw(site.server, "held", ZEROS, version=2).version == "2"


def test_a_shadows_counts_last_while_it_sleeps(site, tmp_path):
    server, entries = site.server, adders(tmp_path, "copied", "s", "t")
    models.adder(tmp_path / "copied/2/model.onnx")
    site.serve(**entries | {"copied": entries["copied"] | {"routing": {"shadow": 2}}})
    wait_until(lambda: amount(server, "copied") and server.runtime("copied")["shadow"]["same"])
    for name in ("s", "t"):
        amount(server, name)
    before = server.runtime("copied")["shadow"]
    assert amount(server, "copied", version=2) == 1
    assert (loads(server, "copied"), server.runtime("copied")["shadow"]) == (4, before)


def test_routing_to_a_version_that_turns_out_to_be_broken_gives_way_to_the_old_routing(site, tmp_path):
    server, entry = site.server, adders(tmp_path, "routed")["routed"]
    site.serve(routed=entry | {"routing": {"weights": {"1": 1}}, "version_labels": {"stable": 1}})
    (tmp_path / "routed/2").mkdir()
    (tmp_path / "routed/2/model.onnx").write_text("not a model")
    site.serve(routed=entry | {"routing": {"weights": {"2": 1}}, "version_labels": {"stable": 2}})
    assert (amount(server, "routed"), amount(server, "routed", version="stable")) == (1, 1)
    # Callers are answered as soon as a version is in memory, and the routing is judged only after that.
    wait_until(lambda: "names version 2, which failed to load; the earlier" in server.failure("routed"))


def test_a_model_that_could_not_be_loaded_again_is_the_last_to_go(site, tmp_path):
    server, entries = site.server, adders(tmp_path, "edited", "u", "v")
    site.serve(**entries)
    amount(server, "edited")
    mistake = {"shape": {"nope": "(1,4)"}, "idle_unload_seconds": 0.01}
    assert site.serve(**entries | {"edited": entries["edited"] | mistake}).status_code == 412
    assert [amount(server, name) for name in ("u", "v", "u", "edited")] == [2, 3, 2, 1]


def test_without_polling_a_call_deploys_nothing_and_at_start_loads_at_once(unpolled, tmp_path):
    server, entry = unpolled.server, adders(tmp_path, "m", idle_unload_seconds=600)["m"]
    unpolled.serve(m=entry | {"load": "on_demand"}, other=entry | {"load": "on_demand"})
    models.adder(tmp_path / "m/2/model.onnx", 2)
    assert (amount(server, "m"), in_memory(server)) == (1, {"m"})
    unpolled.serve(m=entry, other=entry)
    assert (amount(server, "m"), in_memory(server)) == (2, {"m", "other"})


def test_a_graph_may_need_more_models_than_the_limit_and_a_task_wakes_too(site, tmp_path):
    server, names = site.server, ["g1", "g2", "g3"]
    sources = ["request.x", "g1.y", "g2.y"]
    nodes = [pipelines.node(name, name, x=source) for name, source in zip(names, sources, strict=True)]
    embedder = TextModel(tmp_path / "e").with_modules()
    task = {"base_path": embedder.folder, "task": "embeddings"}
    site.serve(
        {"pipeline_config_list": [pipelines.pipeline("sum", *nodes, y="g3.y")]}, e=task, **adders(tmp_path, *names)
    )
    assert in_memory(server) == set()
    assert "e" in [model["id"] for model in server.get("/v1/models")["data"]]
    for _ in range(2):
        assert amount(server, "sum") == 6
        assert_close(embed(server, "e", ["wine"]), embedder.means(["wine"]))
        assert len(in_memory(server)) <= 2
    assert server.get("/v2/models/sum")["inputs"][0]["datatype"] == "FP32"


@pytest.mark.parametrize("workers", [1, 2])
def test_many_clients_share_more_models_than_fit_alone_and_with_workers(tmp_path, workers):
    names = list(adders(tmp_path, *(f"m{index}" for index in range(8))))
    flags = ("--load", "on_demand", "--max_loaded_models", 3, "--workers", workers, "--metrics_enable")

    def client(seed):
        for index in random.Random(seed).choices(range(8), [8, 4, 2, 1, 1, 1, 1, 1], k=25):
            assert (rest_binary, grpc_raw)[seed % 2](server, names[index], ZEROS)["y"][0, 0] == index + 1

    with Server("--model_repository_path", tmp_path, *flags) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))
        assert len(in_memory(server)) == 3
        assert server.metric("corkage_evictions_total") == server.metric("corkage_loads_total") - 3 > 5


def test_check_loads_each_of_them(tmp_path):
    entries = adders(tmp_path, "good", "bad", load="on_demand")
    (tmp_path / "bad/1/model.onnx").write_text("not a model")
    result = run_corkage("check", write_config(tmp_path / "config.json", entries))
    assert (result.returncode, "good, version 1: " in result.stdout, "Will not serve: 1" in result.stdout) == (
        1,
        True,
        True,
    )
