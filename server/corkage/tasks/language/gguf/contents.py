"""What a GGUF file may hold. openvino-genai passes over every key and tensor that it does not know, without a word."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from corkage.errors import UnreadableModel, short_repr
from corkage.tasks.language.generation_defaults import Sampling

ROPE_FACTORS = "rope_freqs.weight"

_MATRICES = r"attn_(q|k|v|output)|ffn_(gate|up|down)"
# The library reorders the rows of Llama's queries and keys but not their biases, and it drops the output's bias.
_BLOCK_EXTRAS = {
    "llama": r"(attn_(v|output)|ffn_(gate|up|down))\.bias",
    "qwen2": r"attn_[qkv]\.bias",
    "qwen3": r"attn_[qk]_norm\.weight",
}
_PLAIN_TYPES = ("F32", "F16")
_MATRIX_TYPES = ("F16", "Q8_0", "Q6_K", "Q4_K", "Q4_0", "Q4_1")
_EMBEDDING_TYPES = ("F32", "BF16", "Q2_K", *_MATRIX_TYPES)

_SAMPLING = "general.sampling."
_SAMPLING_FIELDS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_REQUIRED = ("block_count", "embedding_length", "attention.head_count", "attention.layer_norm_rms_epsilon")
# These are applied, or change no answer. In a key, `model` stands for the architecture.
_UNDERSTOOD = re.compile(
    "|".join(
        (
            # These say who made the file and how. The last is a publisher of many quantised models.
            r"general\.(?!sampling\.|tensor_extra\.).+|(GGUF|split|quantize|training|mradermacher)\..+",
            r"model\.(block_count|(context|embedding|feed_forward)_length|vocab_size|rope\.freq_base)",
            r"model\.attention\.(head_count|head_count_kv|key_length|layer_norm_rms_epsilon)",
            r"model\.rope\.scaling\.(factor|original_context_length|finetuned)",
            r"tokenizer\.ggml\.(model|pre|tokens|token_type|merges|scores|add_bos_token|\w+_token_id)",
            r"tokenizer\.ggml\.(normalizer\.nfc|clean_spaces|add_sep_token)",
            r"tokenizer\.(chat_template(s|\..+)?|huggingface\.json)",
            r"general\.sampling\.(temp|top_[kp]|min_p|penalty_(repeat|last_n)|xtc_threshold|mirostat_(tau|eta))",
        )
    )
)
# These are understood only with one of the values beside them.
_ONLY_AS: dict[str, tuple[object, ...]] = {
    "general.type": ("model",),
    "model.rope.scaling.type": ("none", "linear"),
    "model.attention.causal": (True,),
    **dict.fromkeys(("model.expert_count", "model.expert_used_count", "model.pooling_type"), (0,)),
    **dict.fromkeys((f"{_SAMPLING}xtc_probability", f"{_SAMPLING}mirostat"), (0,)),
    **{
        f"tokenizer.ggml.{name}": (False,) for name in ("add_eos_token", "add_space_prefix", "remove_extra_whitespaces")
    },
    **{f"tokenizer.ggml.normalizer.{name}": (False,) for name in ("lowercase", "strip_accents")},
}
_ADVICE = "serve the model as OpenVINO IR, which optimum-cli export openvino writes"


class GgufContents:
    """Raises UnreadableModel for whatever would be passed over. `tensor_types` has the tensors of all the parts."""

    def __init__(self, keys: Mapping[str, Any], tensor_types: Mapping[str, str]) -> None:
        self._architecture = str(keys.get("general.architecture"))
        if self._architecture not in _BLOCK_EXTRAS:
            raise UnreadableModel(
                f"its architecture is {short_repr(self._architecture)}, and only {', '.join(_BLOCK_EXTRAS)} "
                f"can run from a GGUF file; {_ADVICE}"
            )
        self._keys = {re.sub(rf"^{self._architecture}\.", "model.", name): value for name, value in keys.items()}
        for name in (*(f"model.{name}" for name in _REQUIRED), "general.file_type"):
            if not isinstance(self._keys.get(name), int | float):
                raise UnreadableModel(f"it needs a number as the key {self._spelled(name)!r}")
        width = self._keys["model.embedding_length"] // self._keys["model.attention.head_count"]
        self.head_size: int = self._keys.get("model.attention.key_length", width)
        self._check_keys()
        for name, kind in tensor_types.items():
            self._check_tensor(name, kind)

    @property
    def context(self) -> int | None:
        return self._keys.get("model.context_length")

    @property
    def position_scale(self) -> float:
        """Linear scaling divides every position by this. llama.cpp takes a factor without a type for linear."""
        is_linear = self._keys.get("model.rope.scaling.type", "linear") == "linear"
        return (is_linear and self._keys.get("model.rope.scaling.factor")) or 1.0

    @property
    def rope_base(self) -> float:
        return float(self._keys.get("model.rope.freq_base", 10000))

    @property
    def sampling(self) -> dict[str, Any]:
        own = {name.removeprefix(_SAMPLING): value for name, value in self._keys.items() if name.startswith(_SAMPLING)}
        fields = _SAMPLING_FIELDS | ({"penalty_repeat": "repetition_penalty"} if own.get("penalty_last_n") != 0 else {})
        try:
            sampling = Sampling.model_validate({field: own.get(name) for name, field in fields.items()})
        except ValidationError as failure:
            error = failure.errors()[0]
            name = next(name for name, field in fields.items() if (field,) == error["loc"])
            raise UnreadableModel(f"its key {_SAMPLING + name!r} is {own[name]}: {error['msg']}") from None
        # The file has single precision, in which 0.6 is 0.60000002.
        return {field: round(value, 6) for field, value in sampling.model_dump(exclude_none=True).items()}

    def has_paired_rows(self, tensor: str) -> bool:
        """Llama's files rotate neighbouring values of a head together, where other models rotate its two halves."""
        return self._architecture == "llama" and tensor.endswith(("attn_q.weight", "attn_k.weight"))

    def _check_keys(self) -> None:
        only_as = _ONLY_AS | dict.fromkeys(
            ("model.rope.dimension_count", "model.attention.value_length"), (self.head_size,)
        )
        if self._keys.get(f"{_SAMPLING}penalty_repeat", 1) != 1:
            # The engine's penalty covers the whole text.
            only_as[f"{_SAMPLING}penalty_last_n"] = (-1, 0)
        for name, value in self._keys.items():
            if not (value in only_as[name] if name in only_as else _UNDERSTOOD.fullmatch(name)):
                raise UnreadableModel(
                    f"its key {self._spelled(name)[:100]!r} is {short_repr(value)}, which cannot be applied "
                    f"and may change the answers; {_ADVICE}"
                )

    def _check_tensor(self, name: str, kind: str) -> None:
        if not (kinds := self._types_for(name)):
            raise UnreadableModel(f"its tensor {name[:100]!r} cannot be applied, and may change the answers; {_ADVICE}")
        if kind not in kinds:
            raise UnreadableModel(
                f"its tensor {name!r} is stored as {kind}, and only {', '.join(kinds)} can be read there. "
                "Take the model's Q8_0 or F16 file, which llama-quantize also writes"
            )

    def _types_for(self, tensor: str) -> tuple[str, ...]:
        """It is empty for a tensor that has no place in the model."""
        if tensor in ("token_embd.weight", "output.weight"):
            return _EMBEDDING_TYPES
        if tensor == "output_norm.weight" or (tensor, self._architecture) == (ROPE_FACTORS, "llama"):
            return _PLAIN_TYPES
        block = re.fullmatch(r"blk\.(0|[1-9]\d*)\.(.+)", tensor)
        if not block or int(block[1]) >= self._keys["model.block_count"]:
            return ()
        if re.fullmatch(rf"({_MATRICES})\.weight", block[2]):
            return _MATRIX_TYPES
        is_vector = re.fullmatch(rf"(attn|ffn)_norm\.weight|{_BLOCK_EXTRAS[self._architecture]}", block[2])
        return _PLAIN_TYPES if is_vector else ()

    def _spelled(self, name: str) -> str:
        return re.sub(r"^model\.", f"{self._architecture}.", name)
