"""Parsing of pandas dtypes, codes, times and zones, independently of the other rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import prepare_table
from tune_titanic import UserError
from tune_titanic.io.reader import read_table
from tune_titanic.schema.inference import infer_column
from tune_titanic.schema.schema import Column

RNG = np.random.default_rng(0)
BASE_TABLE = pd.DataFrame({"x": RNG.normal(size=60), "y": RNG.integers(2, size=60)})
HOURS = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(60) * 31, "h")


def fit_encoder(cells):
    return prepare_table(BASE_TABLE.assign(c=cells), target="y").encoder


def parse_cells(encoder, cells):
    return encoder.read_values(read_table(pd.DataFrame({"x": 0.0, "c": cells})))


def encode_cells(encoder, cells):
    return encoder.encode(read_table(pd.DataFrame({"x": 0.0, "c": cells})))


def infer_cells(cells, name="c"):
    return infer_column(name, read_table(pd.DataFrame({name: cells})).columns[name], None, (), ())


@pytest.mark.parametrize(
    ("cells", "kind", "expected_first"),
    [
        (np.array([1.5, 2.5], ">f8"), "number", 1.5),
        (np.array([3, 4], ">i2"), "number", 3),
        (np.array([1.5, 2.5], np.float16), "number", 1.5),
        (pd.arrays.SparseArray([0, 4]), "number", 0),
        (pd.to_timedelta([20, 950], "ms"), "time", 0.02),
        (["0 days 00:00:00.020000", "-1 days +23:00:00"], "time", 0.02),
        (["-1 days +23:00:00", "3 days"], "time", -3600),
        (["1 day, 2:00:00", "0:05:00"], "time", 93_600),
        (["09:30", "17:45"], "time", 34_200),
        (["12:30 AM", "1:05 pm"], "time", 1800),
        (["1:05:30 PM", "?"], "time", 47_130),
        (pd.to_datetime(["2024-01-01 00:10", "2024-01-01 12:00"]).time, "time", 600),
        (pd.period_range("1970-02", periods=2, freq="M"), "date", 31),
        (["13.1.70", *(f"{day}.2.70" for day in range(1, 9))], "date", 12),
        (pd.cut([1, 7], [0, 5, 10]), "category", "(0, 5]"),
        (pd.interval_range(0, 2), "category", "(0, 1]"),
        (["1.2.10", "1.3.11", "2.0.14"], "category", "1.2.10"),
        (["1.2.10", "1.3.11", "14.4.12"], "category", "1.2.10"),
        (["20-45-17", "60-83-71"], "category", "20-45-17"),
        ([4006381333931, 4006381333948] * 2, "category", "4006381333931"),
        ([4006381333931.0, np.nan] * 2, "category", "4006381333931"),
        ([1700000000000, 1700086400000] * 2, "number", 1.7e12),
    ],
)
def test_kind_and_first_value_are_inferred(cells, kind, expected_first):
    inferred = infer_cells(cells)
    column = next(iter(inferred.values.values()))
    assert inferred.column.kind == kind
    assert (column.to_array() if kind == "category" else column)[0] == expected_first


def test_only_unordered_repeating_categoricals_are_declared_categories():
    codes = [7, 14, 21] * 20
    frame = pd.DataFrame(
        {
            "codes": pd.Categorical(codes),
            "digits": pd.Categorical(map(str, codes)),
            "grades": pd.Categorical(codes, ordered=True),
            "ids": pd.Categorical(range(60)),
        }
    )
    assert read_table(frame).categorical == {"codes", "digits"}


def test_sparse_labels_stay_integers():
    frame = BASE_TABLE.astype({"y": pd.SparseDtype(int, 0)})
    assert prepare_table(frame, target="y").encoder.table_schema.target.to_numpy(slice(None)).tolist() == [0, 1]


@pytest.mark.parametrize(
    "cells",
    [
        pd.to_timedelta(np.arange(60) * 37, "ms"),
        pd.to_timedelta(np.arange(60) % 9, "D"),
        pd.cut(np.arange(60), [-1, 20, 70]),
        pd.period_range("2020-01", periods=60, freq="M"),
        HOURS.time,
        HOURS.tz_localize("Asia/Tokyo"),
        [40012345670, 40012345671, 9_000_000_000_000_001] * 20,
    ],
)
def test_typed_column_and_its_csv_encode_identically(cells, tmp_path):
    frame = BASE_TABLE.assign(c=cells)
    frame.to_csv(tmp_path / "t.csv", index=False)
    for train in (frame, tmp_path / "t.csv"):
        encoder = prepare_table(train, target="y").encoder
        typed, text = (
            encoder.encode(encoder.table_schema.open_table(source)) for source in (frame, tmp_path / "t.csv")
        )
        np.testing.assert_allclose(typed, text, atol=1e-6)
        assert [column.name for column in encoder.table_schema.columns] == ["x", "c"]


def test_long_codes_match_when_a_missing_value_converts_them_to_float():
    encoder = fit_encoder([40012345670, 40012345671] * 30)
    np.testing.assert_array_equal(
        encode_cells(encoder, [40012345670, 40012345671, np.nan])[:2], encode_cells(encoder, [40012345670, 40012345671])
    )


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Europe/Berlin"])
def test_times_without_a_zone_are_in_the_training_zone(zone):
    zoned = HOURS.tz_localize(zone)
    encoder = fit_encoder(zoned)
    for cells in (HOURS, HOURS.astype(str), zoned.tz_convert("America/Lima"), zoned.astype(str)):
        np.testing.assert_array_equal(encode_cells(encoder, cells), encode_cells(encoder, zoned))


def test_an_offset_in_text_is_a_zone():
    encoder = fit_encoder(HOURS.strftime("%Y-%m-%dT%H:%M:%S-0330"))
    assert parse_cells(encoder, ["2024-05-01 10:00", "2024-05-01T13:30Z"])["c:hour"].tolist() == [13.5, 13.5]


@pytest.mark.parametrize(
    ("train", "new_cells", "message"),
    [
        (HOURS, HOURS.tz_localize("Asia/Tokyo"), "training table had none"),
        (HOURS.tz_localize("Europe/Berlin").astype(str), HOURS, "several offsets"),
        (np.arange(60) % 9, pd.to_timedelta([1], "D"), "plain numbers.*durations"),
        (np.arange(60) % 9, HOURS, "plain numbers.*dates"),
        (pd.to_timedelta(np.arange(60), "D"), [3, 4, 5], "holds times.*'3'"),
        (HOURS.strftime("%d/%m/%Y"), ["03/04/2024", "12/25/2024"], "day first in training.*'03/04/2024'"),
    ],
)
def test_ambiguous_new_cells_raise_user_error(train, new_cells, message):
    with pytest.raises(UserError, match=message):
        parse_cells(fit_encoder(train), new_cells)


def test_column_name_collisions_raise_user_error():
    with pytest.raises(UserError, match="'at:month' is needed"):
        prepare_table(BASE_TABLE.assign(at=HOURS, **{"at:month": BASE_TABLE.x * 2}), target="y")
    duplicate_name_table = BASE_TABLE.assign(z=BASE_TABLE.x * 2).set_axis(["x", "y", "x"], axis=1)
    with pytest.raises(UserError, match="all called 'x'"):
        prepare_table(duplicate_name_table, target="y")
    with pytest.raises(UserError, match="all called 'x'"):
        prepare_table(BASE_TABLE, target="y").encoder.encode(read_table(duplicate_name_table))


@pytest.fixture(scope="module", params=["german", "american"])
def encoder_and_path(request, tmp_path_factory):
    path, is_german = tmp_path_factory.mktemp("formats") / "t.csv", request.param == "german"
    frame = BASE_TABLE.assign(c=HOURS.strftime("%d/%m/%Y" if is_german else "%m/%d/%Y"))
    frame.to_csv(path, index=False, sep=";", decimal="," if is_german else ".")
    return prepare_table(path, target="y").encoder, path


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["1,234", "1.234", "7", "2,5", "2.5", "1.234,5", "1,234.5"]),
            st.sampled_from(["03/04/2024", "04/03/24", "25/12/2024", "12/25/2024", "2024-04-03", "05/05/2024"]),
        ),
        min_size=2,
        max_size=4,
    )
)
def test_row_encoding_is_independent_of_other_rows(encoder_and_path, rows):
    encoder, path = encoder_and_path

    def encode_rows(rows):
        path.write_text("x;c\n" + "".join(f"{x};{c}\n" for x, c in rows))
        return encoder.encode(encoder.table_schema.open_table(path))

    row_by_row = np.concatenate([encode_rows([row]) for row in rows])
    try:
        batched = encode_rows(rows)
    except UserError:
        assert len({x for x, _ in rows} - {"7"}) > 1 or len({c for _, c in rows}) > 1
    else:
        np.testing.assert_array_equal(batched, row_by_row)


@pytest.mark.parametrize(
    ("stored", "cells", "expected_first"),
    [
        ({"kind": "number"}, pd.to_timedelta([1950], "ms"), 1),
        ({"kind": "number"}, pd.period_range("1971-01", periods=1, freq="M"), 12),
        ({"kind": "date", "day_first": True}, ["01/02/1970", "12/25/1970"], 1),
        ({"kind": "date"}, ["1970-01-02 12:00+12:00"], 1),
        ({"kind": "date"}, pd.DatetimeIndex(["1970-01-02 09:00"], tz="Asia/Tokyo"), 1),
    ],
)
def test_format_1_columns_parse_as_in_format_1(stored, cells, expected_first):
    schema = fit_encoder(BASE_TABLE.x * 2).table_schema.model_copy(update={"columns": [Column(name="c", **stored)]})
    assert next(iter(schema.parse_table(read_table(pd.DataFrame({"c": cells}))).values()))[0] == expected_first
