"""The search space model: all its sections, validation and sampling."""

from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import Field, ValidationError, model_validator

from tune_titanic.exceptions import UserError, format_names, make_unknown_name_error
from tune_titanic.learners.base import BUILT_IN_LEARNERS
from tune_titanic.preprocessing.encoded_columns import InputFamily
from tune_titanic.preprocessing.titanic import FeatureSet
from tune_titanic.schema.options import Validation
from tune_titanic.storage.settings import EnsembleMethod
from tune_titanic.tasks.task import Task
from tune_titanic.tuning.spaces.parameters import Case, Cases, LearnerSpace, Section, Suggester, Value

_USER_LEARNER_STARTS = 8


class SampledConfiguration(NamedTuple):
    learner: str
    hyperparameters: dict[str, Any]


class StartingTrial(NamedTuple):
    params: dict[str, Value]
    """Keyed by Optuna parameter name."""
    complete_configuration: SampledConfiguration | None
    """Trained unchanged, even if it lies outside the space."""


class EarlyStopping(Section):
    rungs: int = Field(1, ge=0, le=6)
    reduction: int = Field(3, ge=2, le=10)

    def compute_milestones(self) -> list[int]:
        """Return a trial's progress at each rung and at its end, in units of the first rung."""
        return [self.reduction**rung for rung in range(self.rungs + 1)]


class EnsembleDefaults(Section):
    cutoff: float | None = Field(None, ge=0)
    weights: EnsembleMethod | None = None


class UserLearnerTable(Section):
    """What the driver needs to know of a user's learner. `search` writes it from the `Learner` object."""

    supports_gpu: bool
    is_incremental: bool
    is_reproducible: bool
    parameters: Cases


