"""Split plans from scikit-learn splitters and from index pairs."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    StratifiedKFold,
    TimeSeriesSplit,
)

from tests.helpers import prepare_table
from tune_titanic import UserError

ROW_COUNT = 600
ROWS = np.arange(ROW_COUNT)


class ParitySplitter:
    def split(self, x, y, groups):
        rows = np.arange(len(x))
        yield rows[::2], rows[1::2]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    city, x = rng.integers(100, size=ROW_COUNT), rng.normal(size=ROW_COUNT)
    y = (x + 2 * (city % 2) + rng.normal(size=ROW_COUNT) > 1).astype(int)
    return pd.DataFrame({"x": x, "city": [f"city {index}" for index in city], "y": y})


def prepare_with_cv(table, cv, **column_options):
    return prepare_table(table, target="y", options={"cv": cv}, **column_options)


def list_pairs(splits):
    return [(split[0].tolist(), split[1].tolist()) for split in splits]


@pytest.mark.parametrize(
    "cv", [KFold(4), KFold(3, shuffle=True, random_state=0), StratifiedKFold(4), PredefinedSplit(ROWS % 4 - 1)]
)
def test_folds_equal_those_of_the_splitter(table, cv):
    prepared = prepare_with_cv(table, cv)
    plan = prepared.dataset.plan
    assert list_pairs(plan.fixed) == list_pairs(cv.split(table, table.y))
    assert {split.purpose for split in plan.splits_with_check} == {"fold"}
    assert prepared.summary.notes == []


def test_generator_of_index_pairs_and_boolean_masks_is_accepted(table):
    pairs = iter([(list(ROWS[1::2]), list(ROWS[::2])), (ROWS % 2 == 0, ROWS % 2 == 1)])
    np.testing.assert_array_equal(prepare_with_cv(table, pairs).dataset.plan.get_fold_indices(), ROWS % 2)


def test_stratified_splitter_bins_a_numeric_target(table):
    table["y"] = np.sort(np.random.default_rng(1).normal(size=ROW_COUNT))
    means = [
        table.y[split.validation].mean() for split in prepare_with_cv(table, StratifiedKFold(5)).dataset.plan.fixed
    ]
    assert np.ptp(means) < 0.4


def test_group_splitter_receives_the_groups(table):
    prepared = prepare_with_cv(table, GroupKFold(4), group="city")
    assert len(prepared.dataset.plan.fixed) == 4
    for split in prepared.dataset.plan.fixed:
        assert not set(table.city[split.training]) & set(table.city[split.validation])
    assert prepared.summary.notes == []


@pytest.mark.parametrize(
    ("cv", "group", "expected"),
    [(KFold(4), "city", "separates rows that should stay together"), (GroupKFold(4), None, "its own group")],
)
def test_mismatch_of_splitter_and_groups_adds_a_note(table, cv, group, expected):
    (note,) = prepare_with_cv(table, cv, group=group).summary.notes
    assert expected in note


def test_row_validates_in_the_first_shuffle_split_that_has_it(table):
    cv = ShuffleSplit(4, test_size=0.3, random_state=0)
    prepared, validated = prepare_with_cv(table, cv), set()
    for split, (training, validation) in zip(prepared.dataset.plan.fixed, cv.split(table), strict=True):
        assert split.training.tolist() == sorted(training)
        assert split.validation.tolist() == sorted(set(validation) - validated)
        validated |= set(validation)
    assert "first one only" in prepared.summary.notes[0]


def test_later_repetitions_are_skipped_with_a_note(table):
    cv = RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)
    prepared = prepare_with_cv(table, cv)
    assert list_pairs(prepared.dataset.plan.fixed) == list_pairs(cv.split(table))[:3]
    assert prepared.summary.notes[-1].endswith("no new validation row: 3.")


def test_time_series_split_becomes_windows_and_a_final_split(table):
    cv = TimeSeriesSplit(3, gap=5)
    plan = prepare_with_cv(table, cv).dataset.plan
    assert [split.purpose for split in plan.fixed] == ["window", "window", "window", "final"]
    assert list_pairs(plan.fixed) == [*list_pairs(cv.split(table)), (ROWS.tolist(), [])]


def test_splitter_receives_rows_in_time_order(table):
    table["day"] = np.random.default_rng(1).permutation(ROW_COUNT)
    cv = TimeSeriesSplit(3)
    windows = prepare_with_cv(table, cv, order="day").dataset.plan.fixed[:-1]
    actual = [(sorted(table.day[split.training]), sorted(table.day[split.validation])) for split in windows]
    assert actual == list_pairs(cv.split(table))


def test_predefined_split_ignores_time_order_and_notes_look_ahead(table):
    prepared = prepare_with_cv(table.assign(day=ROWS[::-1]), PredefinedSplit(ROWS % 3), order="day")
    np.testing.assert_array_equal(prepared.dataset.plan.get_fold_indices(), ROWS % 3)
    assert "later by 'day'" in prepared.summary.notes[-1]


def test_target_encoding_of_windows_reads_no_later_label(table):
    before = prepare_with_cv(table, TimeSeriesSplit(3)).dataset
    table.loc[400, "y"] ^= 1
    after = prepare_with_cv(table, TimeSeriesSplit(3)).dataset
    np.testing.assert_array_equal(after.x[:2], before.x[:2])
    np.testing.assert_array_equal(after.x[2:, :401], before.x[2:, :401])
    assert not np.array_equal(after.x[2:, 401:], before.x[2:, 401:])


@pytest.mark.parametrize("cv", [PredefinedSplit(ROWS % 3), list(PredefinedSplit(ROWS % 3).split())])
def test_indices_refer_to_the_table_before_rows_are_skipped(table, cv):
    table = table.assign(y=table.y.where(ROWS % 7 > 0), weight=np.sign(ROWS % 11))
    plan = prepare_with_cv(table, cv, row_weights="weight").dataset.plan
    np.testing.assert_array_equal(plan.get_fold_indices(), ROWS[(ROWS % 7 > 0) & (ROWS % 11 > 0)] % 3)


def test_sklearn_splitter_receives_only_labelled_rows(table):
    plan = prepare_with_cv(table.assign(y=table.y.where(ROWS < 400)), KFold(4)).dataset.plan
    np.testing.assert_array_equal(plan.get_fold_indices(), ROWS[:400] // 100)


def test_custom_splitter_class_is_refused_only_with_skipped_rows(table):
    assert prepare_with_cv(table, ParitySplitter()).dataset.plan.fixed[0].validation.tolist() == ROWS[1::2].tolist()
    with pytest.raises(UserError, match="200 rows have no label or the weight 0"):
        prepare_with_cv(table.assign(y=table.y.where(ROWS < 400)), ParitySplitter())


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (LeaveOneOut(), "more than 50 splits"),
        ([], "yields no splits"),
        ([([], ROWS)], "no train rows"),
        ([(ROWS, [])], "no validation rows"),
        ([(ROWS[:301], ROWS[299:])], "2 rows are in both"),
        ([(ROWS[:300], [ROW_COUNT])], "validation index 600, which is out of range"),
        ([([-1], ROWS[:300])], "train index -1, which is out of range"),
        ([([0.5], ROWS[300:])], "array of integers"),
        ([(ROWS[1:], [0])], "one class only"),
        ([0, 1], "pair of index arrays"),
        (PredefinedSplit([0, 1]), "test_fold of 2 rows"),
        (KFold(601), "cannot split the 600 rows"),
        (KFold, "must be a scikit-learn splitter"),
        ("kfold", "must be a scikit-learn splitter"),
        (2.5, "must be a scikit-learn splitter"),
    ],
)
def test_invalid_cv_raises_user_error(table, cv, message):
    with pytest.raises(UserError, match=message):
        prepare_with_cv(table, cv)
