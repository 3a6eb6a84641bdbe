"""In-memory sources: dicts, lists of dicts, Series, and DataFrames with an index."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import prepare_table
from tune_titanic import UserError
from tune_titanic.io.reader import read_table
from tune_titanic.io.table import Table, is_single_row

FRAME = pd.DataFrame({"price": np.arange(20) / 4, "plan": ["basic", "plus"] * 10, "y": [0, 1, 1, 0] * 5})
DAYS = pd.date_range("2024-01-01", periods=20)


def convert_to_dict(table):
    return {name: column.to_pylist() for name, column in table.columns.items()}


@given(st.integers(0, 12), st.integers(0, 12))
def test_slice_rows_keeps_metadata_and_only_the_first_slice_has_notes(start, stop):
    values = list(range(10))
    table = Table({"x": pa.array(values)}, 10, "t.csv", ";", notes=["a note"], encoding="cp1252", decimal_mark=",")
    sliced = table.slice_rows(start, stop)
    assert (sliced.columns["x"].to_pylist(), sliced.row_count) == (values[start:stop], len(values[start:stop]))
    assert (sliced.source, sliced.separator, sliced.encoding, sliced.decimal_mark) == ("t.csv", ";", "cp1252", ",")
    assert sliced.notes == ([] if start else ["a note"])


@given(st.lists(st.booleans(), min_size=1, max_size=4), st.integers(1, 3), st.sampled_from([list, tuple, np.array]))
def test_scalars_in_a_dict_broadcast_as_in_pandas(is_list_by_column, row_count, container):
    source = {
        f"x{index}": container(range(row_count)) if is_list else "a" for index, is_list in enumerate(is_list_by_column)
    }
    expected = pd.DataFrame(source if any(is_list_by_column) else [source])
    assert is_single_row(source) == (not any(is_list_by_column))
    assert convert_to_dict(read_table(source)) == expected.to_dict("list")


def test_a_nested_dict_is_a_cell_unless_all_values_are_dicts():
    assert read_table({"price": 1, "metadata": {"a": 1, "b": 2}}).row_count == 1
    assert convert_to_dict(read_table(FRAME.to_dict())) == FRAME.to_dict("list")


@pytest.mark.parametrize("source", [{"a": [1, 2], "b": [1]}, {"a": 1, "b": {1, 2}}, [1, 2], [{"a": 1}, 2]])
def test_objects_that_are_not_tables_raise_user_error(source):
    with pytest.raises(UserError, match="table"):
        read_table(source)


def test_a_list_of_dicts_keeps_large_integers_beside_missing_keys():
    table = read_table([{"code": 2 * 10**18 + 1, "plan": "a"}, {"plan": "b"}])
    assert convert_to_dict(table) == {"code": [2 * 10**18 + 1, None], "plan": ["a", "b"]}
    assert read_table([], expected_names=["code"]).row_count == 0


def test_a_series_is_a_row_or_a_column():
    for row in (FRAME.iloc[3], FRAME.iloc[3].rename("a label")):
        assert convert_to_dict(read_table(row, expected_names=["price", "plan"])) == FRAME[3:4].to_dict("list")
    for column in (FRAME.plan, FRAME.plan.rename(str)):
        assert convert_to_dict(read_table(column, expected_names=["plan"])) == {"plan": FRAME.plan.tolist()}


@pytest.mark.parametrize(
    ("index", "expected_names"),
    [
        (DAYS.rename("day"), ["day"]),
        (DAYS, ["index"]),
        (pd.RangeIndex(5, 45, 2, name="step"), ["step"]),
        (pd.MultiIndex.from_arrays([["a", "b"] * 10, DAYS], names=["store", "day"]), ["store", "day"]),
        (pd.MultiIndex.from_arrays([[7, 3] * 10, DAYS]), ["level_1"]),
        (pd.RangeIndex(20), []),
        (pd.Index([3, 1, 2, 3] * 5), []),
    ],
)
@pytest.mark.parametrize("suffix", [None, "parquet", "feather"])
def test_named_and_date_index_levels_are_columns(index, expected_names, suffix, tmp_path):
    source = frame = FRAME.set_axis(index)
    if suffix:
        source = tmp_path / f"t.{suffix}"
        getattr(frame, f"to_{suffix}")(source)
    assert convert_to_dict(read_table(source)) == frame.reset_index()[[*FRAME, *expected_names]].to_dict("list")


def test_an_index_with_a_column_name_is_not_added_again():
    table = read_table(FRAME.set_index("plan", drop=False).assign(plan="other"))
    assert (list(table.columns), table.duplicate_names) == (list(FRAME), set())


def test_a_model_trained_without_the_index_ignores_it():
    encoder = prepare_table(FRAME, target="y").encoder
    indexed = encoder.table_schema.open_table(FRAME.set_axis(DAYS.rename("day")))
    np.testing.assert_array_equal(encoder.encode(indexed), encoder.encode(read_table(FRAME)))


def test_an_unnamed_parquet_index_is_kept_for_a_model_that_uses_it(tmp_path):
    FRAME.set_axis([3, 1, 2, 3] * 5).to_parquet(tmp_path / "t.parquet")
    schema = prepare_table(FRAME.assign(**{"Unnamed: 3": [3, 1, 2, 3] * 5}), target="y").encoder.table_schema
    assert schema.open_table(tmp_path / "t.parquet").columns["Unnamed: 3"].to_pylist() == [3, 1, 2, 3] * 5


def test_sliced_arrow_strings_with_empty_cells_are_read_intact():
    table = read_table(pa.table({"text": ["skipped", "first", "", "second"]}).slice(1))
    assert table.columns["text"].to_pylist() == ["first", None, "second"]
