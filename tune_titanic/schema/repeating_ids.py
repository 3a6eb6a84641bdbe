"""Columns that identify an entity with several rows, such as a customer, a patient or a store."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_titanic.io.table import Table
from tune_titanic.schema.categories import Categories
from tune_titanic.schema.groups import factorize_keys, measure_agreement, merge_groups
from tune_titanic.schema.inference import ID_NAME, InferredColumn, infer_column
from tune_titanic.schema.numbers import DecimalMark, Numbers
from tune_titanic.schema.options import ColumnOptions
from tune_titanic.utils.arrays import Rows

_MIN_GROUP_COUNT = 10
"""Fewer groups cannot fill the folds."""
_PERSON_NAME = re.compile(
    r"(?i)(customer|cust|client|patient|user|member|subject|subj|person|participant|respondent|student|employee"
    r"|speaker|household|account|e.?mail)[\s_.#-]*(id|no\.?|nr\.?|num|number|code|name|address)?"
)
_MIN_PERSON_COUNT, _MIN_ENTITY_COUNT, _MAX_MEAN_GROUP_SIZE = 15, 30, 50
_MAX_COMPARED_COLUMNS, _MAX_COMPARED_ROWS = 30, 50_000


@dataclass
class IdRoles:
    """The names of id columns, by role."""

    copied_to_predictions: list[str] = field(default_factory=list)
    """Given as `id`: copied into prediction files, and not an input."""
    with_effects: list[str] = field(default_factory=list)
    """Not inputs, but their known values may get a per-id effect."""
    grouping: list[str] = field(default_factory=list)
    """Candidates for keeping rows in one fold."""
    series: list[str] = field(default_factory=list)
    """With `order`, an id identifies a time series that recurs in new rows, so it is a categorical input."""
    hashed: list[str] = field(default_factory=list)
    """The series ids that a model may store only as hashes."""
    assumed_known: list[str] = field(default_factory=list)
    """Inputs with few large groups, for which validation does not cover new values."""


def assign_id_roles(
    table: Table, inferred: dict[str, InferredColumn], options: ColumnOptions, decimal_mark: DecimalMark | None
) -> IdRoles:
    """Assign a role to each id column of `table`.

    `inferred` has the columns that may be inputs. A dropped id still keeps its rows in one fold.
    """
    explicitly_typed = (*options.categorical, *options.numeric, *options.text, *filter(None, [options.order]))
    explicit_ids, roles = set(map(table.require_column, options.id)), IdRoles()
    dropped = set(map(table.require_column, options.drop))
    for name in (name for name in table.columns if name in inferred or name in dropped):
        is_id = name in explicit_ids or ID_NAME.search(name) or _PERSON_NAME.fullmatch(name)
        if not is_id or name in map(table.require_column, explicitly_typed):
            continue
        cells = table.columns[name]
        value_count = _count_repeating_values(
            cells, inferred.get(name) or infer_column(name, cells, decimal_mark, (), ())
        )
        has_new_values = _can_have_new_values(name, value_count, table.row_count)
        if value_count < 2:
            roles.copied_to_predictions += [name] if name in explicit_ids else []
        elif options.order:
            roles.series += [] if name in dropped else [name]
            roles.hashed += [name] if has_new_values and name not in dropped else []
        elif has_new_values or name in explicit_ids:
            roles.with_effects += [] if name in dropped else [name]
            roles.grouping += [name] if value_count >= _MIN_GROUP_COUNT else []
        elif value_count >= _MIN_GROUP_COUNT and not (
            options.group or name in dropped or inferred[name].exclusion_reason
        ):
            roles.assumed_known.append(name)
    return roles


def _count_repeating_values(cells: pa.Array, inferred: InferredColumn) -> int:
    """Return the number of distinct values, or 0 unless `cells` are codes of which some repeat."""
    column, values = inferred.column, next(iter(inferred.values.values()))
    if column.kind not in ("number", "category") or (isinstance(values, np.ndarray) and np.nansum(values % 1)):
        return 0
    if (
        column.name.casefold() == "subject"
        and isinstance(values, Categories)
        and " " in "".join(values.categories[:20])
    ):
        return 0  # Subject lines, or fields of study.
    value_count = len(cells.drop_null().unique())
    return value_count if value_count < len(cells) - cells.null_count else 0


def _can_have_new_values(name: str, value_count: int, row_count: int) -> bool:
    """Return whether new rows often have new values of this id: people, and anything with few rows for each value."""
    if _PERSON_NAME.fullmatch(name):
        return value_count >= _MIN_PERSON_COUNT
    return value_count >= _MIN_ENTITY_COUNT and row_count <= value_count * min(value_count / 2, _MAX_MEAN_GROUP_SIZE)


def choose_grouping(
    groups_by_id: dict[str, Rows], columns: Sequence[Numbers | Categories], strata: NDArray[np.integer]
) -> tuple[list[str], Rows]:
    """Return the ids in `groups_by_id` whose rows stay in one fold, and the resulting groups.

    Crossed ids link all rows into one group, so they cannot all be kept together. An id has priority if a model could
    identify its values from other `columns`, and if its values predict `strata`.
    """
    row_count = len(strata)

    def estimate_leakage(name: str) -> float:
        rows = np.argsort(groups_by_id[name], kind="stable")[:_MAX_COMPARED_ROWS]
        groups = groups_by_id[name][rows]
        codes = (
            column.codes[rows] if isinstance(column, Categories) else factorize_keys(column[rows])
            for column in columns[:_MAX_COMPARED_COLUMNS]
        )
        identifiability = sum(max(measure_agreement(groups, values), 0) * np.log(values.max() + 1) for values in codes)
        return measure_agreement(groups, strata[rows]) * (1 + identifiability)

    names, groups = list[str](), np.arange(row_count, dtype=np.int32)
    for name in sorted(groups_by_id, key=estimate_leakage, reverse=True) if len(groups_by_id) > 1 else groups_by_id:
        merged = merge_groups(groups, groups_by_id[name])
        if not names or np.bincount(merged).max() <= max(row_count / _MIN_GROUP_COUNT, np.bincount(groups).max()):
            names, groups = [*names, name], merged
    return names, groups
