"""Optuna calls that emit no warning or log line, without changes to the process's warning filters or log levels."""

from decimal import Decimal
from typing import Any

import optuna
from optuna.samplers import BaseSampler, TPESampler

from tune_titanic.storage.study import suppress_creation_logs


def create_memory_study(sampler: BaseSampler | None = None) -> optuna.Study:
    with suppress_creation_logs():
        return optuna.create_study(sampler=sampler, direction="minimize")


def create_tpe_sampler(seed: int) -> TPESampler:
    """Return a multivariate sampler with `group=True`, without that argument's `ExperimentalWarning`."""
    sampler = TPESampler(seed=seed, multivariate=True, constant_liar=False)
    search_space_type = getattr(optuna.search_space, "_GroupDecomposedSearchSpace", None)
    if search_space_type is None or not {"_group", "_group_decomposed_search_space"} <= vars(sampler).keys():
        return TPESampler(seed=seed, multivariate=True, group=True, constant_liar=False)
    sampler._group, sampler._group_decomposed_search_space = True, search_space_type(True)
    return sampler


class StepAlignedTrial:
    """Rounds `high` down to a whole number of steps above `low`, which Optuna would do with a warning."""

    def __init__(self, trial: optuna.Trial) -> None:
        self._trial = trial

    def suggest_categorical(self, name: str, choices: Any) -> Any:
        return self._trial.suggest_categorical(name, choices)

    def suggest_int(self, name: str, low: int, high: int, *, step: int, log: bool) -> int:
        return self._trial.suggest_int(name, low, high - (high - low) % step, step=step, log=log)

    def suggest_float(self, name: str, low: float, high: float, *, step: float | None, log: bool) -> float:
        if step is not None:
            high = float(Decimal(str(high)) - (Decimal(str(high)) - Decimal(str(low))) % Decimal(str(step)))
        return self._trial.suggest_float(name, low, high, step=step, log=log)
