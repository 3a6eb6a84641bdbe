"""The time order of a table's rows, given by `order` or detected."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tune_titanic.exceptions import UserError
from tune_titanic.schema.numbers import Numbers
from tune_titanic.utils.arrays import Rows

_BLOCK_COUNT = 40
_MIN_TIME_STEPS = 3
_MIN_ROWS = 50
_MAX_COMPARED_ROWS, _MAX_COMPARED_COLUMNS = 20_000, 30
_TIME_NAME = re.compile(r"(?i)(^|[^a-z])(t|ts|time|timestamp|date|year|quarter|month|week|day|period|step)($|[^a-z])")


@dataclass(frozen=True)
class TimeOrder:
    name: str
    """The sort key as messages show it, after "by"."""
    time_steps: Rows
    """The dense rank of each row's time, from 0."""

    @classmethod
    def from_times(cls, name: str, times: NDArray[np.number]) -> "TimeOrder":
        return cls(name, np.unique(times, return_inverse=True)[1].astype(np.int32))

    def assign_blocks(self) -> Rows:
        """Return each row's index among chronological blocks of about equal size. No time step spans two blocks."""
        sizes = np.bincount(self.time_steps)
        block_of_step = (sizes.cumsum() - sizes) * _BLOCK_COUNT // len(self.time_steps)
        return np.unique(block_of_step, return_inverse=True)[1].astype(np.int32)[self.time_steps]


def build_explicit_order(name: str, times: Numbers) -> TimeOrder:
    if missing_count := np.isnan(times).sum():
        raise UserError(f"The `order` column {name!r} has {missing_count:,} missing values. Fill or remove those rows.")
    order = TimeOrder.from_times(repr(name), times)
    if order.time_steps.max() + 1 < _MIN_TIME_STEPS:
        raise UserError(f"The `order` column {name!r} needs at least {_MIN_TIME_STEPS} distinct values.")
    return order


def detect_time_order(
    dates: dict[str, Numbers], numbers: dict[str, Numbers], y: NDArray[Any], strata: NDArray[np.integer], groups: Rows
) -> TimeOrder | None:
    """Return the detected time order, or None.

    The sort key is one of `dates`, a sorted column of `numbers` that is named like a time, or the row index if the
    labels are autocorrelated.
    """
    if len(strata) < _MIN_ROWS:
        return None
    is_autocorrelated = _has_label_autocorrelation(strata, groups) and not _has_sorted_batches(y, strata, numbers)
    time_columns = {
        name: values for name, values in numbers.items() if _TIME_NAME.search(name) and _measure_sortedness(values) == 1
    }
    for name, times in sorted(
        (dates | time_columns).items(), key=lambda item: (-_measure_sortedness(item[1]), item[0])
    ):
        if np.isnan(times).mean() < 0.5:
            order = TimeOrder.from_times(repr(name), np.nan_to_num(times, nan=-np.inf))
            if order.time_steps.max() + 1 >= _MIN_TIME_STEPS and (
                _measure_sortedness(times) > 0.9 or not is_autocorrelated
            ):
                return order
    return TimeOrder.from_times("row index", np.arange(len(strata))) if is_autocorrelated else None


def _measure_sortedness(times: Numbers) -> float:
    """Return the fraction of non-zero differences between consecutive `times` that have the majority sign."""
    steps = np.diff(times)
    increase_count, decrease_count = int(np.sum(steps > 0)), int(np.sum(steps < 0))
    return max(increase_count, decrease_count) / max(increase_count + decrease_count, 1)


def _has_label_autocorrelation(strata: NDArray[np.integer], groups: Rows) -> bool:
    """Return whether consecutive rows of different groups share their label far more often than by chance."""
    is_same_label = (strata[1:] == strata[:-1])[groups[1:] != groups[:-1]]
    if np.count_nonzero(~is_same_label) <= strata.max():
        return False
    chance = np.square(np.bincount(strata) / len(strata)).sum()
    excess = (is_same_label.mean() - chance) / (1 - chance)
    return bool(excess > max(0.03, 4 / np.sqrt(len(is_same_label))))


def _has_sorted_batches(y: NDArray[Any], strata: NDArray[np.integer], numbers: dict[str, Numbers]) -> bool:
    """Return whether the labels come in long runs because the table, or each batch of it, was sorted by them.

    The states of a time series also come in runs, but there consecutive rows have similar inputs too.
    """
    if y.dtype.kind == "f" and np.count_nonzero(np.diff(y)) > len(y) / 2:
        return _measure_sortedness(y) > 0.9
    chance = 1 - np.square(np.bincount(strata) / len(strata)).sum()
    run_lengths = np.diff(np.flatnonzero(np.r_[True, np.diff(y) != 0, True]))
    if len(run_lengths) > 0.25 * chance * len(y) or np.mean(run_lengths <= 2) > 0.3:  # Noise leaves short runs.
        return False
    labels, correlations = pd.Series(y[:_MAX_COMPARED_ROWS]), []
    for values in list(numbers.values())[:_MAX_COMPARED_COLUMNS]:
        ranks = pd.Series(values[:_MAX_COMPARED_ROWS]).rank()
        centred = np.nan_to_num(ranks - ranks.groupby(labels).transform("mean"))
        correlations.append(centred[1:] @ centred[:-1] / (centred @ centred + 1e-9))
    return not correlations or bool(np.mean(np.array(correlations) > 0.3) < 0.5)
