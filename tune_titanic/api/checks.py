"""Validating the arguments of the public functions before any work is done."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import combinations
from numbers import Integral, Real
from typing import Any, get_args

from tune_titanic.config import SearchConfig
from tune_titanic.exceptions import UserError, format_names, make_unknown_name_error
from tune_titanic.metrics.user_metric import convert_scorer
from tune_titanic.schema.options import MAX_FOLDS
from tune_titanic.storage.settings import EnsembleMethod, Settings
from tune_titanic.tasks.catalog import METRICS, TASKS
from tune_titanic.tasks.task import Task

_SPLIT_OPTIONS = ("group", "order", "folds", "cv", "validation")
_COMPATIBLE_SPLIT_OPTIONS = (("group", "folds"), ("order", "folds"), ("group", "cv"), ("order", "cv"))


def validate_config(config: SearchConfig) -> SearchConfig:
    """Return `config` with canonical values, or raise `UserError`.

    Repeatable options become tuples, column names strings, a scorer a `Metric`, and an integer `cv` becomes `folds`.
    """
    validate_budget(config.time, config.trials)
    if config.detach and config.address is None:
        raise UserError("`detach` needs the cluster's `address`, such as http://HOST:8265.")
    values = validate_ensemble_options(config.cutoff, config.weights, config.threshold) | _validate_splitting(config)
    for name, minimum in (("trials", 1), ("cpus", 1), ("gpus", 0)):
        values[name] = validate_integer(name, getattr(config, name), minimum)
    for name in ("target", "positive", "group", "order", "row_weights"):
        values[name] = None if getattr(config, name) is None else str(getattr(config, name))
    for name in ("drop", "categorical", "numeric", "text", "id"):
        values[name] = normalize_names(getattr(config, name))
    if (learners := config.learners) is not None:
        values["learners"] = tuple(learners) if _is_collection(learners) else (learners,)  # type: ignore[arg-type]
    values["seed"] = validate_integer("seed", config.seed, 0) or 0
    return replace(config, task=validate_choice("task", config.task, TASKS), metric=_validate_metric(config), **values)


def validate_choice(parameter: str, value: str | None, allowed: Collection[str]) -> Any:
    """Return the element of `allowed` that `value` spells, ignoring case and hyphens for underscores, or None."""
    by_spelling = {name.replace("-", "_"): name for name in allowed}
    spelling = str(value).lower().replace("-", "_").replace(" ", "_")
    if value is not None and spelling not in by_spelling:
        raise make_unknown_name_error(f"`{parameter}`", str(value), allowed)
    return by_spelling.get(spelling)


def validate_integer(parameter: str, value: int | None, minimum: int) -> int | None:
    if value is not None and (not isinstance(value, Integral) or value < minimum):
        raise UserError(f"`{parameter}` must be an integer >= {minimum}, got {value!r}.")
    return None if value is None else int(value)


def validate_budget(time: float | None, trials: int | None) -> None:
    validate_integer("trials", trials, 1)
    if time is not None and not (isinstance(time, Real) and time > 0):
        raise UserError(f"`time` must be a number of seconds > 0, or inf, got {time!r}.")


def validate_ensemble_options(cutoff: float | None, weights: str | None, threshold: float | None) -> dict[str, Any]:
    """Return the arguments that are not None, by their names in `Settings`."""
    if cutoff is not None and not (isinstance(cutoff, Real) and 0 <= cutoff < math.inf):
        raise UserError(f"`cutoff` must be a finite error >= 0, such as 0.2, got {cutoff!r}.")
    if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold < 1):
        raise UserError(f"`threshold` must be a probability between 0 and 1, such as 0.3, got {threshold!r}.")
    numbers: dict[str, float | None] = {"cutoff": cutoff, "threshold": threshold}
    options: dict[str, Any] = {name: float(value) for name, value in numbers.items() if value is not None}
    if weights is not None:
        options["weights"] = validate_choice("weights", weights, get_args(EnsembleMethod))
    return options


def check_metric_compatibility(task: Task) -> None:
    if task.metric is not None and task.metric not in task.metrics:
        required_task = next(name for name, task_class in TASKS.items() if task.metric in task_class.metrics)
        raise UserError(
            f"`metric={task.metric!r}` is for `task={required_task!r}`, but the task of this target is {task.name}. "
            f"Pass that task, or choose from: {format_names(name for name in task.metrics if name != 'error')}."
        )


def check_ensemble_compatibility(settings: Settings, task: Task, *, shared_splits: bool) -> None:
    if settings.weights not in task.rules:
        reason = "" if shared_splits else " This space needs them, since each of its trials draws its own split."
        raise UserError(f"A {task.name} cannot have {settings.weights} weights, which need error rates.{reason}")
    if settings.weights == "greedy" and not shared_splits:
        raise UserError(
            "Greedy weights need trials that validate on the same rows, but each trial of this space draws its own "
            "split. Pass `weights='log-odds'`."
        )
    if (settings.cutoff or 0) > task.max_error:
        raise UserError(f"`cutoff` must be an error rate from 0 to 1, such as 0.2, got {settings.cutoff:g}.")
    if settings.threshold is not None and not task.supports_threshold:
        raise UserError("`threshold` needs a target of two classes.")


def normalize_names(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return one column name, several or None as a tuple of strings."""
    return () if value is None else tuple(map(str, value)) if _is_collection(value) else (str(value),)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _validate_metric(config: SearchConfig) -> Any:
    if not isinstance(config.metric, str):
        return None if config.metric is None else convert_scorer(config.metric)
    if ".py" in config.metric:  # a reference to a file, which is loaded later
        return config.metric
    return validate_choice("metric", config.metric, [name for name in METRICS if name != "error"])


def _validate_splitting(config: SearchConfig) -> dict[str, Any]:
    """Return the canonical values of `folds` and `cv`."""
    is_cv_an_integer = isinstance(config.cv, Integral)
    for pair in combinations([name for name in _SPLIT_OPTIONS if getattr(config, name) is not None], 2):
        if pair not in _COMPATIBLE_SPLIT_OPTIONS:
            raise UserError("Pass `{}` or `{}`, not both: each defines how the rows are split.".format(*pair))
    if config.cv is not None and not is_cv_an_integer:
        if isinstance(config.cv, str | bytes) or not (hasattr(config.cv, "split") or isinstance(config.cv, Iterable)):
            raise UserError(
                f"`cv` must be a scikit-learn splitter, an iterable of index pairs or an integer, got {config.cv!r}."
            )
        return {}
    parameter = "cv" if is_cv_an_integer else "folds"
    fold_count = validate_integer(parameter, getattr(config, parameter), 2)
    if (fold_count or 0) > MAX_FOLDS:
        raise UserError(f"`{parameter}` must be an integer from 2 to {MAX_FOLDS}, got {fold_count}.")
    return {"folds": fold_count, "cv": None}
