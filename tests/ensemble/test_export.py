import subprocess
import sys
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss, root_mean_squared_error

import tune_titanic
from tests.helpers import make_customer_table, make_house_table, make_review_table, prepare_table, run_cli
from tune_titanic import UserError
from tune_titanic.datasets.titanic import TEST_PATH, TRAIN_PATH
from tune_titanic.ensemble.model import Ensemble, Member
from tune_titanic.export.onnx_export import write_onnx
from tune_titanic.learners.mlp.input_mapping import build_architecture
from tune_titanic.learners.mlp.model import MlpModel
from tune_titanic.learners.mlp.spec import Activation, Embedding, Hyperparameters, initialize_parameters
from tune_titanic.preprocessing import titanic
from tune_titanic.tasks.task import Calibration

NEW_ROWS = make_customer_table(200, seed=3).assign(region=["NA", "EU", "Mars", None] * 50)


@pytest.fixture(params=["customers", "titanic"])
def run_and_table(request):
    if request.param == "titanic":
        return request.getfixturevalue("titanic_run"), pd.read_csv(TEST_PATH)
    return request.getfixturevalue("customer_run"), NEW_ROWS


def test_bundle_predicts_like_run(run_and_table, tmp_path):
    run, table = run_and_table
    loaded = tune_titanic.load(run.export(tmp_path / "b").path)
    np.testing.assert_array_equal(loaded.predict_proba(table), run.predict_proba(table))
    assert loaded.predict(table).tolist() == run.predict(table).tolist()


def test_bundle_imports_neither_ray_nor_torch_and_stores_no_passenger_names(titanic_run, tmp_path):
    run_cli("export", titanic_run.path, "--out", tmp_path / "b")
    code = f"import sys, tune_titanic; tune_titanic.load('b').predict({str(TEST_PATH)!r})\n"
    code += "print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "set()"
    assert not any(name.encode() in (tmp_path / "b").read_bytes() for name in pd.read_csv(TRAIN_PATH).Name[:50])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b"Fare", b"Fair"), "checksum"),
        (lambda data: data.replace(b'format":"3"', b'format":"9"'), "format 9.*Upgrade"),
        (lambda data: b"a,b\n1,2\n", "not written by tune-titanic"),
    ],
)
def test_corrupt_or_newer_bundle_is_rejected(corrupt, message, titanic_run, tmp_path):
    path = titanic_run.export(tmp_path / "b").path
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        tune_titanic.load(path)


def assert_onnx_matches(path, ensemble, table):
    onnx.checker.check_model(path, full_check=True)
    probabilities, labels = onnxruntime.InferenceSession(path).run(None, ensemble.onnx_inputs(table))
    np.testing.assert_allclose(probabilities, ensemble.predict_proba(table), atol=1e-5)
    assert labels.tolist() == list(map(str, ensemble.predict(table)))


def test_onnx_predicts_like_run(run_and_table, tmp_path):
    run, table = run_and_table
    assert_onnx_matches(run.export(tmp_path / "m.onnx", "onnx").path, run.load(), table)


def test_onnx_accepts_raw_table_columns(customer_run, tmp_path):
    session = onnxruntime.InferenceSession(customer_run.export(tmp_path / "m.onnx", "onnx").path)
    dates = pd.to_datetime(NEW_ROWS.joined)
    parts = {
        "days": (dates - pd.Timestamp(0)) / pd.Timedelta(days=1),
        "month": dates.dt.month,
        "day": dates.dt.day,
        "weekday": dates.dt.day_of_week,
    }
    table = NEW_ROWS.assign(**{f"joined:{name}": values for name, values in parts.items()})
    inputs = {
        node.name: table[node.name].fillna("").to_numpy(object)
        if node.type == "tensor(string)"
        else table[node.name].to_numpy(float)
        for node in session.get_inputs()
    }
    np.testing.assert_allclose(session.run(None, inputs)[0], customer_run.predict_proba(NEW_ROWS), atol=1e-5)


@pytest.mark.parametrize("features", get_args(titanic.FeatureSet))
def test_onnx_supports_every_activation_embedding_and_feature_set(features, tmp_path):
    result, members = prepare_table(TRAIN_PATH, features=features), []
    for index, activation in enumerate(get_args(Activation)):
        embedding = get_args(Embedding)[index % 4]
        hyperparameters = Hyperparameters(
            hidden=(9, 5), activation=activation, embedding=embedding, output_activation=index % 3 == 0, numbers="both"
        )
        architecture = build_architecture(result.dataset, hyperparameters)
        parameters = initialize_parameters(architecture, hyperparameters, 2, np.random.default_rng(index))
        members.append(
            Member(index, 1 / 11, MlpModel(architecture, {name: 2 * value for name, value in parameters.items()}))
        )
    ensemble = Ensemble(result.encoder, members, Calibration(inverse_temperature=1.3, decision_weights=(1, 1.2)))
    write_onnx(ensemble, tmp_path / "m.onnx")
    assert_onnx_matches(tmp_path / "m.onnx", ensemble, TEST_PATH)


