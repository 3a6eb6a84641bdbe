"""Selection of a training table's target and input columns, according to the user's column options."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_titanic.exceptions import UserError, format_names
from tune_titanic.io.table import Table
from tune_titanic.preprocessing import titanic
from tune_titanic.preprocessing.ids import IdColumn, IdHashes, hash_table_ids
from tune_titanic.preprocessing.recipe import Recipe
from tune_titanic.schema.categories import Categories, convert_to_categories
from tune_titanic.schema.duplicates import find_join_key, group_duplicate_rows
from tune_titanic.schema.groups import group_by_value, merge_groups
from tune_titanic.schema.identifiers import ROW_NUMBER_REASON
from tune_titanic.schema.inference import ID_NAME, ID_REASON, InferredColumn, infer_column
from tune_titanic.schema.labels import Target, infer_target
from tune_titanic.schema.leaks import TARGET_COPY_REASON, is_copy_of_target, warn_of_leaks
from tune_titanic.schema.numbers import DecimalMark, Numbers, detect_table_decimal_mark
from tune_titanic.schema.options import ColumnOptions
from tune_titanic.schema.order import TimeOrder, build_explicit_order, detect_time_order
from tune_titanic.schema.repeating_ids import assign_id_roles, choose_grouping
from tune_titanic.schema.row_weights import drop_zero_weight_rows, extract_weighted_labels
from tune_titanic.schema.schema import ColumnValues, Schema
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Labels, Rows
from tune_titanic.utils.parallel import map_columns

DROPPED_ON_REQUEST = "dropped on request"
REPEATING_ID = "an id that repeats; known ids get an effect of their own if that validates better"
_DECIMAL_MARK_BY_SEPARATOR: dict[str | None, DecimalMark] = {",": ".", ";": ","}
_MIN_REPORTED_DUPLICATE_FRACTION = 0.01


@dataclass(frozen=True)
class ColumnSelection:
    source: str
    schema: Schema
    recipe: Recipe
    task: Task
    values: ColumnValues
    labels: Labels
    retained_mask: NDArray[np.bool_]
    """For each row of the user's table, whether it has a label and a nonzero weight."""
    ids: pa.Table | None
    repeating_ids: list[IdColumn]
    id_hashes: IdHashes
    duplicates: Rows
    groups: Rows
    order: TimeOrder | None
    suspected_order: TimeOrder | None
    """A detected time order. Set only if the user passed neither `order` nor `group`."""
    excluded_columns: dict[str, str]
    notes: list[str]


