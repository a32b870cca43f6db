"""An MLServer runtime that calls a transformers pipeline, as its own does. That one needs TensorFlow to be imported."""

import json
import os

import torch
from mlserver import MLModel
from mlserver.codecs import StringCodec
from mlserver.types import InferenceResponse
from transformers import pipeline


class PipelineRuntime(MLModel):
    async def load(self):
        torch.set_num_threads(int(os.environ.get("TORCH_THREADS") or torch.get_num_threads()))
        self.pipeline = pipeline(model=self.settings.parameters.uri, task="text-classification", top_k=None)
        return True

    async def predict(self, payload):
        texts = StringCodec.decode_input(payload.inputs[0])
        answers = [json.dumps(each) for each in self.pipeline(texts, batch_size=len(texts))]
        return InferenceResponse(model_name=self.name, outputs=[StringCodec.encode_output("classes", answers)])
