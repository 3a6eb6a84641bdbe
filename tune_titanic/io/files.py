"""Decompression of input files, and dispatch to the reader of their format."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from tune_titanic.exceptions import UserError, format_names
from tune_titanic.io.arff import is_arff, read_arff
from tune_titanic.io.columnar import read_feather, read_parquet
from tune_titanic.io.csv_parser import CsvError
from tune_titanic.io.delimited import read_delimited
from tune_titanic.io.grid import Grid, fill_table
from tune_titanic.io.limits import MAX_FILE_BYTES, check_expansion, compute_max_expanded_bytes
from tune_titanic.io.normalization import normalize_name
from tune_titanic.io.records import is_json, read_json
from tune_titanic.io.request import FileOptions, ReadRequest, TrainingTableInfo
from tune_titanic.io.stata import read_stata
from tune_titanic.io.table import Table
from tune_titanic.io.text import convert_to_utf8, record_encoding
from tune_titanic.io.workbook import read_workbook

PARQUET_SUFFIXES, FEATHER_SUFFIXES = (".parquet", ".pq"), (".feather", ".arrow", ".ipc")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
READERS: dict[str, Callable[[bytes, ReadRequest], Table | Grid]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_workbook),
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
    **dict.fromkeys(FEATHER_SUFFIXES, read_feather),
    ".dta": read_stata,
}
_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9]1AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NON_TABLE_FILE_PATTERN = re.compile(
    r"(^|/)(\.|__MACOSX/|readme|licen[cs]e|index$)|/$|\.(names|md|pdf|html|docx?)$", re.I
)
_CORRUPT_FILE_ERRORS = (
    pa.ArrowException,
    csv.Error,
    CsvError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
)


def create_read_request(
    path: Path, options: FileOptions, expected_names: Collection[str], training_info: TrainingTableInfo | None
) -> ReadRequest:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    return ReadRequest(
        str(path),
        options,
        frozenset(map(normalize_name, expected_names)),
        training_info,
        compute_max_expanded_bytes(path.stat().st_size),
    )


def read_file(path: Path, request: ReadRequest) -> Table:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UserError(f"{path} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}. Use a subset.")
    with open_decompressed(path) as (suffix, file, _):
        contents = _read_stream(suffix, file, request)  # the file's bytes are freed on return
        return fill_table(contents, request) if isinstance(contents, Grid) else contents


def _read_stream(suffix: str, file: IO[bytes], request: ReadRequest) -> Table | Grid:
    if suffix in READERS:
        return READERS[suffix](_read_contents(file, request), request)
    ((data, encoding),) = convert_to_utf8([_read_contents(file, request)], request)
    contents: Table | Grid
    if suffix in JSON_SUFFIXES or is_json(data):
        contents = read_json(data, request)
    else:
        contents = read_arff(data, request) if is_arff(data) else read_delimited(data, request)
    record_encoding(contents.table if isinstance(contents, Grid) else contents, encoding, request)
    return contents


def _read_contents(file: IO[bytes], request: ReadRequest) -> bytes:
    if isinstance(file, io.BufferedReader):
        return file.read()
    contents = io.BytesIO()
    while block := file.read(1 << 24):
        contents.write(block)
        check_expansion(request.source, contents.tell(), request.max_bytes)
    return contents.getvalue()


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[str, IO[bytes], bool]]:
    """Open `path`, or the file that it compresses, and yield `(suffix, stream, is_compressed)`."""
    try:
        with path.open("rb") as raw_file:
            head, name, file = raw_file.peek(16), path.name, raw_file
            if opener := next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None):
                name, file = path.stem, opener(raw_file)
            elif head.startswith(b"PK\x03\x04") and path.suffix.lower() not in READERS:
                name, file = _open_single_table_member(zipfile.ZipFile(raw_file), path)
            yield PurePosixPath(name).suffix.lower(), file, file is not raw_file
    except (*_CORRUPT_FILE_ERRORS, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as a table: {error}") from error


def _open_single_table_member(archive: zipfile.ZipFile, path: Path) -> tuple[str, Any]:
    if "[Content_Types].xml" in archive.namelist():
        raise UserError(f"{path} is an Office file. If it is a workbook, rename it to end in .xlsx.")
    names = [name for name in archive.namelist() if not _NON_TABLE_FILE_PATTERN.search(name)]
    if len(names) != 1:
        raise UserError(
            f"{path} contains {format_names(names) or 'no table'}. Extract it and pass a single table file."
        )
    try:
        return names[0], archive.open(names[0])
    except RuntimeError as error:  # encrypted, or an unsupported compression method
        raise UserError(f"{path} cannot be extracted: {error}. Extract it with another tool.") from error
