"""Generated inputs, compound cells and column selection: accuracy, leakage and export."""

from typing import get_args

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import tune_titanic
from tests.helpers import prepare_table
from tune_titanic.datasets.dataset import InputOptions
from tune_titanic.ensemble.bundle import write_bundle
from tune_titanic.ensemble.model import Ensemble, Member
from tune_titanic.export.onnx_export import write_onnx
from tune_titanic.learners.base import TrialSpec, get_planner_class
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.preprocessing.generation import FeatureGenerator
from tune_titanic.preprocessing.target_encoding import LabeledRows
from tune_titanic.schema.options import Validation
from tune_titanic.tasks.classification import Classification
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.arrays import Labels

FAMILIES = get_args(InputFamily)
ALL_FAMILIES = dict.fromkeys(FAMILIES, True)
HYPERPARAMETERS = {
    "nets": {"init": "scaled", "learning_rate": 0.05, "schedule": "cosine", "epochs": 12, "weight_decay": 0.1}
    | {"keep": "best", "calibrate": True},
    "boosting": {"rounds": 25, "leaves": 3, "learning_rate": 0.3},
}
LEARNERS = pytest.mark.parametrize("learner", HYPERPARAMETERS)


def prepare_with_generated_inputs(table):
    return prepare_table(table, target="y", options={"families": FAMILIES, "validation": Validation(folds=3)})


def train_model(table, learner, **overrides):
    planner_class = get_planner_class(learner)
    training, _ = planner_class.start_training(
        table.dataset,
        TrialSpec(learner, planner_class.resolve_space_params(HYPERPARAMETERS[learner] | overrides), 0),
        "cpu",
    )
    training.train_until(1)
    return training.finish_training()


def create_ensemble(table, *results):
    members = [Member(number, 1 / len(results), result.model) for number, result in enumerate(results)]
    return Ensemble(table.encoder, members, Calibration(decision_weights=(1, 1)))


def make_order_table(row_count, pattern, seed=0):
    rng = np.random.default_rng(seed)
    shop, item, deck = (
        rng.integers(12, size=row_count),
        rng.integers(12, size=row_count),
        rng.integers(4, size=row_count),
    )
    cost, weight, mean_price = rng.lognormal(0, 1, row_count), rng.lognormal(0, 1, row_count), np.cos(shop * 7.0) * 20
    price = mean_price + rng.normal(size=row_count)
    labels = {
        "pairs": np.cos(shop * item * 11.0 + shop * 5) > 0,
        "group_by": price > mean_price,
        "arithmetic": np.abs(np.log(cost / weight)) < 0.9,
        "parts": deck % 2 == 0,
    }
    labels["all"] = np.sum([*labels.values()], axis=0) > 2
    cabins = [f"{'ABCD'[deck_index]}/{seed}{number}/north" for number, deck_index in enumerate(deck)]
    table = {"shop": [f"s{index}" for index in shop], "item": [f"i{index}" for index in item], "cabin": cabins}
    return pd.DataFrame(table | {"cost": cost, "weight": weight, "price": price, "y": labels[pattern]})


