"""Classification of a file's rows as header, data and non-data rows."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import prepare_table
from tune_titanic import UserError
from tune_titanic.datasets.selection import select_columns
from tune_titanic.io.reader import read_table
from tune_titanic.io.request import FileOptions
from tune_titanic.schema.options import ColumnOptions

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "client": [f"K{number:03d}" for number in range(40)],
        "spend": RNG.uniform(10, 900, 40).round(2),
        "visits": RNG.integers(1, 30, 40),
        "plan": RNG.choice(["basic", "plus"], 40),
        "left": RNG.integers(2, size=40),
    }
)
HEADER, *LINES = TABLE.to_csv(index=False).splitlines()
SCHEMA = prepare_table(TABLE, target="left").encoder.table_schema


def format_total_line(label, rows=TABLE, aggregation="sum"):
    spend, visits, left = rows[["spend", "visits", "left"]].agg(aggregation).round(2)
    return f"{label},{spend},{visits:g},,{left:g}"


@pytest.fixture
def write_file(tmp_path):
    def write_lines(lines, suffix=".csv"):
        path = tmp_path / f"t{suffix}"
        if suffix == ".xlsx":
            book = openpyxl.Workbook()
            for row in csv.reader(lines):
                book.active.append([cell or None for cell in row])
            book.save(path)
        else:
            path.write_text("\n".join(lines) + "\n")
        return path

    return write_lines


def insert_lines(*lines):
    return [HEADER, *LINES[:20], *lines, *LINES[20:]]


LINES_BY_SKIPPED_TEXT = {
    "# Made on Monday": ["# Made on Monday, 4 March, 2024, by us, with care", "# Units: metric", HEADER, *LINES],
    "# Checked": insert_lines("# Checked by Ann, Bob"),
    "# a": insert_lines("# a, b, c, d, e, f, g"),
    "Exported": ["Exported,Monday,March,by,us", HEADER, *LINES],
    "EUR": [HEADER, ",EUR,1/year,,", *LINES],
    "-": [HEADER, ",-,-,,", *LINES],
    "Kunde": [HEADER, "Kunde,Umsatz,Besuche,Tarif,weg", *LINES],
    "X1": ["X1,X2,X3,X4,Y", HEADER, *LINES],
    "client": insert_lines(HEADER),
    "South": ["North", *insert_lines("", "South", HEADER)],
    "South site": insert_lines("", "South site", ""),
    "kg": [HEADER, ",kg,n,,", *LINES[:20], HEADER, ",kg,n,,", *LINES[20:]],
    "Total": [HEADER, *LINES, format_total_line("Total")],
    "Summe": [HEADER, *LINES, "", format_total_line("Summe"), format_total_line("Mittelwert", aggregation="mean")],
    "Average": [HEADER, *LINES, format_total_line("Average", aggregation="mean")],
    "Subtotal": [
        *insert_lines(format_total_line("Subtotal", TABLE[:20])),
        format_total_line("Subtotal", TABLE[20:]),
        format_total_line("Grand total"),
    ],
    "Total (all plans)": [HEADER, format_total_line("Total (all plans)"), *LINES],
    f"{TABLE.visits.sum()}": [HEADER, *LINES, format_total_line("")],
    "TOTAL": [HEADER, *LINES, "TOTAL,,,,"],
    "Source": [HEADER, *LINES, "", "Source: our own records", "(40 rows affected)"],
    "Rows:": [HEADER, *LINES, "Rows:,40"],
}


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("skipped_text", LINES_BY_SKIPPED_TEXT)
def test_non_data_rows_are_skipped_and_reported(skipped_text, suffix, write_file):
    path = write_file(LINES_BY_SKIPPED_TEXT[skipped_text], suffix)
    for table in (read_table(path, expected_names=["left"]), SCHEMA.open_table(path)):
        assert {name: column.to_pylist() for name, column in table.columns.items()} == TABLE.astype(str).to_dict("list")
        assert skipped_text in " ".join(table.notes)


@pytest.mark.parametrize("row_index", [0, 20, 40])
@pytest.mark.parametrize(
    "line",
    [
        "Total,420.5,3,plus,1",
        "Total,99420.5,3,plus,1",
        "Total,420.5,3,,",
        "Average Joe,420.5,3,,",
        "#77,420.5,3,plus,1",
        "# 77,420.5,3,plus,1",
        "#1 Fan Club,,,plus,",
        "K999,,,,",
        "K999",
        "NEW,,,,",
        "K999,unknown,?,,",
        "client,5,5,plus,0",
        ",99999.5,999,,",
        ",,,gold,",
        "NA,NA,NA,NA,NA",
    ],
)
def test_data_is_never_skipped(line, row_index, write_file):
    path = write_file([HEADER, *LINES[:row_index], line, *LINES[row_index:]])
    for table in (read_table(path, expected_names=["left"]), SCHEMA.open_table(path)):
        assert table.row_count == 41
        assert table.columns["client"][row_index].as_py() == (line.split(",")[0] or None)


def test_short_rows_are_padded_with_missing_values(write_file):
    lines = ["a;b;c;note", *(f"{n},5;{n};x" + (";seen" if n % 3 == 0 else "") for n in range(30))]
    table = read_table(write_file(lines))
    assert table.columns["note"].to_pylist() == ["seen", None, None] * 10
    assert table.notes == ["t.csv: rows with fewer than 4 cells are padded with missing values (20)."]


CELLS = st.sampled_from(["", "", "1", "2.5", "-3", "red", "a b", "x,y", 'say "hi"', "two\nlines", "a;b", "#1"])


@settings(max_examples=150)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=12), st.sampled_from(",;\t|"), st.data())
def test_ragged_rows_round_trip_in_order(tmp_path, rows, separator, data):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(["spend", "visits", "plan", "note"])
    for number, row in enumerate(rows):
        cells = [number + 0.5, number, *row]
        while cells[-1] == "" and data.draw(st.booleans()):
            cells.pop()
        writer.writerows([cells, *[[]] * data.draw(st.integers(0, 1))])
    (tmp_path / "t.csv").write_text(text.getvalue(), newline="")
    table = SCHEMA.open_table(tmp_path / "t.csv")
    assert [
        [table.columns[name][row].as_py() or "" for name in ("plan", "note")] for row in range(table.row_count)
    ] == rows


@pytest.mark.parametrize(
    ("lines", "spend"),
    [
        ([",,", "1,1,plus", ",,", ",,", "2,1,plus"], [None, "1", None, None, "2"]),
        (["1,1,plus", "", "2,1,plus", ",,", "", ""], ["1", "2", None]),
        (["1,1,plus", ",,", ",,", ",,"], ["1"]),
        ([",,"], [None]),
        ([",,", ",,"], [None, None]),
    ],
)
def test_empty_rows_are_kept_only_for_prediction(lines, spend, write_file):
    path = write_file(["spend,visits,plan", *lines])
    assert SCHEMA.open_table(path).columns["spend"].to_pylist() == spend
    assert read_table(path).columns["spend"].to_pylist() == list(filter(None, spend))


def test_trailing_empty_row_is_dropped_when_the_file_has_ids(write_file):
    assert SCHEMA.open_table(write_file([*insert_lines(",,,,"), ",,,,"])).row_count == 41


def test_blank_line_is_a_missing_value_in_a_single_column_file(write_file):
    schema = prepare_table(TABLE[["spend", "left"]], target="left").encoder.table_schema
    values = schema.parse_table(schema.open_table(write_file(["spend", "", "1,5", '""', "", "2,5", "", ""])))
    np.testing.assert_array_equal(values["spend"], [np.nan, 1.5, np.nan, np.nan, 2.5])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("order", [["spend", "visits", "plan", "left"], ["left", "plan", "spend", "visits"]])
def test_headerless_columns_are_matched_by_position(order, suffix, write_file):
    def write_without_header(frame):
        return write_file(frame.to_csv(index=False, header=False).splitlines(), suffix)

    target = f"column{order.index('left') + 1}"
    table = read_table(write_without_header(TABLE[order]))
    assert table.notes == [f"t{suffix}: there is no header row, so the columns are called column1 to column4."]
    with pytest.raises(UserError, match="no header row"):
        table.require_column("left")
    encoder = prepare_table(write_without_header(TABLE[order]), target=target).encoder
    expected, schema = encoder.encode(table), encoder.table_schema
    for frame in (TABLE[order], TABLE[order].drop(columns="left"), TABLE[order][:1].drop(columns="left")):
        np.testing.assert_array_equal(
            encoder.encode(schema.open_table(write_without_header(frame))), expected[: len(frame)]
        )
        np.testing.assert_array_equal(
            encoder.encode(schema.open_table(pd.DataFrame(frame.to_numpy()))), expected[: len(frame)]
        )
    with pytest.raises(UserError, match="2 columns and no header"):
        schema.open_table(write_without_header(TABLE[order[:2]]))


def test_no_header_option_reads_the_first_row_as_data(write_file):
    path = write_file([f"{name},{name[::-1]}" for name in ("ann", "bob", "cyd", "dan")])
    assert (read_table(path).row_count, read_table(path, FileOptions(no_header=True)).row_count) == (3, 4)


@pytest.mark.parametrize(
    "header",
    ["0,1,2,3", "land,2019,2020,2021", "band,400.5,412,y", "#,a,b,c", "# of rooms,a,b,c", ",a,b,c", "#id,a,b,c"],
)
def test_numeric_and_hash_prefixed_headers_are_detected(header, write_file):
    first = "L{}" if header[0].isalpha() else "{}"
    table = read_table(write_file([header, *(f"{first.format(n)},{n * 1.5},{n % 7},{n % 2}" for n in range(20))]))
    assert (table.row_count, table.notes) == (20, [])


def test_numpy_comment_header_is_detected(tmp_path):
    np.savetxt(tmp_path / "t.txt", RNG.normal(size=(20, 3)), header="a b c", footer="made by a script")
    table = read_table(tmp_path / "t.txt")
    assert (table.row_count, table.require_column("a"), list(table.columns)[1:]) == (20, "#\xa0a", ["b", "c"])


def test_two_header_rows_are_selected_or_merged(write_file, tmp_path):
    path = write_file(["X1,X2,X3,X4,Y", HEADER, *LINES])
    assert list(read_table(path, expected_names=["Y"]).columns) == ["X1", "X2", "X3", "X4", "Y"]
    assert list(read_table(write_file(["client,Use,,plan,left", ",spend,visits,,", *LINES])).columns) == list(TABLE)
    frame = TABLE.set_axis(pd.MultiIndex.from_arrays([["client", "use", "use", "plan", "left"], list(" ab  ")]), axis=1)
    frame = frame.rename(columns=str.strip)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    encoder = prepare_table(frame, target="left").encoder
    assert [column.name for column in encoder.table_schema.columns] == ["use a", "use b", "plan"]
    for name in ("t.csv", "t.parquet"):
        table = encoder.table_schema.open_table(tmp_path / name)
        np.testing.assert_array_equal(encoder.encode(table), encoder.encode(read_table(frame)))


def test_header_repeated_in_another_order_is_rejected(write_file):
    with pytest.raises(UserError, match="another order"):
        read_table(write_file(insert_lines("client,visits,spend,plan,left")))


def test_categories_that_resemble_units_are_kept_for_prediction(write_file):
    train = pd.DataFrame({"doors": ["2", "4", "more"] * 8, "seats": ["2", "more"] * 12, "y": RNG.integers(2, size=24)})
    schema = select_columns(read_table(train), None, ColumnOptions(target="y"), "titanic").schema
    assert schema.open_table(write_file(["doors,seats", "more,more", "2,2"])).row_count == 2
