"""One learner's parameters in a search space, and the ways of giving each a value."""

from dataclasses import dataclass
from typing import Annotated, Any, Protocol, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tune_titanic.exceptions import make_unknown_name_error
from tune_titanic.learners.base import BUILT_IN_LEARNERS, get_planner_class
from tune_titanic.learners.mlp.spec import MAX_LAYERS
from tune_titanic.tasks.task import TaskName

Value = bool | int | float | str


class Suggester(Protocol):
    """The part of an Optuna trial that a space uses."""

    def suggest_categorical(self, name: str, choices: Any) -> Any: ...
    def suggest_int(self, name: str, low: int, high: int, *, step: int, log: bool) -> int: ...
    def suggest_float(self, name: str, low: float, high: float, *, step: float | None, log: bool) -> float: ...


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Case(Section):
    """One way to get a parameter's value: fixed, a choice, a range, or a linear function of an earlier parameter."""

    value: Value | None = None
    choices: list[Value] | None = Field(None, min_length=1)
    low: float | None = None
    high: float | None = None
    step: float | None = Field(None, gt=0)
    log: bool = False
    integer: bool = False
    """Whether a range yields integers. For a user's learner, whose parameters have no declared types."""
    of: str | None = None
    divided_by: float = Field(1, gt=0)
    plus: float = 0
    per_layer: bool = False
    when: dict[str, list[Value]] = {}
    task: TaskName | None = None

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if sum(form is not None for form in (self.value, self.choices, self.low, self.of)) != 1:
            raise ValueError("give exactly one of `value`, `choices`, `low` with `high`, and `of`")
        if (self.low is None) != (self.high is None) or (self.low or 0) > (self.high or 0):
            raise ValueError("a range needs `low` and `high`, with low <= high")
        if self.log and (self.step is not None or (self.low or 0) <= 0):
            raise ValueError("`log` needs a range with low > 0 and no `step`")
        return self

    def get_extreme_values(self) -> list[Any]:
        return self.choices or [value for value in (self.value, self.low, self.high) if value is not None]

    def can_sample(self, value: Any) -> bool:
        if self.low is None or self.high is None:
            return value in (self.choices or ())
        steps = (value - self.low) / self.step if self.step and not isinstance(value, str) else 0
        return not isinstance(value, str) and self.low <= value <= self.high and abs(steps - round(steps)) < 1e-8

    def sample_value(self, trial: Suggester, label: str, is_integer: bool, previous: dict[str, Any]) -> Any:
        if self.choices is not None:
            return trial.suggest_categorical(label, self.choices)
        if self.low is not None and self.high is not None:
            if is_integer:
                return trial.suggest_int(label, int(self.low), int(self.high), step=int(self.step or 1), log=self.log)
            return trial.suggest_float(label, self.low, self.high, step=self.step, log=self.log)
        if self.of is None:
            return self.value
        value = previous[self.of] / self.divided_by + self.plus
        return round(value) if is_integer else value


def _expand_shorthand(entry: Any) -> Any:
    """Expand `x = 1` to `[{value = 1}]`, `x = [1, 2]` to `[{choices = [1, 2]}]`, and one case to a list."""
    if isinstance(entry, list):
        return entry if entry and isinstance(entry[0], dict) else [{"choices": entry}]
    return [entry if isinstance(entry, dict) else {"value": entry}]


Cases = dict[str, Annotated[list[Case], BeforeValidator(_expand_shorthand)]]


