"""Sentiment from raw text: it tokenises, calls DistilBERT through the server's queue, and decodes.

Many calls are under way at once, and the server pads their tokens into shared batches. In this folder:

    optimum-cli export openvino --model distilbert/distilbert-base-uncased-finetuned-sst-2-english \\
        --task text-classification --weight-format fp32 distilbert
    corkage --config_path config.json
    curl localhost:8000/v2/models/sentiment/infer -H 'Content-Type: text/plain' -d 'A lovely, lively wine.'
"""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from corkage import InvalidRequest

LABELS = np.array(["NEGATIVE", "POSITIVE"])


class OvmsPythonModel:
    declared_inputs = {"text": ("BYTES", [-1])}
    declared_outputs = {"label": ("BYTES", [-1]), "score": ("FP32", [-1])}

    def initialize(self, kwargs):
        self.tokenizer = Tokenizer.from_file(str(Path(kwargs["base_path"], "distilbert/tokenizer.json"))).compile()

    async def execute(self, inputs, models):
        (text,) = inputs
        tokens = [self.tokenizer.encode(each).ids for each in text.texts()]
        if (longest := max(map(len, tokens), default=1)) > 512:
            raise InvalidRequest(f"A text has {longest} tokens, and the model takes at most 512")
        ids = np.array([each + [0] * (longest - len(each)) for each in tokens], np.int64)
        mask = np.arange(longest) < np.array([[len(each)] for each in tokens])

        answer = await models.infer("distilbert", {"input_ids": ids, "attention_mask": mask.astype(np.int64)})

        powers = np.exp(answer["logits"])
        return {"label": LABELS[powers.argmax(1)], "score": powers.max(1) / powers.sum(1)}
