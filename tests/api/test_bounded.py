"""Size limits on what a run stores and on the ensemble that it serves."""

import numpy as np
import pandas as pd
import pytest

import tune_titanic
from tests.helpers import make_customer_table, make_house_table
from tune_titanic.datasets import titanic
from tune_titanic.ensemble import predictions, selection
from tune_titanic.ensemble.size_limits import MAX_MODELS
from tune_titanic.ensemble.weighting import compute_log_odds_weights
from tune_titanic.storage import checkpoint_retention

NEW_ROWS = make_customer_table(200, seed=1).drop(columns="plan")


def list_checkpointed_trials(run):
    return {
        record.number
        for record in run.directory.load_records()
        if run.directory.trials.count_parameter_bytes(record.number)
    }


@pytest.fixture
def _disable_spare_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoint_retention, "FINAL_SPARE_BYTES", 0)
    monkeypatch.setattr(checkpoint_retention, "SEARCH_SPARE_BYTES", 0)


@pytest.mark.usefixtures("_disable_spare_checkpoints")
def test_deleted_checkpoints_are_retrained_identically(customer_run, copy_of):
    run, trials = copy_of(customer_run), customer_run.trials
    min_error = trials.error[trials.state == "complete"].min()
    small_ensemble = run.ensemble(cutoff=min_error)
    assert (
        list_checkpointed_trials(run)
        == {member.trial for member in small_ensemble.members}
        < list_checkpointed_trials(customer_run)
    )
    assert run.trials.drop(columns="weight").equals(trials.drop(columns="weight"))
    assert [member.trial for member in run.ensemble().members] == [member.trial for member in small_ensemble.members]

    run.ensemble(cutoff=1)
    assert len(list_checkpointed_trials(run)) > len(small_ensemble.members)
    np.testing.assert_array_equal(run.predict_proba(NEW_ROWS), customer_run.predict_proba(NEW_ROWS))
    assert run.directory.submission.read_bytes() == customer_run.directory.submission.read_bytes()


@pytest.mark.usefixtures("_disable_spare_checkpoints")
@pytest.mark.parametrize("limit", [{"time": 600}, {}])
def test_search_keeps_only_member_checkpoints(limit, search):
    run = search(make_customer_table(900), "plan", trials=30, **limit)
    assert list_checkpointed_trials(run) == {member.trial for member in run.load().members}
    complete = [record for record in run.directory.load_records() if record.state == "complete"]
    assert all(run.directory.read_predictions(record.number).shape == (900, 3) for record in complete)


def test_long_search_stores_float16_predictions_unless_the_loss_changes(search, monkeypatch):
    monkeypatch.setattr(predictions, "_MAX_FULL_PRECISION_BYTES", 3 * 900 * 3 * 4)
    run = search(make_house_table(900), "price", trials=8)
    complete = [record for record in run.directory.load_records() if record.state == "complete"]
    dtypes = {record.number: run.directory.read_predictions(record.number).dtype for record in complete}
    assert {dtype for number, dtype in dtypes.items() if number < 3} == {np.dtype(np.float32)}
    assert np.float16 in dtypes.values()
    stored, dataset = predictions.StoredPredictions(run.directory, run.tables.dataset), run.tables.dataset
    for record, trial_predictions in zip(complete, stored.load_candidates(complete).predictions, strict=True):
        assert dataset.task.compute_loss(trial_predictions, dataset.labels) == pytest.approx(record.loss, rel=1e-4)
    trial_predictions[:, 0] = dataset.task.scaling.to_standard(dataset.labels.y) + 1e-5
    assert stored.reduce_precision(99, trial_predictions).dtype == np.float32


def test_best_trials_under_the_cutoff_get_log_odds_weights(titanic_run, copy_of, monkeypatch):
    monkeypatch.setattr(selection, "MAX_LOG_ODDS_MEMBERS", 5)
    run = copy_of(titanic_run)
    run.ensemble()
    complete = run.trials.query("state == 'complete'")
    members = complete[complete.weight > 0]
    assert sorted(members.error) == sorted(complete.error)[:5]
    np.testing.assert_allclose(members.weight, compute_log_odds_weights(members.error.to_numpy(), 891, 2))


def test_replica_limit_bounds_the_model_count(search, tmp_path):
    run = search(space={"extends": "titanic", "parameters": {"epochs": 5}}, time=600, trials=30, cutoff=0.3)
    ensemble, complete = run.load(), [record for record in run.directory.load_records() if record.state == "complete"]
    assert ensemble.model_count == MAX_MODELS < sum(10 * record.copies_per_split for record in complete)
    assert run.export(tmp_path / "b").path.stat().st_size < 3e6
    submitted = pd.read_csv(run.directory.submission).Survived
    assert submitted.tolist() == tune_titanic.load(tmp_path / "b").predict(titanic.TEST_PATH).tolist()
