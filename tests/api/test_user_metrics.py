"""End-to-end searches for users' metrics."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import fbeta_score, get_scorer, make_scorer, roc_auc_score

import tune_titanic
from tests.helpers import make_customer_table, make_house_table, read_trials_csv
from tune_titanic import Metric, UserError


def compute_cost(y_true, y_pred):
    return np.mean(np.where(y_pred < y_true, 9, 1) * np.abs(y_true - y_pred))


def make_churn_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2))
    churn = np.where(x.sum(axis=1) + rng.normal(0, 1, row_count) > 2, "left", "stayed")
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "weight": rng.uniform(1, 2, row_count), "churn": churn})


def test_asymmetric_cost_shifts_the_predictions_of_every_export(search, house_run, tmp_path):
    run, new_rows = (
        search(make_house_table(1500), "price", metric=Metric(compute_cost), trials=6, folds=4),
        make_house_table(3000, seed=2),
    )
    predicted = run.predict(new_rows)
    assert compute_cost(new_rows.price, predicted) < 0.8 * compute_cost(new_rows.price, house_run.predict(new_rows))
    assert compute_cost(new_rows.price, predicted) == pytest.approx(run.scores["compute_cost"].expected, rel=0.2)
    trials = read_trials_csv(run.path)
    assert trials.compute_cost.notna().all()
    assert [
        record.rung_losses[0] for record in run.directory.load_records() if record.state == "pruned"
    ] == pytest.approx(trials.query("state == 'pruned'").compute_cost.tolist())
    bundle = tune_titanic.load(run.export(tmp_path / "m.bundle").path)
    assert bundle.user_metric.name == "compute_cost"
    session = onnxruntime.InferenceSession(run.export(tmp_path / "m.onnx").path)
    np.testing.assert_allclose(session.run(None, bundle.onnx_inputs(new_rows))[0], predicted, rtol=1e-4)
    module = tune_titanic.load_torch(run.path, trust_code=True)
    np.testing.assert_allclose(module(module.encode(new_rows)).detach(), predicted, rtol=1e-4)
    with pytest.raises(UserError, match="trust_code"):
        tune_titanic.load(run.path)


def test_scorer_receives_original_labels_and_weights_and_sets_the_threshold(search):
    scorer, new_rows = make_scorer(fbeta_score, beta=3, pos_label="left"), make_churn_table(3000, 1)
    run = search(make_churn_table(1500, 0), "churn", metric=scorer, row_weights="weight", trials=3, folds=3)
    actual = fbeta_score(new_rows.churn, run.predict(new_rows), beta=3, pos_label="left", sample_weight=new_rows.weight)
    argmax_labels = run.load().classes_[run.predict_proba(new_rows).argmax(axis=1)]
    assert actual > 1.2 * fbeta_score(
        new_rows.churn, argmax_labels, beta=3, pos_label="left", sample_weight=new_rows.weight
    )
    assert actual == pytest.approx(run.scores["fbeta_score"].expected, abs=0.06)


def test_a_scorer_of_probabilities_equals_the_built_in_metric(search):
    table = make_churn_table(600, 0)
    run = search(table, "churn", metric=get_scorer("roc_auc"), trials=2, folds=3)
    oof = pd.read_csv(run.export(run.path.parent / "oof.csv").path)
    assert run.scores["roc_auc_score"].validation == pytest.approx(
        roc_auc_score(oof.churn, oof["ensemble:stayed"]), abs=1e-4
    )
    built_in = search(table, "churn", metric="auc", trials=2, folds=3, name="built-in")
    assert built_in.trials.auc.max() == pytest.approx(run.trials.roc_auc_score.max(), abs=0.02)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (compute_cost, "Wrap a function as Metric"),
        (Metric(compute_cost), "compute_cost failed on this target"),
        (Metric(lambda y_true, y_pred: np.nan), "finite"),
    ],
)
def test_an_unusable_metric_is_refused_before_the_search(metric, message, search):
    with pytest.raises(UserError, match=message):
        search(make_customer_table(100), "plan", metric=metric, trials=1)
