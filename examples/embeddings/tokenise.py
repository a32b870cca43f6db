"""Needs `pip install 'tokenizers>=1'`."""

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from corkage import InvalidRequest, Tensor


class OvmsPythonModel:
    declared_inputs = {"text": ("BYTES", [-1])}
    declared_outputs = {name: ("INT64", [-1, -1]) for name in ("ids", "mask", "types")}

    def initialize(self, kwargs):
        tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
        # To the longest text of each request, and at most the length that the model is meant for.
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(256)
        self.tokenizer = tokenizer.compile()

    def execute(self, inputs):
        try:
            encodings = self.tokenizer.encode_batch([element.decode() for element in inputs[0].elements()])
        except UnicodeDecodeError:
            raise InvalidRequest("The text is not UTF-8") from None
        if not encodings:
            raise InvalidRequest("Send at least one text")
        return [
            Tensor("ids", np.array([each.ids for each in encodings], np.int64)),
            Tensor("mask", np.array([each.attention_mask for each in encodings], np.int64)),
            Tensor("types", np.array([each.type_ids for each in encodings], np.int64)),
        ]
