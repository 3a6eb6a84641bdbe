"""Chunked reading and the single-row parser give the same values as reading the full table."""

import gzip
import io
import warnings
from datetime import date, datetime
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_customer_table, prepare_table
from tune_titanic import UserError
from tune_titanic.io import columnar, limits
from tune_titanic.io.request import FileOptions
from tune_titanic.preprocessing.drift import read_new_rows
from tune_titanic.schema.single_row import read_row

NEW_ROWS = make_customer_table(4000, seed=1).drop(columns="plan")


@cache
def get_encoder():
    return prepare_table(make_customer_table(600), target="plan").encoder


@pytest.fixture(autouse=True)
def _reduce_chunk_size(monkeypatch):
    for module in (limits, columnar):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1 << 15)


def concatenate_tables(tables):
    return pd.concat([pa.table(table.columns).to_pandas() for table in tables], ignore_index=True)


def assert_chunks_match_full_table(path, row_count):
    schema = get_encoder().table_schema
    chunks, full_table = list(schema.iter_chunks(path, FileOptions())), schema.open_table(path)
    assert len(chunks) > 3
    assert sum(chunk.row_count for chunk in chunks) == full_table.row_count == row_count
    assert (
        concatenate_tables(chunks)
        .astype(object)
        .fillna("")
        .equals(concatenate_tables([full_table]).astype(object).fillna(""))
    )
    np.testing.assert_array_equal(
        np.vstack([get_encoder().encode(chunk) for chunk in chunks]), get_encoder().encode(full_table)
    )


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.csv", lambda path: NEW_ROWS.to_csv(path, index=False)),
        ("t.csv.gz", lambda path: NEW_ROWS.to_csv(path, index=False, lineterminator="\r\n")),
        ("t.zip", lambda path: NEW_ROWS.to_csv(path, index=False, lineterminator="\r")),
        ("t.csv", lambda path: NEW_ROWS.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-16")),
        (
            "t.csv",
            lambda path: NEW_ROWS.replace(NEW_ROWS.customer_id[3900], "Zoë Müller").to_csv(path, encoding="cp1252"),
        ),
        ("t.jsonl", lambda path: NEW_ROWS.to_json(path, orient="records", lines=True)),
        ("t.parquet", lambda path: NEW_ROWS.to_parquet(path)),
        ("t.parquet", lambda path: NEW_ROWS.to_parquet(path, row_group_size=70)),
        ("t.feather", lambda path: pyarrow.feather.write_feather(NEW_ROWS, path, chunksize=1500)),
    ],
)
def test_chunks_match_the_full_table_in_every_format(name, write, tmp_path):
    write(tmp_path / name)
    assert_chunks_match_full_table(tmp_path / name, len(NEW_ROWS))


@settings(max_examples=12)
@given(st.lists(st.text('a"\n, ', max_size=6), min_size=1, max_size=4), st.booleans())
def test_chunk_boundary_is_never_inside_quotes(tmp_path_factory, notes, has_inches):
    path = tmp_path_factory.mktemp("quotes") / "t.csv"
    table = NEW_ROWS.assign(size="5 inches", note=[f"n{notes[row % len(notes)]}" for row in range(len(NEW_ROWS))])
    table.loc[:300, "note"] = "plain"
    path.write_text(table.to_csv(index=False).replace(" inches", '"' * has_inches))
    assert_chunks_match_full_table(path, len(NEW_ROWS))


def test_non_data_rows_are_detected_in_any_chunk(tmp_path):
    header, *rows = NEW_ROWS.to_csv(index=False).splitlines()
    rows[500::450] = [",,,,,,,"] * len(rows[500::450])
    table = pd.read_csv(io.StringIO("\n".join([header, *rows])))
    total = f"Total,{table.spend.sum():.2f},{table.iloc[:, 2].sum():.1f},,,,,"
    lines = [
        "Customers in May",
        header,
        *rows[:2000],
        header,
        "# the second shop",
        *rows[2000:],
        total,
        "Source: the tills",
    ]
    (tmp_path / "t.csv").write_text("\n".join([*lines, *[",,,,,,,"] * 9000]))
    assert_chunks_match_full_table(tmp_path / "t.csv", len(NEW_ROWS))


