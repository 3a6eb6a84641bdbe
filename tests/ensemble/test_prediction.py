import pickle
import subprocess
import sys
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest

import tune_titanic
from tests.helpers import make_customer_table, run_cli
from tune_titanic import UserError
from tune_titanic.datasets import titanic

NEW_ROWS = make_customer_table(300, seed=2)


def test_error_on_new_rows_matches_expected_score(customer_run):
    score = customer_run.scores["error"]
    assert score.expected < 0.3
    assert np.mean(customer_run.predict(NEW_ROWS) != NEW_ROWS.plan) == pytest.approx(score.expected, abs=0.07)


@pytest.mark.parametrize("name", ["customer_run", "titanic_run"])
def test_predictions_ignore_column_order_extra_columns_and_batch(name, request):
    ensemble = request.getfixturevalue(name).load()
    table = NEW_ROWS if name == "customer_run" else pd.read_csv(titanic.TEST_PATH)
    batch = ensemble.predict_proba(table)
    np.testing.assert_allclose(batch.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal(ensemble.predict_proba(table[table.columns[::-1]].assign(extra="x")), batch)
    np.testing.assert_allclose(ensemble.predict_proba(pd.concat([table] * 70)), np.tile(batch, (70, 1)), atol=1e-12)
    for row in range(0, 300, 19):
        np.testing.assert_allclose(ensemble.predict_proba(table[row : row + 1])[0], batch[row], atol=1e-12)
    assert ensemble.predict_proba(table[:0]).shape == (0, batch.shape[1])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ensemble)).predict_proba(table), batch)


def test_unseen_categories_missing_values_and_extremes_give_finite_predictions(customer_run):
    irregular_rows = NEW_ROWS[:3].assign(
        region="Mars", shop=None, joined=None, active=None, spend=[np.nan, np.inf, -1e300]
    )
    assert np.isfinite(customer_run.predict_proba(irregular_rows)).all()
    with pytest.raises(UserError, match=r"missing from the DataFrame: 'spend', 'shop'"):
        customer_run.predict(NEW_ROWS.drop(columns=["spend", "shop"]))


def test_prediction_warns_of_drift(customer_run, tmp_path):
    with warnings.catch_warnings(action="error"):
        customer_run.predict(NEW_ROWS)
    with pytest.warns(tune_titanic.DataWarning, match="'region'.*unseen in training, such as 'Mars'"):
        customer_run.predict(NEW_ROWS.assign(region="Mars"))
    NEW_ROWS.assign(spend=None).to_csv(tmp_path / "new.csv", index=False)
    assert "'spend'" in run_cli("predict", customer_run.path, "new.csv", "--out", "p.csv", cwd=tmp_path).stderr


def test_prediction_files_preserve_ids_and_labels(customer_run, tmp_path):
    table = NEW_ROWS.assign(customer_id=["007", "=1+1", 'a "b", c', "1e3", "two\nlines", "NA"] * 50)
    table.to_csv(tmp_path / "new.csv", index=False)
    assert (
        "50 cells"
        in run_cli("predict", customer_run.path, tmp_path / "new.csv", "--out", tmp_path / "labels.csv").stderr
    )
    assert (
        "cells"
        not in run_cli("predict", customer_run.path, tmp_path / "new.csv", "--out", tmp_path / "p.parquet").stderr
    )
    assert pd.read_parquet(tmp_path / "p.parquet").customer_id.tolist() == table.customer_id.tolist()
    run_cli("predict", customer_run.path, tmp_path / "new.csv", "--out", tmp_path / "proba.csv", "--proba")
    labels, proba = (
        pd.read_csv(tmp_path / name, dtype=str, keep_default_na=False) for name in ("labels.csv", "proba.csv")
    )
    assert labels.to_dict("list") == {
        "customer_id": table.customer_id.replace("=1+1", "'=1+1").tolist(),
        "plan": customer_run.predict(NEW_ROWS).tolist(),
    }
    assert list(proba) == ["customer_id", "01", 'say "a, b"', "是"]
    np.testing.assert_allclose(proba.iloc[:, 1:].astype(float), customer_run.predict_proba(NEW_ROWS), atol=1e-7)


def test_output_never_overwrites_input(customer_run, tmp_path):
    NEW_ROWS.to_csv(tmp_path / "new.csv", index=False)
    assert (
        "overwrite"
        in run_cli(
            "predict", customer_run.path, tmp_path / "new.csv", "--out", "new.csv", cwd=tmp_path, status=1
        ).stderr
    )
    with pytest.raises(UserError, match="overwrite"):
        customer_run.export(customer_run.directory.journal)


def test_reselecting_ensemble_applies_cutoff_and_method(titanic_run, copy_of):
    run = copy_of(titanic_run)
    errors = run.trials.error[run.trials.state == "complete"]
    assert {member.trial for member in run.ensemble(cutoff=errors.min()).members} == set(
        errors.index[errors == errors.min()]
    )
    before = run.directory.ensemble.read_bytes()
    with pytest.raises(UserError, match="No trial passed"):
        run.ensemble(cutoff=0.05)
    assert run.directory.ensemble.read_bytes() == before
    assert "greedy weights" in run_cli("ensemble", run.path, "--weights", "greedy", "--cutoff", 0.2).stdout
    assert (
        pd.read_csv(run.directory.submission).Survived.tolist()
        == tune_titanic.load(run.path).predict(titanic.TEST_PATH).tolist()
    )


def test_used_ensemble_unpickles_on_another_cpu(customer_run, tmp_path):
    ensemble = customer_run.load()
    expected = ensemble.predict_proba(NEW_ROWS)
    joblib.dump((ensemble, NEW_ROWS), tmp_path / "model")
    code = """
import joblib, numpy
from tune_titanic.utils import jit
other_features = "-avx512f" if "+avx512f" in jit.get_cpu_features() else "+avx512f"
jit.get_cpu_features = lambda: other_features
ensemble, table = joblib.load("model", mmap_mode="r")
numpy.save("predicted", ensemble.predict_proba(table))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "predicted.npy"), expected, atol=1e-5)
