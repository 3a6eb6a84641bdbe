"""Limits on the size of a table and on the expanded size of a file."""

from tune_titanic.exceptions import UserError

MAX_ROWS = 5_000_000
MAX_COLUMNS = 2_048
MAX_CELLS = 150_000_000
MAX_FILE_BYTES = 2_000_000_000
MAX_CLASSES = 100
MIN_ROWS = 10
MAX_EXPANSION = 250
ALWAYS_ALLOWED_BYTES = 250_000_000
CHUNK_BYTES = 1 << 24
"""The approximate chunk size in which files are read for prediction."""


def check_size(source: str, row_count: int, column_count: int, *, is_training: bool) -> None:
    """Raise `UserError` if a table held in memory is too large. `MAX_ROWS` applies only if `is_training`."""
    for count, limit, unit in (
        (column_count, MAX_COLUMNS, "columns"),
        (row_count * is_training, MAX_ROWS, "rows"),
        (row_count * column_count, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise UserError(f"{source} has {count:,} {unit}; the limit is {limit:,}. Use a subset.")


def compute_max_expanded_bytes(file_bytes: int) -> int:
    """Return the maximum expanded size of a compressed file of `file_bytes` bytes."""
    return min(max(MAX_EXPANSION * file_bytes, ALWAYS_ALLOWED_BYTES), MAX_FILE_BYTES)


def check_expansion(source: str, byte_count: int, limit: int) -> None:
    if byte_count > limit:
        raise UserError(
            f"{source} expands to more than {limit:,} bytes, the limit for a file of its size. "
            "Use a subset, remove its long texts, or save it as an uncompressed CSV file."
        )
