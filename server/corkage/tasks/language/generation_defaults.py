"""How a model's files want it to sample and to stop. A key is applied, or changes nothing, or fails the load."""

import re
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from corkage.errors import UnreadableModel, short_repr
from corkage.tasks.model_folder import CONFIG, GENERATION_CONFIG, JsonObject, read_json

_WITHOUT_EFFECT = re.compile(
    "|".join(
        (
            # These say where the file comes from, and name tokens that transformers does not steer by.
            r"_from_model_config|_commit_hash|transformers_version|trust_remote_code|chat_format|(?!forced)\w+_token_id",
            # These are about speed and memory, and about what `generate` returns beside the tokens.
            r"use_cache|cache_(implementation|config)|max_cache_len|low_memory|prefill_chunk_size|attn_implementation",
            r"(compile|continuous_batching)_config|disable_compile|output_(attentions|hidden_states|scores|logits)",
            r"return_(dict_in_generate|legacy_cache)|renormalize_logits|remove_invalid_values",
            # A draft speeds an answer up without changing it.
            r"num_assistant_tokens(_schedule)?|assistant_(confidence_threshold|early_exit|lookbehind)|is_assistant",
            r"target_lookbehind|prompt_lookup_num_tokens|max_matching_ngram_size|use_mtp|speculation_type",
            # These are for the part of Qwen's Omni models that reads an answer aloud, which is never run.
            r"talker_\w+",
            # The request decides the number and the length of its answers, and the last two count only with beams.
            r"max_(length|new_tokens|time|window_size)|num_return_sequences|length_penalty|early_stopping",
        )
    )
)
# Corkage cannot apply these. Each asks for nothing while it has this value, and so does a null.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), 0),
    **{key: [] for key in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "top_h", "dola_layers", "constraints")),
    "token_healing": False,
}


class Sampling(JsonObject):
    """These have the names of a request's fields, whose defaults they are."""

    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = None
    min_p: float | None = Field(default=None, ge=0, lt=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)


class GenerationDefaults(Sampling):
    model_config = ConfigDict(extra="allow")

    do_sample: bool | None = None
    stop_strings: str | list[str] | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        given = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return given | {"temperature": 0.0} if self.do_sample is False else given

    @property
    def stops(self) -> list[str]:
        given = [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings or []
        return list(filter(None, given))

    @property
    def end_ids(self) -> set[int]:
        given = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []
        # Some files say with -1 that there is none.
        return {index for index in given if index >= 0}


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    """Without a file of their own, transformers takes them from among the other keys of the model's config."""
    path = folder / (GENERATION_CONFIG if (folder / GENERATION_CONFIG).is_file() else CONFIG)
    defaults = read_json(path, GenerationDefaults) or GenerationDefaults()
    others = {
        key: value for key, value in (defaults.model_extra or {}).items() if path.name != CONFIG or key in _NEUTRAL
    }
    refused = [
        f"{short_repr(key)}: {short_repr(value)}"
        for key, value in others.items()
        if value not in (None, _NEUTRAL.get(key)) and not _WITHOUT_EFFECT.fullmatch(key)
    ]
    if refused:
        raise UnreadableModel(
            f"{path} has {', '.join(refused[:8])}, which Corkage cannot apply and which may change the answers. "
            "To serve the model without that, take it out of the file"
        )
    return defaults
