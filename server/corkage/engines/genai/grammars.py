"""Grammars as openvino-genai takes them, and a way to try one without a model."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from corkage.engines.genai.callers import library_message
from corkage.engines.genai.messages import Grammar


def structured_output(grammar: Grammar) -> Any:
    config = genai.StructuredOutputConfig()
    config.structural_tags_config = _built(grammar)
    return config


def _built(part: Any) -> Any:
    if isinstance(part, tuple):
        return getattr(genai.StructuredOutputConfig, part[0])(*map(_built, part[1:]))
    return list(map(_built, part)) if isinstance(part, list) else part


class GrammarTrial:
    """Compiles grammars for a tokenizer. The library does so only as it generates, so it gets a model of zeros."""

    def __init__(self, tokenizer_path: Path) -> None:
        tokenizer = genai.Tokenizer(tokenizer_path)
        self._end = max(0, tokenizer.get_eos_token_id())
        with tempfile.TemporaryDirectory() as folder:
            ov.save_model(_model_of_zeros(len(tokenizer.get_vocab())), Path(folder, "openvino_model.xml"))
            self._pipeline = genai.LLMPipeline(folder, tokenizer, "CPU", ATTENTION_BACKEND="SDPA", ENABLE_MMAP=False)

    def objection(self, grammar: Grammar) -> str | None:
        """Why the library refuses the grammar, if it does."""
        config = genai.GenerationConfig(max_new_tokens=1)
        config.set_eos_token_id(self._end)
        try:
            config.structured_output_config = structured_output(grammar)
            self._pipeline.generate(ov.Tensor(np.zeros((1, 1), np.int64)), config)
        except Exception as error:
            return library_message(error)[:300]
        return None


def _model_of_zeros(vocabulary_size: int) -> Any:
    ids, mask = (ops.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask"))
    beams = ops.parameter([-1], np.int32, name="beam_idx")
    logits = ops.broadcast(np.float32(0), ops.concat([ops.shape_of(ids), np.array([vocabulary_size])], 0))
    logits.output(0).set_names({"logits"})
    return ov.Model([logits], [ids, mask, beams])
