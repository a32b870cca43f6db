"""A handler that blocks, crashes or is edited harms nothing else."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from textwrap import indent

import numpy as np
import psutil
import pytest

from harness import models
from harness.calls import Refused, grpc_raw, grpc_request, refusal
from harness.handlers import Stream, handler
from harness.server import Server, wait_until
from harness.traffic import ZEROS, Traffic, amount

PID = "return [Tensor('y', np.array([[os.getpid()]]))]"
FROM_HELPER = "import utils\nreturn [Tensor('y', np.array([[utils.VALUE]]))]"


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_a_blocked_handler_delays_neither_probes_nor_others_nor_its_twin(polled, tmp_path):
    server = polled.server
    path = handler(tmp_path / "h.py", f"if len(inputs) > 1: meet('blocked', 'go')\n{PID}")
    polled.serve(blocked={"base_path": path, "instances": 2}, other={"base_path": models.adder(tmp_path / "m.onnx")})
    with ThreadPoolExecutor() as pool:
        held = pool.submit(grpc_raw, server, "blocked", ZEROS | {"hold": np.zeros(1)})
        wait_until((tmp_path / "blocked").exists)
        assert server.get("/v2/health/ready")
        assert amount(server, "other") == 1
        (twin,) = {amount(server, "blocked") for _ in range(5)}
        (tmp_path / "go").touch()
        assert len({held.result()["y"].item(), twin, server.process.pid}) == 3


@pytest.mark.parametrize(
    ("mischief", "settings", "expected"),
    [
        ("os._exit(7)", {}, "ended with exit code 7"),
        ("sys.exit(2)", {}, "ended with exit code 2"),
        ("import ctypes; ctypes.string_at(0)", {}, "ended with signal 11"),
        ("os.fork() and os._exit(5); time.sleep(999)", {}, "ended with exit code 5"),
        ("os.closerange(3, 99); time.sleep(999)", {}, "closed its connection"),
        ("time.sleep(999)", {"timeout_seconds": 1}, "did not answer within 1 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_process_that_ends_or_hangs_is_replaced(polled, tmp_path, mischief, settings, expected):
    path = handler(tmp_path / "h.py", f"if len(inputs) > 1:\n    {mischief}\n{PID}")
    polled.serve(fragile={"base_path": path} | settings)
    first = amount(polled.server, "fragile")
    refused = refusal(grpc_raw, polled.server, "fragile", ZEROS | {"crash": np.zeros(2**16)})
    assert refused.status == 500, refused
    assert expected in refused.text
    assert amount(polled.server, "fragile") != first
    assert is_gone(first)
    assert polled.server.runtime("fragile")["properties"]["restarts"] == 1


def test_each_has_its_own_modules_and_an_edit_reloads_only_its_own(polled, tmp_path):
    server = polled.server
    for name, value in (("left", 1), ("right", 2)):
        handler(tmp_path / name / "1/model.py", FROM_HELPER)
        (tmp_path / name / "1/utils.py").write_text(f"VALUE = {value}")
    polled.serve(left={"base_path": tmp_path / "left"}, right={"base_path": tmp_path / "right"})
    (tmp_path / "right/1/__pycache__").mkdir()
    for written_by_a_handler in ("__pycache__/model.cpython-311.pyc", "output.log"):
        (tmp_path / "right/1" / written_by_a_handler).touch()
    with Traffic(server, "left") as traffic:
        traffic.wait_for(1, 1)
        (tmp_path / "left/1/utils.py").write_text("VALUE = 3")
        traffic.wait_for(1, 3)
    assert (server.reload().status_code, amount(server, "right")) == (200, 2)
    assert (server.log.count("Serving 'left'"), server.log.count("Serving 'right'")) == (2, 1)
    assert not (tmp_path / "left/1/__pycache__").exists()


def test_broken_code_never_replaces_working_code_even_after_a_crash(polled, tmp_path):
    server = polled.server
    path = handler(tmp_path / "h.py", "import utils\nreturn [Tensor('y', np.array([[os.getpid(), utils.VALUE]]))]")
    (tmp_path / "utils.py").write_text("VALUE = 1")
    polled.serve(edited={"base_path": path})
    pid = amount(server, "edited")
    path.write_text("class (")
    (tmp_path / "utils.py").write_text("VALUE = 2")
    wait_until(lambda: "SyntaxError" in server.failure("edited"))
    os.kill(int(pid), 9)
    wait_until(lambda: server.runtime("edited")["properties"]["restarts"])
    assert grpc_raw(server, "edited", ZEROS)["y"][0, 1] == 1


def test_a_process_that_cannot_start_again_fails_calls_clearly_until_it_can(polled, tmp_path):
    needs_data = "def initialize(self, kwargs): open(kwargs['base_path'] + '/data').close()"
    (tmp_path / "data").touch()
    polled.serve(needy={"base_path": handler(tmp_path / "h.py", PID, needs_data)})
    pid = amount(polled.server, "needy")
    (tmp_path / "data").unlink()
    os.kill(int(pid), 9)
    wait_until(lambda: "'needy' cannot start again" in polled.server.log)
    assert "cannot start again: h.py: FileNotFoundError" in refusal(grpc_raw, polled.server, "needy", ZEROS).text
    (tmp_path / "data").touch()
    assert amount(polled.server, "needy") != pid


def test_model_files_win_over_a_stray_model_py(polled, tmp_path):
    handler(tmp_path / "1/model.py", PID)
    models.adder(tmp_path / "1/net.onnx")
    polled.serve(stray={"base_path": tmp_path})
    assert polled.server.runtime("stray")["backend"] == "onnxruntime"


@pytest.mark.real_start
def test_finalize_runs_on_unload_and_at_shutdown(tmp_path):
    finalize = "def finalize(self):\n    (Path(__file__).parents[2] / Path(__file__).parent.name).touch()\n    1 / 0"
    for name in ("a", "b"):
        handler(tmp_path / "repository" / name / "model.py", PID, finalize)
    with Server("--model_repository_path", tmp_path / "repository") as server:
        pid = amount(server, "a")
        shutil.rmtree(tmp_path / "repository/a")
        server.reload()
        wait_until(lambda: server.states("a") == {1: "END"})
        assert (tmp_path / "a").exists()
        assert is_gone(pid)
        assert not (tmp_path / "b").exists()
        assert server.stop() == 0
    assert (tmp_path / "b").exists()


@pytest.mark.slow
@pytest.mark.real_start
def test_shared_memory_is_reused_and_nothing_outlives_a_killed_server(tmp_path):
    named_before = set(os.listdir("/dev/shm"))
    path = handler(tmp_path / "h.py", "if len(inputs) > 1: meet('blocked', 'never')\nreturn inputs")
    with Server("--model_name", "m", "--model_path", path) as server:
        (child,) = server.children()
        for size in np.random.default_rng(0).integers(2**15, 2**23, 150):
            assert grpc_raw(server, "m", {"x": np.full(size, size % 251, np.uint8)})["x"][-1] == size % 251
        for pid in (child.pid, server.process.pid):
            with open(f"/proc/{pid}/maps") as mappings:
                assert 2 <= mappings.read().count("memfd:corkage") <= 12
        assert set(os.listdir("/dev/shm")) <= named_before
        held = server.stub.ModelInfer.future(grpc_request("m", ZEROS | {"hold": np.zeros(1)}))
        wait_until((tmp_path / "blocked").exists)
        server.process.kill()
        assert held.exception()
        wait_until(lambda: is_gone(child.pid))


def test_code_that_hangs_as_it_starts_does_not_hold_up_its_correction(polled, tmp_path):
    polled.serve(hanging={"base_path": handler(tmp_path / "h.py", PID)})
    with Traffic(polled.server, "hanging") as traffic:
        handler(
            tmp_path / "h.py",
            PID,
            "Path(__file__).with_name('pid').write_text(str(os.getpid())); meet('hangs', 'never')",
        )
        wait_until((tmp_path / "hangs").exists)
        handler(tmp_path / "h.py", "return [Tensor('y', np.array([[-1]]))]")
        traffic.wait_for(1, -1)
    wait_until(lambda: is_gone((tmp_path / "pid").read_text()))


def test_code_may_write_a_module_and_spawn_processes_as_it_starts(unpolled, tmp_path):
    initialize = """