@dataclass(frozen=True)
class LearnerSpace:
    learner: str
    cases: Cases
    section: str
    """The name of its TOML table."""

    def sample_hyperparameters(self, trial: Suggester) -> dict[str, Any]:
        planner, sampled = get_planner_class(self.learner), dict[str, Any]()
        is_integer = planner.get_searchable_params() if self.learner in BUILT_IN_LEARNERS else {}
        for name, cases in self.cases.items():
            for index, case in enumerate(cases):
                if all(sampled.get(other) in values for other, values in case.when.items()):
                    labels = self._get_optuna_names(name, index, int(sampled.get("layers", 1)) if case.per_layer else 1)
                    values = [
                        case.sample_value(trial, label, is_integer.get(name, case.integer), sampled) for label in labels
                    ]
                    sampled[name] = values if case.per_layer else values[0]
                    break
        return planner.resolve_space_params(sampled)

    def find_out_of_space_params(self, values: dict[str, Value]) -> list[str]:
        """Return the names of the `values` that cannot be sampled. Parameters of the other task type are ignored."""
        return [
            name
            for name, value in values.items()
            if self.cases.get(name) != []
            and not any(case.can_sample(value) or case.value == value for case in self.cases.get(name, []))
        ]

    def build_complete_hyperparameters(self, values: dict[str, Value]) -> dict[str, Any] | None:
        """Return the hyperparameters if `values` sets all of them, or None."""
        planner = get_planner_class(self.learner)
        if self.learner not in BUILT_IN_LEARNERS:
            return values if values and values.keys() == self.cases.keys() else None
        return planner.resolve_space_params(values) if values.keys() >= planner.get_searchable_params().keys() else None

    def to_optuna_params(self, values: dict[str, Value]) -> dict[str, Value]:
        """Return `values` keyed by their Optuna parameter names."""
        return {
            label: value
            for name, value in values.items()
            for index, case in enumerate(self.cases.get(name, []))
            if case.can_sample(value)
            for label in self._get_optuna_names(name, index, MAX_LAYERS)
        }

    def _get_optuna_names(self, name: str, index: int, layer_count: int) -> list[str]:
        """Return a case's names. Optuna requires one distribution per name, so later searched cases get a suffix."""
        cases, label = self.cases[name], name if self.learner == "nets" else f"{self.learner}.{name}"
        if any(case.choices or case.low is not None for case in cases[:index]):
            label += f"#{index + 1}"
        return [f"{label}_{layer + 1}" for layer in range(layer_count)] if cases[index].per_layer else [label]

    def validate_cases(self) -> None:
        """Raise `ValueError` for the first invalid case."""
        is_built_in = self.learner in BUILT_IN_LEARNERS
        searchable = (
            get_planner_class(self.learner).get_searchable_params() if is_built_in else dict.fromkeys(self.cases, False)
        )
        for position, (name, cases) in enumerate(self.cases.items()):
            if name not in searchable:
                raise make_unknown_name_error(f"parameter in [{self.section}] called", name, searchable)
            for case in cases:
                self._check_case(name, case, dict(list(self.cases.items())[:position]), searchable[name])

    def _check_case(self, name: str, case: Case, previous: Cases, is_integer: bool) -> None:
        key_path = f"{self.section}.{name}"
        for other in (*case.when, *([case.of] if case.of else []), *(["layers"] if case.per_layer else [])):
            if other not in previous:
                raise ValueError(f"{key_path} depends on {other!r}, which must be a parameter above it")
        if case.per_layer and name != "width":
            raise ValueError(f"{key_path}: only `width` can be `per_layer`")
        if case.of and (previous[case.of][-1].when or any(source_case.per_layer for source_case in previous[case.of])):
            raise ValueError(f"{key_path}: `of` needs a parameter that has one number in every trial")
        if case.step and is_integer and case.step % 1:
            raise ValueError(f"{key_path}: `step` must be a whole number")
        for key, values in ((name, case.get_extreme_values()), *case.when.items()):
            for value in values:
                self._check_value(key_path if key == name else f"{key_path}.when.{key}", key, value)
        if case.of and any(
            isinstance(value, str) for source_case in previous[case.of] for value in source_case.get_extreme_values()
        ):
            raise ValueError(f"{key_path}: `of` needs a numeric parameter, and {case.of!r} is not one")

    def _check_value(self, key_path: str, name: str, value: Any) -> None:
        try:
            get_planner_class(self.learner).resolve_space_params({name: value})
        except ValueError as error:
            rule = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise ValueError(f"{key_path}: {value!r} is not allowed. {rule}") from None
