"""Making and editing images."""

import base64
import io
import time
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field, PlainValidator

from corkage.api.openai.media import rgba_pixels
from corkage.api.openai.replies import Context, FileReply, Reply
from corkage.api.openai.schemas import Count, FormRequest, Request
from corkage.config.task_settings import Resolution, parse_resolution
from corkage.errors import InvalidField
from corkage.runtime.turns import Interruptible
from corkage.tasks.images import DiffusionOptions, ImageGenerator
from corkage.tensors.decoding import DecodeBudget
from corkage_client.wire.datatypes import Array

_Prompt = Annotated[str, Field(max_length=32_000)]
_AS_THEY_ARE = {
    *("prompt_2", "prompt_3", "negative_prompt", "negative_prompt_2", "negative_prompt_3"),
    *("guidance_scale", "strength", "max_sequence_length"),
}


# Base64 has no padding after a multiple of three bytes.
_ENCODED_AT_ONCE = 3 * 2**18


def _only(usual: object) -> AfterValidator:
    """Unlike a Literal, this comes after a form's text has become a number or a Boolean."""

    def check(value: object) -> object:
        if value != usual:
            raise ValueError(str(usual).lower())
        return value

    return AfterValidator(check)


def _size(value: object) -> Resolution | None:
    return None if value == "auto" else parse_resolution(value)


class ImageRequest(Request):
    """As in OVMS, any other field is an error."""

    model_config = ConfigDict(extra="forbid")

    prompt: _Prompt
    prompt_2: _Prompt | None = None
    prompt_3: _Prompt | None = None
    negative_prompt: _Prompt | None = None
    negative_prompt_2: _Prompt | None = None
    negative_prompt_3: _Prompt | None = None
    size: Annotated[Resolution | None, PlainValidator(_size, json_schema_input_type=str)] = None
    """The width and the height, as in 512x512."""
    width: Count | None = None
    height: Count | None = None
    n: Count | None = None
    num_images_per_prompt: Count | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Annotated[float, Field(ge=0, le=1000)] | None = None
    strength: Annotated[float, Field(gt=0, le=1)] | None = None
    """For an edit, how far the result may move from the image."""
    rng_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Default: a random one."""
    max_sequence_length: Annotated[int, Field(ge=1, le=512)] | None = None
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png"] = "png"
    # The rest are OpenAI's, with the values that ask for nothing more.
    background: Literal["auto", "opaque"] = "auto"
    quality: Literal["auto", "standard"] = "auto"
    moderation: Literal["auto", "low"] = "auto"
    """No image is filtered."""
    output_compression: Annotated[int, _only(100)] = 100
    frame_count: Annotated[int, _only(1)] = 1
    partial_images: Annotated[int, _only(0)] = 0
    stream: Annotated[bool, _only(False)] = False
    user: str | None = None
    safety_identifier: str | None = None


class ImageEditRequest(ImageRequest, FormRequest):
    model_config = ConfigDict(strict=False)

    image: bytes
    mask: bytes | None = None
    """The image is painted anew where the mask is transparent or, if it is nowhere transparent, where it is white."""
    input_fidelity: Literal["low"] = "low"
    store: Annotated[bool, _only(False)] = False


async def generations(context: Context, request: ImageRequest) -> Reply:
    model, options, image, mask = await context.call.task(ImageGenerator), _options(request), None, None
    if isinstance(request, ImageEditRequest):
        image, mask = await model.turns.run(_image_and_mask(request, context.budget))
    files = await model.generate(request.prompt, options, image, mask)
    with context.call.memory.part() as encoding:
        encoding.add(3 * sum(map(len, files)))
        return FileReply("application/json", await model.turns.run(_document(files)))


def _document(files: list[bytes]) -> Interruptible[bytes]:
    """It is written in pieces, since it may have hundreds of megabytes."""
    document = io.BytesIO()
    document.write(b'{"created":%d,"data":[' % time.time())
    for index, file in enumerate(files):
        document.write(b',{"b64_json":"' if index else b'{"b64_json":"')
        for start in range(0, len(file), _ENCODED_AT_ONCE):
            document.write(base64.b64encode(file[start : start + _ENCODED_AT_ONCE]))
            yield
        document.write(b'"}')
    document.write(b"]}")
    return document.getvalue()


def _options(request: ImageRequest) -> DiffusionOptions:
    size = request.size
    if request.width or request.height:
        if size or not (request.width and request.height):
            raise InvalidField.of("size", "Expected: either size, or both width and height")
        size = Resolution(request.width, request.height)
    if request.n and request.num_images_per_prompt:
        raise InvalidField.of("n", "Expected: either n or num_images_per_prompt")
    others = request.model_dump(include=_AS_THEY_ARE, exclude_none=True)
    return DiffusionOptions(
        size, request.n or request.num_images_per_prompt, request.num_inference_steps, request.rng_seed, others
    )


def _image_and_mask(request: ImageEditRequest, budget: DecodeBudget) -> Interruptible[tuple[Array, Array | None]]:
    image, _ = rgba_pixels(request.image, "the image", budget)
    # The pixels are copied twice on their way to the model's process, and a mask has as many.
    budget.reserve(3 * image.nbytes * (1 if request.mask is None else 2))
    if request.mask is None:
        return image, None
    yield
    mask, alpha = rgba_pixels(request.mask, "the mask", budget)
    if mask.shape != image.shape:
        sizes = [Resolution(each.shape[1], each.shape[0]) for each in (image, mask)]
        raise InvalidField.of("mask", f"Expected: {sizes[0]}, as the image is; Actual: {sizes[1]}")
    # OpenAI's masks are transparent where OVMS's are white.
    return image, mask if alpha is None or alpha.min() == 255 else np.dstack([255 - alpha] * 3)
