"""Mapping a function over threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MIN_ROWS_FOR_THREADS = 20_000


def map_columns(function: Callable[[_Item], _Result], columns: Iterable[_Item], row_count: int) -> list[_Result]:
    """Map `function` over `columns`, in threads if `row_count` is large. Arrow and NumPy release the GIL."""
    return list(map(function, columns)) if row_count < _MIN_ROWS_FOR_THREADS else map_in_threads(function, columns)


def map_in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(min(pa.cpu_count(), 8)) as pool:
        return list(pool.map(function, items))
