"""A table encodes to the same matrix in every file format and dialect."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_customer_table, prepare_table
from tune_titanic import UserError
from tune_titanic.io import limits
from tune_titanic.io.reader import read_table
from tune_titanic.schema.numbers import parse_numbers

TABLE = make_customer_table(120).assign(
    plan=lambda frame: frame.plan.replace({"是": "très élevé"}), city=["Zürich", "São Paulo", "Besançon, Doubs"] * 40
)


def format_csv(**options):
    return TABLE.to_csv(index=False, **options)


def format_csv_with_dates(date_format):
    return TABLE.assign(joined=pd.to_datetime(TABLE.joined).dt.strftime(date_format)).to_csv(index=False)


CSV_VARIANTS = {
    "semicolons and decimal commas": lambda: format_csv(sep=";", decimal=",").encode(),
    "tabs": lambda: format_csv(sep="\t").encode(),
    "pipes": lambda: format_csv(sep="|").encode(),
    "BOM": lambda: format_csv().encode("utf-8-sig"),
    "UTF-16": lambda: format_csv(sep="\t").encode("utf-16"),
    "Windows-1252": lambda: format_csv(lineterminator="\r\n").encode("cp1252"),
    "old Mac line ends": lambda: format_csv(lineterminator="\r").encode(),
    "title rows": lambda: ("Customers, as exported\n\nQ3,,,,,,,,,\n" + format_csv()).encode(),
    "sep line": lambda: ("sep=;\n" + format_csv(sep=";")).encode(),
    "empty rows": lambda: format_csv().replace("\nC000050", "\n\n,,,,,,,,,\n  \nC000050").encode() + b"\n,,,\n",
    "trailing separators": lambda: format_csv(lineterminator=",\n").encode(),
    "question marks": lambda: format_csv(na_rep="?").encode(),
    "World Bank dots": lambda: format_csv(na_rep="..").encode(),
    "NA": lambda: format_csv(na_rep="NA").encode(),
    "padding spaces": lambda: format_csv(sep=";").replace(";", "; ").replace("\n", " \n").encode(),
    "all quoted": lambda: format_csv(quoting=1).encode(),
    "thousands and currency": lambda: (
        TABLE.assign(spend=TABLE.spend.map("${:,.2f}".format)).to_csv(index=False).encode()
    ),
    "upper-case booleans": lambda: format_csv().replace("True", "TRUE").replace("False", "FALSE").encode(),
    "full-width digits": lambda: (
        TABLE.assign(spend=TABLE.spend.astype(str).str.replace("1", "\uff11")).to_csv(index=False).encode()
    ),
    "day first": lambda: format_csv_with_dates("%d/%m/%Y").encode(),
    "month first": lambda: format_csv_with_dates("%m/%d/%y").encode(),
    "named months": lambda: format_csv_with_dates("%d %b %Y").encode(),
    "row numbers": lambda: TABLE.to_csv().encode(),
    "R row names": lambda: TABLE.to_csv(index_label=False).encode(),
    "other column order": lambda: TABLE[TABLE.columns[::-1]].to_csv(index=False).encode(),
}


def assert_encodes_like_original(source):
    expected, actual = prepare_table(TABLE, target="plan"), prepare_table(source, target="plan")
    assert actual.encoder.table_schema.target.classes == ["01", 'say "a, b"', "très élevé"]
    assert actual.ids["customer_id"].to_pylist() == TABLE.customer_id.tolist()
    np.testing.assert_array_equal(actual.dataset.labels.y, expected.dataset.labels.y)
    np.testing.assert_allclose(actual.dataset.x, expected.dataset.x, atol=1e-6)
    np.testing.assert_allclose(
        expected.encoder.encode(read_table(source)), expected.encoder.encode(read_table(TABLE)), atol=1e-6
    )


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_encodes_like_the_original(variant, tmp_path):
    (tmp_path / "t.csv").write_bytes(CSV_VARIANTS[variant]())
    assert_encodes_like_original(tmp_path / "t.csv")


def test_typed_sources_encode_like_the_original(tmp_path):
    typed = TABLE.assign(joined=pd.to_datetime(TABLE.joined), region=TABLE.region.astype("category"))
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"note": ["see the next sheet"]}).to_excel(book, sheet_name="About")
        typed.to_excel(book, sheet_name="Data", index=False, startrow=2)
    typed.to_parquet(tmp_path / "t.parquet")
    for source in (tmp_path / "t.xlsx", tmp_path / "t.parquet", typed, typed.convert_dtypes(), TABLE.astype(object)):
        assert_encodes_like_original(source)


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_chinese_header_with_a_duplicate_id_column_is_read(encoding, tmp_path):
    rows = "".join(f"{n},{n},{'是否'[n % 2]},{['男性', '女性', '儿童'][n % 3]}\n" for n in range(1, 61))
    (tmp_path / "t.csv").write_bytes(("乘客ID,乘客ID,是否幸存,性别\n" + rows).encode(encoding))
    schema = prepare_table(tmp_path / "t.csv", target="是否幸存").encoder.table_schema
    assert (*schema.id_columns, schema.target.classes, [column.name for column in schema.columns]) == (
        "乘客ID",
        ["否", "是"],
        ["性别"],
    )


def test_late_non_ascii_character_is_decoded(tmp_path):
    (tmp_path / "t.csv").write_bytes(("n,city\n" + "1,Paris\n" * 100_000 + "2,Besançon\n").encode())
    assert read_table(tmp_path / "t.csv").columns["city"][-1].as_py() == "Besançon"


@settings(max_examples=60)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_are_parsed_with_any_decimal_and_grouping_marks(cents, marks):
    cells = [f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents]
    numbers, unparsable = parse_numbers("n", pa.array(cells), None)
    assert (numbers.tolist(), len(unparsable)) == ([value / 100 for value in cents], 0)


def test_one_row_is_read_with_the_training_files_marks(tmp_path):
    rows = "".join(f"{n},25;{n + 10}/01/2024;{n % 2}\n" for n in range(20))
    (tmp_path / "t.csv").write_text("x;day;y\n" + rows)
    (tmp_path / "one.csv").write_text("x;day\n1,234;01/02/2024\n")
    values = prepare_table(tmp_path / "t.csv", target="y").encoder.read_values(read_table(tmp_path / "one.csv"))
    assert (values["x"][0], values["day:month"][0]) == (1.234, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"\n \n", "is empty"),
        ("t.csv", b"x,y\n", "no rows"),
        ("t.csv", b"x,y\n1,a\n2,b\n3,4,a\n5,b\n", "has 3: '3,4,a'"),
        ("t.csv", b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4, "not a text table"),
        ("t.xlsx", b"x,y\n", "cannot be read as a workbook"),
        ("t.parquet", b"x,y\n", "cannot be read as a table"),
        ("t.csv", b"x\ty\n" + b"1,234\ta\n987\tb\n" * 9, "decimals or thousands"),
        ("t.csv", b"x,y\n" + b"01/02/2024,a\n03/04/2024,b\n" * 9, "day or the month first"),
        ("t.csv", b"x,y,y\n" + b"1,a,b\n2,b,b\n" * 9, "all called 'y'"),
        ("t.csv", b"y" + b",x" * limits.MAX_COLUMNS + b"\n", "the limit is 2,048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_name_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare_table(tmp_path / name, target="y")


@pytest.mark.parametrize("mark", ["..", "...", "\u2026", ":", "n.d."])
def test_markers_of_statistical_offices_are_missing_values(mark):
    numbers, unparsable = parse_numbers("n", pa.array(["1.5", mark, "2"]), None)
    np.testing.assert_array_equal(numbers, [1.5, np.nan, 2])
    assert len(unparsable) == 0


def test_rows_with_two_dots_for_a_numeric_target_have_no_label(tmp_path):
    rows = "".join(f"{n % 7},{'..' if n % 20 == 0 else n * 1.37}\n" for n in range(60))
    (tmp_path / "t.csv").write_text("x,y\n" + rows)
    assert len(prepare_table(tmp_path / "t.csv", target="y").dataset.labels) == 57


def test_row_count_above_the_limit_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"x,y\n" + b"1,a\n" * (limits.MAX_ROWS + 1))
    with pytest.raises(UserError, match="5,000,001 rows; the limit is 5,000,000"):
        read_table(tmp_path / "t.csv")
