"""Whichever way scikit-learn's classifiers are exported, their classes have the names that they were trained with."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from corkage_client import Client, InvalidRequest

X, SPECIES = load_iris(return_X_y=True)
X = np.float32(X + np.random.default_rng(0).normal(0, 0.01, X.shape))
TARGETS = {"numbers": SPECIES + 1, "words": np.where(SPECIES == 0, "very low", "high")}
CLASSIFIERS = [
    LogisticRegression(),
    RandomForestClassifier(3, random_state=0),
    GaussianNB(),
    KNeighborsClassifier(3),
    MLPClassifier(4, max_iter=20, random_state=0),
    SVC(probability=True, random_state=0),
    CalibratedClassifierCV(GaussianNB(), cv=2),
    OneVsRestClassifier(LogisticRegression()),
]
pytestmark = pytest.mark.filterwarnings("ignore")


def served(site, folder, classifier):
    """Each export by its name, with the classes and the scores that it was trained to give."""
    expected = {}
    for target, y in TARGETS.items():
        classifier.fit(X, y)
        scores = classifier.predict_proba(X[::10]) if hasattr(classifier, "predict_proba") else None
        for zipmap in (True, False):
            name = f"{target}-{zipmap}"
            onnx.save(to_onnx(classifier, X[:1], options={id(classifier): {"zipmap": zipmap}}), folder / f"{name}.onnx")
            expected[name] = list(map(str, classifier.classes_)), scores
    site.serve(**{name: {"base_path": folder / f"{name}.onnx", "backend": "onnxruntime"} for name in expected})
    return expected


@pytest.mark.parametrize("classifier", CLASSIFIERS, ids=lambda each: type(each).__name__)
def test_each_class_has_its_own_score(unpolled, tmp_path, classifier):
    with Client(f"http://{unpolled.server.rest_address}") as client:
        for name, (labels, scores) in served(unpolled, tmp_path, classifier).items():
            named = [{each.label: each.score for each in row} for row in client.classify(name, X[::10])]
            assert named == [pytest.approx(dict(zip(labels, row, strict=True)), abs=1e-3) for row in scores], name


def test_a_support_vector_machines_margins_are_not_ranked(unpolled, tmp_path):
    with Client(f"http://{unpolled.server.rest_address}") as client:
        for name in served(unpolled, tmp_path, SVC()):
            with pytest.raises(InvalidRequest, match="holds a support vector machine's margins"):
                client.classify(name, X[:1])
        (row,) = client.infer_table("words-True", [dict(enumerate(X[0]))])
        assert (row["output_label"], list(row)[1:]) == ("very low", ["output_probability_0", "output_probability_1"])
