import inspect
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.helpers import make_customer_table, make_house_table, wait_until
from tune_titanic import (
    DataWarning,
    Metric,
    Run,
    SklearnLearner,
    TuneTitanicClassifier,
    TuneTitanicRegressor,
    UserError,
    load,
)


@pytest.fixture
def quick_options(quick_space):
    return {"trials": 2, "space": str(quick_space)}


@pytest.mark.slow
def test_estimators_pass_scikit_learn_checks():
    """The checks run about 100 searches per estimator, so both estimators are checked concurrently."""
    code = """
import sys, tune_titanic
from sklearn.utils.estimator_checks import check_estimator
from tune_titanic.estimators import EXEMPTIONS
estimator = getattr(tune_titanic, sys.argv[1])(trials=1, cpus=1, folds=2)
results = check_estimator(estimator, expected_failed_checks=EXEMPTIONS)
assert {result["check_name"] for result in results if result["status"] == "xfail"} == set(EXEMPTIONS)
"""
    commands = (
        [sys.executable, "-W", "ignore", "-c", code, estimator_class.__name__]
        for estimator_class in (TuneTitanicClassifier, TuneTitanicRegressor)
    )
    with ThreadPoolExecutor() as pool:
        for result in pool.map(partial(subprocess.run, capture_output=True, text=True), commands):
            assert result.returncode == 0, result.stderr


def test_classifier_cross_validates_in_a_pipeline_without_writing_files(quick_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline = make_pipeline(StandardScaler(), TuneTitanicClassifier(**quick_options))
    assert cross_val_score(pipeline, *load_iris(return_X_y=True), cv=2, scoring="roc_auc_ovr").min() > 0.95
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("convert_table", [pd.DataFrame, pl.from_pandas, pa.table])
def test_classifier_fits_tables_with_string_labels(convert_table, quick_options):
    table = make_customer_table(400)
    X, y = table.drop(columns="plan"), table.plan
    with pytest.warns(DataWarning, match="'customer_id' is left out: an id"):
        model = TuneTitanicClassifier(drop=("active",), **quick_options).fit(convert_table(X), y, groups=table.shop)
    assert model.score(convert_table(X), y) > 0.7
    assert model.predict(X).tolist() == model.classes_[model.predict_proba(X).argmax(axis=1)].tolist()
    np.testing.assert_array_equal(model.predict_proba(convert_table(X[X.columns[::-1]])), model.predict_proba(X))
    with pytest.raises(NotFittedError):
        clone(model).predict(X)


def test_default_positive_class_matches_search(quick_options, search):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=900)})
    y = np.where(rng.logistic(size=900) < X.x - 2, "churned", "stayed")
    options = {"metric": "f1", "cpus": 1} | quick_options
    run, model = search(X.assign(y=y), "y", **options), TuneTitanicClassifier(**options).fit(X, y)
    assert model.predict(X).tolist() == run.predict(X).tolist()
    assert (
        model.scores_["f1"].expected
        < 0.6
        < TuneTitanicClassifier(positive="stayed", **options).fit(X, y).scores_["f1"].expected
    )


@pytest.mark.parametrize("columns", [None, ["rank", "x"], pd.MultiIndex.from_tuples([("a", "min"), ("a", "max")])])
def test_column_of_distinct_integers_is_an_input(columns, quick_options):
    rng = np.random.default_rng(0)
    X = np.stack([rng.permutation(300), rng.normal(size=300)], axis=1)
    y, X = X[:, 0] > 150, X if columns is None else pd.DataFrame(X, columns=columns)
    assert TuneTitanicClassifier(**quick_options).fit(X, y).score(X, y) > 0.9


def test_regressor_uses_sample_weight_and_survives_pickling(quick_options, tmp_path):
    table = make_house_table(800)
    X, y = table.drop(columns="price"), table.price
    model = TuneTitanicRegressor(**quick_options).fit(X, y.mask(X.index % 2 == 0, 0), sample_weight=X.index % 2)
    pickle_before_predict = pickle.dumps(model)
    assert model.score(X, y) > 0.6
    joblib.dump(model, tmp_path / "model")
    np.testing.assert_array_equal(
        joblib.load(tmp_path / "model", mmap_mode="r").predict_interval(X), model.predict_interval(X)
    )
    assert b"Layout" not in pickle_before_predict + pickle.dumps(model)


def test_estimator_exports_original_labels_and_keeps_runs_in_out(quick_options, tmp_path):
    table = make_customer_table(300).drop(columns="customer_id")
    X, y = table.drop(columns="plan"), table.plan
    model = TuneTitanicClassifier(**quick_options).fit(X, y)
    assert load(model.export(tmp_path / "b").path).predict(X).tolist() == model.predict(X).tolist()
    assert model.predict(X.iloc[0].to_dict()) == model.predict(X[:1])
    with pytest.raises(UserError, match="out=DIRECTORY"):
        model.export(tmp_path / "b", max_nets=2)
    assert b"ai.onnx.ml" in model.export(tmp_path / "m.onnx").path.read_bytes()
    with pytest.raises(UserError, match="contradicts"):
        model.export(tmp_path / "m.onnx", "bundle")
    table.to_csv(tmp_path / "train", index=False)
    with pytest.raises(UserError, match="overwrite=True"):
        model.export(tmp_path / "train")
    assert load(model.export(tmp_path / "train", overwrite=True).path).target.name == "plan"
    model.set_params(out=tmp_path / "run").fit(X, y, groups=X.index // 2, sample_weight=1 + X.index % 2)
    assert Run(tmp_path / "run").predict(X).tolist() == model.predict(X).tolist()
    assert model.export(tmp_path / "b", max_nets=2).n_nets == 2
    assert model.set_params(from_run=tmp_path / "run").fit(X, y).run_.path == tmp_path / "run-2"

    ambiguous_labels = y.map(dict(zip(y.unique(), ["1", "1.0", "?"], strict=True)))
    assert model.set_params(from_run=None).fit(X, ambiguous_labels).score(X, ambiguous_labels) > 0.7
    with pytest.raises(UserError, match="cannot hold these labels"):
        model.export(tmp_path / "b")


@pytest.mark.parametrize("estimator_class", [TuneTitanicClassifier, TuneTitanicRegressor])
def test_positional_parameters_keep_their_released_order(estimator_class):
    names = "time trials space cutoff weights metric seed cpus gpus drop categorical numeric address"
    parameters = inspect.signature(estimator_class).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY] == names.split()
    assert repr(clone(estimator_class(10, 3))) == f"{estimator_class.__name__}(time=10, trials=3)"
    with pytest.raises(TypeError, match="'trails'"):
        estimator_class(trails=3)


def test_user_learner_metric_and_cv_survive_clone_and_pickle():
    table = make_house_table(300)
    X, y = table.drop(columns="price"), table.price
    learners = [SklearnLearner(Ridge(), {"alpha": [0.1, 1.0]})]
    model = TuneTitanicRegressor(trials=2, learners=learners, metric=Metric(mean_absolute_error), cv=KFold(3))
    model = pickle.loads(pickle.dumps(clone(model))).fit(X, y)
    assert set(model.trials_.learner) == {"ridge"}
    assert "mean_absolute_error" in model.scores_
    assert model.ensemble_.model_count == 3 * len(model.ensemble_.members)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.usefixtures("default_sigint")
def test_sigint_stops_the_entire_cross_validation(tmp_path):
    code = """
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from tune_titanic import TuneTitanicClassifier
cross_val_score(TuneTitanicClassifier(time=600), *load_iris(return_X_y=True), cv=3)
"""
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("*/run/trials/*.safetensors")))
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
