"""What a search inherits from the run that `from_run` names."""

from dataclasses import dataclass, field, replace
from typing import Any

from tune_titanic.config import SearchConfig
from tune_titanic.ensemble.manifest import EnsembleManifest
from tune_titanic.io.table import Table
from tune_titanic.learners.interface import Learner
from tune_titanic.metrics.user_metric import Metric, StoredMetric
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tuning.spaces.files import load_stored_space

ESTIMATOR_COLUMNS = {"target": "(target)", "group": "(group)", "row_weights": "(sample_weight)"}
"""By option, the names of the columns that an estimator adds for the arguments of `fit`."""
_TYPE_OPTIONS = ("drop", "categorical", "numeric", "text")
_ROLE_OPTIONS = ("row_weights", "group", "order")
_SPLIT_OPTIONS = ("group", "order", "validation")
_TARGET_OPTIONS = ("task", "metric", "positive", "threshold", "cutoff", "weights")


def list_member_records(directory: RunDirectory, manifest: EnsembleManifest) -> list[TrialRecord]:
    """Return the records of the members that are not stacked, by descending weight.

    A stacked member's weight is divided equally among its bases.
    """
    records = directory.load_records()
    weights = dict.fromkeys(manifest.list_required_trials(records), 0.0)
    for number, weight in manifest.members.items():
        for trial in (bases := records[number].bases or [number]):
            weights[trial] += weight / len(bases)
    members = [records[trial] for trial, weight in weights.items() if weight and records[trial].net]
    return sorted(members, key=lambda record: -weights[record.number])


def list_typed_columns(directory: RunDirectory) -> list[str]:
    """Return the columns that the run's configuration drops or gives a type."""
    stored = directory.settings.config
    return [name for option in _TYPE_OPTIONS for name in stored.get(option, [])]


def load_stored_learners(directory: RunDirectory) -> tuple[str | Learner, ...]:
    """Return the run's built-in learners by name, and its user learners as objects. The run must be trusted."""
    directory.require_trust()
    code = StoredTables(directory).dataset.user_learners
    return tuple(code[name].value if name in code else name for name in load_stored_space(directory).learner_spaces)


def load_stored_metric(directory: RunDirectory, stored: StoredMetric) -> Metric:
    """Return the run's user metric, which `stored` describes. The run must be trusted."""
    directory.require_trust()
    code = StoredTables(directory).read_metric_code()
    return Metric(code.value, stored.greater_is_better, stored.response_method)


@dataclass
class InheritedOptions:
    """The options that a search inherits. Unlike explicit ones, they are skipped where they do not apply."""

    options: dict[str, Any] = field(default_factory=dict)
    """By name. A repeatable option has only its inherited values, and a user's metric is its `StoredMetric`."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_run(cls, directory: RunDirectory, explicit: SearchConfig) -> "InheritedOptions":
        """Collect the run's options about columns, the target and the ensemble that `explicit` does not set."""
        settings, target = directory.settings, StoredTables(directory).encoder.table_schema.target.name
        stored, metric = settings.config, settings.user_metric or settings.metric
        has_split_option = any(getattr(explicit, option) is not None for option in _SPLIT_OPTIONS)
        roles = [option for option in _ROLE_OPTIONS if not (has_split_option and option in _SPLIT_OPTIONS)]
        options: dict[str, Any] = {option: stored.get(option) for option in roles} | {"target": target}
        if explicit.cv is None and explicit.validation is None:
            options["folds"] = stored.get("folds")
        if explicit.target in (None, target) and explicit.task in (None, settings.task):
            options |= {"task": settings.task, "metric": metric, "threshold": settings.threshold}
            options |= {"positive": stored.get("positive"), "weights": settings.weights}
            options |= {"cutoff": settings.cutoff} if explicit.metric in (None, metric) else {}
        options = {
            option: value
            for option, value in options.items()
            if value is not None and getattr(explicit, option) is None
        }

        typed_columns = {name for option in _TYPE_OPTIONS for name in getattr(explicit, option)}
        for option in _TYPE_OPTIONS:
            options[option] = tuple(name for name in stored.get(option, []) if name not in typed_columns)
        options["id"] = () if explicit.id else tuple(stored.get("id", []))
        has_own_splits = has_split_option or explicit.cv is not None or explicit.folds is not None
        notes = ["Skipped the inherited `cv`: a run does not store its splitter."]
        return cls(options, notes if "cv" in stored and not has_own_splits else [])

    def skip_option(self, option: str, reason: str) -> None:
        """Discard `option`, with a note that gives `reason`, if it is inherited."""
        if (value := self.options.pop(option, None)) not in (None, *ESTIMATOR_COLUMNS.values()):
            self.notes.append(f"Skipped the inherited `{option}` {value!r}: {reason}.")

    def skip_missing_columns(self, table: Table, explicit: SearchConfig) -> None:
        """Discard the options that name a column which `table` lacks, or which is now the target."""
        if "target" in self.options and table.find_column(self.options["target"]) is None:
            self.skip_option("target", "the table has no such column")
            self.options = {option: value for option, value in self.options.items() if option not in _TARGET_OPTIONS}
        target = table.find_column(explicit.target or self.options.get("target", ""))
        for option in _ROLE_OPTIONS:
            if option in self.options and (column := table.find_column(self.options[option])) in (None, target):
                self.skip_option(
                    option, "the table has no such column" if column is None else "that column is the target"
                )
        for option in self.options.keys() & {*_TYPE_OPTIONS, "id"}:
            self.options[option] = tuple(
                name for name in self.options[option] if table.find_column(name) not in (None, target)
            )

    def merge_config(self, explicit: SearchConfig) -> SearchConfig:
        """Return `explicit` with the inherited options. Inherited columns precede explicit ones."""
        inherited: dict[str, Any] = {
            option: (*value, *getattr(explicit, option)) if isinstance(value, tuple) else value
            for option, value in self.options.items()
        }
        return replace(explicit, **inherited)
