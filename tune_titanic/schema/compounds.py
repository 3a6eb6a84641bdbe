"""Compound cells, which join several fields, such as `A/17/north` or `EU-2041-b`."""

from collections import Counter
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.schema.categories import MISSING, Categories, convert_to_categories
from tune_titanic.schema.numbers import Numbers

PartKind = Literal["number", "category", "unused"]
_PART_SEPARATORS = r"/_|:;\-"
_NUMBER = r"^\d{1,15}$"
_MIN_CATEGORIES = 48
"""Up to this many categories are one-hot encoded without splitting."""
_PART_COUNT_RANGE = (2, 6)
_MIN_MATCHING_FRACTION = 0.9
_SAMPLE_SIZE = 2000


def find_parts(column: Categories) -> list[PartKind]:
    """Return the kind of each part of the cells of `column`, or an empty list if they are not compound.

    Nearly all categories must have the same number of parts, and some part must be a word with few distinct values.
    This excludes serial numbers and telephone numbers.
    """
    if len(column.categories) <= _MIN_CATEGORIES:
        return []
    categories = pa.array(
        [
            category
            for category in column.categories[:: len(column.categories) // _SAMPLE_SIZE + 1]
            if category != MISSING
        ]
    )
    separator_counts = pc.count_substring_regex(categories, f"[{_PART_SEPARATORS}]").to_pylist()
    ((separator_count, matching_count),) = Counter(separator_counts).most_common(1)
    if (
        matching_count < _MIN_MATCHING_FRACTION * len(categories)
        or not _PART_COUNT_RANGE[0] <= separator_count + 1 <= _PART_COUNT_RANGE[1]
    ):
        return []
    parts = [_classify_part(cells.drop_null()) for cells in _split_parts(categories, separator_count + 1)]
    return parts if "category" in parts else []


def _classify_part(cells: pa.Array) -> PartKind:
    distinct_count = len(cells.unique())
    if distinct_count > 1 and pc.match_substring_regex(cells, _NUMBER).true_count >= _MIN_MATCHING_FRACTION * len(
        cells
    ):
        return "number"
    return "category" if 1 < distinct_count <= len(cells) / 2 else "unused"


def _split_parts(categories: pa.Array, part_count: int) -> list[pa.Array]:
    """Split `categories` into `part_count` arrays. A cell with another number of parts is null in all."""
    pattern = f"[{_PART_SEPARATORS}]".join(f"(?P<part{index}>[^{_PART_SEPARATORS}]*)" for index in range(part_count))
    return [pc.utf8_trim_whitespace(cells) for cells in pc.extract_regex(categories, f"^{pattern}$").flatten()]


def extract_part_values(name: str, column: Categories, parts: list[PartKind]) -> dict[str, Any]:
    values: dict[str, Numbers | Categories] = {}
    part_cells = _split_parts(pa.array(column.categories, pa.string()), len(parts)) if parts else []
    for number, (part, cells) in enumerate(zip(parts, part_cells, strict=True), 1):
        if part == "number":
            digits = pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None)
            values[format_part_name(name, number)] = np.asarray(digits.cast(pa.float64()).to_numpy(False))[column.codes]
        elif part == "category":
            part_categories = convert_to_categories(cells, keep_na=True)
            values[format_part_name(name, number)] = Categories(
                part_categories.categories, part_categories.codes[column.codes]
            )
    return values


def format_part_name(name: str, number: int) -> str:
    return f"{name}:part{number}"
