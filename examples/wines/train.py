"""Trains a scikit-learn pipeline on text, a category and two numbers, and writes wines.joblib beside this file.

The wines in wines.csv are made up. It needs pandas and scikit-learn. Then, in this folder:

    corkage --model_name wines --model_path wines.joblib
    python score.py http://localhost:8000
    corkage infer http://localhost:8000 wines wines.csv --output scored.csv
"""

from pathlib import Path

import joblib
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

here = Path(__file__).parent
wines = pd.read_csv(here / "wines.csv")
columns = make_column_transformer(
    (TfidfVectorizer(), "note"),
    (OneHotEncoder(handle_unknown="ignore"), ["region"]),
    (StandardScaler(), ["price", "vintage"]),
)
pipeline = make_pipeline(columns, LogisticRegression(C=30)).fit(wines.drop(columns="style"), wines["style"])
joblib.dump(pipeline, here / "wines.joblib")
