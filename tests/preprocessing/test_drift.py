"""Drift is reported if and only if new rows differ from the training rows."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest

from tests.helpers import make_customer_table, prepare_table
from tune_titanic import DataWarning
from tune_titanic.datasets import titanic
from tune_titanic.io.reader import read_table
from tune_titanic.preprocessing.drift import detect_drift, read_new_row


def make_table_with_rare_categories(row_count, seed):
    return make_customer_table(row_count, seed).assign(
        street=np.char.add("s", np.random.default_rng(seed).zipf(1.3, row_count).astype(str))
    )


def get_drift_messages(encoder, source):
    table = read_table(source)
    return detect_drift(encoder, table, encoder.read_values(table))


ENCODER = prepare_table(make_table_with_rare_categories(600, 0), target="plan").encoder
NEW_ROWS = make_table_with_rare_categories(200, 1)


@pytest.mark.parametrize("training_row_count", [40, 600])
def test_identically_distributed_rows_show_no_drift(training_row_count):
    encoder = prepare_table(make_table_with_rare_categories(training_row_count, 0), target="plan").encoder
    for seed, row_count in enumerate([0, 1, 2, 3, 5, 10, 30, 100, 3000] * 3):
        assert get_drift_messages(encoder, make_table_with_rare_categories(row_count, seed + 1)) == []


@pytest.mark.parametrize("features", ["titanic", "fcdnn", "three-layer"])
def test_titanic_test_rows_show_no_drift(features):
    assert get_drift_messages(prepare_table(titanic.TRAIN_PATH, features=features).encoder, titanic.TEST_PATH) == []


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        (
            "region",
            ["Mars", "EU", "eu", "AS"] * 50,
            "50 of 200 cells are categories unseen in training, such as 'Mars'",
        ),
        ("region", 3, "200 of 200 cells are categories unseen in training, such as '3'"),
        ("street", "elsewhere", "200 of 200 cells are categories unseen in training, such as 'elsewhere'"),
        ("shop", None, "200 of 200 cells are missing, far more than in training"),
        ("spend", [np.nan, 1] * 100, "100 of 200 cells are missing, far more than in training"),
        ("joined", pd.NaT, "200 of 200 cells are missing, far more than in training"),
        ("spend", True, "the cells are booleans, where training had other numbers"),
        ("active", [1, 2] * 100, "100 of 200 cells are other numbers than training's 0 and 1"),
    ],
)
def test_drift_is_reported(name, cells, expected):
    assert get_drift_messages(ENCODER, NEW_ROWS.assign(**{name: cells})) == [
        f"In column {name!r} of the DataFrame, {expected}."
    ]


def make_booking_table(row_count, seed, first_day=0):
    rng = np.random.default_rng(seed)
    days = first_day + np.arange(row_count)
    return pd.DataFrame(
        {
            "deposit": rng.choice(["No Deposit", "Refundable", "Non Refund"], row_count),
            "town": [f"town {number}" for number in rng.zipf(1.3, row_count)],
            "age": rng.integers(18, 80, row_count),
            "rate": rng.uniform(0, 1, row_count),
            "income": rng.lognormal(9, 2, row_count),
            "change": rng.normal(size=row_count),
            "claim": rng.lognormal(5, 1, row_count) * (rng.random(row_count) < 0.3),
            "day_of_year": days % 365 + 1,
            "elapsed": days + rng.random(row_count),
            "users": np.exp(days / 100),
            "booked": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "y": rng.integers(2, size=row_count),
        }
    )


BOOKING_ENCODER = prepare_table(make_booking_table(730, 0), target="y").encoder


@pytest.mark.parametrize("row_count", [1, 2, 3, 20, 300])
def test_later_rows_show_no_drift(row_count):
    assert get_drift_messages(BOOKING_ENCODER, make_booking_table(row_count, 1, first_day=730)) == []


def test_dict_rows_without_drift_issue_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for row in make_booking_table(500, 2).to_dict("records"):
            read_new_row(BOOKING_ENCODER, row)
    assert [str(warning.message) for warning in caught] == []


@pytest.mark.parametrize("factor", [100, 0.01])
@pytest.mark.parametrize("name", ["age", "rate", "income", "change", "claim"])
def test_rescaled_column_is_reported(name, factor):
    table = make_booking_table(100, 1)
    (message,) = get_drift_messages(BOOKING_ENCODER, table.assign(**{name: table[name] * factor}))
    assert message.startswith(
        f"In column {name!r} of the DataFrame, the numbers are far {'larger' if factor > 1 else 'smaller'}"
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"deposit": "NoDeposit"}, r"'deposit'.*'NoDeposit' \(training has 'No Deposit'\)"),
        ({"deposit": "Voucher"}, "'deposit'.*unseen in training, such as 'Voucher'"),
        ({"age": 3500}, "'age'.*far larger"),
        ({"age": 0.35}, "'age'.*far smaller"),
        ({"rate": 45.0}, "'rate'.*far larger"),
    ],
)
def test_drift_in_one_row_is_reported(cells, message):
    row = make_booking_table(1, 1).iloc[0].to_dict() | cells
    with pytest.warns(DataWarning, match=message):
        read_new_row(BOOKING_ENCODER, row)
    assert re.search(message, *get_drift_messages(BOOKING_ENCODER, pd.DataFrame([row])))


@pytest.mark.parametrize("row_count", [3, 400])
@pytest.mark.parametrize("misspelt", ["no_deposit", "Refundible"])
def test_one_misspelt_category_in_a_table_is_reported(misspelt, row_count):
    table = make_booking_table(row_count, 1)
    table.loc[1, "deposit"] = misspelt
    (message,) = get_drift_messages(BOOKING_ENCODER, table)
    assert f"1 of {row_count} cells are categories unseen in training, such as {misspelt!r}" in message
