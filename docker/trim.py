"""Shrinks the environment that runs this, and moves the GPU and NPU plugins to the folder in the first argument."""

import compileall
import filecmp
import itertools
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("platlib"))

# C libraries, headers and test suites, which no Python program loads.
UNUSED = ("onnxruntime/capi/libonnxruntime.so*", "openvino/include", "numpy/**/tests", "sympy/**/tests")
# LiteRT runs only on the CPU here.
FOR_OTHER_DEVICES = ("ai_edge_litert/vendors", "ai_edge_litert/tools/apply_plugin_main", "ai_edge_litert/*WebGpu*.so")
# Named one by one, since `strip` can break a library that was patched to fit its wheel.
WITH_DEBUG_SYMBOLS = ("ml_dtypes/*.so", "uvloop/*.so", "csimdjson*.so")
FOR_ACCELERATORS = ("openvino/libs/cache.json", "*/*/libopenvino_intel_[gn]pu_*")
# The server never imports these, so their bytecode would only take room.
NOT_PRECOMPILED = re.compile(r"-packages/(pip|setuptools|sympy|mpmath|onnxruntime/(transformers|tools|quantization))/")


def matching(patterns):
    return [path for pattern in patterns for path in PACKAGES.glob(pattern)]


def remove(paths):
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def link_copies(folder):
    """A wheel cannot hold links, so it holds a library once under each of its names."""
    for kept, other in itertools.combinations(sorted(folder.glob("*.so*")), 2):
        if not kept.is_symlink() and not other.is_symlink() and filecmp.cmp(kept, other, shallow=False):
            other.unlink()
            other.symlink_to(kept.name)


def move(paths, destination):
    destination.mkdir()
    for path in paths:
        target = destination / path.relative_to(sys.prefix)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)


if __name__ == "__main__":
    remove(matching(UNUSED + FOR_OTHER_DEVICES))
    remove(matching(["**/__pycache__"]))
    subprocess.run(["strip", "--strip-debug", *matching(WITH_DEBUG_SYMBOLS)], check=True)
    move(matching(FOR_ACCELERATORS), Path(sys.argv[1]))
    link_copies(PACKAGES / "onnxruntime/capi")
    # Under a read-only root, Python could not keep the bytecode and would compile it at every start.
    compileall.compile_dir(PACKAGES, rx=NOT_PRECOMPILED, quiet=1)
