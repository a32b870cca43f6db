"""Has the harness's `Server` start something other than this checkout's Corkage, such as a peer."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from harness.server import Server

LAUNCHERS = Path(__file__).parent / "servers"


class Launched(Server):
    """The command is also given `--rest_port=N --port=N`, and has to bind to loopback by itself."""

    def __init__(self, command, is_ready, env=None):
        self._is_ready = is_ready
        super().__init__(command=command, env=env, binds_itself=True)

    def _answers(self, _):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        return self._is_ready(self)

    def stop(self):
        if self.process.poll() is not None:
            print(f"{self.process.args} ended by itself, with {self.process.returncode}")
        try:
            return super().stop()
        finally:
            # A peer that was given a session of its own may have left children in it.
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


def launcher_and_switches(spec, models, folder=LAUNCHERS):
    """A spec is a launcher's name or path, and then any switches, as in `kserve:WORKERS=2:OV_HINT=THROUGHPUT`."""
    name, *switches = spec.split(":")
    launcher = name if "/" in name else folder / f"{name}.sh"
    return launcher, {"NAMES": " ".join(models)} | dict(switch.split("=", 1) for switch in switches)


def code_from(checkout):
    """The environment in which `Server` runs another checkout's code, on this one's libraries."""
    root = Path(checkout).resolve(strict=True)
    return {"PYTHONPATH": f"{root}/server:{root}/client"}
