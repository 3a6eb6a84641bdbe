"""Reader for JSON and JSON Lines files."""

import json
import re
from typing import Any

import pandas as pd

from tune_titanic.exceptions import UserError
from tune_titanic.io.frames import from_pandas
from tune_titanic.io.limits import check_expansion
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.table import Table


def is_json(data: bytes) -> bool:
    return re.match(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', data) is not None


def is_json_lines(data: bytes) -> bool:
    return re.match(rb"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", data) is not None


def read_json(data: bytes, request: ReadRequest) -> Table:
    """Parse `data` as one object per row, in lines or in an array, or as one object of columns as pandas writes it."""
    is_lines = request.is_chunked or is_json_lines(data)
    try:
        document = [json.loads(line) for line in data.splitlines() if line.strip()] if is_lines else json.loads(data)
    except (ValueError, RecursionError) as error:
        line = f" in {error.doc[:120]!r}" if is_lines and isinstance(error, json.JSONDecodeError) else ""
        raise UserError(f"{request.source} is not valid JSON: {error}{line}.") from error
    records = _convert_object_to_records(document) if isinstance(document, dict) else document
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{request.source} is JSON, but not a table. Write one object for each row.")
    names = list(dict.fromkeys(name for record in records for name in record))
    request.check_size(len(records), len(names))
    check_expansion(request.source, 8 * len(records) * len(names), max(request.max_bytes, 8 * len(data)))
    return from_pandas(pd.DataFrame(records, columns=names, dtype=object), request.source)


def _convert_object_to_records(document: dict[str, Any]) -> list[Any]:
    values = list(document.values())
    arrays = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(arrays) == 1:
        return arrays[0]
    if values and all(isinstance(value, dict) for value in values):
        return [{name: cells.get(row) for name, cells in document.items()} for row in values[0]]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]
