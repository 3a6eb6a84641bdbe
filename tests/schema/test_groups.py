"""Grouping of duplicate rows and repeating ids into folds."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_review_table, prepare_table
from tune_titanic.datasets import titanic
from tune_titanic.schema.groups import merge_groups


def make_random_table(row_count, column_count, value_count=None, seed=0):
    rng = np.random.default_rng(seed)
    cells = (
        rng.normal(size=(row_count, column_count))
        if value_count is None
        else rng.integers(value_count, size=(row_count, column_count))
    )
    return pd.DataFrame(cells).add_prefix("f").assign(y=rng.integers(2, size=row_count))


def assign_folds(table, target="y", **options):
    result = prepare_table(table.reset_index(drop=True), target=target, **options)
    return pd.Series(result.dataset.plan.get_fold_indices(), table.index), " ".join(result.summary.notes)


TABLES_WITH_DUPLICATES = {
    "each row twice": lambda: pd.concat([make_random_table(500, 6)] * 2),
    "shuffled, with unique ids": lambda: (
        pd.concat([make_random_table(500, 6)] * 3).sample(frac=1, random_state=0).assign(id=range(1500))
    ),
    "oversampled": lambda: pd.concat(
        [make_random_table(500, 6), make_random_table(500, 6)[:20].sample(400, replace=True, random_state=0)]
    ),
    "a numeric target": lambda: pd.concat([make_random_table(500, 6), make_random_table(500, 6)[:200]]).assign(
        y=lambda table: table.index * 1.37
    ),
    "with missing values": lambda: pd.concat(
        [
            make_random_table(500, 6).mask(lambda table: table < -1),
            make_random_table(500, 6).mask(lambda table: table < -1)[:99],
        ]
    ),
    "many low-cardinality columns": lambda: pd.concat(
        [make_random_table(500, 20, value_count=3), make_random_table(500, 20, value_count=3)[:300]]
    ),
    "twelve flags, each row twice": lambda: pd.concat([make_random_table(1000, 12, value_count=2)] * 2),
}


@pytest.mark.parametrize("case", TABLES_WITH_DUPLICATES)
def test_duplicate_rows_share_a_fold(case):
    folds, notes = assign_folds(TABLES_WITH_DUPLICATES[case]())
    assert (folds.groupby(level=0).nunique() == 1).all()
    assert "identical" in notes


def test_duplicate_titanic_rows_share_a_fold():
    folds, _ = assign_folds(pd.concat([pd.read_csv(titanic.TRAIN_PATH)] * 2), "Survived")
    assert (folds.groupby(level=0).nunique() == 1).all()


TABLES_WITH_CHANCE_REPEATS = {
    "three columns": lambda: make_random_table(2000, 3, value_count=3),
    "one column": lambda: make_random_table(300, 1, value_count=5),
    "no noise": lambda: make_random_table(2000, 4, value_count=3).assign(
        y=lambda table: (table.f0 + table.f1 * table.f2) % 2
    ),
    "redundant columns": lambda: make_random_table(2000, 1, value_count=30).assign(
        **{f"g{index}": lambda table, index=index: table.f0 * index % 31 for index in range(2, 9)},
        y=lambda table: table.f0 % 2,
    ),
    "a designed experiment": lambda: pd.concat([make_random_table(24, 3, value_count=4)] * 20, ignore_index=True),
    "a numeric target": lambda: make_random_table(2000, 3, value_count=3).assign(
        y=np.random.default_rng(1).normal(size=2000)
    ),
}


@pytest.mark.parametrize("case", TABLES_WITH_CHANCE_REPEATS)
def test_rows_equal_by_chance_are_not_grouped(case):
    result = prepare_table(TABLES_WITH_CHANCE_REPEATS[case](), target="y")
    assert result.dataset.plan.groups.tolist() == list(range(len(result.dataset.labels)))
    assert "stay in one fold" not in " ".join(result.summary.notes)


@pytest.mark.parametrize("name", ["customer_id", "PatientID", "customer", "account number", "email"])
@pytest.mark.parametrize("format_id", [int, "C{:04d}".format])
def test_a_repeating_id_is_the_group_and_is_not_stored(name, format_id):
    customer = np.random.default_rng(0).integers(7000, 7300, 1500)
    table = make_random_table(1500, 2).assign(**{name: list(map(format_id, customer))})
    result = prepare_table(table, target="y")
    assert (pd.Series(result.dataset.plan.get_fold_indices()).groupby(customer).nunique() == 1).all()
    assert {feature.column for feature in result.encoder.features} == {"f0", "f1"}
    assert result.encoder.table_schema.id_columns == [name]

    categorical_result = prepare_table(table, target="y", categorical=(name,))
    assert name in {feature.column for feature in categorical_result.encoder.features}
    assert categorical_result.dataset.plan.groups.max() == 1499


def test_a_few_large_groups_are_a_category():
    result = prepare_table(make_random_table(1500, 2).assign(shop_id=np.arange(1500) % 40), target="y")
    assert "shop_id" in {feature.column for feature in result.encoder.features}


def test_duplicate_groups_merge_with_explicit_groups():
    table = make_random_table(400, 5).assign(site=np.arange(400) // 4)
    table = pd.concat([table, table[:40:4].assign(site=lambda table: table.site + 50)])
    folds, _ = assign_folds(table, group="site")
    assert (folds.groupby(level=0).nunique() == 1).all()
    assert (folds.groupby(table.site.to_numpy()).nunique() == 1).all()


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=16))
def test_merged_groups_are_connected_components(pairs):
    first, second = (pd.factorize(keys)[0] for keys in np.array(pairs).T)
    adjacency = (first[:, None] == first) | (second[:, None] == second)
    groups = merge_groups(first, second)
    np.testing.assert_array_equal(groups[:, None] == groups, np.linalg.matrix_power(adjacency, len(pairs)))


def assert_keys_share_a_fold(table, keys, **options):
    folds, _ = assign_folds(table, **options)
    assert (folds.groupby(np.asarray(keys)).nunique() == 1).all()


def test_join_duplicates_share_a_fold_in_large_groups():
    customers = np.random.default_rng(0).integers(200, size=4000)
    assert_keys_share_a_fold(make_random_table(200, 6).round(2).iloc[customers], customers)


def test_joined_rows_share_a_fold_when_one_column_varies():
    customers = np.random.default_rng(0).integers(300, size=1500)
    orders = (
        make_random_table(300, 4)
        .round(2)
        .iloc[customers]
        .assign(amount=make_random_table(1500, 1, seed=1).f0.round(2).to_numpy())
    )
    assert_keys_share_a_fold(orders, customers)


def test_duplicate_texts_share_a_fold_in_a_single_column_table():
    rows = np.random.default_rng(0).integers(300, size=700)
    assert_keys_share_a_fold(make_review_table(300).assign(y=np.arange(300) % 2)[["review", "y"]].iloc[rows], rows)


@pytest.mark.parametrize(("patient_count", "doctor_count"), [(400, 80), (80, 400)])
def test_crossed_ids_are_grouped_by_the_one_with_leakage(patient_count, doctor_count):
    rng = np.random.default_rng(0)
    patients, doctors = rng.integers(patient_count, size=2000), rng.integers(doctor_count, size=2000)
    table = make_random_table(patient_count, 3).iloc[patients].assign(patient_id=patients, doctor_id=doctors)
    assert_keys_share_a_fold(table.assign(temperature=rng.normal(size=2000)), patients)


def test_nested_ids_are_grouped_by_the_outer_id():
    patients = np.random.default_rng(0).integers(600, size=2000)
    table = make_random_table(2000, 2).assign(patient_id=patients, household_id=patients // 3)
    assert_keys_share_a_fold(table, patients // 3)


@pytest.mark.parametrize("name", ["subject#", "Participant", "patient no."])
def test_person_id_is_the_group_regardless_of_group_size(name):
    subjects = np.arange(4000) % 20
    assert_keys_share_a_fold(make_random_table(4000, 2).assign(**{name: subjects}), subjects)


@pytest.mark.parametrize("name", ["customers", "employees", "users", "valid"])
def test_person_count_column_is_not_an_id(name):
    result = prepare_table(make_random_table(1500, 2).assign(**{name: np.arange(1500) % 200}), target="y")
    assert name in {feature.column for feature in result.encoder.features}


def test_text_column_named_subject_is_an_input():
    table = (
        make_review_table(300)
        .rename(columns={"review": "subject"})
        .iloc[[0, *range(300)]]
        .assign(price=np.arange(301) % 7)
    )
    assert "subject" in {feature.column for feature in prepare_table(table, target="stars").encoder.features}


def test_an_id_is_an_input_if_it_is_also_named_categorical():
    table = make_random_table(600, 2).assign(shop=np.arange(600) % 60, till=np.arange(600))
    result = prepare_table(table, target="y", id=("shop", "till"), categorical=("shop",))
    assert {feature.column for feature in result.encoder.features} == {"f0", "f1", "shop"}
    assert result.ids.column_names == ["shop", "till"]
