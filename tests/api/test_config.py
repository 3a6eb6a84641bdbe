"""`SearchConfig`: the signature of `search`, validation, the stored configuration, and flags in messages."""

import inspect
import json
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import tune_titanic
from tests.helpers import make_house_table
from tune_titanic import Metric, UserError
from tune_titanic.api.checks import validate_config
from tune_titanic.api.new_run import prepare_new_run
from tune_titanic.config import SearchConfig, convert_parameters_to_flags

HOUSES = make_house_table(200)


def prepare_search(*args, **options):
    return prepare_new_run(validate_config(SearchConfig(*args, **options)), lambda: 1)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `row_weights` or `max_nets`.", "Pass --row-weights or --max-nets."),
        ("`task='regression'`, `folds=3`", "--task regression, --folds 3"),
        ("`separator=';'`", "--separator ';'"),
        ("`trust_code=True`", "--trust-code"),
        ("`from_run` and `learners`", "--from and --learner"),
        ("`predict`, `cv`, `train`, `width=3`", "`predict`, `cv`, `train`, `width=3`"),
    ],
)
def test_only_cli_options_are_converted_to_flags(message, expected):
    assert convert_parameters_to_flags(message) == expected


def test_search_signature_lists_the_config_fields():
    parameters = inspect.signature(tune_titanic.search).parameters
    assert list(parameters) == [field.name for field in fields(SearchConfig)]
    assert [name for name in parameters if parameters[name].kind != inspect.Parameter.KEYWORD_ONLY] == [
        "train",
        "target",
    ]
    with pytest.raises(TypeError, match=r"^search\(\) got an unexpected keyword argument 'trails'"):
        tune_titanic.search(trails=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "^`trials` must be an integer >= 1, got 0.$"),
        ({"cv": 1}, "`cv` must be an integer >= 2"),
        ({"cv": 3, "folds": 3}, "`folds` or `cv`, not both"),
        ({"cv": KFold(), "validation": HOUSES}, "`cv` or `validation`, not both"),
        ({"cv": "kfold"}, "`cv` must be a scikit-learn splitter"),
        ({"cv": 0.2}, "`cv` must be a scikit-learn splitter"),
    ],
)
def test_errors_name_python_parameters(options, message):
    with pytest.raises(UserError, match=message):
        tune_titanic.search(**options)


def test_integer_cv_equals_folds():
    assert validate_config(SearchConfig(cv=np.int64(3))) == validate_config(SearchConfig(folds=3))


@pytest.mark.parametrize("cv", [KFold(3), KFold(3).split(HOUSES)], ids=["splitter", "generator"])
def test_cv_defines_the_splits(cv):
    plan = prepare_search(HOUSES, "price", cv=cv, space="nets").prepared.dataset.plan
    assert [split.validation.tolist() for split in plan.fixed] == [rows.tolist() for _, rows in KFold(3).split(HOUSES)]


@pytest.mark.parametrize(
    "options", [{"cv": GroupKFold(3), "group": "street"}, {"cv": TimeSeriesSplit(3), "order": "day"}]
)
def test_cv_combines_with_group_and_order(options):
    plan = prepare_search(HOUSES.assign(day=range(200)), "price", **options).prepared.dataset.plan
    assert sum(len(split.validation) > 0 for split in plan.fixed) == 3


def test_stored_config_is_strict_json_without_absolute_paths(tmp_path):
    HOUSES.to_csv(tmp_path / "houses.csv", index=False)
    options = {"time": np.inf, "trials": np.int64(2), "drop": "old", "out": tmp_path / "run", "address": "host:1"}
    settings = prepare_search(tmp_path / "houses.csv", "price", **options).settings
    expected = {"train": "houses.csv", "target": "price", "time": "inf", "trials": 2, "seed": 0, "drop": ["old"]}
    assert json.loads(json.dumps(settings.config, allow_nan=False)) == expected
    assert settings.command == "tune-titanic search houses.csv --target price --time inf --trials 2 --seed 0 --drop old"


def test_metric_of_probabilities_implies_classification_for_an_integer_target():
    table = pd.DataFrame({"x": np.linspace(0, 1, 600), "count": np.arange(600) // 40})
    assert prepare_search(table, "count").settings.task == "regression"
    new_run = prepare_search(table, "count", metric=Metric(log_loss, response_method="predict_proba"))
    assert (new_run.settings.task, new_run.settings.metric) == ("classification", None)


def test_package_lists_its_public_names_and_has_a_null_handler():
    code = """
import logging, tune_titanic
assert {name for name in dir(tune_titanic) if name[0] != "_"} == {*tune_titanic.__all__, "testing"}
assert [type(handler) for handler in logging.getLogger("tune_titanic").handlers] == [logging.NullHandler]
assert callable(tune_titanic.testing.check_learner)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
