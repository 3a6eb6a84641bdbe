"""The standard library's CSV parser without its limit of 131,072 characters per field.

`csv.field_size_limit` is state of the `_csv` module, so this uses a private instance of that module.
"""

import importlib.util
from collections.abc import Iterable
from typing import Any

_spec = importlib.util.find_spec("_csv")
assert _spec is not None
assert _spec.loader is not None
_csv = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_csv)
_csv.field_size_limit(2**31 - 1)

CsvError: type[Exception] = _csv.Error


def create_csv_reader(lines: Iterable[str], separator: str) -> Any:
    """Return a `csv.reader` that skips spaces after `separator`."""
    return _csv.reader(lines, delimiter=separator, skipinitialspace=True)