def make_wide_table(row_count, column_count, seed, strength=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    return pd.DataFrame(x).add_prefix("x").assign(y=strength * x[:, 7:12].sum(axis=1) > rng.logistic(size=row_count))


@pytest.mark.parametrize("option", [*FAMILIES, "parts"])
def test_input_family_reduces_loss_on_matching_pattern(option):
    table = prepare_with_generated_inputs(make_order_table(2400, option))
    off, on = (train_model(table, "boosting", **{option: value}).loss for value in (False, True))
    assert on < 0.7 * off


@settings(max_examples=5)
@given(st.integers(0, 2**32))
def test_feature_selection_ignores_validation_labels(seed):
    rng, training = np.random.default_rng(seed), np.arange(400, dtype=np.int32)
    values = dict(zip("abcd", rng.lognormal(size=(4, 600)), strict=True))
    y = (values["a"] > values["b"]).astype(int)

    def select_columns(validation_labels):
        labeled_rows = LabeledRows(
            Classification(class_count=2), Labels.create_unweighted(np.r_[y[:400], validation_labels]), np.arange(600)
        )
        return FeatureGenerator(values, labeled_rows, FAMILIES).select_derived_columns(training)

    assert select_columns(y[400:]) == select_columns((values["c"] > values["d"])[400:]) != {}


@LEARNERS
def test_random_labels_give_chance_level_loss(learner):
    table = prepare_with_generated_inputs(make_wide_table(300, 150, 0, strength=0))
    assert train_model(table, learner, columns=8, **ALL_FAMILIES).loss > 0.97 * np.log(2)


@LEARNERS
def test_replica_ignores_columns_selected_only_by_other_splits(learner):
    table, options = prepare_with_generated_inputs(make_wide_table(300, 80, 1)), InputOptions(columns=8, **ALL_FAMILIES)
    model, x = train_model(table, learner, **options.model_dump()).model, table.dataset.x[0]
    for index, split in enumerate(table.dataset.plan.fixed):
        readable, replica = (
            options.get_readable_mask(split, np.arange(x.shape[1])),
            model.select_replicas(np.array([index])),
        )
        assert (table.dataset.get_readable_mask(options) & ~readable).any()
        np.testing.assert_array_equal(replica.predict(np.where(readable, x, np.float32(2))), replica.predict(x))


def test_column_selection_outperforms_lasso_on_wide_table():
    train, test = make_wide_table(300, 1000, 0), make_wide_table(1000, 1000, 1)
    table, x = prepare_table(train, target="y"), test.drop(columns="y")
    lasso = LogisticRegression(l1_ratio=1, solver="liblinear", C=0.1).fit(train.drop(columns="y"), train.y)
    probabilities = create_ensemble(table, train_model(table, "nets", columns=5)).predict_proba(x)
    assert log_loss(test.y, probabilities[:, 1]) < log_loss(test.y, lasso.predict_proba(x))


@pytest.mark.parametrize(
    ("name", "format_cell", "parts"),
    [
        (
            "code",
            lambda index: f"{['EU', 'US', 'NA'][index % 3]}-{2000 + index}-{'ab'[index % 2]}",
            ["category", "number", "category"],
        ),
        ("seat", lambda index: f"{'AB'[index % 2]} / {index % 60} / north", ["category", "number", "unused"]),
        ("order_id", lambda index: f"{'AB'[index % 2]}-{index}", None),
        ("phone", lambda index: f"555-{100 + index}-{9000 - index}", None),
        ("age", lambda index: f"{'AB'[index % 2]}-{index % 5}", []),
    ],
)
def test_compound_cells_are_detected(name, format_cell, parts):
    schema = prepare_table(
        make_wide_table(200, 12, 0).assign(**{name: [*map(format_cell, range(200))]}), target="y"
    ).encoder.table_schema
    assert {column.name: column.parts for column in schema.columns}.get(name) == parts


def test_compound_id_is_an_id_column_and_is_not_stored():
    encoder = prepare_table(make_order_table(300, "parts"), target="y").encoder
    assert encoder.table_schema.id_columns == ["cabin"]
    assert "north" not in encoder.model_dump_json()


@pytest.mark.filterwarnings("ignore::tune_titanic.DataWarning")
def test_every_export_computes_the_generated_inputs(tmp_path):
    table, new_rows = (
        prepare_with_generated_inputs(
            make_order_table(3000, "all").assign(lot=lambda frame: "lot" + (frame.index % 90).astype(str))
        ),
        make_order_table(60, "all", 1),
    )
    assert {*FAMILIES, "many_levels"} <= {column.role for column in table.dataset.columns}
    new_rows = new_rows.assign(
        lot="lot55",
        cost=new_rows.cost.mask(new_rows.index % 7 == 0),
        weight=new_rows.weight.mask(new_rows.index % 5 == 0, 0),
    )
    new_rows.loc[:3, "cabin"], new_rows.loc[3:6, "shop"] = (
        ["", "A/x/y", "b/12/south", "A-1"],
        ["unseen", "", "S3", "s1"],
    )
    ensemble = create_ensemble(
        table,
        train_model(table, "nets", many_levels=True, **ALL_FAMILIES),
        train_model(table, "boosting", **ALL_FAMILIES),
    )
    expected = ensemble.predict_proba(new_rows)
    write_bundle(ensemble, tmp_path / "bundle", as_state_dict=True)
    write_onnx(ensemble, tmp_path / "onnx")
    module, inputs = tune_titanic.load_torch(tmp_path / "bundle"), ensemble.onnx_inputs(new_rows)
    assert set(inputs) == {"shop", "item", "lot", "cost", "weight", "price", "cabin:part1", "cabin:part2"}
    np.testing.assert_array_equal(tune_titanic.load(tmp_path / "bundle").predict_proba(new_rows), expected)
    np.testing.assert_allclose(module(module.encode(new_rows)).detach(), expected, atol=1e-5)
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "onnx").run(None, inputs)[0], expected, atol=1e-5
    )
