"""A made-up table with every kind of column, and what it takes to compare a model's answers with its library's."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from harness.customer_steps import date_parts

FOR_TREES = ["monthly spend", "visits", "city", "tier", "is_member"]
OUTCOMES = np.array(["churn", "stay", "upgrade"])


def customers(rows, seed):
    random = np.random.default_rng(seed)
    words = ["dry", "red", "late", "delivery", "lovely", "corked", "refund", "again"]
    table = pd.DataFrame(
        {
            "id": np.arange(rows),
            "monthly spend": random.lognormal(3, 1, rows),
            "visits": random.integers(0, 30, rows),
            "city": random.choice(["Lyon", "München", "Porto", "Verona"], rows).astype(object),
            "tier": random.choice([5, 10, 20], rows),
            "is_member": random.random(rows) < 0.4,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 40_000, rows), "h"),
            "note": [" ".join(random.choice(words, 3)) for _ in range(rows)],
        }
    )
    for column in ("monthly spend", "city", "joined"):
        table.loc[random.random(rows) < 0.15, column] = np.nan
    return table


def value_of(table):
    """Every column has a part in it, so a model that learns it shows any that is mistaken."""
    by_city = table["city"].map({"Lyon": 0, "München": 2, "Porto": -1, "Verona": 1}).fillna(-2)
    by_date = table["joined"].dt.month.fillna(0) / 6 + table["joined"].dt.hour.fillna(0) / 24
    spend = np.log(table["monthly spend"]).fillna(6)
    others = table["visits"] / 10 + table["tier"].map({5: 1, 10: -1, 20: 0}) + table["is_member"]
    return (by_city + by_date + spend + others - table["note"].str.count("corked")).to_numpy(float)


def classes_of(table, count):
    return pd.qcut(value_of(table), count, labels=False)


def for_trees(table):
    categories = {
        "city": pd.CategoricalDtype(["Lyon", "München", "Porto", "Verona"]),
        "tier": pd.CategoricalDtype([5, 10, 20]),
    }
    return table[FOR_TREES].astype(categories)


def pipeline_to(last):
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["monthly spend", "visits"]),
        (make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder()), ["city"]),
        (OneHotEncoder(), ["tier", "is_member"]),
        (FunctionTransformer(date_parts), ["joined"]),
        (TfidfVectorizer(), "note"),
    )
    return make_pipeline(columns, last)


def as_records(table):
    """As JSON has them: null for what is missing, and dates as text."""
    cells = table.astype(object).where(table.notna(), None)
    return [
        {name: cell.isoformat() if isinstance(cell, pd.Timestamp) else cell for name, cell in row.items()}
        for row in cells.to_dict("records")
    ]


def answers_of(model, table):
    """The columns that a server should give for a model with scikit-learn's methods."""
    if not hasattr(model, "predict_proba"):
        return pd.DataFrame({"label" if hasattr(model, "classes_") else "prediction": model.predict(table)})
    scores = pd.DataFrame(model.predict_proba(table), columns=[f"probabilities_{each}" for each in model.classes_])
    return pd.concat([pd.DataFrame({"label": model.predict(table)}), scores], axis=1)


def assert_same_answers(actual, expected):
    """The shortest text of an FP32 number is another number in FP64, by up to the tolerance."""
    actual = pd.DataFrame(actual).reset_index(drop=True)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, rtol=2e-7, atol=1e-12)
