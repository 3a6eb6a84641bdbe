"""Learners and metrics given as `FILE.py:NAME`, their reuse by `from_run`, trust, and the package logger."""

import logging
import sys

import pandas as pd
import pytest

import tune_titanic
from tests.helpers import make_house_table, run_cli
from tune_titanic import Run, UserError
from tune_titanic.api.checks import validate_config
from tune_titanic.api.new_run import prepare_new_run
from tune_titanic.config import SearchConfig
from tune_titanic.tuning.spaces.files import parse_space

HOUSES = make_house_table(300)
USER_CODE = """
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import get_scorer

import ridge_constants
from tune_titanic import Learner, Metric, SklearnLearner

ridge = SklearnLearner(Ridge(), {"alpha": ridge_constants.ALPHAS})

class Broken(Learner):
    def fit(self, data, params):
        raise ZeroDivisionError("raised on purpose")

class NeedsArgument(Learner):
    def __init__(self, size):
        pass

def compute_cost(y_true, y_pred):
    return np.abs(y_true - y_pred).mean()

gain = Metric(compute_cost, greater_is_better=True)
scorer = get_scorer("r2")
"""


@pytest.fixture(scope="module")
def user_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user code")
    (directory / "ridge_constants.py").write_text("ALPHAS = [0.1, 1.0, 10.0]\n")
    (directory / "mine.py").write_text(USER_CODE)
    yield directory / "mine.py"
    sys.modules.pop("ridge_constants", None)


@pytest.fixture(scope="module")
def cli_search(user_file, tmp_path_factory):
    """The path and the output of a search with a user learner and a user metric."""
    directory = tmp_path_factory.mktemp("search")
    HOUSES.to_csv(directory / "houses.csv", index=False)
    arguments = ["--learner", f"{user_file}:ridge", "--metric", f"{user_file}:compute_cost", "--trials", 2]
    result = run_cli("search", "houses.csv", "--target", "price", *arguments, "--out", "run", cwd=directory)
    return directory / "run", result.stdout


def prepare_search(**options):
    return prepare_new_run(validate_config(SearchConfig(HOUSES, **{"target": "price"} | options)), lambda: 1)


def list_starting_learners(new_run):
    return [start["learner"] for start in parse_space(new_run.space_text, "space").start]


def test_cli_searches_a_learner_and_a_function_from_a_file(cli_search):
    run, output = Run(cli_search[0]), cli_search[1]
    assert "compute_cost is a plain function, so lower is better" in output
    assert (set(run.trials.learner), "compute_cost" in run.scores) == ({"ridge"}, True)
    assert "--learner mine.py:ridge --metric mine.py:compute_cost" in run.directory.settings.command


def test_cli_needs_trust_code_to_execute_a_run(cli_search):
    directory = cli_search[0].parent
    for command in ("predict run houses.csv --out p.csv", "export run --out m.bundle", "ensemble run"):
        assert "--trust-code" in run_cli(*command.split(), cwd=directory, status=1).stderr
        run_cli(*command.split(), "--trust-code", cwd=directory)
    assert len(pd.read_csv(directory / "p.csv")) == len(HOUSES)
    assert "--trust-code" in run_cli("search", "houses.csv", "--from", "run", cwd=directory, status=1).stderr


def test_every_operation_that_executes_code_needs_trust(cli_search, tmp_path):
    run = Run(cli_search[0])
    for operation in (
        run.load,
        run.ensemble,
        run.resume,
        lambda: run.importance,
        lambda: run.retrain(0),
        lambda: run.predict_interval(HOUSES),
        lambda: run.export(tmp_path / "oof.csv"),
        lambda: run.export(tmp_path / "m.bundle", distill=True),
        lambda: run.export(tmp_path / "space.toml", max_nets=1),
        lambda: prepare_search(from_run=run),
        lambda: prepare_search(from_run=run, learners="nets"),
        lambda: prepare_search(from_run=run.path, metric="mae"),
    ):
        with pytest.raises(UserError, match="`trust_code=True`"):
            operation()
    assert run.best_params["learner"] == "ridge"
    assert "ridge" in run.export(tmp_path / "space.toml").path.read_text()


@pytest.mark.parametrize("space", [None, "nets"])
def test_from_run_reuses_trusted_learners_and_metric(space, cli_search):
    path = cli_search[0]
    for options in ({"from_run": path, "trust_code": True}, {"from_run": Run(path, trust_code=True)}):
        new_run = prepare_search(space=space, **options)
        assert (new_run.settings.user_learners, new_run.settings.user_metric.name) == (("ridge",), "compute_cost")
        assert set(list_starting_learners(new_run)) == {"ridge"}


def test_from_run_with_new_learners_and_metric_needs_no_trust_and_drops_other_members(cli_search):
    new_run = prepare_search(from_run=cli_search[0], learners=["forest"], metric="mae")
    assert (new_run.settings.has_user_code, new_run.settings.metric) == (False, "mae")
    assert list_starting_learners(new_run) == []
    assert new_run.notes[0].startswith("Starting from 0 members")


def test_from_run_skips_the_user_metric_for_another_target(cli_search):
    assert prepare_search(from_run=cli_search[0], learners="forest", target="old").settings.user_metric is None


@pytest.mark.parametrize("name", ["gain", "scorer"])
def test_metric_object_from_a_file_keeps_its_direction(name, user_file):
    new_run = prepare_search(metric=f"{user_file}:{name}")
    assert (new_run.settings.user_metric.greater_is_better, new_run.notes) == (True, [])
    assert str(user_file.parent) not in sys.path


@pytest.mark.parametrize(
    ("parameter", "name", "message"),
    [
        ("learners", "rigde", "Did you mean 'ridge'"),
        ("learners", "Ridge", "Wrap an estimator in SklearnLearner"),
        ("learners", "NeedsArgument", r"NeedsArgument\(\).*failed: TypeError"),
        ("metric", "ridge", "is of type SklearnLearner"),
    ],
)
def test_invalid_reference_is_rejected(parameter, name, message, user_file):
    with pytest.raises(UserError, match=message):
        prepare_search(**{parameter: f"{user_file}:{name}"})


def test_exception_in_a_user_file_names_its_line(tmp_path):
    (tmp_path / "bad.py").write_text("x = 1\nx / 0\n")
    with pytest.raises(UserError, match=r"bad\.py failed in line 2: ZeroDivisionError"):
        prepare_search(metric=f"{tmp_path}/bad.py:x")


def test_quiet_search_logs_results_and_every_failure_once(user_file, tmp_path, caplog):
    def list_messages(level):
        return [text for name, actual, text in caplog.record_tuples if (name, actual) == ("tune_titanic", level)]

    caplog.set_level(logging.INFO, "tune_titanic")
    learners = [f"{user_file}:ridge", f"{user_file}:Broken"]
    run = tune_titanic.search(HOUSES, "price", learners=learners, trials=4, out=tmp_path / "run", quiet=True)
    run = run.resume(trials=1, quiet=True)
    assert any(message.startswith("Ensemble:") for message in list_messages(logging.INFO))
    failures = list_messages(logging.WARNING)
    assert len(failures) == sum(run.trials.state == "failed") > 0
    assert all("'broken' failed with parameters" in text and "in fit\n" in text for text in failures)


def test_inherited_code_runs_in_a_new_search(cli_search, search):
    run = search(HOUSES, from_run=cli_search[0], trust_code=True, space=None, trials=1)
    assert (run.trials.learner.tolist(), run.trials.compute_cost.notna().all()) == (["ridge"], True)
