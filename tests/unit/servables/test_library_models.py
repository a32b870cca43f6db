"""The many shapes of a fitted model, each against its library's own answers. Servers get them in `e2e/libraries`."""

import warnings

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import compose, ensemble, linear_model, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import LinearSVC

from corkage.servables.descriptions import tensor_metadata
from corkage.servables.libraries.estimators import predictor_for
from corkage.servables.libraries.independence import try_rows
from corkage.servables.python.declarations import ANY_DATATYPE, CATEGORY, DATE, ContractError
from corkage.servables.python.ports import declared_ports
from corkage_client.tables.cells import input_arrays
from corkage_client.tables.frames import as_table
from corkage_client.tables.matching import match_columns
from harness import customer_steps as steps
from harness.customers import OUTCOMES, classes_of, customers, for_trees, pipeline_to, value_of

TRAINING, NEW = customers(400, seed=3), customers(50, seed=4)
NAMED, SEVERAL, VALUE = OUTCOMES[classes_of(TRAINING, 2)], classes_of(TRAINING, 3), value_of(TRAINING)
Logistic, columns = linear_model.LogisticRegression, compose.make_column_transformer
XGBOOST, LIGHTGBM = (
    {"n_estimators": 8, "enable_categorical": True, "n_jobs": 1},
    {"n_estimators": 8, "verbose": -1, "n_jobs": 1},
)


def only(*names):
    return lambda table: table[list(names)]


def numbers(table):
    return table[["monthly spend", "visits"]].fillna(0).to_numpy()


def with_none(table):
    return table[["city"]].astype(object).where(table[["city"]].notna(), None)


def sent(predictor, table):
    """As a client's table reaches the handler."""
    if not isinstance(table, pd.DataFrame):
        return {next(iter(predictor.inputs.declared)): np.asarray(table)}
    declared = [(name, *each) for name, each in (predictor.inputs.declared or {}).items()]
    ports = {port.name: tensor_metadata(port) for port in declared_ports(declared, [])}
    return input_arrays(view := as_table(table), match_columns(view, ports), ports)


def repr_in_full(model):
    return model.__repr__(N_CHAR_MAX=10**5) if hasattr(model, "get_params") and "XGB" not in str(type(model)) else ""


def fitted(model, table, target):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(table, target)


