"""Every supported format, compression and encoding is read back as the table that was written."""

import bz2
import csv
import gzip
import io
import lzma
import struct
import subprocess
import sys
import warnings
import zipfile
from datetime import datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars
import pyarrow as pa
import pyarrow._feather
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.helpers import prepare_table
from tune_titanic import UserError
from tune_titanic.io import limits
from tune_titanic.io.reader import read_table
from tune_titanic.io.request import FileOptions
from tune_titanic.schema.categories import convert_to_categories

TABLE = pd.DataFrame(
    {"size": np.arange(30) * 1.5 + 0.25, "town": ["Old Town", "Hill", "St. Mary's"] * 10, "state": ["ill", "well"] * 15}
)
CSV = TABLE.to_csv(index=False).encode()


def read_category_lists(table):
    return {name: convert_to_categories(column).to_array().tolist() for name, column in table.columns.items()}


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def write_to_bytes(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()


def make_workbook(**sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False)
    return buffer.getvalue()


def make_arff():
    head = "% Towns\n@RELATION towns\n@attribute size numeric\n@attribute 'town' string\n@attribute state {ill,well}\n"
    rows = [f"{size}, '{town}', {state}\n" for size, town, state in TABLE.replace("'", r"\\'", regex=True).to_numpy()]
    return (head + "\n@DATA\n% The rows\n" + "".join(rows)).encode()


def make_feather_version_1():
    """Call the writer behind `pyarrow.feather.write_feather`, which emits a `DeprecationWarning` for version 1."""
    return write_to_bytes(lambda buffer: pyarrow._feather.write_feather(pa.table(TABLE), buffer, version=1))


@pytest.fixture
def write_file(tmp_path):
    def write_bytes(data, name="t.csv"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write_bytes


FILES = {
    "t.csv.gz": lambda: gzip.compress(CSV),
    "gzip under another name.csv": lambda: gzip.compress(CSV),
    "t.csv.bz2": lambda: bz2.compress(CSV),
    "t.csv.xz": lambda: lzma.compress(CSV),
    "t.zip": lambda: make_zip({"a/": "", "a/t.csv": CSV, "__MACOSX/a/._t.csv": "x", "README.txt": "Towns"}),
    "workbook.zip": lambda: make_zip({"t.xlsx": make_workbook(Data=TABLE)}),
    "t.dat": lambda: TABLE.to_csv(index=False, sep=" ").encode(),
    "aligned.txt": lambda: TABLE.assign(town='"' + TABLE.town + '"').to_string(index=False).encode(),
    "t.jsonl": lambda: TABLE.to_json(orient="records", lines=True).encode(),
    "t.jsonl.gz": lambda: gzip.compress(TABLE.to_json(orient="records", lines=True).encode()),
    "lines.txt": lambda: TABLE.to_json(orient="records", lines=True).encode(),
    "array.json": lambda: TABLE.to_json(orient="records", indent=2).encode(),
    "columns.json": lambda: TABLE.to_json().encode(),
    "wrapped.json": lambda: TABLE.to_json(orient="table", index=False).encode(),
    "t.arff": make_arff,
    "t.feather": lambda: write_to_bytes(TABLE.to_feather),
    "version 1.feather": make_feather_version_1,
    "views.arrow": lambda: write_to_bytes(polars.from_pandas(TABLE).write_ipc, compression="zstd"),
    "t.dta": lambda: write_to_bytes(TABLE.to_stata, write_index=False),
    "t.parquet": lambda: write_to_bytes(TABLE.to_parquet, row_group_size=7),
    "delta.parquet": lambda: write_to_bytes(
        TABLE.to_parquet, use_dictionary=False, column_encoding={"town": "DELTA_BYTE_ARRAY"}
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_format_round_trips(name, write_file):
    assert read_category_lists(read_table(write_file(FILES[name](), name))) == read_category_lists(read_table(TABLE))


@pytest.mark.parametrize("name", FILES)
def test_truncated_file_is_rejected_or_partially_read(name, write_file):
    data = FILES[name]()
    for size in (5, len(data) // 2, len(data) - 9):
        try:
            assert read_table(write_file(data[:size], name)).row_count <= len(TABLE)
        except UserError as error:
            assert name in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("t.zip", make_zip({"a.csv": CSV, "b.csv": CSV}), {}, "contains 'a.csv', 'b.csv'. Extract"),
        ("t.jsonl", b'{"a": 1}\n{"a": 2}\n{"a": }\n', {}, """not valid JSON.*'{"a": }'"""),
        ("t.json", b"[1, 2]", {}, "not a table"),
        ("t.arff", b"@relation r\n@attribute a numeric\n@data\n{0 1}\n", {}, "sparse"),
        ("t.csv", CSV, {"encoding": "klingon"}, "unknown encoding.*`encoding`"),
        ("t.csv", "a,é\n".encode("cp1252"), {"encoding": "utf-8"}, "cannot be decoded.*`encoding`"),
        ("t.csv", CSV, {"separator": "::"}, "`separator` must be one"),
        ("t.csv", b'a,b,c\n1,2,x\n1,"2,x\n3,4,y\n5,6,y\n', {}, "quote that is never closed"),
        ("t.csv", b'a,b,c\n1,2,x\n1,2,"x\n3,4,y\n5,6,y\n', {}, "quote that is never closed"),
        ("t.xlsx", make_workbook(Data=TABLE), {"sheet": "Dat"}, "Did you mean 'Data'"),
        ("t.xlsx", make_workbook(May=TABLE, June=TABLE[:5]), {}, "'May', 'June'. Select one with `sheet`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_error_names_the_cause(name, data, options, message, write_file):
    with pytest.raises(UserError, match=message):
        read_table(write_file(data, name), FileOptions(**options))


def test_separator_option_overrides_detection(write_file):
    path = write_file(TABLE.to_csv(index=False, sep=":").encode())
    with pytest.raises(UserError, match="`separator`"):
        read_table(path).require_column("state")
    assert read_category_lists(read_table(path, FileOptions(separator=":"))) == read_category_lists(read_table(TABLE))


@pytest.mark.parametrize(
    ("encoding", "words", "sizes"),
    [
        ("cp1252", ["Zürich", "Málaga", "São Paulo", "Besançon", "étudiant", "básico"], [1, 2, 3, 6, 20, 200]),
        ("cp1252", ["Orléans", "Nîmes", "élevé", "Genève", "l\u2019été", "5 €"], [6, 20, 200]),
        ("gbk", ["北京", "上海", "广州市"], [3, 60]),
        ("shift_jis", ["東京", "大阪", "さくら"], [20]),
        ("cp949", ["서울", "부산", "남성"], [20]),
        ("cp1251", ["Москва", "Казань"], [1, 20]),
        ("utf-16-le", ["Zürich", "北京"], [1, 20]),
    ],
)
def test_encoding_is_detected(encoding, words, sizes, write_file):
    for row_count in sizes:
        for start in range(len(words)):
            towns = [words[(start + row) % len(words)] for row in range(row_count)]
            text = "number,town\n" + "".join(f"{row},{town}\n" for row, town in enumerate(towns))
            assert read_table(write_file(text.encode(encoding))).columns["town"].to_pylist() == towns


@pytest.mark.parametrize(("encoding", "towns"), [("cp1250", ["Łódź", "Plzeň"]), ("big5", ["台北市", "高雄市"])])
def test_training_encoding_is_reused_for_prediction(encoding, towns, write_file):
    text = TABLE.assign(town=towns * 15).to_csv(index=False)
    assert "`encoding`" in read_table(write_file(text.encode(encoding))).notes[0]
    table = read_table(write_file(text.encode(encoding)), FileOptions(encoding=encoding))
    schema = prepare_table(TABLE, target="state").encoder.table_schema
    schema = schema.from_table(table, schema.target, schema.columns, [], None)
    for other in (encoding, "utf-8"):
        assert schema.open_table(write_file(text.encode(other))).columns["town"].to_pylist() == towns * 15


def test_code_page_note_names_the_encoding_parameter(write_file):
    table = read_table(write_file("number,town\n0,Nîmes\n".encode("cp1252")))
    assert table.notes == [f"t.csv: read as {table.encoding}. If characters are decoded incorrectly, pass `encoding`."]


@pytest.mark.parametrize("text", ["x" * 140_000, "word " * 30_000 + "end", 'a, "b"\n' * 25_000 + "c"], ids=len)
@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_long_cell_is_read_without_changing_the_csv_field_limit(text, separator, write_file):
    frame, limit = TABLE.assign(town=[text, *TABLE.town[1:]]), csv.field_size_limit()
    table = read_table(write_file(frame.to_csv(index=False, sep=separator).encode()), expected_names=["state"])
    assert read_category_lists(table) == read_category_lists(read_table(frame))
    assert csv.field_size_limit() == limit == 131_072


def test_arff_is_tokenized_as_weka_does(write_file):
    text = r"""@relation r % a comment
        @attribute 'the \'name\'' string
        @attribute<tab>size<tab>numeric % another
        @attribute day date "dd/MM/yyyy 'at' HH:mm"
        @attribute code{1,2}
        @data % the rows
        'it\'s 5%, "a"', 1, '01/02/2024 at 10:30', 1 % a comment, with a comma
        "say \"b\"\nc"<tab>2<tab>"03/04/2024 at 00:00"<tab>2, {5}
        plain 3 ? 1 {0.5}
        """.replace(r"<tab>", "\t")
    table = read_table(write_file(text.encode(), "t.arff"))
    assert pa.table(table.columns).to_pydict() == {
        "the 'name'": ['it\'s 5%, "a"', 'say "b"\nc', "plain"],
        "size": ["1", "2", "3"],
        "day": [datetime(2024, 2, 1, 10, 30), datetime(2024, 4, 3), None],
        "code": ["1", "2", "1"],
    }
    assert table.categorical == {"code"}
    assert "instance weights" in table.notes[0]


def test_stata_value_labels_may_be_partial_or_repeated(write_file):
    frame = pd.DataFrame({"income": np.arange(30) % 10 * 100, "answer": [1, 2, 3] * 10, "y": [0, 1] * 15})
    labels = {"income": {0: "none"}, "answer": {1: "yes", 2: "no", 3: "no", 9: "refused"}}

    def write_stata(rows):
        return write_file(write_to_bytes(rows.to_stata, write_index=False, value_labels=labels), "t.dta")

    with warnings.catch_warnings(action="error"):
        table = read_table(write_stata(frame))
    assert table.columns["income"].to_pylist() == frame.income.tolist()
    assert table.columns["answer"].to_pylist() == ["yes", "no", "no"] * 10
    schema = prepare_table(write_stata(frame), target="y").encoder.table_schema
    new_rows = schema.open_table(write_stata(pd.DataFrame({"income": [0, 0, 0], "answer": [1, 2, 4]})))
    assert pa.table(new_rows.columns).to_pydict() == {"income": [0, 0, 0], "answer": ["yes", "no", "4"]}


WKB_POINTS = [struct.pack("<BIdd", 1, 1, index / 7, index) for index in range(30)]


@pytest.mark.parametrize("values", [WKB_POINTS, [{"bytes": point, "path": "a"} for point in WKB_POINTS]])
@pytest.mark.parametrize("kind", ["pandas", "polars", "parquet", "feather"])
def test_binary_column_is_excluded_with_a_note(values, kind, write_file):
    source = TABLE.assign(geometry=values, town=TABLE.town.str.encode("utf-8"))
    if kind == "polars":
        source = polars.from_pandas(source)
    elif kind != "pandas":
        source = write_file(write_to_bytes(getattr(source, f"to_{kind}")), f"t.{kind}")
    table = read_table(source)
    assert table.columns["town"].to_pylist() == TABLE.town.tolist()
    assert ["'geometry' holds binary data" in note for note in table.notes] == [True]
    for drop in ([], ["geometry"]):
        schema = prepare_table(source, target="state", drop=drop).encoder.table_schema
        assert [column.name for column in schema.columns] == ["size", "town"]


@pytest.mark.filterwarnings("error")
def test_feather_version_1_is_read_without_warnings(write_file):
    data = make_feather_version_1()
    assert data.startswith(b"FEA1")
    assert read_table(write_file(data, "t.feather")).row_count == len(TABLE)


@pytest.mark.parametrize("first_code", [2**53, 2 * 10**18, -2 * 10**18, 10**19 - 9, 10**25])
@pytest.mark.parametrize("data_type", [pa.decimal128(38, 0), pa.decimal128(38, 9), pa.decimal256(76, 38)], ids=str)
def test_long_decimal_codes_are_exact(first_code, data_type, write_file):
    codes = [first_code + index for index in range(8)]
    column = pa.array([*codes, None], data_type)
    for source in (
        pa.table({"a": column}),
        column.to_pandas().to_frame("a"),
        write_file(make_parquet(column), "t.parquet"),
    ):
        assert read_category_lists(read_table(source)) == {"a": [*map(str, codes), ""]}


@pytest.mark.parametrize("values", [["1.25", "3"], ["2", "3"], ["0.5", "1e20"], []])
def test_fractional_or_small_scaled_decimals_are_floats(values):
    column = read_table(pa.table({"a": pa.array([*map(Decimal, values), None], pa.decimal128(38, 9))})).columns["a"]
    assert column == pa.array([*map(float, values), None], pa.float64())


def test_sheet_is_selected_by_name_and_expected_columns(write_file):
    codebook = pd.DataFrame({"name": list(TABLE), "meaning": "see the paper"})
    path = write_file(make_workbook(About=codebook, Train=TABLE[:20], Test=TABLE), "t.xlsx")
    table = read_table(path, expected_names=["state"])
    assert table.row_count == 20
    assert table.notes == ["t.xlsx: read the sheet 'Train'. To read another ('About', 'Test'), pass `sheet`."]
    assert read_table(path, FileOptions(sheet="test")).row_count == 30
    schema = prepare_table(path, target="state").encoder.table_schema
    assert schema.open_table(path).row_count == 30
    for other in (write_file(CSV), write_file(make_workbook(Only=TABLE), "one.xlsx")):
        assert schema.open_table(other, FileOptions(sheet="Train")).row_count == 30
    path = write_file(make_workbook(A=TABLE.drop(columns="state"), B=TABLE[:20], C=codebook), "t.xlsx")
    assert read_table(path, expected_names=["state"]).row_count == 20


@pytest.mark.parametrize("cell_reference", ["Z1048576", "XFD1048576", "B500000", "XFD1", "H7", "F1"])
@pytest.mark.parametrize("row_offset", [0, 3])
def test_isolated_workbook_cell_is_ignored(cell_reference, row_offset, write_file):
    book = openpyxl.load_workbook(
        io.BytesIO(write_to_bytes(TABLE.to_excel, index=False, startrow=row_offset, startcol=row_offset // 3))
    )
    book.active[cell_reference] = "check this"
    path = write_file(write_to_bytes(book.save), "t.xlsx")
    schema = prepare_table(path, target="state").encoder.table_schema
    assert [column.name for column in schema.columns] == ["size", "town"]
    assert schema.open_table(path).columns["town"].to_pylist() == TABLE.town.tolist()


def test_arrow_streams_are_read_without_importing_polars():
    frame = polars.from_pandas(TABLE).with_columns(polars.col("state").cast(polars.Categorical))
    for source in (frame, pa.table(TABLE), pa.table(TABLE).to_reader(7), pa.table(TABLE).to_batches()[0]):
        assert read_category_lists(read_table(source)) == read_category_lists(read_table(TABLE))
    with pytest.raises(UserError, match="cannot be read as a table"):
        read_table(frame["size"])
    code = "import sys, pyarrow; from tune_titanic.io.reader import read_table\n"
    code += "read_table(pyarrow.table({'a': [1]})); print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def make_repeated_text(row_count, length):
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), ["x" * length])


def make_parquet(column, **options):
    return write_to_bytes(lambda buffer: pyarrow.parquet.write_table(pa.table({"a": column}), buffer, **options))


def make_feather(column):
    return write_to_bytes(
        lambda buffer: pyarrow.feather.write_feather(pa.table({"a": column}), buffer, compression="zstd")
    )


HIGHLY_COMPRESSED_FILES = {
    "t.csv.gz": lambda: gzip.compress(b"a\n" + b"x" * 30_000_000),
    "t.csv.bz2": lambda: bz2.compress(b"a\n" + b"x" * 3_000_000),
    "t.zip": lambda: make_zip({"t.csv": b"a\n" + b"x" * 30_000_000}),
    "dictionary.parquet": lambda: make_parquet(
        make_repeated_text(500_000, 100_000), store_schema=False, compression="zstd"
    ),
    "plain.parquet": lambda: make_parquet(pa.array(["x" * 100_000] * 300), use_dictionary=False, compression="zstd"),
    "lists.parquet": lambda: make_parquet(pa.ListArray.from_arrays([0, 3_000_000], np.zeros(3_000_000, np.int8))),
    "nested.parquet": lambda: make_parquet(pa.ListArray.from_arrays([0, 9000], make_repeated_text(9000, 100_000))),
    "t.dta": lambda: write_to_bytes(pd.DataFrame({"a": ["x" * 30_000] * 2000}).to_stata, version=118),
    "dictionary.feather": lambda: make_feather(make_repeated_text(500_000, 100_000)),
    "plain.feather": lambda: make_feather(pa.array(["x" * 100_000] * 300)),
}


@pytest.mark.parametrize("name", HIGHLY_COMPRESSED_FILES)
def test_expanded_file_size_is_limited(name, write_file, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 2_000_000)
    with pytest.raises(UserError, match="expands to more than"):
        read_table(write_file(HIGHLY_COMPRESSED_FILES[name](), name))


def test_workbook_with_repeated_long_text_exceeds_the_memory_limit(write_file):
    with zipfile.ZipFile(io.BytesIO(make_workbook(Data=TABLE))) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    rows = "".join(f'<row r="{row}"><c r="A{row}" t="s"><v>0</v></c></row>' for row in range(1, 5000))
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
    parts["xl/sharedStrings.xml"] = f"<sst><si><t>{'x' * 1_000_000}</t></si></sst>"
    with pytest.raises(UserError, match="expands to more than"):
        read_table(write_file(make_zip(parts), "t.xlsx"))
