"""Trains a scikit-learn pipeline on text, a category and two numbers, and writes wines.onnx beside this file.

The wines in wines.csv are made up. It needs pandas, scikit-learn and skl2onnx. Then, in this folder:

    corkage --model_name wines --model_path wines.onnx
    python score.py http://localhost:8000
    corkage infer http://localhost:8000 wines wines.csv --output scored.csv
"""

from pathlib import Path

import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

here = Path(__file__).parent
wines = pd.read_csv(here / "wines.csv")
features = wines[["note", "region", "price", "vintage"]].astype({"price": "float32", "vintage": "float32"})
columns = make_column_transformer(
    (TfidfVectorizer(), "note"),
    (OneHotEncoder(handle_unknown="ignore"), ["region"]),
    (StandardScaler(), ["price", "vintage"]),
)
pipeline = make_pipeline(columns, LogisticRegression(C=30)).fit(features, wines["style"])

# Each column becomes an input of its name. ONNX Runtime's default locale is missing from many machines.
model = to_onnx(pipeline, features[:1], options={TfidfVectorizer: {"locale": "C"}})
(here / "wines.onnx").write_bytes(model.SerializeToString())