def test_large_value_labelled_total_is_data_in_any_chunk(tmp_path):
    frame = NEW_ROWS.copy()
    frame.loc[[1500, 3999], ["customer_id", "spend"]] = [["Total", 1e9], ["Total SA", 2e9]]
    frame.customer_id = frame.customer_id.str.replace("C0", "Customer ")
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert_chunks_match_full_table(tmp_path / "t.csv", len(NEW_ROWS))


def test_named_range_index_continues_across_chunks(tmp_path):
    NEW_ROWS.rename_axis("position").to_parquet(tmp_path / "t.parquet", row_group_size=700)
    chunks = get_encoder().table_schema.iter_chunks(tmp_path / "t.parquet", FileOptions())
    assert concatenate_tables(chunks).position.tolist() == list(range(len(NEW_ROWS)))


def test_truncated_label_is_missing_in_the_last_chunk(tmp_path):
    (tmp_path / "t.csv").write_text(NEW_ROWS.assign(plan=["no", "yes"] * 2000).to_csv(index=False)[:-2])
    assert_chunks_match_full_table(tmp_path / "t.csv", len(NEW_ROWS))
    assert get_encoder().table_schema.open_table(tmp_path / "t.csv").columns["plan"][-2:].to_pylist() == ["no", None]


def test_warning_is_emitted_once_for_all_chunks(tmp_path):
    NEW_ROWS.assign(region=[f"zone {row // 100}" for row in range(len(NEW_ROWS))]).to_csv(
        tmp_path / "t.csv", index=False
    )
    emitted_warnings = set()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for chunk in get_encoder().table_schema.iter_chunks(tmp_path / "t.csv", FileOptions()):
            read_new_rows(get_encoder(), chunk, emitted_warnings)
    assert ["categories unseen in training" in str(warning.message) for warning in caught] == [True]


def test_row_limit_does_not_apply_to_prediction(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 100)
    monkeypatch.setattr(limits, "MAX_CELLS", 30_000)
    (tmp_path / "t.gz").write_bytes(gzip.compress(NEW_ROWS.to_csv(index=False).encode()))
    NEW_ROWS.to_parquet(tmp_path / "t.parquet")
    for source in (tmp_path / "t.gz", tmp_path / "t.parquet", NEW_ROWS):
        assert sum(chunk.row_count for chunk in get_encoder().table_schema.iter_chunks(source, FileOptions())) == len(
            NEW_ROWS
        )
    with pytest.raises(UserError, match="the limit is 100"):
        prepare_table(NEW_ROWS, target="region")


CELLS = st.one_of(
    st.sampled_from([None, np.nan, np.inf, True, 3, 3.0, np.int64(7), np.float32(0.1), 10**30, pd.NA, ""]),
    st.sampled_from(
        ["NA", " EU ", "eu", "shop 3", "12.5", "1,234", "1.234", "?", "2021-03-04", "2021-02-31", "03/14/21"]
    ),
    st.sampled_from([date(2021, 3, 4), datetime(2021, 3, 4, 5, 6, 7), pd.Timestamp("2021-03-04 05:06", tz="UTC")]),
    st.floats(),
)


@settings(max_examples=300)
@given(st.sampled_from(list(NEW_ROWS)), CELLS, st.sampled_from([str, str.upper]))
def test_dict_row_encodes_like_a_single_row_table(name, cell, change_case):
    row, schema = (
        {change_case(key): value for key, value in (NEW_ROWS.iloc[0].to_dict() | {name: cell}).items()},
        get_encoder().table_schema,
    )
    try:
        expected = get_encoder().encode(schema.open_table(pd.DataFrame([row])))
    except UserError:
        with pytest.raises(UserError):
            read_row(schema, row)
    else:
        np.testing.assert_array_equal(get_encoder().encode_all(read_row(schema, row)), expected)


@pytest.mark.parametrize("training_zone", ["Z", " -0800"])
@pytest.mark.parametrize("zone", ["", "Z", "+05:30", " -0800", "-00:00"])
def test_timestamp_in_a_dict_keeps_its_time_zone(training_zone, zone):
    times = pd.date_range("2021-01-01", periods=60, freq="37h").strftime(f"%Y-%m-%d %H:%M:%S{training_zone}")
    encoder = prepare_table(pd.DataFrame({"at": times, "y": [0, 1] * 30}), target="y").encoder
    row = {"at": f"2021-02-03T23:05:06{zone}"}
    expected = encoder.encode(encoder.table_schema.open_table(pd.DataFrame([row])))
    np.testing.assert_array_equal(encoder.encode_all(read_row(encoder.table_schema, row)), expected)
