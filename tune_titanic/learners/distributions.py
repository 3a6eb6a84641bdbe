"""Converting Optuna's and Tune's distributions to the forms of a space file, without importing either library."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tune_titanic.exceptions import UserError


def convert_distribution(name: str, value: Any) -> Any:
    """Return `value` as a space file would have it. Anything that is no distribution is returned unchanged."""
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if isinstance(value, Mapping) and set(value) == {"grid_search"}:
        return {"choices": list(value["grid_search"])}
    if library == "optuna" and kind == "CategoricalDistribution":
        return {"choices": list(value.choices)}
    if library == "optuna" and hasattr(value, "low"):
        return _create_range(value.low, value.high, value.step, value.log, is_integer="Int" in kind)
    if library != "ray":
        return value
    if kind == "Categorical":
        return {"choices": list(value.categories)}
    sampler = value.get_sampler() if kind in ("Float", "Integer") else None
    step = getattr(sampler, "q", None)
    distribution = str(sampler.get_sampler() if sampler and step else sampler)
    if distribution not in ("Uniform", "LogUniform"):
        raise UserError(f"The parameter {name!r} must be a choice, or a uniform or log-uniform range, got {value!r}.")
    high = value.upper - (kind == "Integer" and step in (None, 1))  # Tune's integer ranges exclude the upper bound.
    return _create_range(value.lower, high, step, distribution == "LogUniform", is_integer=kind == "Integer")


def _create_range(low: float, high: float, step: float | None, log: bool, *, is_integer: bool) -> dict[str, Any]:
    convert = int if is_integer else float
    scale = {"log": True} if log else {} if step is None else {"step": convert(step)}
    return {"low": convert(low), "high": convert(high)} | scale


def compile_user_space(space: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return a learner's space as a file's table, and for each parameter the objects that its labels stand for.

    A file holds only numbers, strings and booleans, so values such as None, a tuple or a class get a label.
    """
    objects: dict[str, dict[str, Any]] = {}

    def convert_value(name: str, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, bool | int | str) or (isinstance(value, float) and np.isfinite(value)):
            return value
        labels, label = objects.setdefault(name, {}), " ".join(str(getattr(value, "__name__", value)).split())[:80]
        label = label.partition(" at 0x")[0]
        label += f" #{len(labels) + 1}" if label in labels and labels[label] is not value else ""
        labels[label] = value
        return label

    def convert_case(name: str, case: Any) -> dict[str, Any]:
        case = convert_distribution(name, case)
        if isinstance(case, list | range | np.ndarray):
            case = {"choices": list(case)}
        if not (isinstance(case, Mapping) and case.keys() & {"low", "high", "choices", "value", "of"}):
            case = {"value": case}
        case = dict(case)
        if "low" in case:
            case.setdefault("integer", all(isinstance(case.get(key, 0), int) for key in ("low", "high", "step")))
        if "choices" in case:
            case["choices"] = [convert_value(name, choice) for choice in case["choices"]]
        if "value" in case:
            case["value"] = convert_value(name, case["value"])
        return case

    def convert_entry(name: str, entry: Any) -> Any:
        has_cases = isinstance(entry, list) and any(isinstance(case, Mapping) and "when" in case for case in entry)
        return [convert_case(name, case) for case in entry] if has_cases else convert_case(name, entry)

    return {name: convert_entry(name, entry) for name, entry in space.items()}, objects
