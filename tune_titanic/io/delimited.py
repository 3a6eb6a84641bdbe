"""Reader for delimited text files such as CSV and TSV."""

import csv
import io
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tune_titanic.exceptions import UserError
from tune_titanic.io.csv_parser import create_csv_reader
from tune_titanic.io.grid import Grid, report_skipped_rows
from tune_titanic.io.header import HEAD_ROWS, Header, find_header
from tune_titanic.io.normalization import WHITESPACE
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.sample import COMMENT_PATTERN, Row, is_number_or_date
from tune_titanic.io.separator import choose_separator, split_rows
from tune_titanic.io.structure import has_free_text
from tune_titanic.io.table import Table

_HEAD_BYTES = 2_000_000
_QUOTES = re.compile(rb'"+')


def decode_head_lines(data: bytes) -> list[str]:
    return [line.decode(errors="ignore") for line in data[:_HEAD_BYTES].splitlines(keepends=True)[:HEAD_ROWS]]


class Dialect:
    """The separator, header and padding of a delimited file, inferred from its first lines."""

    def __init__(self, data: bytes, request: ReadRequest) -> None:
        lines, self._source = decode_head_lines(data), request.source
        self.separator = separator = choose_separator(lines, request)
        rows, line_ends = split_rows(lines, separator)
        self.header = header = find_header(rows, request)
        self.names, self.column_count = _infer_names_and_column_count(header, rows[header.end :])
        self.header_line_count = line_ends[header.end - 1] if header.end else 0
        self.header_byte_count = len("".join(lines[: self.header_line_count]).encode())
        self.is_padded = separator == " " or any(f'{separator} "' in line for line in lines)
        self.cell_boundary_bytes = (separator + "\r\n" + " \t" * self.is_padded).encode()
        """The bytes that may precede an opening quote."""

    def parse_grid(self, data: bytes, start: int) -> Grid:
        """Parse the complete rows in `data`, from the byte offset `start`."""
        table, body = Table({}, 0, self._source, self.separator), memoryview(data)[start:]
        if self.column_count == 1:
            table.error_hint = " The file was read as one column; pass `separator` to split it."
        if self.is_padded:
            body = _remove_padding(body, self.separator)
        columns = read_cells(body, self.column_count, self.separator, table, has_quotes=b'"' in data)
        last_cell = columns[-1][-1].as_py() if len(columns[-1]) else ""
        if "\n" in last_cell.strip() and find_open_quote(data, len(data), self.cell_boundary_bytes) is not None:
            raise _make_unclosed_quote_error(table, last_cell)
        return Grid(table, self.header, list(self.names), columns)

    def count_unterminated_fields(self, data: bytes) -> int:
        """Return the number of fields after the last line terminator of `data`, or 0 if they may be a comment's."""
        start = data.rfind(b"\n") + 1
        line = data[max(start, data.rfind(b"\r", start) + 1) :].decode(errors="ignore")
        if not line.strip(WHITESPACE):
            return 0
        fields = split_rows([line], self.separator)[0][0]
        if len(fields) == self.column_count:
            return self.column_count
        if re.match(COMMENT_PATTERN, line):
            return 0
        continues_quoted_cell = (
            find_open_quote(data, len(data) - len(line.encode()), self.cell_boundary_bytes) is not None
        )
        return self.column_count if continues_quoted_cell else len(fields)


def read_delimited(data: bytes, request: ReadRequest) -> Grid:
    dialect = Dialect(data, request)
    request.check_size(data.count(b"\n") - dialect.header_line_count, dialect.column_count)
    grid = dialect.parse_grid(data, dialect.header_byte_count)
    grid.unterminated_field_count = dialect.count_unterminated_fields(data)
    return grid


def find_open_quote(data: bytes, end: int, cell_boundary_bytes: bytes) -> int | None:
    """Return the offset of the quote that is still open at offset `end` of `data`, or None.

    Pairs of quotes do not change the state. A quote after a byte that is not in `cell_boundary_bytes` closes a cell or
    is an inch sign, so no quote is open after it. Each later quote opens or closes a cell.
    """
    toggle_offsets = []
    for run in _QUOTES.finditer(data[:end][::-1] if b'"' in data else b""):
        if len(run[0]) % 2:
            if (offset := end - run.end()) and data[offset - 1] not in cell_boundary_bytes:
                break
            toggle_offsets.append(offset)
    return toggle_offsets[0] if len(toggle_offsets) % 2 else None


def _infer_names_and_column_count(header: Header, body: list[Row]) -> tuple[Row, int]:
    """Return the column names and their count. `header` and `body` may differ by an unnamed first or last column."""
    names, body = list(header.names), [row for row in body if any(row) and not re.match(COMMENT_PATTERN, row[0])]
    if not names:
        return [], max(map(len, body), default=1)
    column_count = max(Counter(map(len, body)).most_common(1), default=(0, 0))[0]
    if column_count == len(names) + 1:
        names = ["", *names] if any(row[-1] for row in body if len(row) == column_count) else [*names, ""]
    elif column_count and not any(names[column_count:]) and not any(any(row[column_count:]) for row in body):
        names = names[:column_count]
    return names, len(names)


