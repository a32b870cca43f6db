"""The imports that a template does once for all of its forks."""

import gc
import os
import random
import sys
from importlib import import_module

from harness.forking.patches import excused_variables

# The programs are run as `__main__` later, so only what they import is kept.
_PROGRAMS = (
    "corkage.accuracy.ladder_host",
    "corkage.accuracy.spot_check_host",
    "corkage.serving.shadow_host",
    "corkage.tasks.genai.host",
    "corkage.tasks.language.constraints.checker_host",
    "corkage.verification.load_probe_host",
    "corkage.workers.worker",
)
_MODULES = (
    *(f"corkage.cli.{name}" for name in ("main", "serve", "server_command", "check", "inspect", "tune")),
    "corkage.servables.python.host",
    *(
        "av",
        "h2corn",
        "jinja2.sandbox",
        "numpy.random",
        "onnx",
        "pydantic.v1",
        "rich.console",
        "rich.table",
        "tokenizers",
    ),
    # The hub's library needs these. It is left out itself, since it reads variables that many tests set.
    *("filelock", "httpcore2", "httpx2", "yaml"),
)
# The interpreter, the loader and native libraries read these as they start, where Python does not see it.
_READ_NATIVELY = ("GRPC_", "LANG", "LC_", "LD_", "MALLOC_", "OMP_", "OPENBLAS_", "OPENCV_", "PYTHON", "TZ")


class _TemplateId(int):
    """The template's process id, where a module has taken it for its own."""


class Imports:
    def __init__(self):
        self._before, self._read = dict(os.environ), set()
        look_up, getpid = os._Environ.__getitem__, os.getpid
        os._Environ.__getitem__ = lambda environment, name: self._read.add(name) or look_up(environment, name)
        os.getpid = lambda: _TemplateId(getpid())
        # The server imports its modules in this order, and some set variables for those that follow.
        for name in (*_MODULES, *_PROGRAMS):
            import_module(name)
        os._Environ.__getitem__, os.getpid = look_up, getpid
        for name in _PROGRAMS:
            del sys.modules[name]
        self._after = dict(os.environ)
        self._of_one_process = [
            (vars(module), key)
            for name, module in sys.modules.items()
            if name.startswith("corkage")
            for key, value in vars(module).items()
            if type(value) in (_TemplateId, random.Random)
        ]
        # A collection would otherwise write to every object, and so make each fork copy them all.
        gc.freeze()

    def suit(self, environment):
        """Whether the imports would have gone the same way in this environment."""
        names = self._read | {name for name in [*environment, *self._before] if name.startswith(_READ_NATIVELY)}
        names -= excused_variables(environment)
        return all(environment.get(name) in (self._before.get(name), self._after.get(name)) for name in names)

    def make_own(self, environment):
        """Leaves a fork as it would be had it done the imports itself, in this environment."""
        os.environ.clear()
        os.environ.update(environment | dict(self._after.items() - self._before.items()))
        sys.modules["numpy.random"].seed()
        for names, key in self._of_one_process:
            if isinstance(names[key], random.Random):
                names[key].seed()
            else:
                names[key] = os.getpid()
