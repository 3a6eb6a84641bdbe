"""Conversion of the user's `cv`, a scikit-learn splitter or index pairs, to a split plan."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tune_titanic.exceptions import UserError
from tune_titanic.model_selection.splits import Split, SplitPlan
from tune_titanic.schema.options import MAX_FOLDS
from tune_titanic.schema.order import TimeOrder
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Rows

_STRATUM_COUNT_RANGE = (2, 20)
_FIXED_INDEX_SPLITTERS = ("PredefinedSplit", "_CVIterableWrapper")
"""These ignore `X` and return indices into the user's table."""


class CrossValidator(Protocol):
    """The part of scikit-learn's splitter interface that a search calls."""

    def split(self, x: Any, y: Any, groups: Any, /) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


CustomSplits: TypeAlias = CrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]


class CustomPlan(NamedTuple):
    plan: SplitPlan
    description: str
    order: TimeOrder | None
    """The time order of the rows, if the splits are forward windows."""
    notes: list[str]


@dataclass(frozen=True)
class CustomSplitter:
    """Builds a plan from `cv`. `y`, `groups` and `order` cover the rows that have a label and a nonzero weight."""

    task: Task
    y: NDArray[Any]
    groups: Rows
    order: TimeOrder | None
    retained_mask: NDArray[np.bool_]
    """For each row of the user's table, whether it has a label and a nonzero weight."""

    def create_plan(self, cv: CustomSplits) -> CustomPlan:
        """Return folds, or forward windows and a final split if no split of `cv` trains on later rows."""
        requested_splits = self._generate_splits(cv)
        splits = _remove_repeated_validation_rows(requested_splits, len(self.y))
        notes = self._describe_problems(cv, requested_splits, splits)
        row_count = sum(len(split.validation) for split in splits)
        description = f"{row_count:,} rows, in {len(splits)} "
        plural = "s" if len(splits) > 1 else ""
        order = self.order or TimeOrder.from_times("row index", np.arange(len(self.y)))
        steps = order.time_steps
        if any(steps[split.training].max() > steps[split.validation].min() for split in requested_splits):
            if self.order:
                notes.append(
                    f"`cv` trains on rows that are later by {order.name} than its validation rows, "
                    "so the scores may be optimistic for future rows."
                )
            return CustomPlan(SplitPlan(splits, self.groups), f"{description}custom split{plural}", None, notes)
        if any(steps[split.training].max() == steps[split.validation].min() for split in splits):
            notes.append(f"`cv` trains and validates on rows with the same {order.name}, so scores may be optimistic.")
        all_rows = np.arange(len(self.y), dtype=np.int32)
        windows = [split._replace(purpose="window") for split in splits]
        plan = SplitPlan([*windows, Split(all_rows, all_rows[:0], "final")], order.assign_blocks())
        return CustomPlan(plan, f"{description}custom forward window{plural} by {order.name}", order, notes)

    def _generate_splits(self, cv: Any) -> list[Split]:
        """Return the validated splits of `cv`, as indices into the retained rows."""
        is_splitter = hasattr(cv, "split")
        if isinstance(cv, str | bytes | type) or not (is_splitter or isinstance(cv, Iterable)):
            raise UserError(
                "`cv` must be a scikit-learn splitter, such as KFold(5), or an iterable of "
                f"(train, validation) index pairs, got {cv!r}."
            )
        if is_splitter and not any(base.__name__ in _FIXED_INDEX_SPLITTERS for base in type(cv).__mro__):
            rows = np.argsort(self.order.time_steps, kind="stable") if self.order else np.arange(len(self.y))
            pairs = self._call_splitter(cv, rows)
        else:
            if len(getattr(cv, "test_fold", self.retained_mask)) != len(self.retained_mask):
                raise UserError(
                    f"`cv` has a test_fold of {len(cv.test_fold):,} rows, "
                    f"but the table has {len(self.retained_mask):,}."
                )
            rows = np.where(self.retained_mask, self.retained_mask.cumsum() - 1, -1)
            pairs = iter(cv.split() if is_splitter else cv)
        splits = [_parse_split(pair, index, rows) for index, pair in enumerate(islice(pairs, MAX_FOLDS + 1))]
        if not splits:
            raise UserError("`cv` yields no splits. If it is a generator, it may be exhausted: pass a list.")
        if len(splits) > MAX_FOLDS:
            raise UserError(f"`cv` yields more than {MAX_FOLDS} splits. Use at most {MAX_FOLDS}.")
        return splits

    def _call_splitter(self, splitter: Any, rows: NDArray[np.integer]) -> Iterator[Any]:
        """Yield the index pairs of `splitter` for the retained rows, passed in the order of `rows`."""
        name = type(splitter).__name__
        if not _is_from_sklearn(splitter) and not self.retained_mask.all():
            raise UserError(
                f"{np.sum(~self.retained_mask):,} rows have no label or the weight 0, so the indices of `cv` ({name}) "
                "would be ambiguous. Remove those rows, or pass a list of (train, validation) index pairs."
            )
        y = self.y
        if any("Stratified" in base.__name__ for base in type(splitter).__mro__):
            y = self.task.compute_strata(y, int(np.clip(len(y) // MAX_FOLDS, *_STRATUM_COUNT_RANGE)))
        groups = self.groups[rows] if _is_group_splitter(splitter) or not _is_from_sklearn(splitter) else None
        try:
            yield from splitter.split(np.zeros((len(rows), 1)), y[rows], groups)
        except (ValueError, TypeError) as error:
            raise UserError(f"`cv` ({name}) cannot split the {len(rows):,} rows: {error}") from error

    def _describe_problems(self, cv: CustomSplits, requested_splits: list[Split], splits: list[Split]) -> list[str]:
        """Return notes on repeated validation rows, and on groups that are divided or absent."""
        notes = []
        if sum(len(split.validation) for split in requested_splits) > sum(len(split.validation) for split in splits):
            notes.append("`cv` validates some rows in several splits. Each of them is scored in the first one only.")
        if skipped_count := len(requested_splits) - len(splits):
            notes.append(f"Splits of `cv` skipped for having no new validation row: {skipped_count}.")
        if _is_group_splitter(cv) and self.groups.max() + 1 == len(self.groups):
            notes.append("`cv` splits by group, but every row is its own group. Pass `group` to name a column.")
        leaked_count = sum(
            np.isin(self.groups[split.validation], self.groups[split.training]).sum() for split in splits
        )
        if leaked_count:
            notes.append(
                f"`cv` separates rows that should stay together: {leaked_count:,} validation rows have a duplicate, "
                "or a row of the same group or id, among their training rows, so the scores may be optimistic. "
                "A splitter that uses groups, such as GroupKFold, keeps them together."
            )
        return notes


def _is_from_sklearn(splitter: object) -> bool:
    return type(splitter).__module__.startswith("sklearn.")


def _is_group_splitter(splitter: Any) -> bool:
    """Return whether `splitter` declares, by scikit-learn's metadata routing, that `split` reads `groups`."""
    return hasattr(splitter, "get_metadata_routing") and bool(
        splitter.get_metadata_routing().consumes("split", ["groups"])
    )


def _parse_split(pair: Any, split_index: int, rows: NDArray[np.integer]) -> Split:
    """Validate `pair` and map its indices through `rows`, where -1 marks a skipped row."""
    subject = f"Split {split_index} of `cv`"
    try:
        training, validation = map(np.asarray, pair)
    except (TypeError, ValueError) as error:
        raise UserError(f"{subject} must be a (train, validation) pair of index arrays.") from error
    training = _parse_indices(training, rows, subject, "train")
    validation = _parse_indices(validation, rows, subject, "validation")
    if overlap_count := len(np.intersect1d(training, validation, assume_unique=True)):
        raise UserError(f"{subject} has overlapping train and validation indices: {overlap_count:,} rows are in both.")
    return Split(training, validation)


def _parse_indices(indices: NDArray[Any], rows: NDArray[np.integer], subject: str, role: str) -> Rows:
    """Return the sorted, distinct, retained `rows` that `indices` (integers or a boolean mask) selects."""
    if indices.dtype == bool and indices.shape == rows.shape:
        indices = np.flatnonzero(indices)
    if not indices.size:
        raise UserError(f"{subject} has no {role} rows.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise UserError(
            f"{subject} must have a 1-D array of integers as its {role} indices, "
            f"got dtype {indices.dtype} and shape {indices.shape}."
        )
    if len(invalid := indices[(indices < 0) | (indices >= len(rows))]):
        raise UserError(f"{subject} has the {role} index {invalid[0]}, which is out of range for {len(rows):,} rows.")
    selected = np.unique(rows[indices]).astype(np.int32)
    if selected[-1] < 0:
        raise UserError(f"{subject} has no {role} rows with a label and a nonzero weight.")
    return selected[selected >= 0]


def _remove_repeated_validation_rows(splits: list[Split], row_count: int) -> list[Split]:
    """Keep each validation row in the first of `splits` that has it, and omit splits that are left with none."""
    is_validated, result = np.zeros(row_count, bool), []
    for split in splits:
        if len(new_rows := split.validation[~is_validated[split.validation]]):
            is_validated[new_rows] = True
            result.append(split._replace(validation=new_rows))
    return result
