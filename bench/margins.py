"""How far real models are from their reference, in each precision. A false alarm would cost such a model its load.

`bench/run margins [DEVICE [MODEL...]]` needs optimum-cli on the PATH, whose PyTorch exports the models.
"""

import json
import subprocess
import sys
from pathlib import Path

import onnx

from corkage.config.server_settings import user_cache_folder
from harness import hub, models
from harness.server import CORKAGE

FOLDER = user_cache_folder().with_name("corkage-test") / "margins"
# Each has its repository, its class in transformers, and the kind of its input.
EXPORTED = {
    "ViT": ("google/vit-base-patch16-224", "AutoModelForImageClassification", "pixel_values"),
    "DINOv2": ("facebook/dinov2-small", "AutoModel", "pixel_values"),
    "E5": ("intfloat/e5-small-v2", "AutoModel", "input_ids"),
    "MPNet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel", "input_ids"),
    "DistilBERT": (
        *("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
        "input_ids",
    ),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", "input_ids"),
    "wav2vec 2.0": ("facebook/wav2vec2-base-960h", "AutoModelForCTC", "input_values"),
}
# PyTorch's exporter needs the package onnx, which its own environment lacks.
WITH_ONNX = Path(onnx.__file__).parents[1]
EXPORT = """
import sys, torch, transformers
repository, kind, main, path, with_onnx = sys.argv[1:]
sys.path.append(with_onnx)
model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager").eval()
examples = {
    "pixel_values": {main: torch.rand(2, 3, 224, 224)},
    "input_values": {main: torch.rand(2, 16000)},
    "input_ids": {main: torch.full((2, 8), 100), "attention_mask": torch.ones(2, 8, dtype=int).tril(5)},
}[main]
class First(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model
    def forward(self, *inputs):
        return self.model(**dict(zip(examples, inputs)))[0]
axes = {name: {0: "rows"} | ({} if main == "pixel_values" else {1: "length"}) for name in examples}
torch.onnx.export(First().eval(), tuple(examples.values()), path, input_names=list(examples), output_names=["y"],
                  dynamic_axes=axes, dynamo=False, opset_version=17)
"""


def resnet18(path):
    net = hub.Network("timm/resnet18.a1_in1k")
    x = net("Relu", net.convolve("image", "conv1", "bn1", 2))
    x = net("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in net.weights else 1
        y = net("Relu", net.convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        shortcut = net.convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = net("Relu", net("Add", net.convolve(y, f"{block}.conv2", f"{block}.bn2"), shortcut))
    net.linear(net("Flatten", net("GlobalAveragePool", x)), "fc", "logits")
    ports = {"image": ("FP32", [None, 3, 224, 224])}, {"logits": ("FP32", [None, 1000])}
    return models.save_onnx(path, net.nodes, *ports, net.constants)


WRITTEN = {"ResNet-18": resnet18, "ResNet-50": hub.resnet50, "DETR": hub.detr}
DOWNLOADED = {"MiniLM": "onnx/model.onnx", "MiniLM in INT8": "onnx/model_quantized.onnx"}


def model_file(name):
    if name in DOWNLOADED:
        return hub.download(hub.MINILM, DOWNLOADED[name])
    if not (path := FOLDER / f"{name}.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        if name in WRITTEN:
            WRITTEN[name](path)
        else:
            subprocess.run(
                [hub.converters_python(), "-c", EXPORT, *EXPORTED[name], path, WITH_ONNX],
                check=True,
                capture_output=True,
            )
    return path


def margin(path, device, precision, *, batches):
    """With `warn`, a model that differs still loads and tells by how much."""
    flags = ["--backend=openvino", "--verify=warn", f"--target_device={device}", "--allow_cache=false"]
    flags += ["--plugin_config", json.dumps({"INFERENCE_PRECISION_HINT": precision})]
    flags += ["--dynamic_batching={}"] * batches
    done = subprocess.run([*CORKAGE, "inspect", path, "--json", *flags], capture_output=True, text=True)
    if done.returncode:
        return f"does not load: {done.stderr.strip()[-200:]}"
    runtime = json.loads(done.stdout)
    status, _, largest, reason = runtime["verification"].values()
    rows = ", batched" if runtime["dynamic_batching"] else f", unbatched ({' '.join(runtime['warnings'])[-160:]})"
    return f"{runtime['precision']} {status} at {largest}{rows * batches}{f' ({reason[:160]})' if reason else ''}"


device, *names = sys.argv[1:] or ["CPU"]
for name in names or [*WRITTEN, *DOWNLOADED, *EXPORTED]:
    for precision in ("f32", "bf16" if device == "CPU" else "f16"):
        # DETR takes one image at a time.
        print(f"{name}: {margin(model_file(name), device, precision, batches=name != 'DETR')}", flush=True)
