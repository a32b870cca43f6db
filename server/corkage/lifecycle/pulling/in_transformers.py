"""A program for the converter's own Python: it traces a model for images, and keeps transformers' answers beside an IR.

It imports nothing of Corkage. Its one argument is a JSON object, whose keys `main` takes.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch
import transformers
from PIL import Image

_CLASSES = {
    "feature-extraction": "AutoModel",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "image-classification": "AutoModelForImageClassification",
    "object-detection": "AutoModelForObjectDetection",
}
# The rows of a request are equally long, since models differ in what they give for padding.
_TEXTS = (
    (["The wine is red."],),
    (["Marie Curie moved from Warsaw to Paris in 1891, and won two Nobel prizes there."] * 2,),
    (["Which wine is red?"], ["Merlot is red, and Riesling is white."]),
)
_LARGEST_KEPT_SIDE = 416


def main(
    task: str, source: str, output: str, answers: str | None, traces: bool, halves: bool, trusts_code: bool
) -> None:
    trust, file = {"trust_remote_code": trusts_code}, Path(output, "openvino_model.xml")
    model, report = getattr(transformers, _CLASSES[task]).from_pretrained(source, output_loading_info=True, **trust)
    # An embedding does not use the pooler that many models are saved without.
    if (missing := sorted(report["missing_keys"])) and task != "feature-extraction":
        print(f"The model has no weights for {', '.join(missing[:3])}, so it was not trained for {task}")
        raise SystemExit(3)
    model = model.float().eval()
    if traces:
        requests = _traced(model, transformers.AutoImageProcessor.from_pretrained(source, **trust), file, halves)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **trust)
        requests = [dict(tokenizer(*texts, return_tensors="pt")) for texts in _TEXTS]
    if answers:
        _keep_answers(model, requests, file, Path(output, answers))


def _traced(model: Any, processor: Any, file: Path, halves: bool) -> list[dict[str, Any]]:
    """Gives two other images than the one that it has traced with, to show whether that one left its mark."""
    example, *images = (processor(_picture(seed), return_tensors="pt")["pixel_values"] for seed in range(3))
    is_fixed = images[0].shape == images[1].shape
    names = ["logits", "pred_boxes"] if type(model).__name__.endswith("ForObjectDetection") else ["logits"]

    class Bare(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, pixel_values: Any) -> Any:
            outputs = self.model(pixel_values)
            return tuple(outputs[name] for name in names)

    if not is_fixed:
        side = _LARGEST_KEPT_SIDE
        example, images = example[..., :side, : side - 50], [images[0][..., :250, :side], images[1][..., :side, :301]]
    shape = list(example.shape) if is_fixed else [1, example.shape[1], -1, -1]
    with torch.no_grad():
        converted = ov.convert_model(Bare().eval(), example_input=example, input=[ov.PartialShape(shape)])
    for port, name in zip([*converted.inputs, *converted.outputs], ["pixel_values", *names], strict=True):
        port.get_tensor().set_names({name})
    ov.save_model(converted, file, compress_to_fp16=halves)
    # These two have every key that the originals leave to transformers.
    model.config.architectures = [type(model).__name__]
    config = model.config.to_dict() | {"id2label": model.config.id2label}
    file.with_name("config.json").write_text(json.dumps(config, indent=1, default=str))
    # The backend says which library has resized the images, which changes their scores a little.
    steps = json.loads(processor.to_json_string()) | {"backend": getattr(processor, "backend", None)}
    file.with_name("preprocessor_config.json").write_text(json.dumps(steps, indent=1))
    return [{"pixel_values": each} for each in images]


def _picture(seed: int) -> Image.Image:
    """Smooth patches of colour, in a size of its own."""
    patches = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(patches).resize((400 + 90 * seed, 500 - 70 * seed), Image.Resampling.BICUBIC)


def _keep_answers(model: Any, requests: list[dict[str, Any]], file: Path, answers: Path) -> None:
    converted, kept = ov.Core().read_model(file), dict[str, Any]()
    inputs = {name for port in converted.inputs for name in port.get_names()}
    for number, request in enumerate(requests):
        fed = dict(request)
        if (ids := request.get("input_ids")) is not None:
            fed.setdefault("token_type_ids", torch.zeros_like(ids))
            fed.setdefault("position_ids", torch.arange(ids.shape[1]).expand_as(ids))
        with torch.no_grad():
            outputs = model(**{name: each for name, each in request.items() if name in inputs})
        kept |= {f"{number}/in/{name}": each.numpy() for name, each in fed.items() if name in inputs}
        names = (name for port in converted.outputs for name in port.get_names() if name in outputs)
        kept |= {f"{number}/out/{name}": outputs[name].numpy() for name in names}
    digests = [hashlib.sha256(each.read_bytes()).hexdigest() for each in (file, file.with_suffix(".bin"))]
    np.savez_compressed(answers, framework=f"transformers {transformers.__version__}", sha256=digests, **kept)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
