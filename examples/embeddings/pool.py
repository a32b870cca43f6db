"""The mean of each sentence's token vectors, scaled to length one."""

import numpy as np

from corkage import Tensor


class OvmsPythonModel:
    declared_inputs = {"mask": ("INT64", [-1, -1]), "states": ("FP32", [-1, -1, 384])}
    declared_outputs = {"embedding": ("FP32", [-1, 384])}

    def execute(self, inputs):
        mask, states = map(np.asarray, inputs)
        total = (states * mask[..., None].astype(np.float32)).sum(axis=1)
        return [Tensor("embedding", total / np.linalg.norm(total, axis=1, keepdims=True))]
