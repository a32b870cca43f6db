"""Trains the classifier and writes digit.onnx beside this file. Needs scikit-learn and skl2onnx.

The data are E. Alpaydin and C. Kaynak's handwritten digits (UCI, CC BY 4.0), as they ship with scikit-learn.
"""

from pathlib import Path

import numpy as np
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

HELD_OUT = 300

pixels, digits = load_digits(return_X_y=True)
# With copies moved half a column each way, since a crop is never centred quite as the data are.
images = pixels[HELD_OUT:].reshape(-1, 8, 8)
moved = np.concatenate([images, *((images + np.roll(images, step, axis=2)) / 2 for step in (-1, 1))]).reshape(-1, 64)
classifier = LogisticRegression(C=0.05, max_iter=2000).fit(moved, np.tile(digits[HELD_OUT:], 3))
print(f"Accuracy on the first {HELD_OUT}, held out: {classifier.score(pixels[:HELD_OUT], digits[:HELD_OUT]):.2f}")

model = convert_sklearn(classifier, "digit", [("pixels", FloatTensorType([None, 64]))], options={"zipmap": False})
Path(__file__).with_name("digit.onnx").write_bytes(model.SerializeToString())
