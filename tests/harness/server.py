"""A real server process on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from random import SystemRandom

import grpc
import httpx
import psutil
import pytest
from huggingface_hub.constants import HF_HOME
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2_grpc

from harness.forking.popen import TEMPLATE_NAME

CORKAGE = [sys.executable, "-m", "corkage"]
ROOT = Path(__file__).parents[2]
# Runs the same tests on another kind of server. A test's own flag wins.
EXTRA_FLAGS = os.environ.get("CORKAGE_TEST_FLAGS", "").split()
# The kernel gives out ports from 32768, so no connection can take one of these before its server has bound it. Each
# process starts at a place of its own, and so two of them hardly ever reach one port in the same second.
_PORTS = islice(cycle(range(12000, 32000)), SystemRandom().randrange(20000), None)


def wait_until(condition, what="the condition", seconds=60):
    """Returns the condition's first true value."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"waited {seconds} s for {what}"
        # Asking often during a long wait would take time from the other tests. A benchmark times its waits.
        time.sleep(min(max(waited / 10, 0.02), 0.1) if "PYTEST_CURRENT_TEST" in os.environ else 0.02)
    return result


def require_curl():
    if not shutil.which("curl"):
        pytest.skip("needs curl on the PATH")


def free_ports(count):
    return list(islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def write_config(path, models, **top_level):
    """`models` maps each name to its settings. The file is replaced atomically."""
    entries = [{"config": {"name": name, **settings}} for name, settings in models.items()]
    draft = path.with_name(".draft")
    draft.write_text(json.dumps({"model_config_list": entries, **top_level}, indent=1, default=str))
    return draft.replace(path)


def run_corkage(*arguments, **options):
    return subprocess.run([*CORKAGE, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def without_templates(processes):
    """A template is the harness's own process, and one that has lost its parent may be adopted by another."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name() != TEMPLATE_NAME:
                found.append(process)
    return found


class Connection:
    """Another client's connection. Left to itself, gRPC shares one among all channels to an address."""

    def __init__(self, server, options=()):
        self.channel = grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1), *options])
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)


class Server:
    def __init__(
        self, *flags, env=None, command=CORKAGE, cwd=None, wait=True, tls=None, binds_itself=False, replaces=None
    ):
        """It takes the ports of the stopped server that it `replaces`."""
        self.rest_port, self.grpc_port = (replaces.rest_port, replaces.grpc_port) if replaces else free_ports(2)
        self.rest_address, self.grpc_address = f"127.0.0.1:{self.rest_port}", f"127.0.0.1:{self.grpc_port}"
        self.flags = [*map(str, flags), f"--rest_port={self.rest_port}", f"--port={self.grpc_port}"]
        self.flags += [] if binds_itself else ["--rest_bind_address=127.0.0.1", "--grpc_bind_address=127.0.0.1"]
        self.flags += [flag for flag in EXTRA_FLAGS if not any(flag.split("=")[0] in each for each in self.flags)]
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        # No test may depend on a verdict that another has left, while models from the hub are shared.
        self._cache = tempfile.TemporaryDirectory()
        env = os.environ | {"XDG_CACHE_HOME": self._cache.name, "HF_HOME": HF_HOME} | (env or {})
        self.process = subprocess.Popen([*command, *self.flags], stdout=self._log, stderr=self._log, env=env, cwd=cwd)
        self._tls, self._http_by_thread = tls, {}
        self.channel = grpc.insecure_channel(self.grpc_address, [("grpc.max_receive_message_length", -1)])
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        try:
            # A conversion from the hub is slow when other tests convert too.
            seconds = 380 if "--source_model" in flags else 150
            wait_until(lambda: self._answers("ready" if wait else "live"), "the server to start", seconds)
        except BaseException:
            self.stop()
            raise

    @property
    def http(self):
        """One for each thread, since a shared pool now and then closes a connection that another has just taken."""
        if (thread := threading.get_ident()) not in self._http_by_thread:
            url = f"{'https' if self._tls else 'http'}://{self.rest_address}"
            client = httpx.Client(base_url=url, verify=self._tls or False, timeout=60, trust_env=False)
            self._http_by_thread[thread] = client
        return self._http_by_thread[thread]

    def _answers(self, probe):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        with suppress(httpx.TransportError):
            return self.http.get(f"/v2/health/{probe}").status_code == 200
        return False

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def complaints(self, name):
        """The warnings and errors in the log that name a model, however they are worded."""
        lines = re.findall(rf"(?m)^\S+ \S+ ([A-Z]+) (.*{re.escape(repr(name))}.*)", self.log)
        assert lines, f"the log's format has changed, or it has no line at all about {name!r}"
        return [text for level, text in lines if level not in ("DEBUG", "INFO")]

    def children(self):
        return without_templates(psutil.Process(self.process.pid).children(recursive=True))

    def children_running(self, module):
        found = []
        for child in self.children():
            # Any child may end meanwhile, and this also passes over those that have ended and not been waited for.
            with suppress(psutil.NoSuchProcess):
                if module in " ".join(child.cmdline()):
                    found.append(child)
        return found

    @contextmanager
    def suspended(self):
        """What clients send meanwhile waits in the server's sockets."""
        processes = [psutil.Process(self.process.pid), *self.children()]
        for process in processes:
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                process.resume()

    def get(self, path):
        response = self.http.get(path)
        assert response.status_code == 200, f"{response.text}\n{self.log}"
        return response.json()

    def runtime(self, name):
        return self.get(f"/v2/models/{name}/runtime")

    def states(self, name):
        """Each version's state."""
        versions = self.get("/v1/config").get(name, {}).get("model_version_status", [])
        return {int(version["version"]): version["state"] for version in versions}

    def failure(self, name):
        """Every reason that the status gives for a failure, or an empty string."""
        status = self.get("/v1/config").get(name, {})
        messages = [version["status"]["error_message"] for version in status.get("model_version_status", [])]
        return "\n".join(message for message in [*messages, status.get("error", "OK")] if message != "OK")

    def metric(self, metric, /, **labels):
        """The sum of the series that have these labels. There has to be one."""
        found = [value for name, own, value in self.series(metric) if name == metric and labels.items() <= own.items()]
        assert found, f"no series {metric} {labels}"
        return sum(found)

    def series(self, prefix=""):
        page = self.http.get("/metrics").raise_for_status().text
        # Without its types, since this parser would add `_total` to each counter's name.
        lines = [line for line in page.splitlines(True) if line.startswith(prefix) and not line.startswith("#")]
        families = text_string_to_metric_families("".join(lines))
        return [sample[:3] for family in families for sample in family.samples]

    def reload(self):
        return self.http.post("/v1/config/reload")

    def stop(self):
        self.channel.close()
        for client in list(self._http_by_thread.values()):
            client.close()
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        self.stop()
        if failed:
            print(self.log)
        else:
            assert "failed unexpectedly" not in self.log, self.log
            assert "was never retrieved" not in self.log, self.log
