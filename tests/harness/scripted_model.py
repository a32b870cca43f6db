"""A model that writes a given text if its grammar lets it. openvino-genai runs it, and so its own xgrammar decides."""

import tempfile
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

from corkage.tasks.genai.grammars import structured_output
from corkage.tasks.language.constraints.checker import bytes_by_first_byte


class ScriptedModel:
    def __init__(self, tokenizer_folder):
        self._tokenizer = genai.Tokenizer(tokenizer_folder)
        self._end, vocabulary = self._tokenizer.get_eos_token_id(), self._tokenizer.get_vocab()
        self.token_bytes = bytes_by_first_byte(vocabulary)
        with tempfile.TemporaryDirectory() as folder:
            ov.save_model(_reading_its_mask(len(vocabulary)), Path(folder, "openvino_model.xml"))
            options = {"ATTENTION_BACKEND": "SDPA", "ENABLE_MMAP": False, "INFERENCE_NUM_THREADS": 1}
            self._pipeline = genai.LLMPipeline(folder, self._tokenizer, "CPU", **options)

    def can_write(self, grammar, text):
        """Whether every token of the text is allowed in its turn, and then the end."""
        script = [*self._tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist(), self._end]
        config = genai.GenerationConfig(max_new_tokens=len(script))
        config.set_eos_token_id(self._end)
        config.structured_output_config = structured_output(("EBNF", grammar) if isinstance(grammar, str) else grammar)
        mask = np.array([[len(script), *script]], np.int64)
        inputs = genai.TokenizedInputs(ov.Tensor(np.zeros_like(mask)), ov.Tensor(mask))
        return self._pipeline.generate(inputs, config).tokens[0] == script


def _reading_its_mask(vocabulary_size):
    """The mask holds the script's length and the script. It grows by one with each step, which gives the position."""
    ids, mask = (ops.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask"))
    row = ops.gather(mask, 0, 0)
    wanted = ops.gather(row, ops.subtract(ops.shape_of(row), ops.gather(row, [0], 0)), 0)
    likings = ops.one_hot(wanted, np.int64(vocabulary_size), np.float32(9), np.float32(0), -1)
    logits = ops.reshape(likings, [1, 1, vocabulary_size], False)
    logits.output(0).set_names({"logits"})
    return ov.Model([logits], [ids, mask, ops.parameter([-1], np.int32, name="beam_idx")])
