"""Sentences of many lengths and large photographs, each with a check of its answer against ONNX Runtime's."""

import re
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import sklearn.datasets

from grpc_load import request
from harness.calls import strings
from lab import LAB, MODELS, install

MEAN, SCALE = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
# These photographs come with scikit-image and scikit-learn, whose documentation gives their authors and licences.
OF_SCIKIT_IMAGE = [
    "astronaut",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "hubble_deep_field",
    "motorcycle_left",
    "rocket",
]


@cache
def reference(model):
    options = onnxruntime.SessionOptions()
    # Threads that spin would take cores from the servers.
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(MODELS / f"{model}.onnx", options, providers=["CPUExecutionProvider"])


def is_close(expected, actual, tolerance=2e-3):
    assert actual.shape == expected.shape and np.abs(actual - expected).max() <= tolerance, "a wrong answer"


def sentences(lengths, count=232):
    """Made-up tokens, with each length equally often, in a seeded order."""
    random = np.random.default_rng(0)
    for length in random.permutation(np.resize(lengths, count)):
        ones = np.ones((1, length), np.int64)
        yield {
            "input_ids": random.integers(1000, 20000, ones.shape),
            "attention_mask": ones,
            "token_type_ids": 0 * ones,
        }


def sentence_requests(lengths):
    answers = [(inputs, reference("minilm").run(None, inputs)[0]) for inputs in sentences(lengths)]
    return [request("minilm", inputs, partial(is_close, answer)) for inputs, answer in answers]


def photographs():
    """Ten JPEG files, enlarged to 1920 by 1080."""
    data = next(install("photographs", ["--no-deps", "scikit-image"]).glob("lib/*/site-packages/skimage/data"))
    originals = [next(data.glob(f"{name}.*g")) for name in OF_SCIKIT_IMAGE]
    originals += Path(sklearn.datasets.__file__).with_name("images").glob("*.jpg")
    (folder := LAB / "1080p").mkdir(exist_ok=True)
    for path in originals:
        enlarged = cv2.resize(cv2.imread(path), (1920, 1080), interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(folder / f"{path.stem}.jpg", enlarged, [cv2.IMWRITE_JPEG_QUALITY, 90])
    return sorted(folder.iterdir())


def views_of_photographs(folder, count, seed, size=(1920, 1080)):
    """JPEG files that each show another part of a photograph, of at least a third of its area, mirrored or not."""
    random, originals = np.random.default_rng(seed), [cv2.imread(path) for path in photographs()]
    folder.mkdir()
    for index in range(count):
        whole, share = originals[random.integers(len(originals))], random.uniform(0.6, 1)
        height, width = (int(share * side) for side in whole.shape[:2])
        top, left = random.integers(len(whole) - height + 1), random.integers(whole.shape[1] - width + 1)
        view = whole[top : top + height, left : left + width][:, :: random.choice([1, -1])]
        cv2.imwrite(folder / f"{index}.jpg", cv2.resize(view, size), [cv2.IMWRITE_JPEG_QUALITY, 90])
    return sorted(folder.iterdir())


@cache
def manual_sections(most_sentences=600):
    """The title and the sentences of some sections of the manual."""
    sections = []
    for page in sorted(Path(__file__).parents[1].glob("docs/reference/*.md")):
        for title, body in re.findall(r"(?ms)^##+ (.*?)$(.*?)(?=^#|\Z)", page.read_text()):
            prose = " ".join(line for line in body.splitlines() if not line.startswith(("|", "`", " ")))
            if texts := [each for each in re.split(r"(?<=\.) ", prose.strip()) if 10 < len(each) < 400][:32]:
                sections.append((title, texts))
    totals = accumulate(len(texts) for _, texts in sections)
    return [section for section, total in zip(sections, totals, strict=True) if total <= most_sentences]


def as_tensor(path, decoding=cv2.IMREAD_COLOR):
    rgb = cv2.resize(np.float32(cv2.imread(path, decoding)), (224, 224))[..., ::-1]
    return np.ascontiguousarray(((rgb - MEAN) / SCALE).transpose(2, 0, 1)[None], "f")


def logits(tensor):
    return reference("resnet50").run(None, {"image": tensor})[0]


@cache
def logits_of_file(path, decoding):
    return logits(as_tensor(path, decoding))


def tensor_requests(paths, check=is_close):
    tensors = map(as_tensor, paths)
    return [request("resnet50", {"image": each}, partial(check, logits(each))) for each in tensors]


def jpeg_requests(paths, check, decoding=cv2.IMREAD_COLOR, shape=(1,)):
    """`check` takes the expected logits and the actual ones."""
    checks = [partial(check, logits_of_file(path, decoding)) for path in paths]
    return [
        request("resnet50-jpeg", {"image": strings(path.read_bytes()).reshape(shape)}, own)
        for path, own in zip(paths, checks, strict=True)
    ]
