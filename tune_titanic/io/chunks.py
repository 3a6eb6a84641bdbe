"""Chunked reading of files for prediction, with memory use that is independent of the file size."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from tune_titanic.exceptions import UserError
from tune_titanic.io import files, limits
from tune_titanic.io.arff import is_arff
from tune_titanic.io.columnar import iter_feather_chunks, iter_parquet_chunks
from tune_titanic.io.columns import normalize_columns
from tune_titanic.io.delimited import Dialect, find_open_quote
from tune_titanic.io.grid import Grid, extract_data_rows
from tune_titanic.io.non_data_rows import compute_nonempty_row_mask
from tune_titanic.io.records import is_json, is_json_lines, read_json
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.table import Table
from tune_titanic.io.text import convert_to_utf8, record_encoding

TextBlocks = Iterator[tuple[bytes, str | None]]
"""Blocks of UTF-8 text, each paired with the file's original encoding."""
_CONTEXT_ROW_COUNT = 1000
"""The number of rows on each side that determine whether a row is a title, a total or a footer."""


def read_chunks(path: Path, request: ReadRequest) -> Iterator[Table]:
    """Yield at least one table from `path`. A small text file, or a format that cannot be streamed, is one chunk."""
    chunked_request = replace(request, is_chunked=True)
    with files.open_decompressed(path) as (suffix, file, is_compressed):
        if suffix in (*files.PARQUET_SUFFIXES, *files.FEATHER_SUFFIXES) and not is_compressed:
            iter_chunks = iter_parquet_chunks if suffix in files.PARQUET_SUFFIXES else iter_feather_chunks
            yield from iter_chunks(file, chunked_request)
            return
        raw_blocks = iter(lambda: file.read(limits.CHUNK_BYTES) + file.readline(limits.CHUNK_BYTES), b"")
        if suffix not in files.READERS and len(head := next(raw_blocks, b"")) > limits.CHUNK_BYTES:
            blocks = convert_to_utf8(chain([head], raw_blocks), request)
            text, _ = first_block = next(blocks)
            if is_json_lines(text):
                yield from _iter_json_chunks(chain([first_block], blocks), chunked_request)
                return
            if not (suffix in files.JSON_SUFFIXES or is_json(text) or is_arff(text)):
                yield from _iter_delimited_chunks(Dialect(text, request), chain([first_block], blocks), chunked_request)
                return
    yield files.read_file(path, request)


def _iter_json_chunks(blocks: TextBlocks, request: ReadRequest) -> Iterator[Table]:
    """Yield a table for each of the `blocks`. A key that only earlier chunks have becomes a column of nulls."""
    names: set[str] = set()
    for data, encoding in _align_blocks_to_rows(blocks, None, request):
        table = read_json(data, request)
        table.columns |= dict.fromkeys(names - set(table.columns), pa.nulls(table.row_count, pa.string()))
        names = set(table.columns)
        yield record_encoding(table, encoding, request)


def _iter_delimited_chunks(dialect: Dialect, blocks: TextBlocks, request: ReadRequest) -> Iterator[Table]:
    """Yield a table for each of the `blocks`, and one for the remaining rows.

    The last `_CONTEXT_ROW_COUNT` rows of a block are deferred to the next chunk. As many rows before them are carried
    over as context for the detection of non-data rows.
    """
    carried_columns, first_row, byte_offset = (
        [pa.array([], pa.string())] * dialect.column_count,
        0,
        dialect.header_byte_count,
    )
    last_block = b""

    def track_last_block() -> TextBlocks:
        nonlocal last_block
        for block in blocks:
            last_block = block[0]
            yield block

    for data, encoding in _align_blocks_to_rows(track_last_block(), dialect.cell_boundary_bytes, request):
        grid, byte_offset = dialect.parse_grid(data, byte_offset), 0
        grid.columns = [
            pa.chunked_array([old, *new.chunks]) for old, new in zip(carried_columns, grid.columns, strict=True)
        ]
        normalize_columns(grid.columns)
        last_nonempty_row = np.flatnonzero(compute_nonempty_row_mask(grid.columns)).max(initial=0)
        stop = max(first_row, last_nonempty_row - _CONTEXT_ROW_COUNT)
        rows, context_start = range(first_row, stop), max(0, stop - _CONTEXT_ROW_COUNT)
        carried_columns, first_row = [column[context_start:] for column in grid.columns], stop - context_start
        yield record_encoding(extract_data_rows(grid, rows, request), encoding, request)
    last_grid = Grid(
        Table({}, 0, request.source, dialect.separator), dialect.header, list(dialect.names), carried_columns
    )
    last_grid.unterminated_field_count = dialect.count_unterminated_fields(last_block)
    yield extract_data_rows(last_grid, range(first_row, len(carried_columns[0])), request)


def _align_blocks_to_rows(blocks: TextBlocks, cell_boundary_bytes: bytes | None, request: ReadRequest) -> TextBlocks:
    """Yield the text of `blocks`, split at row boundaries.

    `cell_boundary_bytes` is None for JSON, which has no line breaks inside quotes.
    """
    remainder, encoding = b"", None
    for block, encoding in blocks:
        data = remainder + block
        end, start = _find_last_line_break(data, cell_boundary_bytes)
        if len(remainder := data[start:]) > limits.ALWAYS_ALLOWED_BYTES:
            raise UserError(
                f"{request.source} has a row of more than {limits.ALWAYS_ALLOWED_BYTES:,} bytes, "
                f"or a quote that is never closed: {remainder[:120]!r}."
            )
        if end:
            yield data[:end], encoding
    if remainder.strip():
        yield remainder, encoding


def _find_last_line_break(data: bytes, cell_boundary_bytes: bytes | None) -> tuple[int, int]:
    """Return the start and end offsets of the last line break outside quotes in `data`, or `(0, 0)`.

    Of consecutive line breaks the first is returned, so that blank lines belong to the next block.
    """
    newline, end = b"\n" if b"\n" in data else b"\r", len(data)
    while (end := data.rfind(newline, 0, end)) > 0:
        while end and data[end - 1] in b"\r\n":
            end -= 1
        if not cell_boundary_bytes or (quote_offset := find_open_quote(data, end, cell_boundary_bytes)) is None:
            return (end, end + 1 + data.startswith(b"\r\n", end)) if end else (0, 0)
        end = quote_offset
    return 0, 0
