"""Trains the example model and writes iris.onnx beside this file. Needs scikit-learn and skl2onnx.

The data are Fisher's iris measurements (1936), as they ship with scikit-learn.
"""

from pathlib import Path

from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

iris = load_iris()
species = iris.target_names[iris.target]
classifier = make_pipeline(StandardScaler(), LogisticRegression())
print(f"Accuracy in five-fold cross-validation: {cross_val_score(classifier, iris.data, species).mean():.2f}")

model = convert_sklearn(
    classifier.fit(iris.data, species),
    name="iris",
    initial_types=[("measurements", FloatTensorType([None, 4]))],
    final_types=[("species", StringTensorType([None])), ("probabilities", FloatTensorType([None, 3]))],
    options={"zipmap": False},
)
Path(__file__).with_name("iris.onnx").write_bytes(model.SerializeToString())
