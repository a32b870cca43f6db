"""Runs the image under podman as its users do. scripts/try-deployment starts this in a network of its own."""

import json
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from corkage_client import Client
from harness import models
from harness.certificates import make_certificate
from harness.control_plane import output_of
from harness.handlers import handler
from harness.server import ROOT, wait_until, write_config

IMAGE = "localhost/corkage:1"
RUN = ["podman", "run", "--pull=never", "--network=host", "--cgroups=no-conmon"]
LOCKED_DOWN = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
ANY_USER = ["--user=12345:54321", "--passwd=false"]
IRIS = ["--model_name", "iris", "--model_path", "/models/iris"]


def is_healthy(container):
    state = output_of("podman", "inspect", "--format={{.State.Status}}", container).strip()
    assert state == "running", state
    return subprocess.run(["podman", "healthcheck", "run", container], capture_output=True).returncode == 0


@contextmanager
def running(what, *line, healthy=True):
    began = time.monotonic()
    container = output_of(*RUN, "-d", *line).strip()
    try:
        if healthy:
            wait_until(lambda: is_healthy(container), "the health check")
        took = time.monotonic() - began
        yield container
        output_of("podman", "stop", container)
        assert output_of("podman", "inspect", "--format={{.State.ExitCode}}", container).strip() == "0"
        print(f"ok  {what}" + (f" (healthy after {took:.1f} s)" if healthy else ""))
    except BaseException:
        subprocess.run(["podman", "logs", container])
        raise
    finally:
        output_of("podman", "rm", "-f", container)


def classify(url, **options):
    with Client(url, **options) as client:
        assert client.infer("iris", [[5.1, 3.5, 1.4, 0.2]])["species"].tolist() == [b"setosa"]


def try_command_lines(folder):
    mounted = ["-v", f"{folder}:/models:ro"]
    with running("no arguments", IMAGE):
        classify("http://127.0.0.1:8000")
        classify("grpc://127.0.0.1:9000")
    with running("an OVMS line, with only --port and any user", *ANY_USER, *mounted, IMAGE, *IRIS, "--port", 9001):
        classify("grpc://127.0.0.1:9001")
    with running("a read-only root with nothing writable", *LOCKED_DOWN, *ANY_USER, IMAGE):
        classify("http://127.0.0.1:8000")
    line = ["--init", "--entrypoint=/ovms/bin/ovms", *mounted, IMAGE, *IRIS, "--rest-port=8001"]
    with running("/ovms/bin/ovms under an init process", *line):
        classify("http://127.0.0.1:8001")

    line = [*mounted, IMAGE, *IRIS, "--cpu_extension", "/ovms/lib/libopenvino_tokenizers.so"]
    with running("OVMS's tokenizers extension, and a health check with curl", *line) as container:
        output_of("podman", "exec", container, "curl", "-fsI", "http://localhost:8000/v2/health/ready")
        # Only a server on every interface answers at this address, and under any name.
        output_of("podman", "exec", container, "curl", "-fsI", "-H", "Host: any.example", "http://127.0.0.2:8000/v2")

    certificate, key = make_certificate(folder / "tls")
    tls = ["--tls_cert", "/models/tls/cert.pem", "--tls_key", "/models/tls/key.pem"]
    files = {"ca_file": certificate, "cert_file": certificate, "key_file": key}
    with running("TLS and a key", "-e", "CORKAGE_API_KEY=k", *mounted, IMAGE, *IRIS, *tls):
        classify("https://127.0.0.1:8000", api_key="k", **files)
    mutual = [*mounted, IMAGE, *IRIS, *tls, "--tls_client_ca", "/models/tls/cert.pem", "--port", 9001]
    for what, more in (("mutual TLS", []), ("mutual TLS and --probe_port", ["--probe_port", 8002])):
        with running(what, *mutual, *more), Client("grpcs://127.0.0.1:9001", **files) as client:
            client.wait_until_ready("iris")

    write_config(folder / "missing.json", {"m": {"base_path": "nowhere"}})
    line = [*mounted, IMAGE, "--config_path", "/models/missing.json", "--strict_readiness"]
    with running("unhealthy while not ready", *line, healthy=False) as container:
        wait_until(Client("http://127.0.0.1:8000").is_live)
        assert not is_healthy(container)


