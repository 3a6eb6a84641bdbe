"""Whole searches with users' learners."""

import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from sklearn.linear_model import Ridge
from sklearn.svm import SVC
from torch import nn

import tune_titanic
from tests.helpers import make_customer_table, make_house_table, read_trials_csv, run_cli
from tune_titanic import Learner, SklearnLearner, TorchLearner, UserError

NEW = make_customer_table(100, seed=1)


def build_glu(input_count, output_count, width):
    return nn.Sequential(nn.Linear(input_count, 2 * width), nn.GLU(), nn.Linear(width, output_count))


class RaisingLearner(Learner):
    def fit(self, data, params):
        raise ZeroDivisionError("raised on purpose")


class HangingLearner(Learner):
    def fit(self, data, params):
        time.sleep(10_000)


@pytest.fixture(scope="module")
def user_run(tmp_path_factory):
    svm = SklearnLearner(SVC(), {"C": FloatDistribution(0.1, 100, log=True), "class_weight": [None]}, name="svm")
    glu = TorchLearner(build_glu, {"width": IntDistribution(8, 32), "epochs": 12}, name="glu")
    options = {"trials": 14, "folds": 3, "test": NEW, "out": tmp_path_factory.mktemp("user") / "run", "quiet": True}
    return tune_titanic.search(
        make_customer_table(600), "plan", learners=[svm, glu, RaisingLearner(name="broken")], **options
    )


def test_exactly_the_given_learners_are_searched(user_run):
    trials = read_trials_csv(user_run.path)
    assert set(trials.learner) == {"svm", "glu", "broken"}
    assert set(trials.query("state == 'complete'").learner) == {"svm", "glu"}
    assert trials.query("learner == 'glu'").learning_rate.nunique() > 1
    assert np.mean(user_run.predict(NEW) == NEW.plan) > 0.7
    assert pd.read_csv(user_run.directory.submission, dtype=str).plan.tolist() == user_run.predict(NEW).tolist()


def test_a_raising_learner_fails_only_its_own_trials_and_keeps_the_traceback(user_run):
    failed = user_run.trials.query("state == 'failed'")
    assert set(failed.learner) == {"broken"}
    assert failed.traceback.str.contains("in fit\n.*raised on purpose").all()


def test_stored_code_runs_only_if_it_is_trusted(user_run, tmp_path):
    bundle = user_run.export(tmp_path / "m.bundle").path
    for path in (bundle, user_run.path):
        with pytest.raises(UserError, match="trust_code"):
            tune_titanic.load(path)
        np.testing.assert_allclose(
            tune_titanic.load(path, trust_code=True).predict_proba(NEW), user_run.predict_proba(NEW)
        )
    untrusted = tune_titanic.Run(user_run.path)
    for operation in (untrusted.ensemble, untrusted.resume, lambda: untrusted.importance, lambda: untrusted.retrain(0)):
        with pytest.raises(UserError, match="trust_code"):
            operation()


@pytest.mark.parametrize("format", ["onnx", "torch"])
def test_an_export_that_a_member_lacks_is_refused_by_name(format, user_run, tmp_path):
    with pytest.raises(UserError, match=f"'(svm|glu)', which has no {format} export"):
        user_run.export(tmp_path / "model", format)
    assert not list(tmp_path.iterdir())


def test_a_distilled_model_needs_no_code(user_run, tmp_path):
    model = tune_titanic.load(user_run.export(tmp_path / "small.bundle", distill=True).path)
    assert np.mean(model.predict(NEW) == user_run.predict(NEW)) > 0.85


def test_a_learner_from_main_is_resumed_in_another_process(tmp_path):
    make_house_table(300).to_csv(tmp_path / "houses.csv", index=False)
    (tmp_path / "constants.py").write_text("def get_penalty():\n    return 1e-3\n")
    (tmp_path / "main.py").write_text(
        "import numpy as np, tune_titanic, constants\n"
        "class Linear(tune_titanic.Learner):\n"
        "    def fit(self, data, params):\n"
        "        x = np.c_[data.x, np.ones(len(data.x))]\n"
        "        return np.linalg.solve(x.T @ x + constants.get_penalty() * np.eye(x.shape[1]), x.T @ data.y)\n"
        "    def predict(self, model, x):\n"
        "        return x @ model[:-1] + model[-1]\n"
        "tune_titanic.search('houses.csv', 'price', learners=[Linear()], trials=1, out='run', quiet=True)\n"
    )
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, check=True, timeout=120)
    (tmp_path / "constants.py").unlink()
    assert "trust" in run_cli("resume", tmp_path / "run", status=1).stderr
    run = tune_titanic.resume(tmp_path / "run", trials=1, trust_code=True, quiet=True)
    assert "failed" not in set(run.trials.state)
    assert (len(run.trials), run.scores["r2"].expected > 0.5) == (2, True)


def test_a_hanging_learner_leaves_the_search_to_the_others(search):
    ridge = SklearnLearner(Ridge(), {"alpha": FloatDistribution(0.01, 10, log=True)})
    search(make_house_table(300), "price", learners=[ridge], trials=4, cpus=2, name="starts the workers")
    run = search(make_house_table(300), "price", learners=[ridge, HangingLearner(name="hanging")], time=15, cpus=2)
    assert set(run.trials.query("learner == 'hanging'").reason) == {"out of time"}
    assert {member.model.learner for member in run.load().members} == {"ridge"}
    assert len(search(make_house_table(300), "price", trials=2, name="next").trials) == 2


def test_poor_trials_are_pruned_and_built_in_learners_join(search):
    ridge = SklearnLearner(Ridge(), {"alpha": FloatDistribution(0.01, 1e5, log=True)})
    run = search(make_house_table(400), "price", learners=["forest", ridge], trials=16, cpus=1, row_weights="area")
    assert set(run.trials.learner) == {"forest", "ridge"}
    assert "early stopping" in set(run.trials.query("learner == 'ridge'").reason)


def test_a_built_in_space_takes_distributions(search):
    space = {"parameters": {"width": IntDistribution(4, 9), "learning_rate": FloatDistribution(0.01, 0.1), "epochs": 3}}
    assert search(make_house_table(200), "price", space=space, trials=2).trials.width.between(4, 9).all()