class Space(Section):
    sampler: Literal["tpe", "random"] = "tpe"
    titanic_features: FeatureSet = "titanic"
    adapt: bool = False
    curve_points: int = Field(16, ge=1, le=1000)
    validation: Validation = Validation()
    early_stopping: EarlyStopping = EarlyStopping()
    ensemble: EnsembleDefaults = EnsembleDefaults()
    learners: list[str] | None = Field(None, min_length=1)
    """The learners to search. None means all that have a table."""
    parameters: Cases | None = None
    boosting: Cases | None = None
    forest: Cases | None = None
    user_learners: dict[str, UserLearnerTable] = Field(default_factory=dict)
    stack: dict[str, Value] | None = None
    """The hyperparameters of stacked trials."""
    start: tuple[dict[str, Value], ...] = ()

    @property
    def learner_spaces(self) -> dict[str, LearnerSpace]:
        tables = {"nets": self.parameters, "boosting": self.boosting, "forest": self.forest}
        tables |= {name: table.parameters for name, table in self.user_learners.items()}
        names = [*(self.learners or (name for name, cases in tables.items() if cases is not None))]
        return {
            name: LearnerSpace(name, tables[name] or {}, "parameters" if name == "nets" else name) for name in names
        }

    @property
    def gpu_learners(self) -> list[str]:
        return [
            name
            for name in self.learner_spaces
            if name == "nets" or (name in self.user_learners and self.user_learners[name].supports_gpu)
        ]

    @property
    def families(self) -> list[InputFamily]:
        """The families of generated features that a trial may use."""
        tables = [searched.cases for name, searched in self.learner_spaces.items() if name in BUILT_IN_LEARNERS]
        return [
            name
            for name in get_args(InputFamily)
            if any(any(case.get_extreme_values()) for cases in tables for case in cases.get(name, []))
        ]

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        known = [*BUILT_IN_LEARNERS, *self.user_learners]
        for name in (name for name in self.learners or () if name not in known):
            raise make_unknown_name_error("learner called", name, known)
        searched = self.learner_spaces
        if not searched:
            raise ValueError("no learner is searched. Add a [parameters] table for nets, or [boosting] or [forest].")
        for learner_space in searched.values():
            learner_space.validate_cases()
        LearnerSpace(
            "nets", {name: [Case(value=value)] for name, value in (self.stack or {}).items()}, "stack"
        ).validate_cases()
        for number, (learner, values) in enumerate(map(split_learner_and_values, self.start), 1):
            if learner not in known:
                raise make_unknown_name_error(f"learner in start {number} called", learner, known)
            LearnerSpace(
                learner, {name: [Case(value=value)] for name, value in values.items()}, f"start {number}"
            ).validate_cases()
        return self

    def list_starting_trials(self) -> list[StartingTrial]:
        """Return the starts that lie inside the space, or are complete configurations of a searched learner.

        Users' learners are interleaved with the first of them, so that a short search tries every learner.
        """
        searched = self.learner_spaces
        listed_starts = [
            StartingTrial(
                {"learner": learner} | searched[learner].to_optuna_params(values),
                SampledConfiguration(learner, complete_params) if complete_params else None,
            )
            for learner, values in map(split_learner_and_values, self.start)
            if learner in searched
            and (
                (complete_params := searched[learner].build_complete_hyperparameters(values))
                or not searched[learner].find_out_of_space_params(values)
            )
        ]
        sampled = [StartingTrial({"learner": name}, None) for name in self.user_learners]
        rounds = [[start, *sampled] for start in listed_starts[:_USER_LEARNER_STARTS]] or [sampled]
        return [start for starts in rounds for start in starts] + listed_starts[_USER_LEARNER_STARTS:]

    def describe_dropped_starts(self) -> str | None:
        """Return a message about the starts outside the space, except those that `learners` excludes explicitly."""
        searched, reasons = self.learner_spaces, []
        for learner, values in map(split_learner_and_values, self.start):
            if learner not in searched:
                reasons += [] if self.learners else ["learner"]
            elif not searched[learner].build_complete_hyperparameters(values):
                reasons += searched[learner].find_out_of_space_params(values)[:1]
        sentence = f"Dropped {len(reasons)} of the {len(self.start)} starting trials, which fall outside the space"
        return f"{sentence} by their {format_names(dict.fromkeys(reasons))}." if reasons else None

    def filter_for_task(self, task: Task) -> "Space":
        """Return a copy without the cases of the other task type."""
        tables = {
            learner_space.section: {
                name: [case for case in cases if case.task in (None, task.name)]
                for name, cases in learner_space.cases.items()
            }
            for learner_space in self.learner_spaces.values()
            if learner_space.learner in BUILT_IN_LEARNERS
        }
        for case in tables.get("parameters", {}).get("loss", []):
            if unsupported := [str(loss) for loss in case.get_extreme_values() if loss not in task.losses]:
                supported = format_names(task.losses)
                raise UserError(
                    f"The search space has the loss {format_names(unsupported)}; "
                    f"a {task.name} needs one of {supported}."
                )
        return self.model_copy(update=tables)

    def sample_configuration(self, trial: Suggester) -> SampledConfiguration:
        searched = self.learner_spaces
        learner = trial.suggest_categorical("learner", list(searched)) if len(searched) > 1 else next(iter(searched))
        try:
            return SampledConfiguration(learner, searched[learner].sample_hyperparameters(trial))
        except ValueError as error:
            problem = format_first_error(error) if isinstance(error, ValidationError) else error
            raise UserError(f"The search space gave a value that cannot be trained: {problem}") from error


def split_learner_and_values(start: dict[str, Value]) -> tuple[str, dict[str, Value]]:
    values = dict(start)
    return str(values.pop("learner", "nets")), values


def format_first_error(error: ValidationError) -> str:
    """Return the key path of the first error, and the values that are allowed there."""
    problem = error.errors()[0]
    path = [part for part in problem["loc"] if isinstance(part, str)]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        sections = {"validation": Validation, "early_stopping": EarlyStopping, "ensemble": EnsembleDefaults}
        section: Any = sections.get(path[0], Case) if len(path) > 1 else Space
        message = f"unknown key. Allowed here: {format_names(section.model_fields, 30)}"
    return f"{'.'.join(path)}: {message}" if path else message
