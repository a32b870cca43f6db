"""Reads a model's files into an OpenVINO graph."""

from pathlib import Path
from typing import Any

from corkage.engines.failures import plain_message
from corkage.engines.files import SAVED_MODEL, own_files, private_copy
from corkage.engines.openvino.core import core
from corkage.engines.openvino.tensorflow_operations import INSTALL_TENSORFLOW, prepare_front_end, spell_out_quantisation
from corkage.engines.signatures.saved_model import saved_model_signature
from corkage.engines.signatures.signature import Signature
from corkage.engines.signatures.tflite import tflite_signature
from corkage.errors import UnreadableModel


def read_signature(path: Path, *, is_adapted: bool) -> Signature:
    if path.name == SAVED_MODEL:
        return saved_model_signature(path.read_bytes(), is_adapted=is_adapted)
    return tflite_signature(path.read_bytes()) if path.suffix.lower() == ".tflite" else Signature()


def read_model(
    path: Path, external: list[str], *, rewritten: bytes | None = None, mapped: bool = False, is_private: bool = False
) -> Any:
    """Reads the model, from a private copy if need be. `external` names the files with an ONNX model's weights."""
    if path.suffix.lower() == ".pb":
        prepare_front_end(path)
    # OpenVINO refuses weights that are links out of the model's folder, as they are in the hub's cache.
    has_links = any((path.parent / name).resolve() != path.parent.resolve() / name for name in (path.name, *external))
    if rewritten or (mapped and not is_private) or (external and has_links):
        with private_copy(path, own_files(path, external)) as private:
            if rewritten:
                private.write_bytes(rewritten)
            return _read(private, mapped)
    return _read(path, mapped)


def _read(file: Path, mapped: bool) -> Any:
    is_tensorflows = file.suffix.lower() == ".pb"
    try:
        source = file.parent if file.name == SAVED_MODEL else file
        model = core().read_model(str(source), config={"ENABLE_MMAP": mapped})
    except Exception as error:  # Each front end has exception classes of its own.
        advice = f". {INSTALL_TENSORFLOW}" if is_tensorflows and "OpConversionFailure" in str(error) else ""
        raise UnreadableModel(f"OpenVINO cannot read {file.name}: {plain_message(error)}{advice}") from None
    if is_tensorflows:
        spell_out_quantisation(model)
    return model