def initialize(self, kwargs):
    Path(__file__).with_name("made.py").write_text("import pyovms\\ndef size(): return pyovms.Tensor('t', b'abc').size")
    import made, multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        self.size = pool.apply(made.size)
"""
    path = handler(tmp_path / "h.py", "return [Tensor('y', np.array([[self.size]]))]", initialize)
    assert unpolled.serve(writing={"base_path": path}).status_code == 201
    unpolled.server.reload()
    assert (unpolled.server.reload().status_code, amount(unpolled.server, "writing")) == (200, 3)


def test_a_call_behind_a_crashing_generator_goes_to_the_next_process(polled, tmp_path):
    body = "def steps():\n    meet('stepping', 'go')\n    os._exit(3)\n    yield\n"
    body += "return steps() if len(inputs) > 1 else inputs"
    polled.serve(behind={"base_path": handler(tmp_path / "h.py", body), "max_queue_size": 2})
    with Stream(polled.server) as stream:
        stream.send(grpc_request("behind", ZEROS | {"stream": np.zeros(1)}))
        wait_until((tmp_path / "stepping").exists)
        waiting = polled.server.stub.ModelInfer.future(grpc_request("behind", ZEROS))
        probe = grpc_request("behind", ZEROS, parameters={"timeout": 1000})
        probes = []
        wait_until(
            lambda: probes.append(polled.server.stub.ModelInfer.future(probe)) or any(each.done() for each in probes)
        )
        (tmp_path / "go").touch()
        assert "exit code 3" in stream.next()
    assert waiting.result().outputs[0].name == "x"


FORGED_REPLY = """\
import gc
from corkage.runtime.children.channel import Channel, Message
(channel,) = [each for each in gc.get_objects() if type(each) is Channel]
channel.start_sending(1, Message(("outputs",), [Tensor("y", np.array([[-1.0]]))]))"""


@pytest.mark.parametrize(
    ("mischief", "errors"),
    [("os.fork() or os.execv('/no/such/file', ['x'])", 0), ("os.fork()", 0), (FORGED_REPLY, 1)],
    ids=["a fork raises", "a fork returns", "a reply to an earlier call"],
)
def test_a_stray_reply_reaches_no_caller(polled, tmp_path, mischief, errors):
    execute = f"x = np.asarray(inputs[0])\nif x.item() == 5:\n{indent(mischief, '    ')}\nreturn [Tensor('y', x)]"
    polled.serve(echo={"base_path": handler(tmp_path / "h.py", execute)})

    def fails(number):
        try:
            assert grpc_raw(polled.server, "echo", {"x": np.float64([[number]])})["y"].item() == number
        except Refused as refused:
            assert refused.status == 500
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(fails, range(60))) == errors
