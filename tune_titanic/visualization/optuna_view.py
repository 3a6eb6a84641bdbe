"""A read-only Optuna storage with one study per run, for the stock `optuna-dashboard`."""

from collections.abc import Container
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from optuna.distributions import FloatDistribution
from optuna.storages import InMemoryStorage, JournalStorage
from optuna.study import StudyDirection
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial, TrialState

from tune_titanic.exceptions import UserError
from tune_titanic.learners.base import CurvePoint
from tune_titanic.storage.study import METRIC_NAMES_KEY, OPTUNA_STATES, Journal
from tune_titanic.utils.formatting import round_significant
from tune_titanic.visualization.run_monitor import RunMonitor, RunRegistry, RunSnapshot
from tune_titanic.visualization.trial_table import build_trial_row

_USER_ATTRIBUTE_COLUMNS = ("net", "error", "device", "reason", "epochs", "train_seconds", "traceback")
"""The ensemble weight is omitted, because it changes and `optuna-dashboard` never reloads a finished trial."""
_MAX_CURVES = 200
"""Only the running and the best trials have intermediate values, because more would stall the browser."""


class RunsStorage(InMemoryStorage):
    def __init__(self, registry: RunRegistry) -> None:
        super().__init__()
        self._registry, self._journals = registry, dict[int, JournalStorage]()

    def _get_run(self, study_id: int) -> RunMonitor:
        return {run.number: run for run in self._registry.list_runs()}[study_id]

    def get_all_studies(self) -> list[FrozenStudy]:
        studies = []
        for run in self._registry.list_runs():
            with suppress(UserError, OSError):
                studies.append(
                    FrozenStudy(run.name, StudyDirection.MINIMIZE, {}, _build_system_attributes(run), run.number)
                )
        return studies

    def get_study_name_from_id(self, study_id: int) -> str:
        return self._get_run(study_id).name

    def get_study_id_from_name(self, study_name: str) -> int:
        return {run.name: run.number for run in self._registry.list_runs()}[study_name]

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        return [StudyDirection.MINIMIZE]

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        return _build_system_attributes(self._get_run(study_id))

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        run = self._get_run(study_id)
        return [
            trial
            for trial in run.get_view("optuna", partial(self._build_trials, run))
            if states is None or trial.state in states
        ]

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return min(self.get_all_trials(study_id, states=[TrialState.COMPLETE]), key=lambda trial: trial.value or 0)

    def _build_trials(self, run: RunMonitor, snapshot: RunSnapshot) -> list[FrozenTrial]:
        """Return the journal's trials, with each record as user attributes and intermediate values."""
        if not (records := snapshot.records) or not run.directory.journal.exists():
            return []
        if run.number not in self._journals:
            self._journals[run.number] = JournalStorage(Journal(run.directory.journal, writable=False))
        ranked = sorted(records, key=lambda record: (record.state != "running", record.loss is None, record.objective))
        curves, trials = {record.number: record.curve for record in ranked[:_MAX_CURVES]}, []
        stored_trials = self._journals[run.number].get_all_trials(0, deepcopy=False)
        for trial, record in zip(map(copy, stored_trials), records, strict=False):
            objective = record.scores.get("objective") if snapshot.task.user_metric else record.pruning_loss
            has_value = record.state in ("complete", "pruned")
            trial.state, trial.system_attrs = OPTUNA_STATES[record.state], {}
            trial.values = [round_significant(objective, 5)] if has_value and objective is not None else None
            trial.params = {
                name: _round_for_display(value) if isinstance(trial.distributions[name], FloatDistribution) else value
                for name, value in trial.params.items()
            }
            row = build_trial_row(record, {}, _USER_ATTRIBUTE_COLUMNS)
            row = {"model": row.pop("net")} | row
            trial.user_attrs = {
                name: _round_for_display(value) for name, value in row.items() if value not in (None, "")
            }
            points = (CurvePoint(*point) for point in curves.get(record.number, []))
            trial.intermediate_values = {round(point.epoch): point.loss for point in points}
            trials.append(trial)
        return trials


def _build_system_attributes(run: RunMonitor) -> dict[str, Any]:
    return {METRIC_NAMES_KEY: [run.get_snapshot().task.objective_label]}


def _round_for_display(value: Any) -> Any:
    return round_significant(value, 4) if isinstance(value, float) else value
