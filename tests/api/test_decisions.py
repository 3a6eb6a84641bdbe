"""Row weights, the positive class and the threshold."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import tune_titanic
from tests.helpers import run_cli


def make_churn_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "y": np.where(rng.logistic(size=row_count) < 2 * x - 1, "churned", "stayed")})


@pytest.mark.parametrize("numeric", [False, True])
def test_row_weights_apply_to_the_model_and_the_scores(numeric, search):
    rng = np.random.default_rng(0)
    x, has_high_weight = rng.normal(size=1500), rng.random(1500) < 0.3
    y = np.where(has_high_weight, x, -x)
    table = pd.DataFrame({"x": x, "w": np.where(has_high_weight, 21, 1), "y": y if numeric else y > 0})
    run, new_rows = search(table, "y", row_weights="w", trials=3), pd.DataFrame({"x": [-1.0, 1.0]})
    if numeric:  # 90% of the weight is on y = x, and 10% on y = -x
        np.testing.assert_allclose(run.predict(new_rows), [-0.8, 0.8], atol=0.1)
        assert run.scores["rmse"].expected == pytest.approx(0.6, abs=0.07)
    else:
        np.testing.assert_allclose(run.predict_proba(new_rows)[:, 1], [0.1, 0.9], atol=0.05)
        assert run.scores["error"].expected == pytest.approx(0.1, abs=0.04)


def test_positive_class_and_threshold_apply_to_every_export(search, tmp_path):
    new_rows = make_churn_table(2000, seed=1)
    run = search(
        make_churn_table(800),
        "y",
        test=new_rows,
        positive="stayed",
        threshold=0.8,
        metric="average_precision",
        trials=2,
    )
    positive_probabilities = run.predict_proba(new_rows)[:, 1]
    np.testing.assert_allclose(pd.read_csv(run.directory.submission).y, positive_probabilities, atol=1e-6)
    assert run.scores["average_precision"].expected == pytest.approx(
        average_precision_score(new_rows.y == "stayed", positive_probabilities), abs=0.04
    )
    for threshold in (0.8, 0.3):
        if threshold != 0.8:
            run_cli("ensemble", run.path, "--threshold", threshold)
            run = run.resume(trials=1, quiet=True)
        expected = np.where(run.predict_proba(new_rows)[:, 1] >= threshold, "stayed", "churned").tolist()
        bundle = tune_titanic.load(run.export(tmp_path / "b").path)
        session = onnxruntime.InferenceSession(run.export(tmp_path / "m.onnx", "onnx").path)
        assert (
            bundle.predict(new_rows).tolist() == session.run(None, bundle.onnx_inputs(new_rows))[1].tolist() == expected
        )
        properties = session.get_modelmeta().custom_metadata_map
        assert (properties["positive"], float(properties["threshold"])) == ("stayed", threshold)
