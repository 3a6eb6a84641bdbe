import base64
import csv
import random
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_titanic import UserError
from tune_titanic.io import xlsx_writer as xlsx
from tune_titanic.io.formulas import escape_formulas
from tune_titanic.io.reader import read_table
from tune_titanic.io.writers import write_table

PAYLOADS = [
    *("cmd|' /C x'!A0", "2+3+cmd|x", "c\0m\0d|x", "MSEXCEL|'x'!''", 'DDE("cmd";"x";"y")'),
    *('HYPERLINK("x","y")', "SUM (1)", "sum\n(1)", "LOG10(2)", "_xlfn.WEBSERVICE(x)", "合計(1)", "SUM\uff081)"),
    *("Sheet2!B7", "[book.xlsx]s!x", "'file:///etc/x'#$x.A1", "$Sheet2.B7", "Sheet2.B7", "Table1[salary]"),
    *("A1", "$A$1", "a1+b2", "1+A1", "2*B2", "(A1)", 'A1&""', "A1:B9", "A:A", "1:1", "R1C1", "XFD1048576", "A1+1e5"),
]
FORMULAS = ['=HYPERLINK("x","y")', "@SUM(A1)", "+cmd|' /C x'!A0", "-2+3+cmd|x", "\t=A1", "\r=A1", " =1+1", "-A1", "=1"]
PLAIN = ["+", "-", "--", "+/-", "=", "-1", "+1.5e3", "-1,5", "-5%", "<=50K", ">50K", "a=b", "a@b.c", "+1 555 0100"]
PLAIN += ["-ve", "-inf", "+05:30", "+1 (555) 010-0100", "@jane_doe", "- too slow", "-50% off!", "-Ab3-x_9Qk2LmZ0w"]
COLUMNS = [("id", pa.array(["007", "=A1", 'é,\t"x"'])), ("p", pa.array([0.1, None, -2.5], pa.float32()))]


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("cell", FORMULAS + PLAIN)
def test_only_formulas_are_escaped(cell, tmp_path):
    escaped_count = write_table(tmp_path / "t.csv", [(cell, pa.array([cell, None])), ("n", pa.array([-1.5, -2]))])
    written = f"'{cell}" if cell in FORMULAS else cell
    assert read_csv_rows(tmp_path / "t.csv") == [[written, "n"], [written, "-1.5"], ["", "-2"]]
    assert escaped_count == (2 if cell in FORMULAS else 0)


@given(
    st.text(" \t\r\n\0\xa0\ufeff\u200b", max_size=2),
    st.sampled_from([*"=+-@\uff1d\uff0b\uff0d\uff20", "--", "+-", "-1+", "+="]),
)
def test_injection_is_escaped_after_any_prefix(padding, prefix):
    cells = [padding + prefix + payload for payload in PAYLOADS]
    assert escape_formulas(pa.array(cells))[0].to_pylist() == [f"'{cell}" for cell in cells]


@settings(max_examples=20)
@given(st.sampled_from([base64.urlsafe_b64encode, base64.b64encode]), st.integers(8, 48), st.integers(), st.booleans())
def test_base64_ids_are_unchanged(encode, byte_count, seed, is_padded):
    """Every generated id starts with `-` or `+`, as one random id in 64 does."""
    generator = random.Random(seed)
    ids = [encode(b"\xfb" + generator.randbytes(byte_count - 1)).decode() for _ in range(2000)]
    ids = pa.array(ids if is_padded else [text.rstrip("=") for text in ids])
    assert escape_formulas(ids) == (ids, 0)


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("t.csv.gz", b"\x1f\x8b"),
        ("t.CSV.BZ2", b"BZh"),
        ("t.tsv.xz", b"\xfd7zXZ"),
        ("t.csv.zip", b"PK"),
        ("t.zip", b"PK"),
        ("t.tsv", b"id\tp\n"),
        ("t.txt", b"id,p\n"),
        ("t.parquet", b"PAR1"),
        ("t.parquet.gz", b"\x1f\x8b"),
        ("t.feather", b"ARROW1"),
        ("t.arrow.zip", b"PK"),
        ("t.jsonl", b'{"id":"007","p":0.1}\n'),
        ("t.jsonl.gz", b"\x1f\x8b"),
        ("t.json", b"[\n{"),
        ("t.xlsx", b"PK"),
    ],
)
def test_suffix_selects_format(name, signature, tmp_path):
    escaped_count = write_table(tmp_path / name, COLUMNS, [COLUMNS])
    assert (tmp_path / name).read_bytes().startswith(signature)
    columns = read_table(tmp_path / name, expected_names=["id", "p"]).columns
    assert columns["id"].to_pylist() == ["007", "'=A1" if escaped_count else "=A1", 'é,\t"x"'] * 2
    assert columns["p"].cast(pa.float32()) == pa.concat_arrays([COLUMNS[1][1]] * 2)


def test_zip_member_is_named_after_archive(tmp_path):
    write_table(tmp_path / "t.zip", COLUMNS)
    assert zipfile.ZipFile(tmp_path / "t.zip").namelist() == ["t.csv"]
    assert pd.read_csv(tmp_path / "t.zip").shape == (3, 2)


def test_xlsx_strings_are_text_cells(tmp_path):
    cells = ["=1+1", "#N/A", "007", "a\x01b", "_x0041_"]
    write_table(tmp_path / "t.xlsx", [("=id", pa.array(cells)), ("p", pa.array([0.5] * 5))])
    ids, numbers = openpyxl.load_workbook(tmp_path / "t.xlsx").active.columns
    assert {cell.data_type for cell in ids} == {"s"}
    assert [cell.value for cell in numbers[1:]] == [0.5] * 5
    assert read_table(tmp_path / "t.xlsx").columns["=id"].to_pylist() == cells


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("t.xls", COLUMNS, r"the \.xls format"),
        ("t.dta.gz", COLUMNS, r"the \.dta format"),
        ("t.csv.zst", COLUMNS, r"the \.zst format"),
        ("t.jsonl", COLUMNS * 2, "distinct column names"),
        ("t.xlsx", COLUMNS, "at most 3 rows"),
        ("t.xlsx", [("id", pa.array(["x" * 40_000]))], "at most 32,767 characters"),
    ],
)
def test_unwritable_table_is_refused_and_leaves_no_file(name, columns, message, tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_ROWS", 3)
    with pytest.raises(UserError, match=message):
        write_table(tmp_path / name, columns)
    assert not list(tmp_path.iterdir())


def test_formulas_are_counted_in_every_block(tmp_path):
    assert write_table(tmp_path / "t.csv", [("y", pa.array(["=A1", "b"] * 125_000))]) == 125_000


@settings(max_examples=60)
@given(st.lists(st.text("=+-@a1,;\"\t\r\n '", max_size=5), min_size=1, max_size=5))
def test_any_text_round_trips(tmp_path, cells):
    columns = [("=y", pa.array(cells))]
    assert write_table(tmp_path / "t.parquet", columns) == 0
    assert pyarrow.parquet.read_table(tmp_path / "t.parquet").to_pydict() == {"=y": cells}
    escaped_count = write_table(tmp_path / "t.csv", columns)
    pairs = list(zip(["=y", *cells], (row[0] for row in read_csv_rows(tmp_path / "t.csv")), strict=True))
    assert all(written in (cell, f"'{cell}") for cell, written in pairs)
    assert escaped_count == sum(written != cell for cell, written in pairs)