def select_columns(
    table: Table, test: Table | None, options: ColumnOptions, features: titanic.FeatureSet
) -> ColumnSelection:
    """Infer the schema, labels and groups of `table` under `options`.

    Rows without a label or with the weight 0 are removed from `table` in place. `test` is used to infer the target's
    name, and `features` applies to Titanic tables.
    """
    if not table.row_count:
        raise UserError(f"{table.source} has no rows under its header.")
    name, notes = _resolve_target_name(table, test, options), list(table.notes)
    excluded = _find_excluded_columns(table, name, options)
    decimal_mark = detect_table_decimal_mark(table) or _DECIMAL_MARK_BY_SEPARATOR.get(table.separator)
    label_names = [name, *map(table.require_column, filter(None, [options.row_weights]))]
    label_table = replace(table, columns={column: table.columns[column] for column in label_names}, notes=[])
    if options.row_weights is not None and (
        zero_weight_count := drop_zero_weight_rows(table, options.row_weights, decimal_mark)
    ):
        notes.append(f"Rows skipped for having the weight 0: {zero_weight_count:,}.")
    target, target_notes = infer_target(table, name, options, decimal_mark)
    row_count, labels = table.row_count, extract_weighted_labels(table, target, options.row_weights, decimal_mark)
    notes += target_notes
    if len(labels) < row_count:
        notes.append(f"Rows skipped for having no label: {row_count - len(labels):,}.")

    candidate_names = [column for column in table.columns if column != name and column not in excluded]
    non_id_names = [column for column in candidate_names if column not in map(table.require_column, options.id)]
    recipe = titanic.detect_recipe(table, target, non_id_names, options, features) or Recipe()
    inferred = _infer_columns(table, recipe, candidate_names, labels, options, decimal_mark)
    roles = assign_id_roles(table, inferred, options, decimal_mark)
    inferred |= {name: infer_column(name, table.columns[name], decimal_mark, [name], ()) for name in roles.series}
    recipe = recipe.model_copy(update={"hashed_columns": roles.hashed})
    excluded = (
        dict.fromkeys(roles.copied_to_predictions, ID_REASON)
        | dict.fromkeys(roles.with_effects, REPEATING_ID)
        | excluded
    )
    inferred = {name: column for name, column in inferred.items() if name not in excluded}
    excluded |= {name: reason for name, column in inferred.items() if (reason := recipe.get_exclusion_reason(column))}
    inputs = [column for name, column in inferred.items() if name not in excluded]
    if not inputs:
        reasons = "; ".join(f"{name!r} is {reason}" for name, reason in excluded.items()) or "it has only the target"
        raise UserError(f"{table.source} has no column to learn from: {reasons}.")
    notes += [note for column in inputs for note in column.notes]
    ids = [
        name for reason in (ID_REASON, REPEATING_ID, ROW_NUMBER_REASON) for name in excluded if excluded[name] == reason
    ]
    ids += [name for name, column in inferred.items() if column.is_possible_id]
    ids += [name for name in map(table.require_column, options.drop) if ID_NAME.search(name)]
    id_columns = list(dict.fromkeys(map(table.require_column, options.id))) or ids[:1]
    schema = Schema.from_table(table, target, [column.column for column in inputs], id_columns, decimal_mark)
    groups, duplicates, group_notes = _choose_groups(
        table, options, roles.grouping, inferred, target.create_task(), labels
    )
    notes += [
        f"The scores are for new rows with known values of {name!r}. For new values, pass `group={name!r}`."
        for name in roles.assumed_known
    ]
    notes += warn_of_leaks({column.column.name: _get_primary_values(column) for column in inputs}, labels.y)
    repeating_ids = [IdColumn.from_cells(name, table.columns[name]) for name in roles.with_effects]
    task = target.create_task(options.metric)
    may_be_ordered = recipe.may_be_ordered and options.order is None and options.group is None
    return ColumnSelection(
        source=Path(table.source).name,
        schema=schema,
        recipe=recipe,
        task=task,
        values={name: values for column in inputs for name, values in column.values.items()},
        labels=labels,
        retained_mask=_find_retained_rows(label_table, target, options.row_weights, decimal_mark, len(labels)),
        ids=schema.read_ids(table),
        repeating_ids=repeating_ids,
        id_hashes=hash_table_ids(repeating_ids, table),
        duplicates=duplicates,
        groups=groups,
        order=None if options.order is None else _parse_order(table, options.order, decimal_mark),
        suspected_order=_detect_order(inferred, task, labels, groups) if may_be_ordered else None,
        excluded_columns=excluded,
        notes=notes + group_notes,
    )


def _find_retained_rows(
    label_table: Table, target: Target, weight_column: str | None, decimal_mark: DecimalMark | None, retained_count: int
) -> NDArray[np.bool_]:
    """Return a mask of the rows that have a label and a nonzero weight. Filters `label_table` in place."""
    all_rows = np.arange(label_table.row_count)
    if retained_count == len(all_rows):
        return np.ones(retained_count, bool)
    index_column = " ".join(label_table.columns) + " index"  # Longer than every existing name, hence unique.
    label_table.columns[index_column] = pa.array(all_rows)
    if weight_column is not None:
        drop_zero_weight_rows(label_table, weight_column, decimal_mark)
    target.extract_labels(label_table, decimal_mark)
    return np.isin(all_rows, label_table.columns[index_column].to_numpy())


def _resolve_target_name(table: Table, test: Table | None, options: ColumnOptions) -> str:
    if options.target is not None:
        return table.require_column(options.target)
    auxiliary_names = {
        table.find_column(name) for name in (options.row_weights, options.group, options.order) if name is not None
    }
    train_only_names = [
        name
        for name in table.columns
        if test is not None and test.find_column(name) is None and name not in auxiliary_names
    ]
    name = train_only_names[0] if len(train_only_names) == 1 else table.find_column(titanic.TARGET_COLUMN)
    if name is None:
        raise UserError(
            f"Name the column to predict with `target`. {table.source} has: {format_names(table.columns, 30)}."
        )
    return name


def _find_excluded_columns(table: Table, target: str, options: ColumnOptions) -> dict[str, str]:
    """Return the columns that are excluded regardless of their values, each with its reason."""
    excluded = titanic.find_leaking_columns(table, target)
    for option, names, reason in (
        ("order", [options.order], None),
        ("drop", options.drop, DROPPED_ON_REQUEST),
        ("group", [options.group], "the group column"),
        ("row_weights", [options.row_weights], "the row weights"),
        ("id", options.id, None),
    ):
        for name in (table.require_column(name) for name in names if name is not None):
            if name == target:
                raise UserError(f"`{option}` names the target, {target!r}. Choose another column.")
            if reason:
                excluded[name] = reason
    return excluded


