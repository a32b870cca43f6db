"""No change to the config or to the files costs a request."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openvino import opset15 as ops
from tritonclient.grpc import service_pb2

from harness import models
from harness.calls import grpc_raw, grpc_request, read_grpc, refusal
from harness.server import Server, wait_until, write_config
from harness.traffic import ZEROS, Traffic, amount


def ir_adder(path, value):
    """An adder whose amount is spread through a weights file of some size."""
    weights = np.full((4096, 4), value, "f")
    return models.ir(path, lambda x: ops.reduce_min(ops.add(x, weights), [0], True), [1, 4])


def publish(folder, version):
    models.adder(folder / ".draft/model.onnx", version).parent.rename(folder / str(version))


def test_a_version_that_arrives_in_pieces_takes_over_once_whole(polled, tmp_path):
    server, folder = polled.server, tmp_path / "m"
    ir_adder(folder / "1/model.xml", 1)
    weights = ir_adder(tmp_path / "new/model.xml", 2).with_suffix(".bin").read_bytes()
    polled.serve(pieces={"base_path": folder})
    with Traffic(server, "pieces") as traffic:
        (folder / "2").mkdir()
        wait_until(lambda: "holds no model" in server.failure("pieces"))
        shutil.copy(tmp_path / "new/model.xml", folder / "2")
        wait_until(lambda: "needs its weights beside it, in model.bin" in server.failure("pieces"))
        for share in (4, 3, 2):
            (folder / "2/model.bin").write_bytes(weights[: len(weights) // share])
            assert server.reload().status_code == 500
        assert server.states("pieces") == {1: "AVAILABLE", 2: "LOADING"}
        traffic.wait_for(1, 1)
        (folder / "2/model.bin").write_bytes(weights)
        traffic.wait_for(2, 2)
    assert set(traffic.answers) == {(1, 1), (2, 2)}
    wait_until(lambda: server.states("pieces") == {1: "END", 2: "AVAILABLE"})
    assert not server.failure("pieces")
    assert server.log.count("'pieces' version 2; what was loaded before keeps serving: OpenVINO cannot read") == 1


@pytest.mark.slow
def test_thirty_two_clients_across_a_hundred_swaps(unpolled, tmp_path):
    publish(tmp_path, 1)
    unpolled.serve(swapped={"base_path": tmp_path, "dynamic_batching": {}})
    with Traffic(unpolled.server, "swapped", clients=32) as traffic:
        for version in range(2, 102):
            publish(tmp_path, version)
            shutil.rmtree(tmp_path / str(version - 1))
            assert unpolled.server.reload().status_code == 201
            traffic.wait_for(version, version)
    assert all(version == value for version, value in traffic.answers)
    # Only the load probe is left, and perhaps the spot checks' process, which waits for spare time.
    server = unpolled.server
    wait_until(lambda: len(server.children()) - bool(server.children_running("spot_check_host")) == 1)


def test_eight_clients_across_swaps_found_by_polling(polled, tmp_path):
    publish(tmp_path, 1)
    polled.serve(rolling={"base_path": tmp_path})
    with Traffic(polled.server, "rolling", clients=8) as traffic:
        for version in range(2, 22):
            publish(tmp_path, version)
            traffic.wait_for(version, version)
    assert all(version == value for version, value in traffic.answers)


def test_weights_overwritten_in_place(polled, tmp_path):
    path = ir_adder(tmp_path / "m.xml", 1)
    weights = ir_adder(tmp_path / "new/m.xml", 2).with_suffix(".bin").read_bytes()
    polled.serve(overwritten={"base_path": path})
    with Traffic(polled.server, "overwritten") as traffic:
        with path.with_suffix(".bin").open("wb", buffering=0) as file:
            file.write(weights[:1000])
            path.touch()
            wait_until(lambda: polled.server.failure("overwritten"))
            assert polled.server.states("overwritten") == {1: "AVAILABLE"}
            traffic.wait_for(1, 1)
            file.write(weights[1000:])
        traffic.wait_for(1, 2)
    assert set(traffic.answers) == {(1, 1), (1, 2)}


def test_a_file_replaced_with_its_size_and_time_kept(polled, tmp_path):
    path = models.adder(tmp_path / "m.onnx", 1)
    before = path.stat()
    polled.serve(touched={"base_path": path})
    models.adder(path, 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    wait_until(lambda: amount(polled.server, "touched") == 2)


def test_settings_change_beside_the_old_instance_and_a_bad_one_changes_nothing(polled, tmp_path):
    server, settings = polled.server, {"base_path": models.adder(tmp_path / "m.onnx")}
    polled.serve(tuned=settings)
    with Traffic(server, "tuned") as traffic:
        polled.configure(tuned=settings | {"mean": "3"})
        traffic.wait_for(1, -2)
        for bad, reason in [
            ({"target_device": "NPU.9"}, "not available"),
            ({"shape": "(1,x)"}, "expected each size"),
            ({"base_path": tmp_path / "gone"}, "does not exist"),
        ]:
            polled.configure(tuned=settings | bad)
            wait_until(lambda reason=reason: reason in server.failure("tuned"))
            traffic.wait_for(1, -2)
        polled.configure(tuned=settings | {"mean": "3"})
        wait_until(lambda: not server.failure("tuned"))
    assert server.log.count("Serving 'tuned'") == 2


def test_a_mistyped_model_and_a_half_written_config(polled, tmp_path):
    server, good = polled.server, {"base_path": models.adder(tmp_path / "m.onnx")}
    polled.serve(steady=good)
    with Traffic(server, "steady") as traffic:
        polled.configure(steady=good, added={"base_path": tmp_path / "n.onnx"})
        wait_until(lambda: "n.onnx does not exist (did you mean 'm.onnx'?)" in server.failure("added"))
        polled.configure(steady=good, added={"base_paht": good["base_path"]})
        wait_until(lambda: "base_paht: unknown key (did you mean 'base_path'?)" in server.log)
        whole = write_config(tmp_path / "whole.json", {"steady": good, "added": good}).read_text()
        polled.config.write_text(whole[:60])
        wait_until(lambda: "not valid JSON" in server.log)
        traffic.wait_for(1, 1)
        polled.config.write_text(whole)
        wait_until(lambda: server.states("added") == {1: "AVAILABLE"})
    assert server.log.count("base_paht") == server.log.count("Serving 'steady'") == 1


def test_a_config_map_that_is_repointed(tmp_path):
    for value in (1, 2):
        (tmp_path / f"..{value}").mkdir()
        models.adder(tmp_path / f"{value}.onnx", value)
        write_config(tmp_path / f"..{value}/config.json", {"m": {"base_path": f"{value}.onnx"}})
    (tmp_path / "..data").symlink_to("..1")
    (tmp_path / "config.json").symlink_to("..data/config.json")
    flags = ["--config_path", tmp_path / "config.json", "--file_system_poll_wait_seconds", 0.05]
    with Server(*flags) as server, Traffic(server, "m") as traffic:
        (tmp_path / "..next").symlink_to("..2")
        (tmp_path / "..next").replace(tmp_path / "..data")
        traffic.wait_for(1, 2)


def test_a_folder_that_vanishes_for_a_while(polled, tmp_path):
    models.adder(tmp_path / "mount/1/m.onnx")
    polled.serve(mounted={"base_path": tmp_path / "mount"})
    with Traffic(polled.server, "mounted") as traffic:
        (tmp_path / "mount").rename(tmp_path / "away")
        wait_until(lambda: polled.server.failure("mounted"))
        assert polled.server.reload().status_code == 400
        traffic.wait_for(1, 1)
        (tmp_path / "away").rename(tmp_path / "mount")
        wait_until(lambda: not polled.server.failure("mounted"))
    assert polled.server.log.count("Cannot find the files of 'mounted'") == 1


def is_retired_amid_a_request(site, path, turns):
    server = site.server
    site.serve(slow={"base_path": path, "nireq": 1})
    call = server.stub.ModelInfer.future(grpc_request("slow", {"turns": np.array(turns)}))
    probe = grpc_request("slow", {"turns": np.array(1)}, parameters={"timeout": 50_000})
    wait_until(lambda: call.done() or server.stub.ModelInfer.future(probe).exception())
    with ThreadPoolExecutor(1) as pool:
        retiring = pool.submit(site.serve)
        states = wait_until(lambda: (states := server.states("slow")) != {1: "AVAILABLE"} and states)
        was_amid = states == {1: "UNLOADING"} and not call.done()
        assert retiring.result().status_code == 201
    assert read_grpc(call.result())["count"] == turns
    wait_until(lambda: server.states("slow") == {1: "END"})
    return was_amid


def test_a_retired_version_finishes_its_last_request(unpolled, tmp_path):
    server, path = unpolled.server, models.spinner(tmp_path / "m.onnx")
    # A quick machine may finish the request too soon, and then gets a longer one.
    assert any(is_retired_amid_a_request(unpolled, path, turns) for turns in (500_000, 2_000_000, 8_000_000))
    assert "is retired" in refusal(grpc_raw, server, "slow", ZEROS, version=1).text


def test_a_file_that_crashes_the_engine_harms_no_other_model(polled, tmp_path):
    server, good = polled.server, {"base_path": models.adder(tmp_path / "1/m.onnx").parents[1]}
    polled.serve(victim=good)
    with Traffic(server, "victim") as traffic:
        crashing_model(tmp_path / ".draft/m.onnx").parent.rename(tmp_path / "2")
        wait_until(lambda: "a process that tried it ended with signal" in server.failure("victim"))
        traffic.wait_for(1, 1)
        publish(tmp_path, 3)
        traffic.wait_for(3, 3)
    wait_until(lambda: not server.failure("victim"))


def crashing_model(path):
    """Dividing the lowest integer by -1 traps, and ONNX Runtime does it while it folds constants."""
    port, constants = ("INT32", [None, 4]), {"lowest": np.int32([-(2**31)]), "minus_one": np.int32([-1])}
    nodes = [("Div", "lowest minus_one", "trap"), ("Add", "x trap", "y")]
    return models.save_onnx(path, nodes, {"x": port}, {"y": port}, constants)


def test_a_repositorys_folder_may_be_swapped_by_two_renames(tmp_path):
    models.adder(tmp_path / "repository/m/1/m.onnx", 1)
    (tmp_path / "repository/m/loop").symlink_to("loop")
    flags = ["--model_repository_path", tmp_path / "repository", "--file_system_poll_wait_seconds", 0.02]
    with Server(*flags) as server, Traffic(server, "m") as traffic:
        models.adder(tmp_path / "new/1/m.onnx", 2)
        (tmp_path / "repository/m").rename(tmp_path / "old")
        wait_until(lambda: server.failure("m"))
        (tmp_path / "new").rename(tmp_path / "repository/m")
        traffic.wait_for(1, 2)


def test_whatever_is_saved_as_the_config_the_server_keeps_what_it_has(polled, tmp_path):
    server, kept = polled.server, {"base_path": models.adder(tmp_path / "m.onnx", 7)}
    polled.serve(kept=kept)
    polled.config.write_text(json.dumps(polled.config.read_text()))
    wait_until(lambda: "the JSON is itself within a JSON string" in server.log)
    assert grpc_raw(server, "kept", ZEROS)["y"][0, 0] == 7
    polled.configure(kept=kept, **{"n" * 300: {}})
    wait_until(lambda: server.failure("n" * 300))
    assert grpc_raw(server, "kept", ZEROS)["y"][0, 0] == 7


def test_a_broken_file_whose_name_is_not_utf_8_is_reported_with_the_name_escaped(unpolled, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / os.fsdecode(b"mod\xe8le.onnx")).write_text("no model")
    unpolled.serve(bad={"base_path": tmp_path})
    assert "mod\\udce8le.onnx" in unpolled.server.failure("bad")
    index = unpolled.server.stub.RepositoryIndex(service_pb2.RepositoryIndexRequest())
    assert "mod\\udce8le.onnx" in next(row.reason for row in index.models if row.name == "bad")
    assert unpolled.server.http.post("/v2/repository/index").status_code == 200
