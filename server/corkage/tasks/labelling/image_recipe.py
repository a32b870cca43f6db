"""How an image becomes a model's pixels, as its preprocessor_config.json and transformers' processor of it say."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError

from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.errors import LoadError, TooLarge, UnreadableModel, short_repr
from corkage.tasks.labelling.labels import Labels, read_labels
from corkage.tasks.labelling.torch_resizing import REACH, resized_as_in_torch
from corkage.tasks.model_folder import PREPROCESSOR, JsonObject, read_config, read_json
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.image_files import MAX_PIXELS, SEND_SMALLER
from corkage_client.wire.datatypes import Array

_BICUBIC = {"resample": Image.Resampling.BICUBIC}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
# These are the processors whose steps are known, each with what it assumes of the keys that a file leaves out.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {},
    "Siglip": _BICUBIC | {"size": {"height": 224, "width": 224}, "size_is_shorter_side": True},
    "Beit": _BICUBIC | {"crop_size": 224},
    "DeiT": _BICUBIC | _CROPPED | {"size": 256},
    "Bit": _BICUBIC | _CROPPED | _CLIP | {"size_is_shorter_side": True},
    "CLIP": _BICUBIC | _CROPPED | _CLIP | {"size_is_shorter_side": True},
    "MobileNetV1": _CROPPED | {"size": 256, "size_is_shorter_side": True},
    "MobileNetV2": _CROPPED | {"size": 256, "size_is_shorter_side": True},
    "ConvNext": _BICUBIC | {"size": 384, "size_is_shorter_side": True, "crop_pct": 224 / 256},
    "Detr": _IMAGENET | {"size": 800, "max_size": 1333, "size_is_shorter_side": True},
    "TimmWrapper": {},
}
# Without a name in the file, the model's type tells.
_BY_MODEL_TYPE = {"vit": "ViT", "swin": "ViT", "deit": "DeiT", "beit": "Beit", "detr": "Detr"}
_BY_MODEL_TYPE |= dict.fromkeys(["convnext", "convnextv2", "regnet", "resnet"], "ConvNext")
# From this size on, ConvNeXt's processor stretches an image and does not crop it.
_STRETCHED_FROM = 384


class _ProcessorFile(JsonObject):
    do_resize: bool = True
    size: int | dict[str, int] = 224
    size_is_shorter_side: bool = False
    max_size: int | None = None
    resample: Image.Resampling = Image.Resampling.BILINEAR
    crop_pct: float | None = None
    do_center_crop: bool = False
    crop_size: int | dict[str, int] = 0
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5
    pad_size: dict[str, int] | None = None


@dataclass
class ImageRecipe:
    """Plain values, so that every worker builds the same servable whatever becomes of the files."""

    task: Task
    labels: Labels
    model_type: str
    max_request_bytes: int
    resample: Image.Resampling
    # transformers resizes with PyTorch where it has torchvision, and otherwise with Pillow.
    resizes_as_torch: bool
    # An image is stretched to this height and width. Or else its sides are scaled alike, to the next two limits.
    stretched: tuple[int, int] | None
    shorter_side: int | None
    longer_side: int | None
    crop: tuple[int, int] | None
    # timm rounds the corner of a crop to the nearest even number, where transformers rounds it down.
    rounds_crop: bool
    scale: float
    mean: float | tuple[float, ...]
    deviation: float | tuple[float, ...]

    def pixels(self, image: Image.Image, budget: DecodeBudget) -> Array:
        """Of the shape (1, 3, height, width)."""
        height, width = self._scaled_size(image.height, image.width)
        if not 0 < height * width <= MAX_PIXELS:
            raise TooLarge(
                f"Image too narrow - one of {image.width}x{image.height} would be scaled to {width}x{height}"
            )
        kept, largest = self.crop or (height, width), max(image.height, height) * max(image.width, width)
        budget.need_working_memory(12 * largest + 36 * kept[0] * kept[1], "Resizing an image", SEND_SMALLER)
        if self.resizes_as_torch:
            image = resized_as_in_torch(image, (width, height), self.resample)
        else:
            # Models were trained on images that were scaled across first. From its release 13, Pillow may not do so.
            image = image.resize((width, image.height), self.resample).resize((width, height), self.resample)
        rounded = round if self.rounds_crop else int if self.resizes_as_torch else math.floor
        top, left = rounded((height - kept[0]) / 2), rounded((width - kept[1]) / 2)
        values = np.asarray(image.crop((left, top, left + kept[1], top + kept[0])), np.float32)
        scale, mean, deviation = (np.array(each, np.float32) for each in (self.scale, self.mean, self.deviation))
        return np.ascontiguousarray(((values * scale - mean) / deviation).transpose(2, 0, 1)[None])

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """It rounds just as transformers does, since one pixel more or less changes the scores."""
        if not self.shorter_side:
            return self.stretched or (height, width)
        short, long, wanted = min(height, width), max(height, width), float(self.shorter_side)
        if self.longer_side and long / short * wanted > self.longer_side:
            wanted = self.longer_side * short / long
        sides = (short, long) if round(wanted) == short else (round(wanted), int(wanted * long / short))
        return sides if height <= width else (sides[1], sides[0])


def read_image_recipe(folder: Path, task: Task, settings: ModelSettings, max_request_bytes: int) -> ImageRecipe:
    """Raises LoadError."""
    if (given := read_json(folder / PREPROCESSOR, dict[str, Any])) is None:
        raise UnreadableModel(f"the task {task} needs the model's {PREPROCESSOR} in {folder}")
    if settings.dynamic_batching:
        raise LoadError(f"dynamic_batching does not apply to {task}; num_streams sets how many images run at once")
    model_type, processor = read_config(folder).model_type, processor_of(folder)
    try:
        given = _from_timm(given["data_config"]) if processor == "TimmWrapper" else given
        file = _ProcessorFile(**_PROCESSORS[processor] | {key: each for key, each in given.items() if each is not None})
        size = _sides(file.size, is_shorter_side=file.size_is_shorter_side) if file.do_resize else {}
        stretched, shorter = (size["height"], size["width"]) if "height" in size else None, size.get("shortest_edge")
        crop = (sides["height"], sides["width"]) if (sides := file.do_center_crop and _sides(file.crop_size)) else None
    except (ValidationError, KeyError, TypeError) as error:
        raise UnreadableModel(
            f"{PREPROCESSOR} cannot be followed: {short_repr(' '.join(str(error).split()))}"
        ) from None
    if (
        file.pad_size
        or size.keys() - {"height", "width", "shortest_edge", "longest_edge"}
        or (size and not (stretched or shorter))
    ):
        raise LoadError(f"{PREPROCESSOR} pads or scales in a way that Corkage cannot; a Python handler can")
    if processor == "ConvNext" and shorter and file.crop_pct:
        square = shorter, shorter
        stretched, shorter, crop = (
            (None, int(shorter / file.crop_pct), square) if shorter < _STRETCHED_FROM else (square, None, crop)
        )
    longer = size.get("longest_edge") or (file.max_size if isinstance(file.size, int) else None)
    mean, deviation = (file.image_mean, file.image_std) if file.do_normalize else (0, 1)
    has_torch = given.get("backend") == "torchvision" or str(given.get("image_processor_type")).endswith("Fast")
    geometry = (
        file.resample,
        has_torch and file.resample in REACH,
        stretched,
        shorter,
        longer,
        crop,
        processor == "TimmWrapper",
    )
    scale = file.rescale_factor if file.do_rescale else 1
    return ImageRecipe(task, read_labels(folder), model_type, max_request_bytes, *geometry, scale, mean, deviation)


def processor_of(folder: Path) -> str:
    """Raises LoadError for one whose steps are not known, since a guess would give wrong scores."""
    given, config = read_json(folder / PREPROCESSOR, dict[str, Any]) or {}, read_config(folder)
    name = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "")
    family = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    family = family or ("TimmWrapper" if config.pretrained_cfg else _BY_MODEL_TYPE.get(config.model_type, ""))
    if family not in _PROCESSORS:
        raise LoadError(
            f"its images need the processor {short_repr(name or config.model_type)}, and Corkage knows only those of "
            f"{', '.join(_PROCESSORS)}. A Python handler can run it"
        )
    return family


def _sides(size: int | dict[str, int], *, is_shorter_side: bool = False) -> dict[str, int]:
    if isinstance(size, dict):
        return size
    return {"shortest_edge": size} if is_shorter_side else {"height": size, "width": size}


def _from_timm(data: dict[str, Any]) -> dict[str, Any]:
    (_, height, width), mode = data["input_size"], data["crop_mode"]
    if mode not in ("center", "squash") or height != width:
        raise LoadError(f"timm's crop_mode {short_repr(mode)} for {width}x{height} is not supported")
    return {
        "size": int(height / data["crop_pct"]),
        "size_is_shorter_side": mode == "center",
        "resample": Image.Resampling[data["interpolation"].upper()],
        "do_center_crop": True,
        "crop_size": height,
        "image_mean": data["mean"],
        "image_std": data["std"],
    }
