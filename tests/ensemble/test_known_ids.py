"""Effects of repeating ids: their score estimates, and their use in every prediction path."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import log_loss, root_mean_squared_error

import tune_titanic
from tests.helpers import run_cli

USER_COUNT = 300


def make_rating_table(row_count, seed, first_user=0):
    """Each user has a bias, and an age by which a model could recognise the user."""
    latent_factors, rng = np.random.default_rng(0).normal(size=(3, 2 * USER_COUNT)), np.random.default_rng(seed)
    users, items = first_user + rng.integers(USER_COUNT, size=row_count), rng.integers(150, size=row_count)
    price = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "user_id": [f"user-{number}@example.org" for number in users],
            "item_id": items,
            "age": latent_factors[0, users],
            "price": price,
            "rating": 1.5 * latent_factors[1, users]
            + 0.7 * latent_factors[2, items]
            + price
            + rng.normal(0, 0.5, row_count),
        }
    )


def make_table(task, *arguments):
    table = make_rating_table(*arguments)
    return table if task == "regression" else table.assign(rating=np.digitize(table.rating, [-1, 1]))


@pytest.fixture(scope="module", params=["regression", "classification"])
def task_and_run(request, tmp_path_factory, quick_space):
    single = make_table(request.param, 1, 5).assign(user_id="single@example.org")
    train, test = pd.concat([make_table(request.param, 3000, 1), single]), make_table(request.param, 50, 2)
    output_directory = tmp_path_factory.mktemp("ratings") / "run"
    options = {"test": test, "space": quick_space, "trials": 3, "out": output_directory, "quiet": True}
    return request.param, tune_titanic.search(train, "rating", **options)


def predict_values(model, task, table):
    return model.predict(table) if task == "regression" else model.predict_proba(table)


def test_expected_scores_match_test_scores_for_known_and_new_ids(task_and_run):
    task, run = task_and_run
    name, score = ("rmse", root_mean_squared_error) if task == "regression" else ("log_loss", log_loss)
    known, new = make_table(task, 4000, 3), make_table(task, 4000, 3, USER_COUNT).drop(columns="item_id")
    for table, scores in ((known, run.known_id_scores), (new, run.scores)):
        assert score(table.rating, predict_values(run, task, table)) == pytest.approx(scores[name].expected, rel=0.15)
    assert run.known_id_scores[name].expected < 0.7 * run.scores[name].expected
    if task == "regression":
        low, high = run.predict_interval(known).T
        assert np.mean((low <= known.rating) & (known.rating <= high)) == pytest.approx(0.9, abs=0.05)


def test_every_export_applies_id_effects_and_stores_no_raw_id(task_and_run, tmp_path):
    task, run = task_and_run
    table = make_table(task, 50, 2)
    expected, bundle = predict_values(run, task, table), tune_titanic.load(run.export(tmp_path / "m.bundle").path)
    np.testing.assert_array_equal(predict_values(bundle, task, table), expected)
    np.testing.assert_allclose(predict_values(bundle, task, table.iloc[7].to_dict()), expected[7:8], atol=1e-5)
    np.testing.assert_allclose(pd.read_csv(run.directory.submission).rating, run.predict(table), atol=1e-5)
    session = onnxruntime.InferenceSession(run.export(tmp_path / "m.onnx").path)
    np.testing.assert_allclose(session.run(None, bundle.onnx_inputs(table))[0], expected, atol=1e-4)
    module = tune_titanic.load_torch(run.path)
    np.testing.assert_allclose(module(module.encode(table)).detach(), expected, atol=1e-4)
    reduced = tune_titanic.load(run.export(tmp_path / "small.bundle", max_nets=1).path)
    assert np.corrcoef(predict_values(reduced, task, table).ravel(), expected.ravel())[0, 1] > 0.9
    for path in (*tmp_path.iterdir(), run.directory.report):
        assert b"@example.org" not in path.read_bytes()


def test_id_with_single_row_is_predicted_like_new_id(task_and_run):
    task, run = task_and_run
    table = make_table(task, 1, 5)
    single, new = (predict_values(run, task, table.assign(user_id=name)) for name in ("single@example.org", "new"))
    np.testing.assert_array_equal(single, new)


def test_console_and_report_show_known_id_scores(task_and_run, copy_of):
    run = copy_of(task_and_run[1])
    assert "with known ids" in run_cli("ensemble", run.path).stdout
    assert "with known ids" in run.directory.report.read_text()


def test_ids_without_an_effect_are_not_stored(search):
    table = make_rating_table(1500, 1).assign(rating=lambda table: table.price + np.sin(np.arange(1500) ** 2))
    run = search(table, "rating", trials=1)
    assert run.load().id_effects is None
    assert run.known_id_scores["rmse"].expected == pytest.approx(run.scores["rmse"].expected, rel=0.02)
