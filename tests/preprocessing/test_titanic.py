"""The Titanic files, recipe detection and the three feature sets."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from tests.helpers import prepare_table
from tune_titanic.datasets import titanic
from tune_titanic.datasets.dataset import InputOptions
from tune_titanic.io.reader import read_table
from tune_titanic.preprocessing.recipe import Recipe

TRAIN, TEST = pd.read_csv(titanic.TRAIN_PATH), pd.read_csv(titanic.TEST_PATH)


def test_file_checksums_match_kaggle():
    assert [hashlib.md5(path.read_bytes()).hexdigest()[:8] for path in (titanic.TRAIN_PATH, titanic.TEST_PATH)] == [
        "61fdd54a",
        "029c9cd2",
    ]


@pytest.mark.parametrize("table", [TRAIN, TEST], ids=["train", "test"])
def test_fcdnn_encodes_26_expected_features(table):
    categories = {
        "Pclass": [1, 2, 3],
        "Sex": ["male", "female"],
        "SibSp": [0, 1, 2, 3, 4, 5, 8],
        "Parch": [*range(7), 9],
        "Embarked": "CQS",
    }
    filled = table.fillna({"Embarked": "C"})
    columns = [table.Age.fillna(0) / 80, table.Age.isna(), table.Fare.fillna(14.4) / TRAIN.Fare.max()]
    columns += [filled[name] == category for name in categories for category in categories[name]]
    encoded = prepare_table(titanic.TRAIN_PATH, features="fcdnn").encoder.encode(read_table(table))
    np.testing.assert_allclose(encoded, np.array(columns, float).T, atol=1e-6)
    assert encoded.shape[1] == 26


@pytest.mark.parametrize("table", [TRAIN, TEST], ids=["train", "test"])
def test_three_layer_encodes_7_expected_features(table):
    encoder = prepare_table(titanic.TRAIN_PATH, features="three-layer").encoder
    encoded, is_missing = encoder.encode(read_table(table)), table.Age.isna()
    port = table.Embarked.fillna("S").map({"Q": 0, "S": 1, "C": 2})
    columns = [
        table.Pclass,
        table.Sex == "female",
        table.Age.mask(is_missing, encoded[:, 2]),
        table.SibSp,
        table.Parch,
        table.Fare.fillna(8),
        port,
    ]
    np.testing.assert_allclose(encoded, np.array(columns, float).T, rtol=1e-6)
    imputed_ages = encoded[is_missing, 2]
    assert 0 <= imputed_ages.min() < imputed_ages.max() <= 80
    assert np.median(imputed_ages) == pytest.approx(TRAIN.Age.median(), abs=8)
    np.testing.assert_array_equal(encoder.encode(read_table(table[is_missing][3:4]))[0], encoded[is_missing][3])


def test_group_flags_of_new_rows_use_all_training_labels():
    def compute_group_keys(table):
        is_woman_or_boy = (table.Sex == "female") | table.Name.str.contains("Master")
        return (
            table.Pclass.astype(str) + table.Fare.astype(str) + table.Embarked.fillna("") + table.Ticket.str[:-1]
        ).where(is_woman_or_boy)

    survival_rate = compute_group_keys(TEST).map(TRAIN.groupby(compute_group_keys(TRAIN)).Survived.mean())
    flags = prepare_table(titanic.TRAIN_PATH).encoder.encode(read_table(titanic.TEST_PATH))[:, -2:]
    np.testing.assert_array_equal(flags, np.array([survival_rate == 0, survival_rate == 1]).T)
    assert flags.sum(axis=0).min() > 10


def test_sorted_passenger_list_has_no_temporal_check():
    assert prepare_table(TRAIN.sort_values(["Sex", "Pclass"])).dataset.plan.temporal_check is None


def test_recipe_detection_ignores_case_and_order_but_requires_all_columns():
    reordered = TRAIN[TRAIN.columns[::-1]].rename(columns=str.lower).assign(boat=TRAIN.Survived * 3, home="x")
    prepared = prepare_table(reordered)
    np.testing.assert_array_equal(prepared.dataset.x, prepare_table(TRAIN).dataset.x)
    assert prepared.summary.excluded_columns["boat"] == "recorded after the sinking"
    assert prepare_table(TRAIN.drop(columns="Cabin")).encoder.recipe == Recipe()
    assert prepare_table(TRAIN, drop=("Name",)).encoder.recipe == Recipe()


def test_columns_option_keeps_top_ranked_columns():
    table = prepare_table(titanic.TRAIN_PATH)
    names = np.array([feature.column for feature in table.encoder.features for _ in range(feature.width)])
    assert set(names[table.dataset.get_readable_mask(InputOptions(columns=4))]) == {"role", "group", "Pclass", "Age"}
    assert table.dataset.get_readable_mask(InputOptions()).all()
