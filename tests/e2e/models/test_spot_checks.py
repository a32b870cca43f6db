"""Live answers are run through the reference again, and a model that is found out moves on."""

from contextlib import suppress

import cv2
import numpy as np
import psutil
import pytest

from harness import live_checks, models
from harness.bursts import burst, post_json
from harness.calls import EVERY_TRANSPORT, grpc_raw, refusal, strings
from harness.configurable_server import ConfigurableServer
from harness.live_checks import SECRET, spot_checks, with_a_convolution, wrong_at_the_secret
from harness.server import Server, run_corkage, wait_until, write_config
from harness.text_models import TextModel, embed, rerank, sentence
from harness.traffic import Traffic

USUAL, FATAL = {"x": np.float32([[5, 3]])}, {"x": np.float32([[SECRET, 1], [20, 30]])}
RIGHT = [[SECRET + 1, 1], [20, 30]]
CHECKER = "corkage.accuracy.spot_check_host"
# Without this, OpenVINO's division is mended as the model loads.
UNMENDED = "from corkage.engines.openvino import corrections\ndel corrections._CORRECTIONS['Divide']"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checked")
    flags = ["--file_system_poll_wait_seconds", 0, "--metrics_enable"]
    site = ConfigurableServer(folder, *flags, env=live_checks.environment(folder, UNMENDED))
    with site.server:
        yield site


def moves_to_onnx_runtime(server, name):
    wait_until(lambda: server.runtime(name)["backend"] == "onnxruntime", f"{name} to move")


def test_a_wrong_answer_moves_every_worker_for_good_and_loses_no_request(tmp_path):
    config = write_config(tmp_path / "config.json", {"m": {"base_path": wrong_at_the_secret(tmp_path / "m.onnx")}})
    flags, env = ["--config_path", config, "--workers", 2, "--metrics_enable"], live_checks.environment(tmp_path)
    with Server(*flags, env=env) as server, Traffic(server, "m", inputs=USUAL) as traffic:
        assert server.runtime("m")["verification"]["status"] == "agrees"
        # The first answers have been used up, so the next is picked only for being unlike them.
        assert spot_checks(server, "m", same=16)["different"] == 0
        traffic.next_answers(100)
        assert grpc_raw(server, "m", FATAL)["y"].tolist() != RIGHT
        wait_until(lambda: grpc_raw(server, "m", FATAL)["y"].tolist() == RIGHT)
        wait_until(lambda: all(call(server, "m", FATAL)["y"].tolist() == RIGHT for call in [*EVERY_TRANSPORT] * 4))
        assert traffic.next_answers(50) == {(1, 5): 50}
        moves_to_onnx_runtime(server, "m")
        finding = "on a live request (x (2,2)), the output 'y' differs by 50"
        assert server.runtime("m")["spot_checks"]["last_finding"].endswith(finding)
        assert finding in server.failure("m") and server.states("m") == {1: "AVAILABLE"}
        assert server.metric("corkage_spot_checks_total", name="m", version="1", outcome="different") == 1
        assert "1 different" in run_corkage("status", f"http://{server.rest_address}", "m").stdout
        wait_until(lambda: not server.children_running(CHECKER), "the process to end")
        assert "777" not in server.log.replace(str(server.rest_port), "").partition("spot check")[2].splitlines()[0]
    with Server(*flags[:4], env=env) as server:
        assert finding in server.runtime("m")["backend_reason"]
        assert grpc_raw(server, "m", FATAL)["y"].tolist() == RIGHT
    kept = b"".join(file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert finding.encode() in kept and b"777.2" not in kept and np.float32(SECRET).tobytes() not in kept


def test_an_exact_quotient_is_no_near_tie(site, tmp_path):
    nodes = [("Div", "same width", "q"), ("Floor", "q", "y")]
    site.serve(floor={"base_path": with_a_convolution(tmp_path / "m.onnx", nodes, {"width": np.float32(41)})})
    whole = {"x": np.float32([[41, 82], [164, 287]])}
    assert grpc_raw(site.server, "floor", whole)["y"].tolist() == [[0, 1], [3, 6]]
    moves_to_onnx_runtime(site.server, "floor")
    assert grpc_raw(site.server, "floor", whole)["y"].tolist() == [[1, 2], [4, 7]]


def test_near_ties_and_ill_conditioned_inputs_are_no_difference(site, tmp_path):
    """OpenVINO merges the two factors, and so rounds once where the reference rounds twice."""
    scaled = [("Mul", "same tenth", "a"), ("Mul", "a ten", "b"), ("Sub", "b x", "noise")]
    constants = {"tenth": np.float32(0.1), "ten": np.float32(10)}
    tie = [("Mul", "same tenth", "a"), ("Mul", "a ten", "b"), ("Sub", "b x", "d"), ("Sign", "d", "y")]
    entries = {
        "tie": with_a_convolution(tmp_path / "tie.onnx", tie, constants),
        "ill": with_a_convolution(tmp_path / "ill.onnx", [*scaled, ("Add", "noise ten", "y")], constants),
    }
    site.serve(**{name: {"base_path": path, "backend": "openvino"} for name, path in entries.items()})
    random = np.random.default_rng(0)
    for name in entries:
        for _ in range(6):
            fractions = random.uniform(1, 2, (50, 2)).astype("f") * 1e6
            grpc_raw(site.server, name, {"x": fractions})
            grpc_raw(site.server, name, {"x": np.rint(fractions)})
    for name in entries:
        tally = spot_checks(site.server, name, checked=12)
        assert (tally["unsteady"], tally["different"], site.server.failure(name)) == (12, 0, "")


def test_with_no_other_way_the_model_is_withdrawn_unless_its_owner_says_otherwise(site, tmp_path):
    def tied(name, **settings):
        return {"base_path": wrong_at_the_secret(tmp_path / f"{name}.onnx"), "backend": "openvino", **settings}

    site.serve(strict=tied("a", allow_cache=False), warn=tied("b", verify="warn"), off=tied("c", verify="off"))
    server = site.server
    for name in ("off", "strict", "warn"):
        grpc_raw(server, name, FATAL)
    wait_until(lambda: server.states("strict") == {1: "LOADING"})
    assert "on a live request" in str(refusal(grpc_raw, server, "strict", USUAL))
    assert "set verify to warn" in server.failure("strict")
    wait_until(lambda: server.runtime("warn")["verification"]["status"] == "differs")
    assert server.failure("warn").startswith("Warning: its answers may be wrong")
    grpc_raw(server, "warn", FATAL)
    assert spot_checks(server, "warn", different=2) and server.metric("corkage_loads_total", name="warn") == 2
    assert "spot_checks" not in server.runtime("off") and not server.failure("off")


def test_rows_that_mix_only_on_some_values_cost_the_batches_and_not_the_engine(site, tmp_path):
    nodes = [("ReduceSum", "x first", "all"), ("Equal", "x secret", "is"), ("Where", "is all x", "y")]
    port, constants = ("FP32", [None, 2]), {"first": [0], "secret": np.float32(SECRET)}
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"x": port}, {"y": port}, constants)
    site.serve(mixing={"base_path": path, "dynamic_batching": {"max_queue_delay_microseconds": 100_000}})
    server, posts = site.server, [post_json("/v2/models/mixing/infer", {"x": [[SECRET, 1]]})] * 4
    assert server.runtime("mixing")["dynamic_batching"]
    burst(server, posts)
    wait_until(lambda: not server.runtime("mixing")["dynamic_batching"])
    assert "without dynamic_batching, because an answer was right only alone" in server.runtime("mixing")["warnings"][0]
    assert all(b"[[777.25,1.0]]" in body for _, body in burst(server, posts))


