"""Stored tree arrays reproduce the libraries' predictions in the kernel, in ONNX and in torch."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import tune_titanic
from tests.helpers import make_customer_table, make_house_table, prepare_table
from tune_titanic.ensemble.bundle import write_bundle
from tune_titanic.ensemble.model import Ensemble, Member
from tune_titanic.export.onnx_export import write_onnx
from tune_titanic.learners.base import TrialSpec, get_planner_class
from tune_titanic.learners.trees.arrays import TreeArrays, concatenate_trees, stack_replicas
from tune_titanic.learners.trees.spec import Boosting, TreeHyperparameters
from tune_titanic.learners.trees.trainers import ExtraTreesTrainer, LightGbmTrainer, TrainingData
from tune_titanic.learners.trees.traversal import add_leaf_values

LEARNERS = pytest.mark.parametrize("learner", ["boosting", "forest"])
TABLES = {
    "three classes": lambda row_count, seed=0: make_customer_table(row_count, seed).rename(columns={"plan": "y"}),
    "two classes": lambda row_count, seed=0: make_customer_table(row_count, seed).assign(
        y=lambda table: table.pop("plan") == "01"
    ),
    "regression": lambda row_count, seed=0: make_house_table(row_count, seed).rename(columns={"price": "y"}),
}


@st.composite
def generate_training_data(draw):
    rng, row_count = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([3, 40, 300]))
    inputs = rng.normal(size=(row_count, 3)).round(draw(st.sampled_from([0, 9])))
    class_count = draw(st.sampled_from([0, 2, 4]))
    signal = inputs[:, 0] + rng.normal(size=row_count)
    targets = np.abs(signal).astype(int) % class_count if class_count else signal
    loss = "cross-entropy" if class_count else "squared-error"
    return TrainingData(
        inputs.astype(np.float32),
        targets.astype(np.float32),
        rng.uniform(0.5, 2, row_count),
        loss,
        max(class_count, 2),
        0,
    )


def compute_leaf_sums(trees, data):
    trees.validate_structure(3, data.output_count)
    sums = np.zeros((len(data.inputs), data.output_count), np.float32)
    add_leaf_values(trees, data.inputs, sums)
    return sums


@settings(max_examples=40)
@given(generate_training_data(), st.booleans())
def test_boosted_trees_match_lightgbm(data, random_splits):
    trainer = LightGbmTrainer(data, Boosting(leaves=6, leaf_rows=3, learning_rate=0.3, random_splits=random_splits))
    chunks = []
    for count in (1, 4, 7):
        for _ in range(count):
            trainer.train_round()
        chunks += filter(None, [trainer.collect_new_trees()])
    padded = stack_replicas([concatenate_trees(chunks), chunks[0]])
    actual = compute_leaf_sums(TreeArrays(*(array[0] for array in padded.values())), data)
    np.testing.assert_array_equal(
        compute_leaf_sums(TreeArrays(*(array[1] for array in padded.values())), data),
        compute_leaf_sums(chunks[0], data),
    )
    expected = trainer._booster.predict(data.inputs, raw_score=True)
    np.testing.assert_allclose(
        actual if expected.ndim == 2 else actual[:, int(data.is_classification)], expected, rtol=1e-5, atol=1e-5
    )


@settings(max_examples=40)
@given(generate_training_data())
def test_extra_tree_matches_scikit_learn(data):
    trainer = ExtraTreesTrainer(data, TreeHyperparameters(leaf_rows=2, column_share=0.5, row_share=0.6))
    trainer.train_round()
    actual, tree = compute_leaf_sums(trainer.collect_new_trees(), data), trainer._tree
    if data.is_classification:
        np.testing.assert_allclose(actual[:, tree.classes_.astype(int)], tree.predict_proba(data.inputs), atol=1e-6)
    else:
        np.testing.assert_allclose(actual[:, 0], tree.predict(data.inputs), atol=1e-5)


def train_trial(learner, prepared):
    spec = TrialSpec(
        learner, get_planner_class(learner).resolve_space_params({"rounds": 150 if learner == "boosting" else 12}), 0
    )
    training, _ = get_planner_class(learner).start_training(prepared.dataset, spec, "cpu")
    training.train_until(1)
    return training.finish_training()


@LEARNERS
@pytest.mark.parametrize("table", TABLES)
def test_stored_trees_reproduce_predictions_in_every_export(learner, table, tmp_path):
    prepared, new_table = prepare_table(TABLES[table](600), target="y"), TABLES[table](200, seed=1)
    dataset, trial = prepared.dataset, train_trial(learner, prepared)
    assert trial.loss < 0.75 * dataset.task.compute_loss(dataset.task.predict_baseline(dataset.labels), dataset.labels)
    for fold, split in enumerate(dataset.plan.fixed):
        predicted = trial.model.select_replicas([fold]).predict(dataset.x[split.view, split.validation])
        np.testing.assert_allclose(predicted, trial.validation[split.validation], rtol=1e-4, atol=1e-5)

    calibration = dataset.task.fit_calibration(trial.validation, dataset.labels, 1.0)
    ensemble = Ensemble(prepared.encoder, [Member(0, 1.0, trial.model)], calibration)
    expected = ensemble.predict(new_table) if table == "regression" else ensemble.predict_proba(new_table)
    write_onnx(ensemble, tmp_path / "m.onnx")
    write_bundle(ensemble, tmp_path / "torch", as_state_dict=True)
    module = tune_titanic.load_torch(tmp_path / "torch")
    module.load_state_dict(load_file(tmp_path / "torch"), strict=True)
    onnx_predictions = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, ensemble.onnx_inputs(new_table))[0]
    for exported in (onnx_predictions, module(module.encode(new_table))):
        np.testing.assert_allclose(exported, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("roots", lambda roots: roots + 10**6),
        ("feature", lambda feature: feature + 1000),
        ("feature", lambda feature: feature.astype(np.int64)),
        ("branches", lambda branches: branches * 0),
        ("branches", lambda branches: -branches),
        ("threshold", lambda threshold: threshold * np.nan),
        ("threshold", lambda threshold: threshold[:, :-1]),
        ("values", lambda values: values[:, :3]),
        ("values", lambda values: values.repeat(2, axis=2)),
        ("values", lambda values: values[:1]),
        ("values", lambda values: values[..., 0]),
    ],
)
def test_load_model_rejects_invalid_tree_arrays(name, change):
    prepared = prepare_table(TABLES["three classes"](200), target="y")
    model, table_arguments = train_trial("forest", prepared).model, (prepared.encoder.width, prepared.dataset.task)
    load_model, architecture = get_planner_class("forest").load_model, model.architecture.model_dump()
    assert load_model(architecture, model.parameters, *table_arguments).replica_count == 10
    with pytest.raises(ValueError, match=r"tree|shorter|longer"):
        load_model(architecture, model.parameters | {name: change(model.parameters[name])}, *table_arguments)


def test_tree_params_are_reduced_for_short_time_budget():
    dataset = prepare_table(make_customer_table(20_000), target="plan").dataset

    def fit_default_params(name, seconds):
        planner_class = get_planner_class(name)
        return planner_class(dataset, seconds).fit_params_to_budget(
            planner_class.resolve_space_params({}), "cpu", seconds, 2
        )[0]

    long_budget, short_budget = fit_default_params("boosting", 1e5), fit_default_params("boosting", 10)
    assert (long_budget["rounds"], long_budget["learning_rate"]) == (1000, 0.05)
    assert short_budget["rounds"] < 400
    assert short_budget["learning_rate"] > 0.05
    long_budget, short_budget = fit_default_params("forest", 1e5), fit_default_params("forest", 2)
    assert (long_budget["rounds"], long_budget["row_share"], short_budget["rounds"]) == (100, 1, 8)
    assert short_budget["row_share"] < 1 < long_budget["leaf_rows"]
