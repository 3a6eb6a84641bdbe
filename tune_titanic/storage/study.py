"""The Optuna study of a run, on a journal file."""

import json
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import InMemoryStorage, JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from tune_titanic.storage.records import RECORD_ATTRIBUTE, TrialRecord, iter_journal_operations
from tune_titanic.utils.files import sync_directory, sync_path

STUDY_NAME = "tune-titanic"
OPTUNA_STATES = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}
METRIC_NAMES_KEY = "study:metric_names"
"""The system attribute that `Study.set_metric_names` writes, with an `ExperimentalWarning`."""


@contextmanager
def suppress_creation_logs() -> Iterator[None]:
    """Drop the log records of `optuna.create_study` in this thread. Other threads and the log levels are unaffected."""
    thread_id = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread_id

    loggers = [logging.getLogger(owner.__module__) for owner in (optuna.Study, InMemoryStorage, JournalStorage)]
    for logger in loggers:
        logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_from_other_thread)


class Journal(BaseJournalBackend):
    """Optuna's journal format, for one writer. Optuna's own backend leaves a lock file behind when it is killed."""

    def __init__(self, path: Path, *, writable: bool) -> None:
        self._path = path
        self._write_error: OSError | None = None if writable else PermissionError("This view of the run is read-only.")
        self._offsets, self._synced_line_count = [0], 0
        if writable:
            path.touch()
            sync_directory(path.parent)

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        del self._offsets[log_number_from + 1 :]
        with self._path.open("rb") as file:
            file.seek(self._offsets[log_number_from])
            data = file.read()
        logs = []
        for operation, length in iter_journal_operations(data):
            logs.append(operation)
            self._offsets.append(self._offsets[-1] + length)
        return logs

    def truncate_unread_tail(self) -> None:
        """Remove a corrupt tail. Call this after all valid lines have been read."""
        os.truncate(self._path, self._offsets[-1])

    def sync_to_disk(self) -> None:
        if (line_count := len(self._offsets)) != self._synced_line_count:
            sync_path(self._path)
            self._synced_line_count = line_count

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        if self._write_error:
            raise self._write_error
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write("".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs))
        except OSError as error:  # more text after half a line would make the journal unreadable
            self._write_error, error.filename = error, str(self._path)
            raise


class Study:
    """Writes trials to the journal. Only the holder of the run's lock may open one."""

    def __init__(self, journal: Path, records: Iterable[TrialRecord], loss_label: str) -> None:
        """Open the study, and update from `records` the trials that `journal` lacks or shows as running."""
        self._journal = Journal(journal, writable=True)
        self._storage = JournalStorage(self._journal)
        self._journal.truncate_unread_tail()
        with suppress_creation_logs():
            self._study = optuna.create_study(
                storage=self._storage, study_name=STUDY_NAME, direction="minimize", load_if_exists=True
            )
        if not self._study.metric_names:
            study_id = self._storage.get_study_id_from_name(STUDY_NAME)
            self._storage.set_study_system_attr(study_id, METRIC_NAMES_KEY, [loss_label])
        stored_trial_count = len(self._study.get_trials(deepcopy=False))
        for record in records:
            if record.number >= stored_trial_count:
                self.start_trial(record, {}, {})
            if self.get_trial(record.number).state == TrialState.RUNNING:
                self.update_trial(record)

    def sync_to_disk(self) -> None:
        self._journal.sync_to_disk()

    def get_trial(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(number)  # with one study in the journal, a trial's id is its number

    def start_trial(
        self, record: TrialRecord, params: dict[str, Any], distributions: dict[str, BaseDistribution]
    ) -> None:
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=params,
                distributions=distributions,
                system_attrs={RECORD_ATTRIBUTE: vars(record)},
            )
        )

    def update_trial(self, record: TrialRecord) -> None:
        self._storage.set_trial_system_attr(record.number, RECORD_ATTRIBUTE, vars(record))
        if record.state != "running":
            values = [record.objective] if record.state == "complete" and record.loss is not None else None
            self._storage.set_trial_state_values(record.number, OPTUNA_STATES[record.state], values)
