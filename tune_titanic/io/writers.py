"""Writers of columns to a file or a stream, in the table format that its suffix selects."""

import bz2
import gzip
import json
import lzma
import time
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.exceptions import UserError, format_names
from tune_titanic.io.formulas import escape_formulas
from tune_titanic.io.output_formats import TableFormat, get_table_format
from tune_titanic.utils.files import open_output

Columns = list[tuple[str, pa.Array]]
_Chunks = Iterator[list[pa.Array]]
_MAX_BLOCK_ROWS = 100_000
_MAX_BLOCK_CELLS = 1_000_000
_SEPARATORS = {"csv": ",", "tsv": "\t"}


def write_table(path: Path, columns: Columns, further_chunks: Iterable[Columns] = ()) -> int:
    """Write `columns`, then `further_chunks`, to `path`. Return the number of cells escaped as formulas.

    Only CSV and TSV need escapes: the other formats have typed cells.
    """
    table_format, names = get_table_format(path), [name for name, _ in columns]
    chunks = ([cells for _, cells in chunk] for chunk in chain([columns], further_chunks))
    with open_output(path) as output, _open_compressed(output, path, table_format) as file:
        if table_format.name in _SEPARATORS:
            return _write_delimited(file, names, chunks, _SEPARATORS[table_format.name])
        if table_format.name == "xlsx":
            from tune_titanic.io.xlsx_writer import write_xlsx

            write_xlsx(file, chain([names], _iterate_rows(chunks)))
        elif table_format.name in ("json", "jsonl"):
            _write_json(file, names, chunks, as_array=table_format.name == "json")
        else:
            _write_columnar(file, pa.schema([(name, cells.type) for name, cells in columns]), chunks, table_format.name)
    return 0


@contextmanager
def _open_compressed(file: IO[bytes], path: Path, table_format: TableFormat) -> Iterator[Any]:
    with ExitStack() as stack:
        match table_format.compression:
            case ".gz":
                yield stack.enter_context(gzip.GzipFile(path.stem, "wb", compresslevel=6, fileobj=file, mtime=0))
            case ".bz2":
                yield stack.enter_context(bz2.open(file, "wb"))
            case ".xz":
                yield stack.enter_context(lzma.open(file, "wb", preset=3))
            case ".zip":
                name = path.stem if Path(path.stem).suffix else f"{path.stem}.csv"
                member = zipfile.ZipInfo(name, time.localtime()[:6])
                member.compress_type = zipfile.ZIP_DEFLATED
                archive = stack.enter_context(zipfile.ZipFile(file, "w"))
                yield stack.enter_context(archive.open(member, "w", force_zip64=True))
            case _:
                yield file


def _split_into_blocks(chunks: _Chunks) -> _Chunks:
    for chunk in chunks:
        block_row_count = max(1, min(_MAX_BLOCK_ROWS, _MAX_BLOCK_CELLS // len(chunk)))
        for start in range(0, len(chunk[0]), block_row_count):
            yield [cells[start : start + block_row_count] for cells in chunk]


def _write_columnar(file: IO[bytes], schema: pa.Schema, chunks: _Chunks, format_name: str) -> None:
    import pyarrow.parquet

    open_writer = pyarrow.parquet.ParquetWriter if format_name == "parquet" else pa.ipc.new_file
    with open_writer(file, schema) as writer:
        for chunk in chunks:
            writer.write_table(pa.Table.from_arrays(chunk, schema=schema))


def _write_json(file: IO[bytes], names: list[str], chunks: _Chunks, *, as_array: bool) -> None:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"JSON needs distinct column names, but {format_names(duplicates)} repeats. Write a .csv file.")
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    records = (encode(dict(zip(names, row, strict=True))).encode() for row in _iterate_rows(chunks))
    if as_array:
        file.write(b"[\n" + next(records, b""))
        file.writelines(b",\n" + record for record in records)
        file.write(b"\n]\n")
    else:
        file.writelines(record + b"\n" for record in records)


def _iterate_rows(chunks: _Chunks) -> Iterator[tuple[Any, ...]]:
    for block in _split_into_blocks(chunks):
        yield from zip(*map(_convert_to_python, block), strict=True)


def _convert_to_python(column: pa.Array) -> list[Any]:
    """Convert `column` to Python values. Floats get the same digits as in CSV.

    NaN and infinity become None, because neither JSON nor a workbook can hold them.
    """
    if pa.types.is_floating(column.type):
        column = column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
        return pc.if_else(pc.is_finite(column), column, None).to_pylist()
    is_native = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
    return (column if is_native else column.cast(pa.string())).to_pylist()


def _write_delimited(file: IO[bytes], names: list[str], chunks: _Chunks, separator: str) -> int:
    """Write `names` and `chunks` to `file`. Return the number of cells escaped as formulas.

    Arrow's CSV writer would quote every label and id, and pandas' takes ten times as long.
    """
    escaped_count = 0
    for block in chain([[pa.array([name]) for name in names]], _split_into_blocks(chunks)):
        cells, counts = zip(*map(_format_cells, block), strict=True)
        escaped_count += sum(counts)
        lines = pc.binary_join_element_wise(*cells, separator)
        if len(cells) == 1:  # readers skip a blank line
            lines = pc.if_else(pc.equal(lines, ""), '""', lines)
        file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer())
        file.write(b"\n")
    return escaped_count


def _format_cells(column: pa.Array) -> tuple[pa.Array, int]:
    """Return the cells as quoted and escaped text, and the number that were escaped as formulas."""
    text = column.cast(pa.string()).fill_null("")
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return text, 0
    text, escaped_count = escape_formulas(text)
    # Some spreadsheets split a line at commas, semicolons and tabs alike.
    needs_quotes = pc.match_substring_regex(text, '[,;\t"\r\n]')
    if needs_quotes.true_count:
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(needs_quotes, quoted, text)
    return text, escaped_count