def _infer_columns(
    table: Table,
    recipe: Recipe,
    names: list[str],
    labels: Labels,
    options: ColumnOptions,
    decimal_mark: DecimalMark | None,
) -> dict[str, InferredColumn]:
    numeric = {*map(table.require_column, options.numeric), *recipe.numeric}
    categorical = {*map(table.require_column, options.categorical), *recipe.categorical, *table.categorical - numeric}
    text = set(map(table.require_column, options.text))
    recipe_names = {table.find_column(name): name for name in (*recipe.categorical, *recipe.numeric)}

    def infer_named_column(name: str) -> InferredColumn:
        inferred = infer_column(
            recipe_names.get(name, name), table.columns[name], decimal_mark, categorical, numeric, text
        )
        if options.order and name == table.require_column(options.order) and name not in categorical:
            inferred = _infer_order_column(table, name, decimal_mark)
        return (
            replace(inferred, exclusion_reason=TARGET_COPY_REASON)
            if is_copy_of_target(_get_primary_values(inferred), labels.y)
            else inferred
        )

    return dict(zip(names, map_columns(infer_named_column, names, table.row_count), strict=True))


def _get_primary_values(inferred: InferredColumn) -> Numbers | Categories:
    """Return the column's values; for a date column, the days since 1970."""
    return next(iter(inferred.values.values()))


def _choose_groups(
    table: Table,
    options: ColumnOptions,
    id_names: list[str],
    inferred: dict[str, InferredColumn],
    task: Task,
    labels: Labels,
) -> tuple[Rows, Rows, list[str]]:
    """Return the groups of rows that stay in one fold, the groups of duplicate rows, and notes that explain them."""
    groups, notes = np.arange(table.row_count, dtype=np.int32), []
    columns = {
        name: _get_primary_values(column) for name, column in sorted(inferred.items()) if not column.exclusion_reason
    }
    if options.group is not None:
        groups = group_by_value(table.columns[table.require_column(options.group)])
        if groups.max() == 0:
            raise UserError(
                f"The `group` column {options.group!r} has one value in every row, so no validation group remains."
            )
    elif id_names:
        groups_by_id = {name: group_by_value(table.columns[name]) for name in sorted(id_names)}
        names, groups = choose_grouping(groups_by_id, list(columns.values()), task.compute_strata(labels.y, 4))
        notes.append(
            f"Rows with the same {' or '.join(map(repr, names))} stay in one fold, so the scores are for new ones."
        )
    duplicates = group_duplicate_rows(
        [*columns.values(), *(convert_to_categories(table.columns[name]) for name in id_names)], labels.y
    )
    duplicate_count = table.row_count - 1 - duplicates.max()
    if duplicate_count >= max(10, _MIN_REPORTED_DUPLICATE_FRACTION * table.row_count):
        notes.append(f"{duplicate_count:,} rows are identical to an earlier one. Such repeated rows stay in one fold.")
    numbers = {name: values for name, values in columns.items() if isinstance(values, np.ndarray)}
    if not notes and not options.order and not options.group and (join_key := find_join_key(numbers, labels.y)):
        duplicates = merge_groups(duplicates, join_key[1])
        notes.append(
            f"Rows that repeat both the label and {format_names(join_key[0])}, as after a join, stay in one fold."
        )
    merged = merge_groups(groups, duplicates)
    is_chained = 2 * merged.max() < min(groups.max(), duplicates.max())
    return groups if is_chained else merged, duplicates, notes


def _infer_order_column(table: Table, name: str, decimal_mark: DecimalMark | None) -> InferredColumn:
    """Parse the column as dates, times or numbers, even if it looks like an id."""
    inferred = infer_column(name, table.columns[name], decimal_mark, (), ())
    if inferred.column.kind in ("date", "time"):
        return inferred
    return infer_column(name, table.columns[name], decimal_mark, (), [name])


def _parse_order(table: Table, name: str, decimal_mark: DecimalMark | None) -> TimeOrder:
    name = table.require_column(name)
    times = _get_primary_values(_infer_order_column(table, name, decimal_mark))
    assert isinstance(times, np.ndarray)
    if unparsed := [
        cell for cell in convert_to_categories(table.columns[name].filter(np.isnan(times))).categories if cell
    ]:
        raise UserError(f"The `order` column {name!r} must hold dates or numbers, not {format_names(unparsed)}.")
    return build_explicit_order(name, times)


def _detect_order(inferred: dict[str, InferredColumn], task: Task, labels: Labels, groups: Rows) -> TimeOrder | None:
    dates, numbers = (
        {
            name: values
            for name, column in inferred.items()
            if column.column.kind == kind and isinstance(values := _get_primary_values(column), np.ndarray)
        }
        for kind in ("date", "number")
    )
    return detect_time_order(dates, numbers, labels.y, task.compute_strata(labels.y, 4), groups)