def try_engines(folder):
    """What docker/trim.py leaves has to be enough for every route."""
    shutil.copy(ROOT / "tests/data/linear.tflite", folder)
    models.adder(folder / "adder.onnx")
    models.identity(folder / "image.onnx", shape=[1, 8, 8, 3])
    provider = {"base_path": "adder.onnx", "backend": "onnxruntime", "target_device": "AUTO:CPU"}
    listed = {
        "openvino": {"base_path": "adder.onnx", "backend": "openvino"},
        "provider": provider,
        "tflite": {"base_path": "linear.tflite"},
        "image": {"base_path": "image.onnx", "layout": "NHWC"},
        "text": {"base_path": models.lower_case(folder / "text.onnx").name, "backend": "onnxruntime"},
    }
    write_config(folder / "engines.json", listed)
    line = ["-v", f"{folder}:/models:ro", IMAGE, "--config_path", "/models/engines.json", "--strict_readiness"]
    cache = folder / "cache"
    cache.mkdir()
    cache.chmod(0o777)
    writable = {
        "/tmp and a cache that cannot be written": ["--tmpfs=/tmp", "-v", f"{cache}:/opt/cache:ro"],
        "only a cache": ["-v", f"{cache}:/opt/cache"],
    }
    for what, mounts in writable.items():
        options = [*LOCKED_DOWN, *ANY_USER, *mounts]
        with (
            running(f"both engines, an image and text, with {what}", *options, *line),
            Client("http://127.0.0.1:8000") as c,
        ):
            assert "OpenVINOExecutionProvider" in json.dumps(c.runtime("provider"))
            for name in ("openvino", "provider"):
                assert c.infer(name, np.zeros((1, 4), "f"))["y"].tolist() == [[1, 1, 1, 1]]
            assert (c.infer("image", cv2.imencode(".png", np.full((4, 4, 3), 7, "u1"))[1].tobytes())["y"] == 7).all()
            assert c.infer("text", ["ŻÓŁĆ"])["y"].tolist() == ["żółć".encode()]
    assert list(cache.glob("*.blob"))


def try_extending(folder):
    handler(folder / "extended/model.py", "import humanize, inflection, roman; return inputs")
    line = [
        "-v",
        f"{folder}:/models:ro",
        "localhost/corkage:derived",
        "--model_name=m",
        "--model_path=/models/extended",
    ]
    with running("a handler that imports what a derived image installed", *ANY_USER, *line):
        assert Client("grpc://127.0.0.1:9000").infer("m", {"x": np.float32([3])})["x"].tolist() == [3]
    assert output_of(*RUN, "--rm", "--entrypoint=id", IMAGE).startswith("uid=5000(ovms) gid=5000(ovms)")
    output_of(*RUN, "--rm", *ANY_USER, "--entrypoint=sh", IMAGE, "-ec", "touch ~/file; pip check")
    print("ok  the user ovms, a home that any user can write, and pip check")


def try_gpu_target():
    with running("the GPU target, on the CPU", "localhost/corkage:gpu") as container:
        classify("grpc://127.0.0.1:9000")
        program = (
            "import ctypes, openvino; ctypes.CDLL(open('/etc/OpenCL/vendors/intel.icd').read().strip());"
            "print(list(openvino.Core().get_versions('GPU')))"
        )
        assert output_of("podman", "exec", container, "python", "-c", program).strip() == "['GPU']"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/run") as name:
        scratch = Path(name)
        scratch.chmod(0o755)
        (scratch / "iris/1").mkdir(parents=True)
        shutil.copy(ROOT / "examples/iris.onnx", scratch / "iris/1")
        try_command_lines(scratch)
        try_engines(scratch)
        try_extending(scratch)
        try_gpu_target()
    print(output_of("podman", "images", "--filter=dangling=false", "--format={{.Repository}}:{{.Tag}} {{.Size}}"))
