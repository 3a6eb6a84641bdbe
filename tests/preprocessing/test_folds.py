"""Built-in split plans, and the absence of leakage between their splits."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_customer_table, prepare_table
from tune_titanic import UserError
from tune_titanic.datasets import titanic
from tune_titanic.io.reader import read_table
from tune_titanic.model_selection.splitter import assign_stratified_folds, select_stratified_holdout
from tune_titanic.schema.options import Validation


@settings(max_examples=50)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.integers(2, 10), st.integers(0, 99))
def test_folds_are_balanced_in_every_class(class_sizes, fold_count, seed):
    y = np.random.default_rng(seed).permutation(np.arange(len(class_sizes)).repeat(class_sizes))
    counts = pd.crosstab(assign_stratified_folds(y, np.arange(len(y)), fold_count, seed), y)
    assert (counts.max() - counts.min() <= 1).all()
    assert np.ptp(counts.sum(axis=1)) <= 1


def test_holdout_excludes_singleton_class():
    y = np.array([0, *[1] * 50, *[2] * 49])
    for seed in range(5):
        holdout_mask = select_stratified_holdout(y, np.arange(100), 0.1, seed)
        assert (holdout_mask[0], holdout_mask.sum()) == (False, 9)


@pytest.mark.parametrize("method", ["folds", "random", "last"])
def test_splits_keep_groups_together(method):
    table = make_customer_table(400)
    prepared = prepare_table(table, target="plan", group="shop", options={"validation": Validation(split=method)})
    assert "shop" not in {feature.column for feature in prepared.encoder.features}
    for split in prepared.dataset.plan.get_splits(3):
        assert len(split.validation)
        assert sorted([*split.training, *split.validation]) == list(range(400))
        assert not set(table.shop[split.training]) & set(table.shop[split.validation])


def test_encoder_is_not_fitted_on_validation_file():
    train, holdout = make_customer_table(400), make_customer_table(90, seed=1).assign(spend=1e9)
    without_holdout, with_holdout = prepare_table(train, target="plan"), prepare_table(train, holdout, target="plan")
    assert with_holdout.encoder.model_dump() == without_holdout.encoder.model_dump()
    (split,) = with_holdout.dataset.plan.get_splits(0)
    assert (split.training.tolist(), split.validation.tolist()) == (list(range(400)), list(range(400, 490)))
    with pytest.raises(UserError, match="labels that the training table lacks: 'new'"):
        prepare_table(train, holdout.assign(plan="new"), target="plan")


@pytest.mark.parametrize(("core_seconds", "fold_count"), [(4, 1), (60, 5), (160, 8), (1000, 10)])
def test_fold_count_scales_with_budget(core_seconds, fold_count):
    assert (
        len(
            prepare_table(
                make_customer_table(6000), target="plan", options={"core_seconds": core_seconds}
            ).dataset.plan.get_splits(0)
        )
        == fold_count
    )


@pytest.mark.parametrize("source", ["titanic", "high cardinality"])
def test_label_does_not_leak_into_own_row_or_validating_fold(source, monkeypatch):
    if source == "titanic":
        table, target = pd.read_csv(titanic.TRAIN_PATH), "Survived"
    else:
        table, target = make_customer_table(600).assign(plan=lambda frame: (frame.plan == "01").astype(int)), "plan"
    before = prepare_table(table, target=target).dataset
    folds = before.plan.get_fold_indices()
    monkeypatch.setattr("tune_titanic.model_selection.splitter.assign_stratified_folds", lambda *_: folds)
    affected_count = 0
    for row in np.random.default_rng(0).choice(len(table), 25, replace=False):
        flipped = table.copy()
        flipped.loc[row, target] ^= 1
        after = prepare_table(flipped, target=target).dataset
        fold_count = folds.max() + 1
        np.testing.assert_array_equal(after.x[:fold_count, row], before.x[:fold_count, row])
        np.testing.assert_array_equal(after.x[folds[row]], before.x[folds[row]])
        affected_count += not np.array_equal(after.x, before.x)
    assert affected_count >= 3


def test_target_encoding_excludes_own_group():
    rng = np.random.default_rng(0)
    group_ids = np.arange(300).repeat(8)
    table = pd.DataFrame(
        {
            "p": group_ids,
            "doctor": [f"dr {index // 2}" for index in group_ids],
            "y": rng.integers(2, size=300)[group_ids],
        }
    )
    prepared = prepare_table(table.assign(x=rng.normal(size=2400)), target="y", group="p")
    dataset, encoding_slice = prepared.dataset, prepared.encoder.get_feature_slices()[2]
    for split in dataset.plan.fixed:
        assert dataset.x[split.view, split.training, encoding_slice].std() > 0.1
        assert (
            abs(np.corrcoef(dataset.x[split.view, split.training, encoding_slice.start], table.y[split.training])[0, 1])
            < 0.25
        )


def test_values_unique_to_one_group_are_not_stored():
    group_ids = np.arange(300).repeat(8)
    table = pd.DataFrame(
        {"p": group_ids, "address": [f"{index} Elm Street" for index in group_ids], "height": 150 + group_ids / 8}
    )
    encoder = prepare_table(table.assign(y=group_ids % 2), target="y", group="p").encoder
    assert {(feature.column, feature.kind) for feature in encoder.features} == {
        ("height", "scaled"),
        ("height", "ranked"),
    }


@pytest.mark.parametrize("seed", range(8))
def test_input_that_varies_at_prediction_varies_in_every_fold(seed):
    rng = np.random.default_rng(seed)
    price = rng.integers(40, size=4000)
    table = pd.DataFrame({"price": price, "y": rng.random(4000) < 0.4 + (0.09 + seed / 100) * (price % 3 == 0)})
    prepared = prepare_table(table, target="y")
    is_varying = prepared.encoder.encode(read_table(table)).std(axis=0) > 0
    for split in prepared.dataset.plan.fixed:
        np.testing.assert_array_equal(prepared.dataset.x[split.view, split.training].std(axis=0) > 0, is_varying)
