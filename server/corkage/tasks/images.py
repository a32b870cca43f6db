"""Text in, images out, perhaps starting from a given image."""

import secrets
from typing import Any, NamedTuple

from corkage.config.task_settings import Resolution
from corkage.errors import InvalidField, LoadError
from corkage.tasks.genai.messages import ImageOrder
from corkage.tasks.generative import GenerativeLoadSpec, GenerativeServable, OpenOrder
from corkage_client.wire.datatypes import Array

# Every diffusion model can work on sides that are a multiple of this.
_SIDE_STEP = 16


class DiffusionOptions(NamedTuple):
    """What one request may choose. None leaves it to the model."""

    size: Resolution | None
    n: int | None
    steps: int | None
    seed: int | None
    # These go to openvino-genai under their own names.
    others: dict[str, Any]


class ImageGenerator(GenerativeServable):
    def __init__(self, spec: GenerativeLoadSpec) -> None:
        super().__init__(spec)
        settings = spec.settings
        self._largest = settings.max_resolution or Resolution(4096, 4096)
        self._most_images = settings.max_num_images_per_prompt or 10
        self._most_steps = settings.max_num_inference_steps or 100
        self._size = settings.default_resolution or (settings.resolution or [Resolution(*self._traits["size"])])[0]
        self._steps = settings.default_num_inference_steps or min(self._traits["steps"], self._most_steps)
        self._count = settings.num_images_per_prompt or 1
        try:
            self._check(self._size if settings.default_resolution else None, self._count, self._steps)
        except InvalidField as error:
            raise LoadError(f"its defaults lie beyond its own limits: {error}") from None

    async def generate(
        self, prompt: str, options: DiffusionOptions, image: Array | None, mask: Array | None
    ) -> list[bytes]:
        """PNG files. The image and the mask are RGB, and the mask is white where the image is to be painted anew."""
        if image is not None and not self._traits["can_edit"]:
            raise InvalidField.of("model", "it has no vae_encoder, and so cannot edit images")
        size = options.size or (self._size if image is None else self._size_for(image))
        count, steps = options.n or self._count, options.steps or self._steps
        self._check(size, count, steps)
        config = options.others | size._asdict() | {"num_inference_steps": steps}
        if self._settings.guidance_scale is not None:
            config.setdefault("guidance_scale", self._settings.guidance_scale)
        # Some of the library's schedulers divide by the number of steps that are left.
        if config.get("strength", 1) * steps < 1:
            raise InvalidField.of("strength", f"it leaves none of the {steps} steps")
        seed = secrets.randbits(32) if options.seed is None else options.seed
        request = ImageOrder(prompt, [seed + index for index in range(count)], config, image, mask)
        files: list[bytes] = await self._last_reply(OpenOrder(request, 0 if image is None else image.nbytes), list)
        return files

    def _size_for(self, image: Array) -> Resolution:
        if self._settings.resolution or self._settings.default_resolution:
            return self._size
        return Resolution(*(max(_SIDE_STEP, side - side % _SIDE_STEP) for side in (image.shape[1], image.shape[0])))

    def _check(self, size: Resolution | None, count: int, steps: int) -> None:
        if size and (allowed := self._settings.resolution) and size not in allowed:
            raise InvalidField.of("size", f"Expected: {' or '.join(map(str, allowed))}; Actual: {size}")
        if size and (size.width > self._largest.width or size.height > self._largest.height):
            raise InvalidField.of("size", f"Expected: at most {self._largest}; Actual: {size}")
        for field, actual, most in (("n", count, self._most_images), ("num_inference_steps", steps, self._most_steps)):
            if actual > most:
                raise InvalidField.of(field, f"Expected: at most {most}; Actual: {actual}")

    def describe_task(self) -> dict[str, Any]:
        return super().describe_task() | {
            "default_resolution": str(self._size),
            "max_resolution": str(self._largest),
            "default_num_inference_steps": self._steps,
            "max_num_inference_steps": self._most_steps,
            "max_num_images_per_prompt": self._most_images,
        }