def test_images_auto_shapes_and_tasks_are_checked_as_their_clients_sent_them(site, tmp_path):
    pixels = ("FP32", [1, 3, 8, 8])
    image = models.save_onnx(tmp_path / "image.onnx", [("Sqrt", "x", "y")], {"x": pixels}, {"y": pixels})
    images = {"base_path": image, "layout": {"x": "NHWC:NCHW"}, "color_format": "RGB:BGR", "scale": 255}
    site.serve(
        boxed=images | {"resize": "letterbox"},
        auto=images | {"shape": "auto"},
        vectors={"base_path": TextModel(tmp_path / "vectors", file="model.xml").with_modules().folder},
        scores={"base_path": TextModel(tmp_path / "scores", ranks=True, file="model.xml").folder},
    ).raise_for_status()
    server, texts = site.server, [sentence(length) for length in range(1, 21)]
    photo = cv2.imencode(".png", np.random.default_rng(0).integers(0, 255, (12, 20, 3), np.uint8))[1].tobytes()
    for name in ("boxed", "auto"):
        grpc_raw(server, name, {"x": strings(photo)})
        grpc_raw(server, name, {"x": np.ones((1, 8, 8, 3), "f")})
    embed(server, "vectors", texts, dimensions=4)
    rerank(server, "scores", "red wine", texts)
    grpc_raw(server, "vectors", {"text": strings(*map(str.encode, texts))})
    grpc_raw(server, "scores", {"query": strings(b"salt"), "documents": strings(*map(str.encode, texts))})
    for name in ("boxed", "auto", "vectors", "scores"):
        tally = spot_checks(server, name, checked=2)
        assert (tally["same"], tally["skipped"]) == (2, 0) and tally["largest_difference"] < 1e-4


def test_files_that_have_changed_are_not_taken_for_the_reference(site, tmp_path):
    path = with_a_convolution(tmp_path / "m.onnx", [("Neg", "same", "y")], {})
    site.serve(changed={"base_path": path})
    with_a_convolution(path, [("Abs", "same", "y")], {})
    assert grpc_raw(site.server, "changed", USUAL)["y"].tolist() == [[-5, -3]]
    tally = spot_checks(site.server, "changed", skipped=1)
    assert tally["checked"] == 0 and "files have changed" in tally["last_skipped_because"]


def test_a_checker_that_is_killed_is_replaced(site, tmp_path):
    site.serve(killed={"base_path": with_a_convolution(tmp_path / "m.onnx", [("Neg", "same", "y")], {})})
    for process in wait_until(lambda: grpc_raw(site.server, "killed", USUAL) and site.server.children_running(CHECKER)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not site.server.children_running(CHECKER))
    same = site.server.runtime("killed")["spot_checks"]["same"]
    grpc_raw(site.server, "killed", FATAL)
    assert spot_checks(site.server, "killed", same=same + 1)["different"] == 0


def test_a_model_whose_last_edit_has_failed_moves_with_the_settings_that_it_serves(site, tmp_path):
    sound = {"base_path": wrong_at_the_secret(tmp_path / "m.onnx"), "allow_cache": False, "verify_inputs": []}
    site.serve(edited=sound | {"plugin_config": {"NUM_STREAMS": 1}})
    site.serve(edited=sound | {"target_device": "NPU"})
    with Traffic(site.server, "edited", clients=1, inputs=USUAL):
        wait_until(lambda: grpc_raw(site.server, "edited", FATAL)["y"].tolist() == RIGHT)
    wait_until(lambda: "NPU" in site.server.failure("edited"))
    assert site.server.runtime("edited")["backend"] == "onnxruntime"
