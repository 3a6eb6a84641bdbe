"""Descriptions of the encoded table's columns."""

from collections.abc import Collection
from typing import Literal, NamedTuple

InputFamily = Literal["pairs", "group_by", "arithmetic"]
"""The families of generated inputs."""


class EncodedColumn(NamedTuple):
    role: str
    category_count: int
    is_part: bool = False
    """Whether the column encodes a part of a compound cell."""


def list_inputs(columns: list[EncodedColumn], roles: Collection[str]) -> list[tuple[int, int]]:
    """Return `(column index, -1)` for each numeric column in `roles`, and `(column index, code)` per category.

    Categorical columns with the role `levels` are included regardless of `roles`.
    """
    return [
        (index, code)
        for index, column in enumerate(columns)
        if column.role in roles or column.role == "levels"
        for code in (range(column.category_count) if column.category_count else [-1])
    ]
