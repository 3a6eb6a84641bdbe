"""Testing whether an existing file is a table with a model's inputs and target, from its header or first rows."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa

from tune_titanic.io import files
from tune_titanic.io.normalization import normalize_name
from tune_titanic.io.reader import read_table
from tune_titanic.io.request import FileOptions
from tune_titanic.io.text import detect_encoding
from tune_titanic.schema.schema import Schema

_HEAD_BYTES = 1 << 18
_HEAD_ROWS = 50
_SEPARATORS = ",;\t| "
_JSON_RECORDS = re.compile(r"\s*\[\s*\{|\s*\{[^\r\n]*\}\s*\{")
_JSON_KEY = re.compile(r'("(?:[^"\\]|\\.)*")\s*(:?)')


def has_model_columns(path: Path, schema: Schema) -> bool:
    """Return whether `path` is a table with the columns of `schema`. A file that cannot be parsed is not."""
    expected = set(map(normalize_name, _list_model_columns(schema)))
    with suppress(Exception):  # the file is arbitrary, and each parser has its own errors
        return any(
            expected <= set(map(normalize_name, header)) for header in _read_candidate_headers(path.resolve(), schema)
        )
    return False


def _list_model_columns(schema: Schema) -> list[str]:
    return [schema.target.name, *(column.name for column in schema.columns)]


def _read_candidate_headers(path: Path, schema: Schema) -> Iterator[Iterable[str]]:
    """Yield the possible headers of `path`. A format without a header at a known position is read in full."""
    with files.open_decompressed(path) as (suffix, file, is_compressed):
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"PAR1") and not is_compressed:
        import pyarrow.parquet

        yield pyarrow.parquet.read_schema(path).names
    elif head.startswith(b"ARROW1"):  # the file format wraps the stream format, which starts with the schema
        yield pa.ipc.open_stream(head[8:]).schema.names
    elif suffix in (".xlsx", ".xlsm") and not is_compressed:
        for text in _read_sheet_heads(path):
            yield from _parse_delimited_headers(text, schema)
    elif suffix in files.READERS:
        yield read_table(path, None, _list_model_columns(schema)).columns
    elif _JSON_RECORDS.match(text := _decode_head(head, schema.encoding)):
        yield [json.loads(key) for key, colon in _JSON_KEY.findall(text) if colon]
    elif text.lstrip().startswith("{"):
        yield read_table(path, None, _list_model_columns(schema)).columns
    else:
        yield from _parse_delimited_headers(text, schema)


def _read_sheet_heads(path: Path) -> list[str]:
    """Return the first rows of each sheet as CSV."""
    from openpyxl import load_workbook

    heads = []
    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs store wrong ones
            rows = (row for row in sheet.iter_rows(values_only=True) if any(cell is not None for cell in row))
            csv.writer(text := io.StringIO()).writerows(islice(rows, _HEAD_ROWS))
            heads.append(text.getvalue())
    return heads


def _decode_head(head: bytes, training_encoding: str | None) -> str:
    """Return the complete lines of `head`."""
    text = head.decode(detect_encoding(head, training_encoding) or "utf-8", errors="replace").removeprefix("\ufeff")
    return text if len(head) < _HEAD_BYTES else text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text


def _parse_delimited_headers(text: str, schema: Schema) -> Iterator[Iterable[str]]:
    """Yield the first rows under each separator, and then the names that the table reader derives from them.

    The first works even if a later row is malformed. The second covers two-row headers, unnamed columns and ARFF.
    """
    for separator in dict.fromkeys((schema.separator or "") + _SEPARATORS):
        with suppress(csv.Error):
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=separator != " ")
            for row in islice(reader, _HEAD_ROWS):
                yield [cell.strip() for cell in row]
    with suppress(ValueError), tempfile.NamedTemporaryFile(suffix=".txt") as sample:
        sample.write(text.encode())
        sample.flush()
        yield read_table(sample.name, FileOptions("utf-8"), _list_model_columns(schema)).columns
        if schema.numbered and not text.partition("\n")[0].count(schema.target.name):
            names = list(read_table(sample.name, FileOptions("utf-8", no_header=True)).columns)
            yield names if names == schema.numbered else []
