"""Stacking in a complete search."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import tune_titanic
from tests.helpers import make_customer_table

SPACE = """
[parameters]
init = "scaled"
learning_rate = { low = 0.005, high = 0.01 }
epochs = 3

[stack]
init = "scaled"
schedule = "cosine"
learning_rate = 0.05
epochs = 40
"""
NEW_ROWS = make_customer_table(100, seed=1).drop(columns="plan")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a run whose unstacked trials are so undertrained that the stacked trial joins the ensemble."""
    directory = tmp_path_factory.mktemp("stacking")
    (directory / "space.toml").write_text(SPACE)
    options = {"space": directory / "space.toml", "test": NEW_ROWS, "metric": "log_loss", "trials": 17, "folds": 3}
    return tune_titanic.search(make_customer_table(600), "plan", out=directory / "run", quiet=True, **options)


def test_stacked_trial_trains_on_earlier_members_and_joins_ensemble(run):
    *unstacked, stacked = records = run.directory.load_records()
    assert stacked.bases
    assert not any(record.bases for record in unstacked)
    assert all(records[base].state == "complete" for base in stacked.bases)
    assert run.directory.read_member_weights()[stacked.number] > 0.5
    np.testing.assert_array_equal(run.retrain(16).validation, run.directory.read_predictions(16))


def test_every_export_reproduces_stacked_predictions(run, tmp_path):
    expected, module = (
        run.predict_proba(NEW_ROWS),
        tune_titanic.load_torch(run.export(tmp_path / "torch", "torch").path),
    )
    session = onnxruntime.InferenceSession(run.export(tmp_path / "onnx", "onnx").path)
    for exported in (
        tune_titanic.load(run.export(tmp_path / "bundle").path).predict_proba(NEW_ROWS),
        session.run(None, run.load().onnx_inputs(NEW_ROWS))[0],
        module(module.encode(NEW_ROWS)).detach(),
        pd.read_csv(run.directory.submission).iloc[:, 1:],
    ):
        np.testing.assert_allclose(exported, expected, atol=1e-5)


def test_max_nets_counts_stacking_bases(run, tmp_path):
    assert run.export(tmp_path / "bundle", max_nets=1).n_nets == 1


def test_stacked_trial_is_excluded_when_base_file_is_missing(run, copy_of):
    run = copy_of(run)
    run.directory.trials.get_path(run.directory.load_records()[16].bases[0]).unlink()
    with pytest.warns(UserWarning, match="damaged or missing"):
        assert not any(member.bases for member in run.ensemble().members)
