import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import log_loss, root_mean_squared_error

import tune_titanic
from tests.helpers import make_customer_table, make_house_table, run_cli
from tune_titanic import UserError
from tune_titanic.export.onnx_export import write_onnx


def test_distilled_classifier_matches_ensemble_in_every_export(customer_run, tmp_path):
    stdout = run_cli("export", customer_run.path, "--distill", "--format", "torch", "--out", tmp_path / "m").stdout
    new_rows, student, module = (
        make_customer_table(3000, seed=5),
        tune_titanic.load(tmp_path / "m"),
        tune_titanic.load_torch(tmp_path / "m"),
    )
    assert "(1 model)" in stdout
    assert "expected log loss" in stdout
    student_probabilities, teacher_probabilities = student.predict_proba(new_rows), customer_run.predict_proba(new_rows)
    assert log_loss(new_rows.plan, student_probabilities) < 1.05 * log_loss(new_rows.plan, teacher_probabilities)
    np.testing.assert_allclose(module(module.encode(new_rows)).detach(), student_probabilities, atol=1e-4)
    np.testing.assert_allclose(student.predict_proba(new_rows.iloc[7].to_dict()), student_probabilities[7:8], atol=1e-6)
    write_onnx(student, tmp_path / "onnx")
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "onnx").run(None, student.onnx_inputs(new_rows))[0],
        student_probabilities,
        atol=1e-4,
    )


def test_distilled_regressor_has_calibrated_intervals_and_score(house_run, tmp_path):
    exported, new_rows = house_run.export(tmp_path / "b", distill=True), make_house_table(5000, seed=5)
    student = tune_titanic.load(exported.path)
    error, (low, high) = (
        root_mean_squared_error(new_rows.price, student.predict(new_rows)),
        student.predict_interval(new_rows).T,
    )
    assert error < 1.05 * root_mean_squared_error(new_rows.price, house_run.predict(new_rows))
    assert error == pytest.approx(exported.scores["rmse"].expected, rel=0.15)
    assert 0.86 < new_rows.price.between(low, high).mean() < 0.94
    assert ((high - low) / new_rows.price)[new_rows.old].mean() > 1.5 * ((high - low) / new_rows.price)[
        ~new_rows.old
    ].mean()


@pytest.mark.parametrize("split", ["folds", "random"])
def test_distilled_score_is_not_inflated_by_memorized_noise(split, search, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(400, 8))).assign(y=rng.integers(2, size=400))
    space = {
        "validation": {"split": split, "share": 0.4, "folds": 2},
        "parameters": {"width": 128, "epochs": 300, "layers": 2},
    }
    run = search(table, "y", space=space, trials=2)
    exported = run.export(tmp_path / "b", distill=True)
    assert np.mean(tune_titanic.load(exported.path).predict(table) == table.y) > 0.6
    assert exported.scores["error"].expected > 0.42


def test_distill_is_rejected_for_out_of_fold_export(customer_run, tmp_path):
    with pytest.raises(UserError, match=r"distill\W* writes one"):
        customer_run.export(tmp_path / "b", "oof", distill=True)
