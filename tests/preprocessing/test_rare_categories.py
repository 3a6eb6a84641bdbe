"""Rare categories: validation rows are encoded like new rows, and a model stores none of their text."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import prepare_table
from tune_titanic.io.reader import read_table


def make_merchant_table(row_count, seed, class_count=2, merchant_count=1500):
    """Return a table in which the merchant determines the class."""
    rng = np.random.default_rng(seed)
    merchants = rng.integers(merchant_count, size=row_count)
    classes = np.random.default_rng(0).integers(class_count, size=merchant_count)
    names = [f"shop{number}x" for number in merchants]
    return pd.DataFrame({"merchant": names, "amount": rng.normal(size=row_count), "y": classes[merchants]})


def get_target_encoding(prepared, x):
    (span,) = [
        span
        for feature, span in zip(prepared.encoder.features, prepared.encoder.get_feature_slices(), strict=True)
        if feature.kind == "lookup"
    ][1:]
    return x[:, span]


def test_known_category_fraction_is_equal_for_validation_and_new_rows():
    prepared = prepare_table(make_merchant_table(2000, 1), target="y")
    dataset, new_rows = prepared.dataset, prepared.encoder.encode(read_table(make_merchant_table(2000, 2)))
    validation = np.concatenate([dataset.x[split.view, split.validation] for split in dataset.plan.fixed])
    known_fractions = [np.mean(get_target_encoding(prepared, x) != 0) for x in (validation, new_rows)]
    assert known_fractions == pytest.approx([1 - np.exp(-2000 / 1500)] * 2, abs=0.05)


@pytest.mark.parametrize("has_effect", [True, False])
def test_encoder_stores_no_value_with_under_three_rows(has_effect):
    table = make_merchant_table(2000, 1)
    stored = prepare_table(
        table if has_effect else table.assign(y=np.arange(2000) % 2), target="y"
    ).encoder.model_dump_json()
    counts = table.merchant.value_counts()
    assert not any(name in stored for name in counts.index[counts <= 2])
    assert not any(repr(float(value)) in stored for value in (table.amount.min(), table.amount.max()))


def test_ids_of_many_series_are_stored_as_hashes():
    table = make_merchant_table(3000, 1, merchant_count=300).rename(columns={"merchant": "customer_id"})
    prepared = prepare_table(table.assign(day=np.arange(3000)), target="y", order="day")
    assert "shop" not in prepared.encoder.model_dump_json()
    assert (
        get_target_encoding(prepared, prepared.encoder.encode(read_table(table.assign(day=0)))).all(axis=1).mean()
        > 0.95
    )


def test_target_encodings_separate_every_class():
    table = make_merchant_table(6000, 1, class_count=40, merchant_count=400)
    prepared = prepare_table(table, target="y")
    encoding = get_target_encoding(prepared, prepared.encoder.encode(read_table(table)))
    directions = encoding / np.linalg.norm(encoding, axis=1, keepdims=True)
    centroids = np.array([directions[table.y == label].mean(axis=0) for label in range(40)])
    assert np.mean((directions @ centroids.T).argmax(axis=1) == table.y) > 0.99
