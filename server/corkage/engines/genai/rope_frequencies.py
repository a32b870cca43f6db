"""A program that writes a GGUF model as IR, with other frequencies for its rotary positions.

openvino-genai derives them from `rope.freq_base` alone, and its pipeline takes a model only from a path.
"""

import pickle
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openvino_genai as genai

from corkage.engines.files import is_gguf
from corkage.engines.genai.callers import library_message
from corkage.runtime.channel import Message
from corkage.runtime.child_side import answer_parent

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


def _replace_frequencies(graph: Path, frequencies: list[float]) -> None:
    """It appends to the weights, since saving the model anew would need the room for them twice."""
    tree, values = ElementTree.parse(graph), np.array(frequencies, "<f4")
    # No other constant of real numbers has three axes with the values on the second.
    constants = tree.findall(f"layers/layer[@type='Const']/data[@shape='1, {len(values)}, 1']/..")
    if len(constants) != 1:
        raise RuntimeError(f"the model that openvino-genai builds has {len(constants)} constants that could be them")
    with graph.with_suffix(".bin").open("ab") as weights:
        place = {"element_type": "f32", "offset": str(weights.tell()), "size": str(values.nbytes)}
        weights.write(values.tobytes())
    for data in constants[0].iter("data"):
        data.attrib.update(place)
    for port in constants[0].iter("port"):
        port.set("precision", "FP32")
    tree.write(graph)


def _answer(message: Message) -> Message:
    """The reply is None, or else a text that says what has failed."""
    file, folder, frequencies = message.content
    try:
        _write_ir(Path(file), Path(folder))
        _replace_frequencies(Path(folder, _GRAPH), frequencies)
    except Exception as error:
        reason = f"its RoPE factors cannot be applied, which takes room for a copy in {folder}"
        return Message(pickle.dumps(f"{reason}: {library_message(error)}"))
    return Message(pickle.dumps(None))


if __name__ == "__main__":
    answer_parent(_answer)
