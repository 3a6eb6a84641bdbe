"""Expected scores match the scores on new rows, also with duplicate rows and with time-ordered rows."""

import numpy as np
import pandas as pd
import pytest

from tune_titanic.config import convert_parameters_to_flags
from tune_titanic.metrics.classification import compute_log_loss
from tune_titanic.utils.arrays import Labels


def make_drifting_table(start, stop):
    """Return the days `start` to `stop` of a table whose decision boundary rotates after day 1500."""
    rng, day = np.random.default_rng(start), np.arange(start, stop)
    a, b = rng.normal(size=(2, len(day)))
    angle = np.pi * np.maximum(day - 1500, 0) / 1000
    dates = pd.Timestamp("2015-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame({"day": dates, "a": a, "b": b, "y": a * np.cos(angle) + b * np.sin(angle) > 0})


def test_duplicate_rows_do_not_inflate_the_score(search):
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(300, 12))).assign(y=rng.integers(2, size=300))
    run = search(pd.concat([noise] * 2), "y", space=None, trials=1)
    assert run.scores["error"].expected == pytest.approx(0.5, abs=0.08)


def test_holdout_predictions_reproduce_the_validation_scores(search):
    train, holdout = make_drifting_table(0, 600).drop(columns="day"), make_drifting_table(600, 1200).drop(columns="day")
    run = search(train, "y", validation=holdout, trials=4, metric="f1")
    assert compute_log_loss(
        run.predict_proba(holdout), Labels.create_unweighted(holdout.y.to_numpy(int))
    ) == pytest.approx(run.scores["log_loss"].validation, rel=1e-4)
    assert np.mean(run.predict(holdout) != holdout.y) == pytest.approx(run.scores["error"].validation)


def test_served_inverse_temperature_reproduces_the_validation_loss(customer_run):
    ensemble, stored = customer_run.load(), customer_run.tables.dataset
    mean = sum(member.weight * customer_run.retrain(member.trial).validation for member in ensemble.members)
    served = ensemble.task.apply_temperature_scaling(mean, ensemble.calibration.inverse_temperature)
    assert compute_log_loss(served, stored.labels) == pytest.approx(
        customer_run.scores["log_loss"].validation, rel=1e-4
    )


def test_drifting_table_gets_the_expected_score_of_its_last_rows(search, capsys):
    score = search(make_drifting_table(0, 2000), "y", trials=4, quiet=False).scores["error"]
    assert score.validation < 0.12 < 0.2 < score.expected < score.high
    printed = " ".join(capsys.readouterr().out.split())
    for phrase in ("look ordered by 'day'", "last 400 rows", "Later rows are harder", "--order COLUMN"):
        assert phrase in convert_parameters_to_flags(printed)


def test_date_column_without_drift_keeps_the_expected_score(search, capsys):
    run = search(make_drifting_table(0, 1500), "y", trials=5, quiet=False)
    assert run.scores["error"].expected < 0.05
    assert "the expected scores stand" in capsys.readouterr().out
    checked = [record.number for record in run.directory.load_records() if record.checks and record.state == "complete"]
    assert 1 <= len(checked) <= 3
    np.testing.assert_array_equal(
        run.retrain(checked[0]).temporal_check_predictions, run.directory.read_predictions(checked[0], "last_rows")
    )


def test_order_validates_on_later_rows_and_refits_on_all_rows(search, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"step": np.arange(2000) // 4, "x": rng.normal(size=2000), "kind": "old"})
    table.loc[1900:, "kind"] = "new"
    table["y"] = table.x + 5 * (table.kind == "new") + rng.normal(0, 0.1, 2000)
    run = search(table.sample(frac=1, random_state=0), "y", order="step", trials=3)
    assert run.scores["rmse"].expected > 1.5  # no window trains on the category "new"
    assert np.abs(run.predict(table[1900:]) - table.y[1900:]).mean() < 0.5
    assert run.load().model_count == len(run.load().members)
    out_of_fold = pd.read_csv(run.export(tmp_path / "oof.csv", "oof").path)
    assert out_of_fold.fold.value_counts().to_dict() == dict.fromkeys(range(4), 200)


def test_explicit_folds_are_independent_of_seed_and_budget(search):
    table = make_drifting_table(0, 3000)
    first, second = (
        search(table, "y", folds=4, trials=1, name=f"{seed}", seed=seed, time=time).tables.dataset.plan
        for seed, time in ((0, 1000), (1, None))
    )
    assert (len(first.fixed), first.temporal_check) == (4, None)
    np.testing.assert_array_equal(first.get_fold_indices(), second.get_fold_indices())
