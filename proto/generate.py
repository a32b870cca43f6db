"""Regenerates the descriptor sets and type stubs: `python proto/generate.py [OUTPUT_ROOT]`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROTO = Path(__file__).resolve().parent
# Each source becomes <module>.binpb and <module>.pyi, beside the <module>.py that loads it.
MODULES = {
    "inference": "client/corkage_client/wire/inference",
    "introspection": "client/corkage_client/wire/introspection",
    "health": "server/corkage/api/admin/health_messages",
    "reflection": "server/corkage/api/transport/grpc/reflection_messages",
    "tensorflow_serving": "server/corkage/api/tfs/messages",
    "graph": "server/corkage/servables/graphs/messages",
    "saved_model": "server/corkage/engines/signatures/messages",
    "triton_config": "server/corkage/config/triton_messages",
    "onnx_outline": "server/corkage/engines/onnx/messages",
}


def generate(root: Path) -> None:
    stub_plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    for source, module in MODULES.items():
        target = root / module
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as stubs:
            options = [f"--descriptor_set_out={target}.binpb", f"--plugin={stub_plugin}", f"--mypy_out=quiet:{stubs}"]
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}"]
            subprocess.run([*protoc, "--include_imports", *options, f"{source}.proto"], check=True)
            shutil.copyfile(Path(stubs, f"{source}_pb2.pyi"), f"{target}.pyi")


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else PROTO.parent)
