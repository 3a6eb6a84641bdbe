"""Units, percentages, codes, date formats and unparsable cells."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import prepare_table
from tune_titanic import DataWarning, UserError
from tune_titanic.io.reader import read_table
from tune_titanic.preprocessing.drift import read_new_row, read_new_rows
from tune_titanic.schema.inference import infer_column
from tune_titanic.schema.schema import Column
from tune_titanic.schema.single_row import read_row

ROW_COUNT = 240
NUMBERS = np.random.default_rng(0).integers(100, 160, ROW_COUNT)
TIMESTAMPS = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.arange(ROW_COUNT) * 31, "h")
DIAGNOSES = [f"V{index % 4}0" if index < 12 else str(number) for index, number in enumerate(NUMBERS)]


def make_table(cells):
    rng = np.random.default_rng(1)
    return pd.DataFrame({"c": cells, "x": rng.normal(size=len(cells)), "y": rng.integers(2, size=len(cells))})


def fit_encoder(cells, **options):
    return prepare_table(make_table(cells), target="y", **options).encoder


def parse_cells(encoder, cells):
    return read_new_rows(encoder, read_table(make_table(cells)))


def infer_cells(cells, decimal_mark=None):
    return infer_column("c", read_table(make_table(cells)).columns["c"], decimal_mark, (), ())


def replace_cell(cells, cell):
    return [cell, *list(cells)[1:]]


def test_codes_that_are_mostly_digits_are_categories_and_numbers():
    values = parse_cells(fit_encoder(DIAGNOSES), ["V10", "120", "V99"])
    assert values["c"].to_array().tolist() == ["V10", "120", "V99"]
    np.testing.assert_array_equal(values["c:number"], [np.nan, 120, np.nan])


@pytest.mark.parametrize("cells", [NUMBERS + np.arange(ROW_COUNT) / 1000, TIMESTAMPS], ids=["numbers", "dates"])
@pytest.mark.parametrize("word_count", [8, 100])
def test_repeated_words_among_values_are_categories(cells, word_count):
    encoder = fit_encoder(
        [("refused", "pending")[index % 2] if index < word_count else str(cell) for index, cell in enumerate(cells)]
    )
    assert encoder.table_schema.columns[0].kind in ("number", "date")
    table = read_table(pd.DataFrame({"c": ["refused", "pending", None], "x": 0}))
    assert len(np.unique(encoder.encode(table), axis=0)) == 3
    assert table.notes == []


@pytest.mark.parametrize("cells", [NUMBERS, TIMESTAMPS, TIMESTAMPS.time], ids=["numbers", "dates", "times"])
def test_a_rare_unparsable_cell_is_counted_but_not_stored(cells):
    cells = ["ask Jane Roe 555-0142"] * 2 + list(map(str, cells))
    result = prepare_table(make_table(cells), target="y")
    (note,) = infer_cells(cells).notes
    assert "2 of 242 cells cannot be parsed" in note
    assert "Jane" not in note + result.encoder.model_dump_json() + result.summary.model_dump_json()


@pytest.mark.parametrize(
    "codes",
    [
        2 * 10**18 + np.arange(8),
        -(2 * 10**18) - np.arange(8),
        np.uint64(2**64 - 9) + np.arange(8, dtype=np.uint64),
        np.array([str(10**24 + index) for index in range(8)]),
        np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 8),
    ],
    ids=["int64", "negative", "uint64", "text", "hashes"],
)
def test_integers_beyond_float_precision_are_distinct_categories(codes, tmp_path):
    table = make_table(np.tile(codes, 30)).assign(x=0)
    table.to_csv(tmp_path / "t.csv", index=False)
    for source in (table, tmp_path / "t.csv"):
        encoder = prepare_table(source, target="y").encoder
        expected = encoder.encode(read_table(table))
        assert len(np.unique(expected, axis=0)) == 8
        np.testing.assert_array_equal(encoder.encode(encoder.table_schema.open_table(tmp_path / "t.csv")), expected)
        np.testing.assert_array_equal(encoder.encode_all(read_new_row(encoder, {"c": codes[0]})), expected[:1])


@pytest.mark.parametrize(
    ("template", "other_unit_cell"),
    [
        ("{} cc", "1.2 l"),
        ("{}.0kW", "120 hp"),
        ("{} m", "120 km"),
        ("{} m²", "120 m"),
        ("{} mW", "120 MW"),
        ("{} °C", "120 °F"),
        ("{} km/h", "120%"),
        ("{} sq ft", "$120"),
        ("USD {}", "EUR 120"),
        ("Rs. {}", "€120"),
        ("R$ {}", "$120"),
        ("pH {}.0", "pOH 120"),
        ("${}", "€120"),
        ("{} €", "£120"),
    ],
)
def test_training_unit_is_parsed_and_other_units_are_rejected(template, other_unit_cell):
    encoder = fit_encoder([template.format(number) for number in NUMBERS])
    with pytest.warns(DataWarning, match="1 of 4 cells cannot be parsed as numbers in"):
        values = parse_cells(encoder, [template.format(130), template.format(-5), "140", other_unit_cell])
    np.testing.assert_array_equal(values["c"], [130, -5, 140, np.nan])
    with pytest.raises(UserError, match="holds numbers in"):
        parse_cells(encoder, [other_unit_cell] * 5)


def test_units_parse_with_plurals_and_decimal_commas():
    assert infer_cells(["1 year", *(f"{index} Years" for index in NUMBERS)]).values["c"].tolist() == [1, *NUMBERS]
    assert infer_cells(["1.200 kg", "2,5 kg"] * 9).values["c"].tolist() == [1200, 2.5] * 9


@pytest.mark.parametrize(
    "cells",
    [
        [f"shop {number}" for number in NUMBERS],
        [f"{number} {('kg', 'lb', 'g')[number % 3]}" for number in NUMBERS],
        [f"{number / 100}k" if number > 120 else str(number * 5) for number in NUMBERS],
    ],
    ids=["label", "several units", "multiplier"],
)
def test_columns_without_a_common_unit_stay_categories(cells):
    column = infer_cells(cells).column
    assert (column.kind, column.unit) == ("category", None)


@pytest.mark.parametrize(
    ("training_cells", "new_cells", "expected"),
    [
        ((NUMBERS - 100) / 100, ["15%", "0.5 %", "0.2"], [0.15, 0.005, 0.2]),
        (NUMBERS / 100, ["115%"], [1.15]),
        (NUMBERS - 100, ["15%", "0.5%", "20"], [15, 0.5, 20]),
        ([f"{number - 100}%" for number in NUMBERS], [0.15, 0.02], [15, 2]),
        ([f"{number - 100}%" for number in NUMBERS], [15, 1], [15, 1]),
        ([f"{number - 100}%" for number in NUMBERS], ["0.5%", "0.15"], [0.5, 15]),
        ([f"{number}%" for number in NUMBERS], [1.25], [125]),
        ([f"{number / 500}%" for number in NUMBERS], [0.25], [0.25]),
    ],
)
def test_percentages_are_read_on_the_training_scale(training_cells, new_cells, expected):
    encoder = fit_encoder(training_cells)
    np.testing.assert_allclose(parse_cells(encoder, new_cells)["c"], expected)
    np.testing.assert_allclose(read_new_row(encoder, {"c": new_cells[0], "x": 0})["c"], expected[0])


def test_training_cells_may_mix_fractions_and_percentages():
    np.testing.assert_allclose(infer_cells(["0.15", "0.3", "25%"] * 9).values["c"], [0.15, 0.3, 0.25] * 9)


def test_format_2_columns_ignore_the_percent_sign():
    schema = fit_encoder(NUMBERS / 1000).table_schema.model_copy(update={"columns": [Column(name="c", kind="number")]})
    assert schema.parse_table(read_table({"c": ["15%"]}))["c"] == read_row(schema, {"c": "15%"})["c"] == 15


def get_seconds(inferred):
    assert (inferred.column.kind, inferred.exclusion_reason) == ("date", None)
    return (inferred.values["c:days"] * 86_400).round().tolist()


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y%m%dT%H%M%S",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%dT%H%M%S.000+0000",
        "%Y%m%dT%H%M",
        "%Y%m%dT%H",
        "%Y%m%dT%H:%M:%S",
        "%Y%m%d %H%M%S",
        "%Y%m%d_%H%M%S",
        "%Y%m%d%H%M%S",
        "%Y%m%d%H%M",
        "%a %b %d %H:%M:%S UTC %Y",
        "%b %d, %Y %I:%M %p",
    ],
)
def test_date_formats_parse_to_epoch_seconds(date_format):
    assert get_seconds(infer_cells(TIMESTAMPS.strftime(date_format))) == TIMESTAMPS.as_unit("s").asi8.tolist()


@pytest.mark.parametrize("dtype", [str, int, float])
def test_eight_digits_are_dates_only_if_all_are_valid(dtype):
    days = TIMESTAMPS.strftime("%Y%m%d").astype(int)
    assert get_seconds(infer_cells(days.astype(dtype))) == TIMESTAMPS.floor("D").as_unit("s").asi8.tolist()
    assert infer_cells(pd.Series(replace_cell(days, 20230231)).astype(dtype)).column.kind == "number"


@pytest.mark.parametrize(
    "zone", ["Europe/Berlin", "America/New_York", "America/Los_Angeles", "Asia/Tokyo", "Asia/Kolkata", "Europe/London"]
)
@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d %H:%M:%S %Z",
        "%d/%m/%Y %I:%M %p %Z",
        "%a, %d %b %Y %H:%M:%S %Z",
        "%a %b %d %H:%M:%S %Z %Y",
        "%Y-%m-%d %H:%M:%S %z %Z",
        "%Y-%m-%dT%H:%M:%S%z[{zone}]",
        "%Y-%m-%d %H:%M {zone}",
    ],
)
def test_zone_names_are_converted_to_utc(zone, date_format):
    zoned = TIMESTAMPS.tz_localize("UTC").tz_convert(zone)
    assert get_seconds(infer_cells(zoned.strftime(date_format.format(zone=zone)))) == zoned.as_unit("s").asi8.tolist()


@pytest.mark.parametrize(
    ("zone", "hours", "note"),
    [("CST", 6, "ambiguous time zone 'CST' is read as UTC-06:00"), ("XYZT", 0, "unknown time zone 'XYZT' is ignored")],
)
def test_ambiguous_and_unknown_zones_get_a_note(zone, hours, note):
    inferred = infer_cells(TIMESTAMPS.strftime(f"%Y-%m-%d %H:%M {zone}"))
    assert get_seconds(inferred) == (TIMESTAMPS.as_unit("s").asi8 + 3600 * hours).tolist()
    assert inferred.notes == [f"In column 'c', the {note}."]


def test_dates_that_cannot_be_parsed_are_not_an_empty_column():
    inferred = infer_cells([f"2023-07-0{index % 5 + 1} shift Q{index % 2}" for index in range(60)])
    assert (inferred.column.kind, inferred.exclusion_reason) == ("category", None)


ZONED = TIMESTAMPS.tz_localize("UTC").tz_convert("Europe/Berlin")


@pytest.mark.parametrize(
    ("cells", "unparsable"),
    [
        (NUMBERS, "twelve"),
        (NUMBERS, "1,234"),
        (TIMESTAMPS, "2023-02-31"),
        (TIMESTAMPS, "03/04/2023"),
        (TIMESTAMPS, "2023-03-04 10:00+09:00"),
        (TIMESTAMPS.strftime("%d/%m/%Y"), "99/99/9999"),
        (TIMESTAMPS.strftime("%Y%m%d").astype(int), "7"),
        (ZONED.astype(str), "2023-03-04 10:00"),
        (TIMESTAMPS.time, "noon"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_unparsable_cell_is_missing_with_a_warning(cells, unparsable):
    encoder, text = fit_encoder(cells), list(map(str, cells))
    with pytest.warns(DataWarning) as caught:
        values = parse_cells(encoder, replace_cell(text, unparsable))
    (message,) = (str(warning.message) for warning in caught)
    assert all(part in message for part in ("column 'c'", "1 of 240 cells", repr(unparsable)))
    np.testing.assert_array_equal(
        encoder.encode_all(values), encoder.encode(read_table(make_table(replace_cell(text, None))))
    )


@pytest.mark.parametrize("cells", [NUMBERS, TIMESTAMPS, TIMESTAMPS.time], ids=["numbers", "dates", "times"])
def test_an_unparsable_cell_in_a_dict_is_missing_with_a_warning(cells):
    encoder = fit_encoder(cells)
    with pytest.warns(DataWarning, match="column 'c' of the dict.*'soon'"):
        values = read_new_row(encoder, {"c": "soon", "x": 0})
    np.testing.assert_array_equal(
        encoder.encode_all(values), encoder.encode_all(read_new_row(encoder, {"c": None, "x": 0}))
    )


def test_isolated_date_in_the_other_order_parses_in_its_valid_order():
    cells = TIMESTAMPS.strftime("%d/%m/%Y")
    months = parse_cells(fit_encoder(cells), replace_cell(cells, "12/25/2023"))["c:month"]
    assert months.tolist() == replace_cell(TIMESTAMPS.month, 12)


@pytest.fixture(
    scope="module",
    params=[DIAGNOSES, "{} cc", "{}%", "${}", [*NUMBERS, *["refused"] * 4]],
    ids=["codes", "unit", "percent", "currency", "words"],
)
def formatted_encoder(request):
    is_template = isinstance(request.param, str)
    return fit_encoder([request.param.format(number) for number in NUMBERS] if is_template else request.param)


@settings(max_examples=50)
@given(
    st.sampled_from([None, True, "refused", "V10", "inf", "e5", " 12 cc", "1e3"])
    | st.floats(-1e6, 1e6)
    | st.builds(
        "{}{}".format, st.integers(-5, 200) | st.floats(0, 2), st.sampled_from(["", "%", " %", " cc", "cc", "$", " l"])
    )
)
def test_a_dict_is_parsed_like_a_table_of_one_row(formatted_encoder, cell):
    row = {"c": cell, "x": 0.0}
    expected = formatted_encoder.encode(read_table(pd.DataFrame([row])))
    np.testing.assert_array_equal(formatted_encoder.encode_all(read_row(formatted_encoder.table_schema, row)), expected)


def test_threaded_date_parsing_does_not_modify_warning_filters():
    timestamps = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.arange(25_000) % 500 * 7, "h")
    formats = ["%Y-%m-%d", "%d %b %Y %H:%M CET", "%Y%m%dT%H%M", "%b %d, %Y"]
    table = make_table(np.resize(["a", "b"], len(timestamps))).assign(
        **{f"d{index}": timestamps.strftime(date_format) for index, date_format in enumerate(formats)}
    )
    encoder = prepare_table(table[:600], target="y").encoder
    table.loc[0, "d1"] = "01 Jan 2023 10:00 ABC or so"
    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        for _ in range(5):
            read_new_rows(encoder, read_table(table.assign(c="z")))
            assert warnings.filters == filters
    assert [warning.category for warning in caught] == [DataWarning] * 10
