"""A shadow is compared with what was served, and whatever it does, the replies stay the same."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import models, pipelines
from harness.calls import EVERY_TRANSPORT, grpc_raw
from harness.handlers import handler
from harness.server import Server, wait_until, write_config
from harness.text_models import TextModel, assert_close, embed
from harness.traffic import ZEROS, Traffic, amount

ADDS_ONE = 'return [Tensor("y", np.asarray(inputs[0]) + 1)]'


def shadow_of(server, name, **least):
    """Its report, once these counts have been reached."""

    def report():
        shadow = server.runtime(name)["shadow"]
        return all(shadow[key] >= count for key, count in least.items()) and shadow

    return wait_until(report, f"the shadow's {least}")


def shadow_processes(server):
    return server.children_running("corkage.serving.shadow_host")


def test_each_request_is_copied_and_compared(unpolled, tmp_path):
    server = unpolled.server
    models.adder(tmp_path / "1/model.onnx", 0)
    models.adder(tmp_path / "2/model.onnx", [0, 0, 0, 0.5])
    unpolled.serve(m={"base_path": tmp_path, "routing": {"shadow": 2}})
    # The shadow changes the top class of the first row only.
    x = np.float32([[1, 0, 0, 0.75], [9, 0, 0, 0], [0, 9, 0, 0], [0, 0, 0, 1]])
    for call in EVERY_TRANSPORT:
        answer = call(server, "m", {"x": x})
        assert (answer.version, answer["y"].tolist()) == ("1", x.tolist())
    shadow = shadow_of(server, "m", compared=len(EVERY_TRANSPORT))
    assert (shadow["different"], shadow["largest_difference"], shadow["same_top_class"]) == (6, 0.5, 0.75)
    assert min(shadow["served_ms"], shadow["shadow_ms"]) > 0
    assert shadow["last_difference"] == "'y' differs by 0.5"
    assert server.metric("corkage_shadow_copies_total", name="m", outcome="different") == 6
    assert server.metric("corkage_shadow_largest_difference", name="m") == 0.5
    assert server.metric("corkage_shadow_same_top_class_total", name="m") == 18
    assert server.metric("corkage_shadow_rows_total", name="m") == 24
    assert server.get("/v2/models/m/versions/2/stats")["model_stats"][0]["inference_count"] == 0

    # Promoting it loads nothing, and ends its process.
    unpolled.serve(m={"base_path": tmp_path})
    assert (grpc_raw(server, "m", ZEROS).version, server.metric("corkage_loads_total", name="m")) == ("2", 2)
    wait_until(lambda: not shadow_processes(server), "the shadow's process to end")


@pytest.mark.parametrize(
    ("name", "execute", "outcome", "finding"),
    [
        ("hangs", 'meet("held", "never")', "dropped", None),
        ("raises", 'raise ValueError("no good")', "failed", "ValueError"),
        ("crashes", "os.abort()", "failed", "signal 6"),
        ("misnames", 'return [Tensor("z", np.asarray(inputs[0]))]', "different", "is missing"),
    ],
)
def test_a_bad_shadow_changes_no_reply(unpolled, tmp_path, name, execute, outcome, finding):
    handler(tmp_path / "1/model.py", ADDS_ONE)
    handler(tmp_path / "2/model.py", execute)
    assert unpolled.serve(**{name: {"base_path": tmp_path, "routing": {"shadow": 2}}}).is_success
    with Traffic(unpolled.server, name) as traffic:
        traffic.next_answers(600 if name == "hangs" else 20)
    shadow = shadow_of(unpolled.server, name, **{outcome: 1})
    assert not finding or finding in (shadow["last_failure"] or shadow["last_difference"])
    assert (set(traffic.answers), amount(unpolled.server, name)) == ({(1, 1)}, 1)
    assert unpolled.server.failure(name) == ""


def test_a_shadow_whose_engine_dies_changes_no_reply_and_starts_again(unpolled, tmp_path):
    server = unpolled.server
    for version in (1, 2):
        models.adder(tmp_path / f"{version}/model.onnx", 1)
    unpolled.serve()
    wait_until(lambda: not shadow_processes(server))
    unpolled.serve(killed={"base_path": tmp_path, "routing": {"shadow": 2}})
    amount(server, "killed")
    shadow_of(server, "killed", same=1)
    with Traffic(server, "killed") as traffic:
        for process in shadow_processes(server):
            process.kill()
        before = server.runtime("killed")["shadow"]["same"]
        traffic.next_answers(50)
    assert shadow_of(server, "killed", same=before + 2)["different"] == 0
    assert set(traffic.answers) == {(1, 1)}


def test_a_shadow_that_loads_while_the_server_stops_is_freed_and_never_started(tmp_path):
    served, shadow = tmp_path / "late/1", tmp_path / "late/2"
    handler(served / "model.py", ADDS_ONE, 'def finalize(self): meet("closing", "may_close")')
    held = 'def initialize(self, _): meet("loading", "may_load")\ndef finalize(self): meet("freed", "freed")'
    handler(shadow / "model.py", ADDS_ONE, held)
    config = write_config(tmp_path / "config.json", {"late": {"routing": {"shadow": 2}, "load": "on_demand"}})
    with Server("--config_path", config, "--file_system_poll_wait_seconds", "0", "--workers", "1") as server:
        assert amount(server, "late") == 1
        wait_until((shadow / "loading").exists)
        server.process.terminate()
        wait_until((served / "closing").exists)
        (shadow / "may_load").touch()
        wait_until(lambda: "Serving 'late' version 2" in server.log)
        assert not shadow_processes(server)
        (served / "may_close").touch()
        assert server.process.wait(30) == 0
    assert (shadow / "freed").exists()


def test_the_calls_of_graphs_and_of_the_openai_style_routes_are_copied(unpolled, tmp_path):
    server = unpolled.server
    served, _ = (TextModel(tmp_path / f"e/{version}", seed=version).with_modules() for version in (1, 2))
    for version in (1, 2):
        models.adder(tmp_path / f"inner/{version}/model.onnx", version)
    chain = pipelines.pipeline("chain", pipelines.node("n", "inner", x="request.x"), y="n.y")
    unpolled.serve(
        {"pipeline_config_list": [chain]},
        e={"base_path": tmp_path / "e", "task": "embeddings", "routing": {"shadow": 2}},
        inner={"base_path": tmp_path / "inner", "routing": {"shadow": 2}},
    )
    assert amount(server, "chain") == 1
    assert_close(embed(server, "e", ["wine"]), served.means(["wine"]))
    assert shadow_of(server, "inner", different=1)["largest_difference"] == 1
    assert shadow_of(server, "e", different=1)["same_top_class"] is None


def test_run_times_are_compared_and_not_the_wait_in_the_queue(unpolled, tmp_path):
    """The first request holds the served version for 2 s, and the others wait for it, but run at once."""
    for version in (1, 2):
        handler(
            tmp_path / f"{version}/model.py",
            f"time.sleep(float(np.asarray(inputs[0]).max()) * {version % 2})\n{ADDS_ONE}",
        )
    unpolled.serve(m={"base_path": tmp_path, "routing": {"shadow": 2}})
    server, started = unpolled.server, time.monotonic()
    with ThreadPoolExecutor(5) as pool:
        pool.submit(grpc_raw, server, "m", {"x": np.full((1, 4), 2, "f")})
        wait_until(
            lambda: server.metric("ovms_current_requests", name="m", version="1") or time.monotonic() > started + 2
        )
        assert list(pool.map(lambda _: amount(server, "m"), range(4))) == [1] * 4
    shadow, (counts,) = shadow_of(server, "m", compared=5), server.get("/v2/models/m/versions/1/stats")["model_stats"]
    # Four of the five runs share what the long one leaves of the total, so their median is no more than that.
    assert shadow["served_ms"] <= counts["inference_stats"]["compute_infer"]["ns"] / 1e6 - 2000 + 1
