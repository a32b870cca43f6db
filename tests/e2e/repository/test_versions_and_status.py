import shutil

import psutil
import pytest

from harness import models
from harness.server import Server, wait_until
from harness.traffic import amount

OK = {"error_code": "OK", "error_message": "OK"}


@pytest.fixture
def versions(tmp_path):
    for name in ("0", "v1", "2.tmp", "03", "1", "9", "10"):
        models.adder(tmp_path / name / "net.onnx", int(name) if name.isdigit() else -1)
    (tmp_path / "11").write_text("a file, not a folder")
    (tmp_path / "10/._net.onnx").write_text("what macOS leaves on other file systems")
    return tmp_path


def test_each_policy_in_turn(unpolled, versions):
    for policy, expected in [
        (None, [10]),
        ({"latest": {"num_versions": 2}}, [9, 10]),
        ('{"specific": {"versions": ["1", 7]}}', [1]),
        ({"all": {}}, [1, 9, 10]),
    ]:
        assert unpolled.serve(policies={"base_path": versions, "model_version_policy": policy}).status_code == 201
        assert unpolled.server.get("/v2/models/policies")["versions"] == list(map(str, expected))
        assert amount(unpolled.server, "policies") == expected[-1]
        assert [amount(unpolled.server, "policies", version=version) for version in expected] == expected


def test_an_older_version_stands_in_for_a_broken_or_removed_one(unpolled, versions):
    (versions / "10/net.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert unpolled.serve(fallback={"base_path": versions}).status_code == 500
    assert amount(unpolled.server, "fallback") == 9
    _, failed = unpolled.server.get("/v1/config")["fallback"]["model_version_status"]
    assert (failed["state"], failed["status"]["error_code"]) == ("LOADING", "UNKNOWN")
    assert "Git LFS pointer" in failed["status"]["error_message"]
    for version in ("9", "10"):
        shutil.rmtree(versions / version)
    assert unpolled.server.reload().status_code == 201
    assert unpolled.server.states("fallback") == {1: "AVAILABLE", 9: "END", 10: "END"}


def test_reload_has_ovmss_bodies_and_statuses(unpolled, tmp_path):
    server, good = unpolled.server, {"base_path": tmp_path}
    models.adder(tmp_path / "1/m.onnx", 1)
    assert unpolled.serve(statuses=good).status_code == 201
    assert server.reload().status_code == 200
    models.adder(tmp_path / "2/m.onnx", 2)
    assert amount(server, "statuses") == 1
    reply = server.reload()
    assert (reply.status_code, reply.json()) == (201, server.get("/v1/config"))
    assert list(reply.json()) == sorted(reply.json())
    assert reply.json()["statuses"] == {
        "model_version_status": [
            {"version": "1", "state": "END", "status": OK},
            {"version": "2", "state": "AVAILABLE", "status": OK},
        ]
    }

    for other, status, reason in [
        ({"base_path": tmp_path / "nowhere"}, 400, "does not exist"),
        (good | {"shape": "(1,5)", "layout": "NCHW"}, 412, "does not fit"),
        (good | {"nireq": "many"}, 412, "'many' should be a valid integer"),
    ]:
        reply = unpolled.serve(statuses=good, other=other)
        assert reply.status_code == status, reply.text
        assert reason in reply.json()["error"]
        assert reply.json()["error"].startswith("Reloading config file failed.")
    unpolled.config.write_text("{")
    assert server.reload().status_code == 412
    unpolled.config.unlink()
    reply = server.reload()
    assert (reply.status_code, reply.json()["error"][:37]) == (500, "Config file not found or cannot open.")
    assert amount(server, "statuses") == 2


def test_several_models_in_one_folder_are_not_guessed_among(unpolled, tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        models.adder(tmp_path / f"{name}.onnx", value)
    unpolled.serve(several={"base_path": tmp_path})
    assert "several models (a.onnx, b.onnx)" in unpolled.server.failure("several")
    models.adder(tmp_path / "model.onnx", 3)
    unpolled.server.reload()
    (tmp_path / "notes.txt").write_text("An unrelated file is no reason to load again.")
    assert unpolled.server.reload().status_code == 200
    assert amount(unpolled.server, "several") == 3


def test_an_empty_folder_gets_one_message_and_serves_when_filled(tmp_path):
    with Server("--model_name", "m", "--model_path", tmp_path, "--file_system_poll_wait_seconds", 0.05) as server:
        assert server.get("/v1/config")["m"]["model_version_status"] == []
        assert server.reload().status_code == 400
        models.adder(tmp_path / "m.onnx", 5)
        wait_until(lambda: server.states("m") == {1: "AVAILABLE"})
        assert amount(server, "m") == 5
        assert server.log.count(f"Expected {tmp_path}/1/model.onnx") == 1


def test_a_failed_load_is_tried_again_unprompted_and_logged_once(polled, tmp_path):
    # The weights lie in a subfolder, which is not watched, so only a retry can find them.
    options = {"save_as_external_data": True, "location": "data/weights", "size_threshold": 0}
    (tmp_path / "data").mkdir()
    path = models.dense(tmp_path / "m.onnx", **options)
    (tmp_path / "data").rename(tmp_path / "later")
    assert polled.serve(retried={"base_path": path}).status_code == 500
    assert polled.server.reload().status_code == 500
    (tmp_path / "later").rename(tmp_path / "data")
    wait_until(lambda: polled.server.states("retried") == {1: "AVAILABLE"})
    assert polled.server.log.count("Cannot load 'retried'") == 1


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_threads_and_files_level_off_over_loads_and_unloads(unpolled, tmp_path, backend):
    process, settings = psutil.Process(unpolled.server.process.pid), {"backend": backend}
    settings["base_path"] = models.dense(tmp_path / "m.onnx", width=600)

    def cycle(times):
        for _ in range(times):
            assert unpolled.serve(cycled=settings).status_code == unpolled.serve().status_code == 201
        return process.num_threads(), process.num_fds()

    (threads, files), (later_threads, later_files) = cycle(5), cycle(25)
    assert later_threads <= threads + 4
    assert later_files <= files
