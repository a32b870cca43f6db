"""A program that writes a GGUF model as IR and corrects it, since a pipeline takes a model only from a path."""

import pickle
from pathlib import Path

import openvino_genai as genai

from corkage.engines.files import is_gguf
from corkage.runtime.children.channel import Message
from corkage.runtime.children.child_side import answer_parent
from corkage.tasks.genai.callers import library_message
from corkage.tasks.genai.gguf_corrections import correct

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


def _answer(message: Message) -> Message:
    """The reply is None, or else a text that says what has failed."""
    file, folder, corrections = message.content
    try:
        _write_ir(Path(file), Path(folder))
        correct(Path(folder, _GRAPH), pickle.loads(corrections))
    except Exception as error:
        reason = f"it has to be written out as IR in {folder}, which failed"
        return Message(pickle.dumps(f"{reason}: {library_message(error)}"))
    return Message(pickle.dumps(None))


if __name__ == "__main__":
    answer_parent(_answer)
