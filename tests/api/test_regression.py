"""End-to-end searches for a numeric target."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error, root_mean_squared_log_error

import tune_titanic
from tests.helpers import make_house_table, read_trials_csv, run_cli
from tune_titanic import UserError

NEW_ROWS = make_house_table(4000, seed=2)


def test_scores_on_new_rows_match_the_expected_scores(house_run):
    predicted = house_run.predict(NEW_ROWS)
    assert r2_score(NEW_ROWS.price, predicted) > 0.85
    assert root_mean_squared_error(NEW_ROWS.price, predicted) == pytest.approx(
        house_run.scores["rmse"].expected, rel=0.15
    )
    assert mean_absolute_error(NEW_ROWS.price, predicted) == pytest.approx(house_run.scores["mae"].expected, rel=0.15)


@pytest.mark.parametrize("interval", [0.5, 0.9])
def test_intervals_cover_and_widen_where_rows_are_less_certain(interval, house_run):
    predicted, (low, high) = house_run.predict(NEW_ROWS), house_run.predict_interval(NEW_ROWS, interval).T
    assert ((low <= predicted) & (predicted <= high)).all()
    assert np.mean((low <= NEW_ROWS.price) & (NEW_ROWS.price <= high)) == pytest.approx(interval, abs=0.05)
    width = (high - low) / predicted
    assert width[NEW_ROWS.old].mean() > 1.4 * width[~NEW_ROWS.old].mean()


def test_cli_predicts_resumes_and_rebuilds_a_regression(house_run, copy_of, tmp_path):
    run = copy_of(house_run)
    NEW_ROWS[:50].to_csv(tmp_path / "new.csv", index=False)
    run_cli("predict", run.path, "new.csv", "--out", "p.csv", "--interval", 0.9, cwd=tmp_path)
    written = pd.read_csv(tmp_path / "p.csv")
    assert list(written) == ["house_id", "price", "low", "high"]
    np.testing.assert_allclose(written.price, run.predict(NEW_ROWS[:50]), rtol=1e-14)
    np.testing.assert_allclose(written[["low", "high"]], run.predict_interval(NEW_ROWS[:50]), rtol=1e-14)
    np.testing.assert_allclose(pd.read_csv(run.directory.submission).price, run.predict(make_house_table(200, seed=1)))

    assert "expected RMSE on new rows" in run_cli("resume", run.path, "--trials", 1).stdout
    trials = read_trials_csv(run.path).query("state == 'complete'")
    assert trials.error.tolist() == trials.rmse.tolist()
    error_message = run_cli("ensemble", run.path, "--cutoff", 1000, status=1).stderr
    run_cli(*error_message.partition("run: tune-titanic")[2].split())
    assert [member.trial for member in run.load().members] == [trials.trial[trials.rmse.idxmin()]]


def test_arguments_for_another_task_are_rejected(house_run, customer_run):
    for invalid_call, message in (
        (lambda: house_run.predict_proba(NEW_ROWS), "no probabilities"),
        (lambda: house_run.predict_interval(NEW_ROWS, 90), "between 0 and 1"),
        (lambda: house_run.ensemble(threshold=0.3), "`threshold`"),
        (lambda: house_run.ensemble(weights="log-odds"), "log-odds"),
        (lambda: customer_run.predict_interval(NEW_ROWS), "no interval"),
        (lambda: customer_run.ensemble(cutoff=20), "from 0 to 1"),
    ):
        with pytest.raises(UserError, match=message):
            invalid_call()


def make_table_and_true_mean(kind, row_count, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "c"])
    signal, noise = x.a + np.sin(2 * x.b), rng.normal(size=row_count)
    y, mean = {
        "skewed": (np.exp(signal + 0.7 * noise), np.exp(signal + 0.7**2 / 2)),
        "two typos": (np.where(np.arange(row_count) < 2, 1e6, signal + 0.3 * noise), signal),
        "rare losses": (100 - 5000 * (rng.random(row_count) < 0.2 * (x.a > 0.5)) + noise, 100 - 1000 * (x.a > 0.5)),
        "mostly zero": ((rng.random(row_count) < 0.3 * (x.a > 0)) * (100 + noise), 30 * (x.a > 0)),
        "rare and large, with a cause": (signal + 0.3 * noise + 500 * (x.c > 2), signal + 500 * (x.c > 2)),
        "far from zero": (1e12 + signal + 0.3 * noise, 1e12 + signal),
        "tiny": (1e-12 * (signal + 0.3 * noise), 1e-12 * signal),
    }[kind]
    return x.assign(y=y, flag=x.c > 2), mean


@pytest.mark.parametrize(
    "kind",
    ["skewed", "two typos", "rare losses", "mostly zero", "rare and large, with a cause", "far from zero", "tiny"],
)
def test_irregular_target_distributions_need_no_options(kind, search):
    (train, _), (new_rows, mean) = make_table_and_true_mean(kind, 2000, 0), make_table_and_true_mean(kind, 2000, 1)
    predicted = search(train, "y", space=None, trials=4, folds=3).predict(new_rows)
    assert r2_score(mean, predicted) > (0.8 if kind in ("skewed", "mostly zero", "rare losses") else 0.97)
    assert predicted.mean() == pytest.approx(mean.mean(), abs=0.15 * mean.std())


def test_predictions_are_optimized_for_the_metric(search):
    (train, _), (new_rows, _) = make_table_and_true_mean("skewed", 2000, 0), make_table_and_true_mean("skewed", 5000, 1)
    runs = {name: search(train, "y", metric=name, trials=3, folds=3, name=name) for name in ("r2", "mae", "rmsle")}
    predicted = {name: run.predict(new_rows) for name, run in runs.items()}
    assert predicted["r2"].mean() > 1.1 * predicted["mae"].mean()
    for name, score in (("mae", mean_absolute_error), ("rmsle", root_mean_squared_log_error)):
        assert score(new_rows.y, predicted[name]) < score(new_rows.y, predicted["r2"])
        assert score(new_rows.y, predicted[name]) == pytest.approx(runs[name].scores[name].expected, rel=0.15)
        assert runs[name].trials.error.min() == pytest.approx(runs[name].scores[name].validation, rel=0.1)
    assert 1 - runs["r2"].trials.error.min() == pytest.approx(runs["r2"].scores["r2"].validation, abs=0.05)


def test_bundle_reproduces_the_holdout_score_and_intervals(search, tmp_path):
    run = search(make_house_table(600), "price", validation=make_house_table(300, seed=5), trials=2)
    bundle = tune_titanic.load(run.export(tmp_path / "b").path)
    validation = root_mean_squared_error(
        make_house_table(300, seed=5).price, bundle.predict(make_house_table(300, seed=5))
    )
    assert run.scores["rmse"].validation == pytest.approx(validation, rel=1e-4)
    np.testing.assert_array_equal(bundle.predict_interval(NEW_ROWS), run.predict_interval(NEW_ROWS))
