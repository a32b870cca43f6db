"""A program that writes a GGUF model as IR and corrects it, since a pipeline takes a model only from a path."""

from pathlib import Path

import openvino_genai as genai

from corkage.engines.files import is_gguf
from corkage.errors import LoadError
from corkage.runtime.children.hosts import run_host
from corkage.tasks.genai.callers import library_message
from corkage.tasks.genai.gguf_corrections import Corrections, correct

_GRAPH = "openvino_model.xml"
_NO_DEVICE = "NO_DEVICE"


def _write_ir(file: Path, folder: Path) -> None:
    # The library writes beside the file that it reads, and looks there for the other parts of a split model.
    for part in file.parent.iterdir():
        if is_gguf(part.name):
            (folder / part.name).symlink_to(part.absolute())
    saving = {"enable_save_ov_model": True}
    try:
        genai.ContinuousBatchingPipeline(folder / file.name, genai.SchedulerConfig(), _NO_DEVICE, saving, saving)
    except RuntimeError as error:
        # It has saved the model when it first looks for the device, and compiling that model would be wasted.
        if _NO_DEVICE not in str(error):
            raise


class IrWriter:
    async def write(self, file: Path, folder: Path, corrections: Corrections) -> None:
        try:
            _write_ir(file, folder)
            correct(folder / _GRAPH, corrections)
        except Exception as error:
            reason = f"it has to be written out as IR in {folder}, which failed: {library_message(error)}"
            raise LoadError(reason) from None


if __name__ == "__main__":
    run_host(IrWriter())
