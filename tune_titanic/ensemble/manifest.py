"""The schema of `ensemble.json`: a run's selected trials, their weights, the calibration and the scores."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from tune_titanic.ensemble.id_effects import IdEffects
from tune_titanic.ensemble.score_estimation import Score
from tune_titanic.exceptions import UserError
from tune_titanic.storage import migration
from tune_titanic.storage.directory import RunDirectory, read_json
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.settings import EnsembleMethod
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.files import translate_corruption_errors


class NoEnsembleError(UserError):
    """No trial has completed, or none passes the cutoff."""


class OrderCheck(BaseModel):
    """The scores of a few trials on the last rows of an apparently ordered table, after training on earlier rows."""

    model_config = ConfigDict(extra="forbid")

    order: str
    row_count: int
    shuffled: dict[str, float]
    """The same trials' scores in shuffled validation."""
    last_rows: dict[str, Score]
    is_worse: bool
    """If true, the ensemble's expected scores are those of `last_rows`."""


class EnsembleCurvePoint(NamedTuple):
    """The ensemble's validation loss and error at `seconds` on the search's clock."""

    seconds: float
    loss: float
    error: float


class EnsembleManifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rule: EnsembleMethod
    cutoff: float | None
    members: dict[int, float]
    """Weights by trial number."""
    replica_limits: dict[int, int] = {}
    """The number of served replicas, by trial number, for trials that do not serve all of theirs."""
    calibration: Calibration
    scores: dict[str, Score] = {}
    """Empty while the search runs."""
    id_effects: IdEffects | None = None
    known_id_scores: dict[str, Score] = {}
    """Scores for new rows whose repeating ids occur in the training table. `scores` are for new ids."""
    order_check: OrderCheck | None = None
    curve: list[EnsembleCurvePoint] = []
    """The last point is this ensemble's. Empty in runs from before release 0.3."""

    def list_required_trials(self, records: list[TrialRecord]) -> list[int]:
        """Return the members' trial numbers, followed by those of stacking bases that are not members."""
        bases = {base for number in self.members for base in records[number].bases}
        return [*self.members, *sorted(bases - set(self.members))]


def read_manifest(run_directory: RunDirectory) -> EnsembleManifest:
    if not run_directory.ensemble.exists():
        raise UserError(f"This run has no ensemble yet. Form one with: tune-titanic ensemble {run_directory}")
    with translate_corruption_errors(run_directory.ensemble):
        return EnsembleManifest.model_validate(migration.migrate_ensemble_manifest(read_json(run_directory.ensemble)))
