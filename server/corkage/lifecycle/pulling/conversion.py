"""Converts PyTorch weights in optimum-cli's environment, which needs other releases of our libraries."""

import asyncio
import json
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from weakref import WeakKeyDictionary

from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.engines.files import SOURCE_ANSWERS
from corkage.errors import LoadError, short_repr
from corkage.runtime.process import describe_exit
from corkage.runtime.threads import run_blocking
from corkage.tasks.fitness import refuse_other_task
from corkage.tasks.model_folder import CONFIG, TOKENIZER_CONFIG, ModelConfig, other_modules, read_json

log = logging.getLogger(__name__)

_CONVERTER = "optimum-cli"
_VOCODER = "microsoft/speecht5_hifigan"
_IN_TRANSFORMERS = Path(__file__).with_name("in_transformers.py")
# That program ends with this code for a model that lacks weights.
_UNTRAINED = 3
_LAST_LINES = 8
# A converter takes every core and several times its model's memory, so each server runs one at a time.
_TURNS = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


class Conversion:
    def __init__(self, source: Path, task: Task, settings: ModelSettings) -> None:
        """It needs only the JSON files, and so raises LoadError before any long download."""
        self._source, self._task, self._settings = source, task, settings
        configs = [read_json(source / name, ModelConfig) for name in (CONFIG, TOKENIZER_CONFIG)]
        # Without its own code, such a model may load as a built-in one with the same name, and give other answers.
        if not settings.trust_remote_code and any(config and config.auto_map for config in configs):
            raise LoadError(
                f"converting {settings.source_model} runs its own code; to allow that, add --trust_remote_code"
            )
        refuse_other_task(source, settings, is_converted=True)
        if others := other_modules(source):
            raise LoadError(
                f"{settings.source_model} has the module {short_repr(others[0])}, which this conversion would leave "
                f"out. Export it with `{_CONVERTER} export openvino --library sentence_transformers`, and serve that "
                "folder"
            )
        self._weights = settings.weight_format or ("int8" if task.is_generative else "fp32")
        if task.takes_images and (self._weights not in ("fp32", "fp16") or settings.extra_quantization_params):
            raise LoadError(f"the task {task} takes the weight_format fp32 or fp16; for more speed, state an accuracy")
        if not (program := shutil.which(_CONVERTER)):
            raise LoadError(
                f"{settings.source_model} has to be converted from PyTorch weights, which needs {_CONVERTER} on the "
                "PATH. This installs it, in an environment of its own: pipx install optimum-intel"
            )
        self._program, self._python = program, _python_of(program)
        self._has_vision = bool(configs[0] and configs[0].vision_config)
        try:
            self._extra = shlex.split(settings.extra_quantization_params or "")
        except ValueError as error:
            raise LoadError(f"--extra_quantization_params: {error}") from None

    async def run(self, output: Path) -> None:
        """Cancelling it ends the converter."""
        async with _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            await self._convert(output)

    async def _convert(self, output: Path) -> None:
        if self._task.takes_images:
            # optimum-cli cannot export DETR, and a trace is all that such a model needs.
            log.info("Converting with transformers in %s, which may take minutes", self._python)
            code, said = await _run(self._in_transformers(output), output)
        else:
            log.info("Converting with %s, which may take minutes", shlex.join([_CONVERTER, *self._export()]))
            code, said = await _run([self._program, *self._export(), str(output)], output)
        if code or not any(output.rglob("openvino_*model.xml")):
            advice = "\nThis model needs timm beside it: pipx inject optimum-intel timm" * ("timm" in said.lower())
            raise LoadError(f"{_CONVERTER} wrote no model, and ended with {describe_exit(code)}:{said}{advice}")
        if not (self._task.takes_images or self._task.is_generative):
            code, said = await _run(self._in_transformers(output), output)
            if code == _UNTRAINED:
                raise LoadError(f"{self._settings.source_model} cannot serve {self._task}:{said}")
            if code:
                log.warning("transformers gave no answers to compare %s with:%s", self._settings.source_model, said)

    def _export(self) -> list[str]:
        task, settings = self._task, self._settings
        vocoder = ["--model-kwargs", json.dumps({"vocoder": settings.vocoder or _VOCODER})]
        return [
            *("export", "openvino", "--model", str(self._source)),
            *("--library", "diffusers" if task is Task.IMAGE_GENERATION else "transformers"),
            *(
                "--task",
                "image-text-to-text" if task is Task.TEXT_GENERATION and self._has_vision else task.kind.export,
            ),
            *("--weight-format", self._weights, *self._extra),
            *vocoder * (task is Task.TEXT_TO_SPEECH),
            *["--trust-remote-code"] * settings.trust_remote_code,
        ]

    def _in_transformers(self, output: Path) -> list[str]:
        """Weights that were rounded on request cannot give the answers of the original, so none are kept for them."""
        arguments = {
            "task": self._task.kind.export,
            "source": str(self._source),
            "output": str(output),
            "answers": SOURCE_ANSWERS if self._weights == "fp32" and not self._extra else None,
            "traces": self._task.takes_images,
            "halves": self._weights == "fp16",
            "trusts_code": self._settings.trust_remote_code,
        }
        return [self._python, str(_IN_TRANSFORMERS), json.dumps(arguments)]


def _python_of(program: str) -> str:
    """An installer names it in the script's first line, unless its path is too long for that."""
    with open(program, "rb") as script:
        first = os.fsdecode(script.readline(4096)).removeprefix("#!").split()
    is_python = first and os.path.basename(first[0]).startswith("python")
    return first[0] if is_python else str(Path(program).resolve().with_name("python"))


async def _run(command: list[str], output: Path) -> tuple[int, str]:
    """Gives the exit code and the last lines that were printed."""
    # These two would put this environment's libraries before the converter's own.
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
    environment |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    # Nor may the modules beside our program take the place of its own.
    environment["PYTHONSAFEPATH"] = "1"
    with tempfile.TemporaryFile("w+", errors="replace", dir=output.parent) as said:
        try:
            # With nothing to read, transformers cannot ask whether to run a model's code.
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=said, stderr=said, env=environment)
        except OSError as error:
            return 127, f"\n  {command[0]} cannot be run: {error.strerror}"
        try:
            code = await run_blocking(process.wait)
        except asyncio.CancelledError:
            process.kill()
            process.wait()
            raise
        said.seek(0)
        return code, "".join(f"\n  {line}" for line in said.read().splitlines()[-_LAST_LINES:])