def test_torch_export_predicts_like_run(run_and_table, tmp_path):
    run, table = run_and_table
    path = run.export(tmp_path / "m.safetensors", "torch").path
    module = tune_titanic.load_torch(path)
    module.load_state_dict(load_file(path), strict=True)
    assert sum(isinstance(child, tune_titanic.FCDNN) for child in module.modules()) == run.load().model_count
    with torch.no_grad():
        np.testing.assert_allclose(module(module.encode(table)), run.predict_proba(table), atol=1e-5)


def test_out_of_fold_export_matches_trial_scores_and_weights(titanic_run, tmp_path):
    table, train = pd.read_csv(titanic_run.export(tmp_path / "oof.csv", "oof").path), pd.read_csv(TRAIN_PATH)
    assert table[["PassengerId", "Survived"]].equals(train[["PassengerId", "Survived"]])
    members = titanic_run.trials.query("weight > 0")
    for trial, loss in zip(members.trial, members.log_loss, strict=True):
        assert log_loss(train.Survived, table[f"trial{trial}:1"]) == pytest.approx(loss, abs=1e-6)
    np.testing.assert_allclose(
        table["ensemble:1"],
        table[[f"trial{trial}:1" for trial in members.trial]] @ members.weight.to_numpy(),
        atol=1e-6,
    )


@pytest.mark.parametrize("max_nets", [1, 3, 25, 10_000])
def test_max_nets_limits_model_count(max_nets, run_and_table, tmp_path):
    run, table = run_and_table
    reduced = tune_titanic.load(run.export(tmp_path / "b", max_nets=max_nets).path)
    assert min(max_nets, 10) <= reduced.model_count <= max_nets
    assert np.mean(reduced.predict(table) == run.predict(table)) > (0.8 if max_nets < 10_000 else 0.999)


def test_max_nets_prints_its_cost(titanic_run, tmp_path):
    stdout = run_cli("export", titanic_run.path, "--out", tmp_path / "b", "--max-nets", 2).stdout
    assert "(2 models)" in stdout
    assert f"against {titanic_run.scores['log_loss'].expected:.4f} for the whole ensemble" in stdout


def test_max_nets_cost_includes_gain_from_averaging_folds(search, tmp_path):
    run = search(
        make_customer_table(300), "plan", space={"parameters": {"width": 64, "epochs": 150, "keep": "best"}}, trials=1
    )
    exported, new_rows = run.export(tmp_path / "b", max_nets=1), make_customer_table(5000, seed=3)
    losses = [
        log_loss(new_rows.plan, model.predict_proba(new_rows)) for model in (run, tune_titanic.load(exported.path))
    ]
    estimated_cost = exported.scores["log_loss"].expected - run.scores["log_loss"].expected
    assert 0.3 < estimated_cost / (losses[1] - losses[0]) < 3


def test_regression_exports_predict_like_run(house_run, tmp_path):
    table = make_house_table(300, seed=4).assign(area=lambda new_rows: new_rows.area.mask(new_rows.index < 3, 1e9))
    expected, ensemble = house_run.predict(table), house_run.load()
    assert {member.model.architecture.link.rate is None for member in ensemble.members} == {True, False}
    np.testing.assert_array_equal(tune_titanic.load(house_run.export(tmp_path / "b").path).predict(table), expected)
    path = house_run.export(tmp_path / "m.onnx", "onnx").path
    onnx.checker.check_model(path, full_check=True)
    (values,) = onnxruntime.InferenceSession(path).run(None, ensemble.onnx_inputs(table))
    np.testing.assert_allclose(values, expected, rtol=1e-5)
    module = tune_titanic.load_torch(house_run.export(tmp_path / "m.safetensors", "torch").path)
    module.load_state_dict(load_file(tmp_path / "m.safetensors"), strict=True)
    np.testing.assert_allclose(module(module.encode(table)).detach(), expected, rtol=1e-5)
    rows = pd.read_csv(house_run.export(tmp_path / "oof.csv", "oof").path)
    assert root_mean_squared_error(rows.price, rows.ensemble) == pytest.approx(house_run.scores["rmse"].validation)
    reduced = tune_titanic.load(house_run.export(tmp_path / "b", max_nets=2).path)
    assert reduced.model_count == 2
    assert np.corrcoef(reduced.predict(table[3:]), expected[3:])[0, 1] > 0.97


def test_text_model_exports_predict_like_run(search, tmp_path):
    train, new_rows = (
        make_review_table(600, seed).assign(stars=lambda table: table.stars.round().clip(2, 4).astype(int))
        for seed in (0, 1)
    )
    new_rows.loc[:2, "review"] = [None, "!", "delicious " * 999]
    run = search(train, "stars", trials=2)
    assert np.mean(run.predict(new_rows) == new_rows.stars) > 0.65
    bundle = tune_titanic.load(run.export(tmp_path / "b").path)
    np.testing.assert_array_equal(bundle.predict_proba(new_rows), run.predict_proba(new_rows))
    np.testing.assert_allclose(bundle.predict_proba(new_rows[5:6]), run.predict_proba(new_rows)[5:6], atol=1e-6)
    assert_onnx_matches(run.export(tmp_path / "m.onnx", "onnx").path, bundle, new_rows)
