"""Forward validation windows without leakage from later rows, and detection of time order."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_house_table, prepare_table
from tune_titanic import UserError
from tune_titanic.schema.options import Validation

DAYS = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(900) // 3, "D")
SALES = make_house_table(900).assign(day=DAYS)


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 30), min_size=30, max_size=80).filter(lambda steps: len(set(steps)) > 2), st.integers(2, 6)
)
def test_every_window_follows_its_training_rows(steps, window_count):
    table, steps = make_house_table(len(steps)).assign(step=steps), np.array(steps)
    options = {"validation": Validation(folds=window_count)}
    *windows, final = prepare_table(
        table, target="price", task="regression", order="step", options=options
    ).dataset.plan.fixed
    assert 1 <= len(windows) <= window_count
    for window in windows:
        assert steps[window.training].max() < steps[window.validation].min()
        assert len(window.training) == np.sum(steps < steps[window.validation].min())
        assert not window.is_served
    assert steps[windows[-1].validation].max() == steps.max()
    assert (final.is_served, len(final.training), len(final.validation)) == (True, len(steps), 0)


@pytest.mark.parametrize(
    "format_days", [lambda days: days, lambda days: days.strftime("%d/%m/%Y"), lambda days: days.asi8 // 10**6]
)
def test_unsorted_rows_are_split_in_time_order(format_days):
    table = SALES.assign(day=format_days(DAYS)).sample(frac=1, random_state=0)
    *windows, _ = prepare_table(table, target="price", order="day").dataset.plan.fixed
    assert [sorted(table.index[window.validation])[0] for window in windows] == [540, 630, 720, 810]


def mask_unseen_categories(dataset):
    """Return `dataset.x` with -1 for unseen categories, whose code is the category count of all rows."""
    return np.where(dataset.x == [column.category_count or np.nan for column in dataset.columns], -1, dataset.x)


def test_window_encoding_is_independent_of_later_rows():
    table = SALES.assign(sold=np.where(SALES.price > 2e5, "high", "low")).drop(columns="price")
    later = table.index >= 630
    changed = table.assign(
        area=table.area.mask(later, table.area * 50),
        street=table.street.mask(later, "street 7"),
        sold=table.sold.mask(later, "high"),
    )
    before, after = (prepare_table(source, target="sold", order="day").dataset for source in (table, changed))
    first = before.plan.fixed[0]
    assert first.validation.max() == 629
    np.testing.assert_array_equal(*(mask_unseen_categories(dataset)[first.view, :630] for dataset in (after, before)))
    assert not np.array_equal(after.x[-1, :630], before.x[-1, :630])


def test_target_encoding_uses_only_earlier_rows():
    table = SALES.assign(sold=SALES.price > 2e5).drop(columns="price")
    flipped = table.assign(sold=table.sold ^ (table.index >= 300))
    before, after = (prepare_table(source, target="sold", order="day").dataset.x for source in (table, flipped))
    np.testing.assert_array_equal(after[:, :303], before[:, :303])
    assert not np.array_equal(after[:, 330:], before[:, 330:])


@pytest.mark.parametrize(
    ("day", "message"),
    [
        (DAYS.where(np.arange(900) != 5), "has 1 missing"),
        (["spring", "summer", "autumn"] * 300, "dates or numbers"),
        (1, "at least 3 distinct values"),
    ],
)
def test_invalid_order_column_raises_user_error(day, message):
    with pytest.raises(UserError, match=message):
        prepare_table(SALES.assign(day=day), target="price", order="day")


RANDOM_WALK = np.random.default_rng(0).normal(size=900).cumsum()


@pytest.mark.parametrize(
    ("table", "options", "order"),
    [
        (SALES, {}, "'day'"),
        (SALES.sample(frac=1, random_state=0), {}, "'day'"),
        (make_house_table(900).assign(week=np.arange(900) // 20), {}, "'week'"),
        (make_house_table(900).assign(price=RANDOM_WALK), {}, "row index"),
        (make_house_table(900).assign(price=np.median(RANDOM_WALK) < RANDOM_WALK), {}, "row index"),
        (make_house_table(900), {}, None),
        (make_house_table(900).sort_values("price"), {}, None),
        (make_house_table(900).assign(price=np.arange(900) // 300), {}, None),
        (make_house_table(450).loc[np.arange(450).repeat(2)], {}, None),
        (SALES, {"group": "street"}, None),
        (SALES, {"options": {"validation": Validation(folds=5)}}, None),
    ],
)
def test_time_order_is_detected(table, options, order):
    result = prepare_table(table, target="price", **options)
    assert result.summary.checked_order == order
    if check := result.dataset.plan.temporal_check:
        assert sorted(table.index[check.validation]) == list(range(720, 900))
    assert (check is None) == (order is None)


@pytest.mark.parametrize("batch_count", [2, 3, 8])
@pytest.mark.parametrize("make_target", [lambda price: price, lambda price: price > price.median()])
def test_batches_sorted_by_the_target_are_not_a_time_order(batch_count, make_target):
    table = make_house_table(1200).assign(
        price=lambda table: make_target(table.price), batch=np.arange(1200) % batch_count
    )
    table = table.sort_values(["batch", "price"], kind="stable").drop(columns="batch")
    assert prepare_table(table, target="price").summary.checked_order is None


@pytest.mark.parametrize("week_count", [4, 48, 52])
@pytest.mark.parametrize("ids", [(), ("store_id", "week")])
def test_series_ids_and_the_order_column_are_inputs(week_count, ids):
    weeks, stores = np.divmod(np.arange(100 * week_count), 100)
    sales = stores + np.random.default_rng(0).normal(size=len(weeks))
    table = pd.DataFrame({"store_id": [f"store-{number}x" for number in stores], "week": weeks, "sales": sales})
    encoder = prepare_table(table, target="sales", order="week", id=ids).encoder
    assert {feature.column for feature in encoder.features} == {"store_id", "week"}


def test_order_column_with_unique_values_is_an_input():
    encoder = prepare_table(
        make_house_table(200).assign(year=np.arange(1800, 2000)), target="price", order="year"
    ).encoder
    assert "year" in {feature.column for feature in encoder.features}


def test_single_class_windows_raise_user_error():
    table = make_house_table(500).assign(day=np.arange(500), price=np.arange(500) % 2 * (np.arange(500) < 200))
    with pytest.raises(UserError, match="one class only"):
        prepare_table(table, target="price", order="day")
