"""A trial's record, and reading the records back from the study's journal."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from tune_titanic.storage import migration

State = Literal["running", "complete", "pruned", "failed"]

RECORD_ATTRIBUTE = "record"
"""The Optuna system attribute that holds a trial's record."""


class StopReason(StrEnum):
    """Why a trial was pruned or failed. The values are stored in runs."""

    EARLY_STOPPING = "early stopping"
    OUT_OF_TIME = "out of time"
    INTERRUPTED = "interrupted"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out of memory"
    """A prefix: details follow it in a record's `reason`."""
    LIBRARY_UNAVAILABLE = "its library cannot be loaded"
    """A prefix, like `OUT_OF_MEMORY`."""
    FILE_CORRUPT = "its file is damaged or missing"
    MISSING_FROM_JOURNAL = "lost from the journal"


@dataclass
class TrialRecord:
    number: int
    seed: int
    hyperparameters: dict[str, Any]
    """The values used in training: the sampled ones, adapted to the table and the time budget."""
    copies_per_split: int
    net: str
    learner: str = "nets"
    checks: bool = False
    """Whether it also predicts the last rows of a table that looks ordered."""
    bases: list[int] = field(default_factory=list)
    """For a stacked trial, the trials whose predictions are its inputs."""
    state: State = "running"
    reason: str = ""
    """A `StopReason`, possibly followed by details, or the text of an exception."""
    traceback: str = ""
    """The formatted traceback, if the trial raised an exception."""
    device: str = ""
    worker: str = ""
    epochs: float = 0.0
    train_seconds: float = 0.0
    loss: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    """The task's scores on the validation rows and, prefixed `train_`, on a sample of the training rows.

    `kept_epoch` identifies the point of `curve` that they belong to.
    """
    seconds: float = 0.0
    """When the record was last changed, on the search's clock."""
    rung_losses: list[float] = field(default_factory=list)
    curve: list[list[float]] = field(default_factory=list)
    """Points of (epoch, training loss, training error, validation loss, validation error)."""

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TrialRecord":
        return cls(**migration.migrate_record(stored))

    @property
    def error(self) -> float | None:
        return self.scores.get("error")

    @property
    def objective(self) -> float:
        """The value that ranks trials: a user's metric with the sign that makes lower better, or else the loss."""
        return self.scores.get("objective", self.loss or 0)

    @property
    def pruning_loss(self) -> float | None:
        """The rung loss at which the trial was pruned, or else its loss."""
        return (
            self.rung_losses[-1]
            if self.reason == StopReason.EARLY_STOPPING and self.rung_losses and "objective" not in self.scores
            else self.loss
        )

    @property
    def values(self) -> dict[str, Any]:
        """The hyperparameters, as a search space names and writes them."""
        values = {name: value for name, value in self.hyperparameters.items() if value is not None}
        if self.learner != "nets" or not (hidden := values.pop("hidden", None)):
            return values
        width = hidden[0] if len(set(hidden)) == 1 else "-".join(map(str, hidden))
        return {"layers": len(hidden), "width": width} | values

    @property
    def configuration(self) -> dict[str, Any]:
        """The full configuration, in a search space's names. Values that a format 1 record lacks get their defaults."""
        from tune_titanic.learners.base import BUILT_IN_LEARNERS, get_planner_class

        if self.learner not in BUILT_IN_LEARNERS:
            return {"learner": self.learner} | self.hyperparameters
        hyperparameters_with_defaults = (
            get_planner_class(self.learner).hyperparameter_type(**self.hyperparameters).model_dump()
        )
        return {"learner": self.learner} | replace(self, hyperparameters=hyperparameters_with_defaults).values


def make_placeholder_record(number: int) -> TrialRecord:
    """Return a record for a trial `number` that is in neither the journal nor a file."""
    return TrialRecord(number, 0, {}, 0, "", state="pruned", reason=StopReason.MISSING_FROM_JOURNAL)


def iter_journal_operations(data: bytes) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each operation in `data` with its length in bytes, up to the first truncated or invalid line."""
    for line in data.split(b"\n")[:-1]:
        try:
            operation = json.loads(line.decode())
        except ValueError:
            return
        yield operation, len(line) + 1


def read_records(journal: Path) -> dict[int, TrialRecord]:
    """Return the latest record of each trial. Replaying `journal` through Optuna would be several times slower."""
    latest = {}
    for operation, _ in iter_journal_operations(journal.read_bytes() if journal.exists() else b""):
        if record := (operation.get("system_attr") or operation.get("system_attrs") or {}).get(RECORD_ATTRIBUTE):
            latest[record["number"]] = record
    return {number: TrialRecord.from_stored(record) for number, record in latest.items()}
