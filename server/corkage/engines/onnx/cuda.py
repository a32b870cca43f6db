"""The libraries that ONNX Runtime's CUDA provider needs."""

import ctypes
import io
import re
from contextlib import redirect_stdout

import onnxruntime as ort

_DRIVER = "libcuda.so.1"


def load_cuda_libraries() -> None:
    """Those that pip has installed are not on the linker's path."""
    ort.preload_dlls()


def missing_cuda_libraries() -> str | None:
    """Says what cannot be loaded, and how to get it. ONNX Runtime itself names them only in print."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    if names := ", ".join(re.findall(r"Failed to load (\S+):", printed.getvalue())):
        return f'it cannot load {names}. Run: pip install "onnxruntime-gpu[cuda,cudnn]"'
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return f"it cannot load {_DRIVER}. Install NVIDIA's driver, or start the container with --gpus all"
    return None