MODELS = {
    "search": (
        GridSearchCV(pipeline_to(Logistic()), {"logisticregression__C": [1, 9]}, cv=2),
        pd.DataFrame.copy,
        NAMED,
    ),
    "calibrated": (CalibratedClassifierCV(pipeline_to(LinearSVC()), cv=2), pd.DataFrame.copy, NAMED),
    "threshold": (FixedThresholdClassifier(pipeline_to(Logistic()), threshold=0.8), pd.DataFrame.copy, NAMED),
    "voting": (ensemble.VotingRegressor([("a", pipeline_to(linear_model.Ridge()))]), pd.DataFrame.copy, VALUE),
    "no probabilities": (pipeline_to(LinearSVC()), pd.DataFrame.copy, NAMED),
    "forest": (pipeline_to(ensemble.RandomForestClassifier(5, n_jobs=2)), pd.DataFrame.copy, SEVERAL),
    "two targets": (pipeline_to(linear_model.Ridge()), pd.DataFrame.copy, np.stack([VALUE, -VALUE], 1)),
    "array": (make_pipeline(StandardScaler(copy=False), Logistic()), numbers, NAMED),
    "clusters": (KMeans(3, n_init=1), numbers, None),
    "texts": (make_pipeline(TfidfVectorizer(), Logistic()), lambda table: table["note"].to_numpy(), NAMED),
    "gap as a category": (make_pipeline(OneHotEncoder(), Logistic()), only("city", "tier"), NAMED),
    "none as a category": (make_pipeline(OneHotEncoder(), Logistic()), with_none, NAMED),
    "one imputer for all": (
        make_pipeline(
            SimpleImputer(strategy="most_frequent"),
            columns((OrdinalEncoder(), [1]), remainder="passthrough"),
            Logistic(),
        ),
        only("monthly spend", "city", "visits"),
        NAMED,
    ),
    "target encoder": (
        make_pipeline(columns((preprocessing.TargetEncoder(), compose.make_column_selector("city"))), Logistic()),
        pd.DataFrame.copy,
        NAMED,
    ),
    "own step first": (
        make_pipeline(
            FunctionTransformer(steps.with_age),
            columns((OneHotEncoder(), ["city"]), remainder=StandardScaler()),
            Logistic(),
        ),
        only("visits", "joined", "city"),
        NAMED,
    ),
    "own class first": (
        make_pipeline(steps.SpendPerVisit(), SimpleImputer(), Logistic()),
        only("visits", "tier", "monthly spend"),
        NAMED,
    ),
    "own test of a name": (
        make_pipeline(FunctionTransformer(steps.is_lyon), Logistic()),
        lambda table: table[["city"]].fillna("?"),
        NAMED,
    ),
    "own whole numbers as names": (
        make_pipeline(
            FunctionTransformer(steps.with_visits_as_a_name), OneHotEncoder(handle_unknown="ignore"), Logistic()
        ),
        only("visits"),
        NAMED,
    ),
    "own numbers as words": (
        make_pipeline(FunctionTransformer(steps.with_tier_in_words), OneHotEncoder(), Logistic()),
        only("tier"),
        NAMED,
    ),
    "own format of dates": (
        make_pipeline(FunctionTransformer(steps.month_of_day_first), Logistic()),
        lambda table: table["joined"].dt.strftime("%d/%m/%Y").fillna("28/02/2020").to_frame(),
        NAMED,
    ),
    "own step before a vectoriser": (
        make_pipeline(FunctionTransformer(steps.in_lower_case), TfidfVectorizer(), Logistic()),
        lambda table: table["note"],
        NAMED,
    ),
    "logarithm": (make_pipeline(FunctionTransformer(np.log1p), Logistic()), only("visits"), NAMED),
    "categories in FP32": (
        make_pipeline(OneHotEncoder(handle_unknown="ignore"), Logistic()),
        lambda table: (table[["tier"]] / 100).astype(np.float32),
        NAMED,
    ),
    "columns past a stack": (
        ensemble.StackingRegressor(
            [("a", make_pipeline(columns((StandardScaler(), ["tier"])), linear_model.Ridge()))], passthrough=True
        ),
        only("visits", "tier"),
        VALUE,
    ),
    "columns past a union": (
        make_pipeline(make_union("passthrough", columns((StandardScaler(), ["tier"]))), linear_model.Ridge()),
        only("visits", "tier"),
        VALUE,
    ),
    "xgboost": (xgboost.XGBClassifier(**XGBOOST, missing=3), for_trees, SEVERAL),
    "xgboost with two targets": (xgboost.XGBClassifier(**XGBOOST), for_trees, np.stack([SEVERAL > 0, SEVERAL == 0], 1)),
    "lightgbm": (lightgbm.LGBMClassifier(**LIGHTGBM), for_trees, NAMED),
    "lightgbm on an array": (lightgbm.LGBMRegressor(**LIGHTGBM), numbers, VALUE),
    "categories past a step": (
        make_pipeline(
            columns((StandardScaler(), ["visits"]), remainder="passthrough").set_output(transform="pandas"),
            xgboost.XGBRegressor(**XGBOOST),
        ),
        for_trees,
        VALUE,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_own_answers(name):
    model, prepare, target = MODELS[name]
    predictor = predictor_for(fitted(model, prepare(TRAINING), target))
    answer = predictor.predict(sent(predictor, prepare(NEW)))
    expected = model.predict(prepare(NEW))
    if "prediction" in answer:
        np.testing.assert_allclose(answer["prediction"], expected, 1e-12)
    else:
        assert answer["label"].tolist() == expected.tolist()
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(answer["probabilities"], model.predict_proba(prepare(NEW)), 1e-12)
    is_typed = all(each != ANY_DATATYPE for each, _ in (predictor.inputs.declared or {"": (ANY_DATATYPE, 0)}).values())
    assert (try_rows(predictor).objection is None) == is_typed
    assert bool(predictor.batch_rows) == (not name.startswith("own") and "date_parts" not in repr_in_full(model))


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("own step first", [ANY_DATATYPE, DATE, CATEGORY]),
        ("own test of a name", [ANY_DATATYPE]),
        ("target encoder", [CATEGORY]),
    ],
)
def test_the_types_that_own_code_takes_are_found_by_trial(name, types):
    model, prepare, target = MODELS[name]
    assert [
        each for each, _ in predictor_for(fitted(model, prepare(TRAINING), target)).inputs.declared.values()
    ] == types


