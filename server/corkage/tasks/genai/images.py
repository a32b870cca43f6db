"""Makes and edits images with a diffusion model."""

import io
import re
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from PIL import Image

from corkage.config.json_files import JsonFile
from corkage.errors import InvalidRequest, TooLong
from corkage.tasks.genai.callers import Caller, SerialEngine, library_message
from corkage.tasks.genai.messages import ImageOrder, Launch

# The library checks a request's parameters in these files, before anything runs.
_CHECKS_OF_PARAMETERS = re.compile(r"/image_generation/(generation_config\.|schedulers/|\w+_pipeline\.)")
_NO_LIMIT = 2**20


class ImageEngine(SerialEngine):
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        arguments = launch.path, str(launch.target)
        if can_edit := (launch.path / "vae_encoder").is_dir():
            # The three share their models. Made in any other order, the one that inpaints kills the process.
            self._inpainting = genai.InpaintingPipeline(*arguments, **properties)
            self._from_image = genai.Image2ImagePipeline(self._inpainting)
            self._from_text = genai.Text2ImagePipeline(self._inpainting)
        else:
            self._from_text = genai.Text2ImagePipeline(*arguments, **properties)
        config = self._from_text.get_generation_config()
        self.traits = {"can_edit": can_edit, "size": (config.width, config.height), "steps": config.num_inference_steps}
        # Of several text encoders, the last reads the most.
        encoder = max(launch.path.glob("text_encoder*"))
        tokenizer = encoder.with_name(encoder.name.replace("text_encoder", "tokenizer"))
        self._tokenizer = genai.Tokenizer(tokenizer, ENABLE_MMAP=False)
        self._positions = JsonFile(encoder / "config.json").parse().get("max_position_embeddings", _NO_LIMIT)
        self._sequence_length = config.max_sequence_length if config.max_sequence_length > 0 else _NO_LIMIT

    def _check_prompts(self, request: ImageOrder) -> None:
        """The library would silently drop the end of a long one."""
        most = min(self._positions, request.options.get("max_sequence_length", self._sequence_length))
        for field, text in ({"prompt": request.prompt} | request.options).items():
            if "prompt" in field:
                length = self._tokenizer.encode(text, max_length=_NO_LIMIT, pad_to_max_length=False).input_ids.size
                if length > most:
                    raise TooLong(f"The {field} is too long - Expected: at most {most} tokens; Actual: {length}", field)

    def answer(self, request: ImageOrder, caller: Caller) -> list[bytes]:
        self._check_prompts(request)
        given = [np.array(each[None], order="C") for each in (request.image, request.mask) if each is not None]
        pipeline = self._from_text if not given else self._from_image if len(given) == 1 else self._inpainting
        files = []
        # Each image has a run of its own, since a batch takes as many times the memory, and cannot be inpainted.
        for seed in request.seeds:
            options = request.options | {"rng_seed": seed, "callback": lambda *_: caller.has_left()}
            try:
                pixels = pipeline.generate(request.prompt, *map(ov.Tensor, given), **options)
            except RuntimeError as error:
                if _CHECKS_OF_PARAMETERS.search(str(error)):
                    raise InvalidRequest(f"The model refuses the request - {library_message(error)}") from None
                raise
            if caller.has_left():
                break
            Image.fromarray(pixels.data[0]).save(file := io.BytesIO(), "PNG")
            files.append(file.getvalue())
        return files
