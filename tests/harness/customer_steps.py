"""Steps as a model's owner writes them."""

import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin


def date_parts(table):
    joined = table["joined"].dt
    return joined.month.to_frame("month").assign(hour=joined.hour).fillna(0)


def with_age(table):
    return table.assign(year=table["joined"].dt.year.fillna(2020), city=table["city"].str.upper()).drop(
        columns="joined"
    )


def gaps_filled_from_the_batch(table):
    return table.fillna(table.median())


def centred(table):
    return table - table.mean()


def is_lyon(table):
    return table == "Lyon"


class SpendPerVisit(TransformerMixin, BaseEstimator):
    """Like most such classes, it does not note the names of its columns."""

    def fit(self, table, target=None):
        return self

    def transform(self, table):
        return table.assign(per_visit=table["monthly spend"] / (1 + table["visits"])).drop(columns="visits")


def with_visits_as_a_name(table):
    return table.assign(visits=table["visits"].astype(str))


def with_tier_in_words(table):
    return table.assign(tier=table["tier"].map({5: "low", 10: "middle", 20: "high"}))


def month_of_day_first(table):
    return pd.to_datetime(table["joined"], dayfirst=True).dt.month.to_frame()


def in_lower_case(texts):
    return texts.str.lower()


def zeros_filled_from_the_batch(table):
    return table.replace(0, table.median())


class FirstOverSecond(SpendPerVisit):
    def transform(self, table):
        return (table.iloc[:, 0] / (1 + table.iloc[:, 1])).to_frame("ratio")
