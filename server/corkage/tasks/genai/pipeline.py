"""openvino-genai's continuous batching pipeline, as it is set up for a model and given requests."""

from contextlib import nullcontext
from itertools import count
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from corkage.devices.targets import CPU
from corkage.engines.files import VISION_MODEL
from corkage.errors import LoadError
from corkage.tasks.genai.grammars import structured_output
from corkage.tasks.genai.messages import CacheUse, Launch, TextOrder
from corkage.tasks.genai.shared_blocks import SharedBlocks
from corkage.tasks.genai.shifted_logits import with_shifted_logits

DEFAULT_LIMIT = 256
_NO_LIMIT = 2**63


class BatchingPipeline:
    def __init__(self, launch: Launch, properties: dict[str, Any]) -> None:
        settings, scheduler = launch.settings, genai.SchedulerConfig()
        self.context, self.slots = settings.max_length, settings.max_num_seqs or DEFAULT_LIMIT
        scheduler.dynamic_split_fuse = settings.dynamic_split_fuse is not False
        scheduler.enable_prefix_caching = settings.enable_prefix_caching is not False
        scheduler.max_num_batched_tokens = self.tokens_a_step = settings.max_num_batched_tokens or (
            DEFAULT_LIMIT if scheduler.dynamic_split_fuse else self.context or DEFAULT_LIMIT
        )
        scheduler.max_num_seqs = min(self.slots, self.tokens_a_step)
        scheduler.cache_size = settings.cache_size or 0
        scheduler.cache_interval_multiplier = settings.cache_interval_multiplier
        self.takes_images = (launch.path / VISION_MODEL).exists()
        # A CPU adds to the logits in FP32 even where it computes in BF16. In FP16 the shift would round them.
        shifts = settings.penalties != "repetition" and launch.target == CPU and launch.precision != "FP16"
        with with_shifted_logits(launch.path) if shifts else nullcontext() as shifted:
            if settings.penalties == "frequency" and not shifted:
                reason = "frequency_penalty and presence_penalty would come out wrong for this model on this device"
                raise LoadError(f"{reason}; set penalties to repetition")
            self.penalties = "frequency" if shifted else "repetition"
            path, device = shifted or launch.path, str(launch.target)
            self._pipeline = genai.ContinuousBatchingPipeline(path, scheduler, device, properties)
        self.stop_ids: set[int] = self._pipeline.get_config().stop_token_ids
        self._ids = count()
        self.shared_blocks = SharedBlocks() if scheduler.enable_prefix_caching else None
        # Once this is set, whoever drives the pipeline has to call `grow`.
        self.is_grown_by_hand = False

    def step(self) -> None:
        self._pipeline.step()

    @property
    def cache_use(self) -> CacheUse:
        """As it was during the last step."""
        metrics = self._pipeline.get_metrics()
        return CacheUse(round(metrics.cache_size_in_bytes * metrics.cache_usage / 100), metrics.cache_size_in_bytes)

    @property
    def has_linear_attention(self) -> bool:
        """It is known after the first step."""
        return bool(self._pipeline.get_metrics().la_peak_pool_blocks)

    def add(self, request: TextOrder) -> Any:
        """Returns its handle. Unless the request `is_limited_by_library`, the caller has to stop it at its limit."""
        # The model's own file may ask for things that the server has not planned for, such as beams.
        config = genai.GenerationConfig()
        config.apply_chat_template, config.max_length = False, _NO_LIMIT
        for name, value in request.sampling.items():
            setattr(config, name, value)
        if request.grammar:
            config.structured_output_config = structured_output(request.grammar)
        if self.shared_blocks:
            self.shared_blocks.note(request.prompt)
        if isinstance(request.prompt, str):
            # Only the library knows how many tokens the images take. It heeds the context only with no other limit.
            config.max_length = self.context
            images = [ov.Tensor(np.array(image, order="C")) for image in request.images]
            return self._pipeline.add_request(next(self._ids), request.prompt, images, config)
        config.max_new_tokens = request.max_tokens
        if self.is_grown_by_hand and not request.is_limited_by_library:
            # The library reserves room for a prompt and its limit, or for twice the prompt, even if a hundred answers
            # share that prompt. It adds the two in 64 bits, so with this limit it reserves nothing.
            config.max_new_tokens = 2**64 - len(request.prompt)
        return self._pipeline.add_request(next(self._ids), ov.Tensor(request.prompt[None].astype(np.int64)), config)

    def grow(self, blocks: int) -> Any:
        """The next step makes the cache this large, if the handle that this returns is kept until then."""
        # The library has no call for this, but it reserves a block for each sequence that a request asks for.
        config = genai.GenerationConfig(max_new_tokens=1, do_sample=True, top_k=1, num_return_sequences=blocks)
        prompt = np.zeros((1, 1), np.int64)
        if self.shared_blocks:
            self.shared_blocks.note(prompt[0])
        return self._pipeline.add_request(next(self._ids), ov.Tensor(prompt), config)