@pytest.mark.parametrize("step", [steps.centred, steps.gaps_filled_from_the_batch])
@pytest.mark.parametrize("last", [Logistic(), ensemble.HistGradientBoostingClassifier(max_iter=1, max_depth=1)])
def test_rows_that_mix_get_no_batches(step, last):
    table = TRAINING[["monthly spend", "visits"]].fillna(1) + 10**6
    assert try_rows(predictor_for(fitted(make_pipeline(FunctionTransformer(step), last), table, NAMED))).objection


def test_own_code_at_any_depth_gets_no_batches_unasked():
    """No made-up row has a zero, so no trial shows that this one mixes rows."""
    inner = make_pipeline(
        StandardScaler().set_output(transform="pandas"),
        FunctionTransformer(steps.zeros_filled_from_the_batch),
        Logistic(),
    )
    predictor = predictor_for(fitted(ensemble.BaggingClassifier(inner, 2), TRAINING[["visits"]], NAMED))
    assert (try_rows(predictor).objection, predictor.batch_rows) == (None, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "multi:softmax"},
        {"booster": "dart"},
        {"booster": "gblinear", "enable_categorical": False},
        {"early_stopping_rounds": 2, "learning_rate": 2},
    ],
    ids=str,
)
def test_xgboost_s_booster_answers_as_its_classifier(options):
    prepare = numbers if options.get("booster") == "gblinear" else for_trees
    model = xgboost.XGBClassifier(**XGBOOST | options)
    model.fit(prepare(TRAINING), SEVERAL, eval_set=[(prepare(NEW), classes_of(NEW, 3))], verbose=False)
    model.get_booster().set_attr(scikit_learn="{}")
    answer = (predictor := predictor_for(model.get_booster())).predict(sent(predictor, prepare(NEW)))
    np.testing.assert_allclose(answer["probabilities"], model.predict_proba(prepare(NEW)), 1e-6)


@pytest.mark.parametrize(("is_ordered", "marked"), [(True, "auto"), (False, ["visits", "city", "tier"])])
def test_lightgbm_s_categories_find_their_columns(is_ordered, marked):
    def prepare(table):
        return for_trees(table).astype({"tier": pd.CategoricalDtype([5, 10, 20], is_ordered)})

    model = lightgbm.LGBMRegressor(**LIGHTGBM).fit(prepare(TRAINING), VALUE, categorical_feature=marked)
    predictor = predictor_for(lightgbm.Booster(model_str=model.booster_.model_to_string()))
    assert predictor.predict(sent(predictor, NEW))["prediction"].tolist() == model.predict(prepare(NEW)).tolist()


def test_lightgbm_s_categories_are_never_given_to_a_column_by_a_guess():
    table = pd.DataFrame({"count": TRAINING["visits"] % 3, "size": pd.Categorical(TRAINING["tier"], ordered=True)})
    with pytest.raises(ContractError, match="which of its columns"):
        predictor_for(lightgbm.LGBMRegressor(**LIGHTGBM).fit(table, VALUE).booster_)
    table = table.assign(count=TRAINING["visits"] % 2, size=TRAINING["tier"].astype("category"))
    with pytest.raises(ContractError, match="which of its columns"):
        predictor_for(lightgbm.LGBMRegressor(**LIGHTGBM).fit(table, VALUE, categorical_feature=["count"]).booster_)