def _remove_padding(body: memoryview, separator: str) -> memoryview:
    """Rewrite `body` without spaces after `separator`.

    Arrow recognizes a quote only directly after the separator, and parses an empty cell between two spaces.
    """
    output = io.StringIO()
    lines = io.StringIO(str(body, "utf-8"), newline="")
    stripped_lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines) if separator == " " else lines
    csv.writer(output, delimiter=separator).writerows(create_csv_reader(stripped_lines, separator))
    return memoryview(output.getvalue().encode())


def read_cells(
    body: bytes | memoryview, column_count: int, separator: str, table: Table, has_quotes: bool
) -> list[pa.Array]:
    """Parse `body` into `column_count` string columns.

    Short rows are padded with empty cells. A blank line is a row only if `column_count` is 1.
    """
    names = [str(index) for index in range(column_count)]
    ragged_rows: list[pyarrow.csv.InvalidRow] = []

    def parse_csv(text: bytes | memoryview, use_threads: bool) -> pa.Table:
        def skip_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged_rows.append(row)
            return "skip"

        return pyarrow.csv.read_csv(
            pa.BufferReader(text or b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 23, use_threads=use_threads),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=has_quotes,
                ignore_empty_lines=column_count > 1 or not text,
                invalid_row_handler=skip_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    if column_count == 1:
        body = bytes(body).rstrip(b"\r\n")
    cells = parse_csv(body, use_threads=True)
    if not any(row.text.strip(f'{separator} \t"\x1a') for row in ragged_rows):
        return list(cells.columns)

    del cells
    ragged_rows.clear()
    cells = parse_csv(body, use_threads=False)  # Arrow reports row numbers only when single-threaded
    comments = _find_comment_lines(ragged_rows, cells.column(0), separator)
    report_skipped_rows(table, "as comments", list(comments.values()))
    repaired_rows = _repair_ragged_rows(
        [row for row in ragged_rows if row.number not in comments], column_count, separator, table
    )
    row_numbers = np.arange(1, len(cells) + len(ragged_rows) + 1)
    regular_row_numbers = np.setdiff1d(row_numbers, [row.number for row in ragged_rows], assume_unique=True)
    order = np.argsort(np.concatenate([regular_row_numbers, list(repaired_rows)]))
    return list(
        pa.concat_tables([cells, parse_csv("\n".join(repaired_rows.values()).encode(), True)]).take(order).columns
    )


def _find_comment_lines(
    ragged_rows: list[pyarrow.csv.InvalidRow], first_column: pa.ChunkedArray, separator: str
) -> dict[int, str]:
    """Return, by row number, the rows that start with `#` or `//` and cannot be data because of their field count.

    Args:
        first_column: The first cells of the rows that have the table's field count.
    """
    rows = [row for row in ragged_rows if row.text.strip(f'{separator} \t"\x1a')]
    prefixed_rows = [
        row for row in rows if re.match(COMMENT_PATTERN, row.text.partition(separator)[0]) and "\n" not in row.text
    ]
    if not prefixed_rows:
        return {}
    row_numbers = {row.number for row in prefixed_rows}
    allows_short_rows = (
        not len(first_column)
        or any(row.actual_columns < row.expected_columns and row.number not in row_numbers for row in rows)
        or has_free_text(first_column[:1000].to_pylist())
        or pc.any(pc.match_substring_regex(first_column, COMMENT_PATTERN)).as_py()
    )

    def is_comment_line(row: pyarrow.csv.InvalidRow) -> bool:
        if (extra_count := row.actual_columns - row.expected_columns) > 0:
            return not row.text.endswith(separator * extra_count)
        return not (allows_short_rows or any(map(is_number_or_date, row.text.split(separator))))

    return {row.number: row.text for row in prefixed_rows if is_comment_line(row)}


def _repair_ragged_rows(
    ragged_rows: list[pyarrow.csv.InvalidRow], column_count: int, separator: str, table: Table
) -> dict[int, str]:
    """Return `ragged_rows` by row number, padded or stripped of empty trailing cells to `column_count`."""
    repaired_rows, short_row_count = {}, 0
    for row in ragged_rows:
        extra_count = row.actual_columns - column_count
        if not row.text.strip(f'{separator} \t"\x1a'):
            continue
        if row.text.count('"') % 2 and "\n" in row.text.strip():
            raise _make_unclosed_quote_error(table, row.text)
        if extra_count < 0:
            repaired_rows[row.number] = row.text + separator * -extra_count
            short_row_count += row.actual_columns > 1
        elif row.text.endswith(separator * extra_count):
            repaired_rows[row.number] = row.text[:-extra_count]
        else:
            raise UserError(
                f"{table.source} has {column_count} columns, but this row has {row.actual_columns}: "
                f"{row.text[:120]!r}. Correct or remove it; a cell that contains {separator!r} must be quoted. "
                "If that is not the separator, pass `separator`."
            )
    if short_row_count:
        table.add_note(
            f"rows with fewer than {column_count} cells are padded with missing values ({short_row_count:,})."
        )
    return repaired_rows


def _make_unclosed_quote_error(table: Table, text: str) -> UserError:
    return UserError(f"{table.source} has a quote that is never closed, at {text[:120]!r}. Close or remove it.")
