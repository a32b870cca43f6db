"""Serves LightGBM itself, with no conversion. The server gathers the rows of many callers into each call."""

from pathlib import Path

import lightgbm
import numpy as np


class OvmsPythonModel:
    declared_inputs = {"measurements": ("FP64", [-1, 13])}
    declared_outputs = {"cultivar": ("INT64", [-1]), "probabilities": ("FP64", [-1, 3])}

    def initialize(self, kwargs):
        self.booster = lightgbm.Booster(model_file=Path(kwargs["base_path"], "booster.txt"))

    def execute(self, inputs):
        (measurements,) = inputs
        # More threads would spin between calls, on the cores that the server needs.
        probabilities = self.booster.predict(np.asarray(measurements), num_threads=1)
        return {"cultivar": probabilities.argmax(1), "probabilities": probabilities}
