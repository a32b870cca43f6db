"""The libraries and the cards that ONNX Runtime's CUDA provider needs."""

import ctypes
import io
import re
from contextlib import redirect_stdout
from functools import cache

import onnxruntime as ort

_DRIVER = "libcuda.so.1"
_NO_DEVICE = 100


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


@cache
def cuda_cards() -> dict[str, str] | None:
    """Maps each device to its card's name. Gives None if the driver cannot say, and a load then explains why."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    count, card, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if (status := driver.cuInit(0)) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return {} if status == _NO_DEVICE else None
    cards = {}
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(card), index) or driver.cuDeviceGetName(name, len(name), card):
            return None
        cards[f"CUDA.{index}" if count.value > 1 else "CUDA"] = name.value.decode(errors="replace")
    return cards
