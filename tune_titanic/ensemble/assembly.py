"""Loading the models of the trials in a run's manifest, and assembling them into an `Ensemble`."""

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tune_titanic.ensemble.manifest import EnsembleManifest
from tune_titanic.ensemble.model import Ensemble, Member, combine_predictions
from tune_titanic.ensemble.stacking import append_base_predictions
from tune_titanic.learners.base import BUILT_IN_LEARNERS, get_planner_class
from tune_titanic.model_selection.splits import Split
from tune_titanic.storage import migration
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Doubles, Floats
from tune_titanic.utils.files import translate_corruption_errors
from tune_titanic.utils.parallel import map_columns
from tune_titanic.utils.user_code import require_trust


def read_member(run_directory: RunDirectory, tables: StoredTables, trial: int, weight: float = 0.0) -> Member:
    """Load `trial` as a member with the replicas of all its splits."""
    parameters, metadata = run_directory.read_parameters(trial)
    with translate_corruption_errors(run_directory.trials.get_path(trial)):
        record, task = (
            TrialRecord.from_stored(json.loads(metadata["record"])),
            tables.encoder.table_schema.target.create_task(),
        )
        architecture = migration.migrate_architecture(json.loads(metadata["architecture"]))
        if record.learner not in BUILT_IN_LEARNERS:
            require_trust(run_directory.path, run_directory.trust_code)
        column_count = tables.encoder.width + len(record.bases) * task.width
        model = get_planner_class(record.learner).load_model(architecture, parameters, column_count, task)
        return Member(trial, weight, model, tuple(record.bases))


def read_served_member(
    run_directory: RunDirectory, tables: StoredTables, trial: int, manifest: EnsembleManifest
) -> Member:
    """Load `trial` with only the replicas that predict new rows.

    Under a replica limit, they are taken round-robin from the splits, starting at an offset that depends on `trial`.
    """
    member, served_splits = (
        read_member(run_directory, tables, trial, manifest.members.get(trial, 0.0)),
        tables.served_splits or [True],
    )
    if all(served_splits) and trial not in manifest.replica_limits:
        return member
    by_split = np.arange(member.model.replica_count).reshape(len(served_splits), -1)[served_splits]
    replicas = np.roll(by_split, -trial, axis=0).T.ravel()[: manifest.replica_limits.get(trial)]
    return replace(member, model=member.model.select_replicas(np.sort(replicas)))


class MemberPredictions:
    """Predicts one encoded table with a changing ensemble, and caches the predictions of its latest members."""

    def __init__(self, run_directory: RunDirectory, tables: StoredTables, x: Floats) -> None:
        self._run_directory, self._tables, self._x = run_directory, tables, x
        self._cache: dict[tuple[int | None, ...], Floats] = {}

    def predict_ensemble(self, task: Task, manifest: EnsembleManifest, records: list[TrialRecord]) -> Doubles:
        """Return the predictions without id effects."""

        def get_key(trial: int) -> tuple[int | None, ...]:
            return trial, *map(manifest.replica_limits.get, (trial, *records[trial].bases))

        def predict_member(trial: int) -> Floats:
            if get_key(trial) not in self._cache:
                member = read_served_member(self._run_directory, self._tables, trial, manifest)
                x = append_base_predictions(self._x, [*map(predict_member, member.bases)])
                self._cache[get_key(trial)] = member.model.predict(x)
            return self._cache[get_key(trial)]

        member_predictions = map_columns(predict_member, manifest.members, len(self._x))
        self._cache = dict(zip(map(get_key, manifest.members), member_predictions, strict=True))
        return combine_predictions(
            task, manifest.calibration, zip(manifest.members.values(), member_predictions, strict=True)
        )


def _read_members_with_bases(manifest: EnsembleManifest, load_member: Callable[[int], Member]) -> list[Member]:
    members = [*map(load_member, manifest.members)]
    members += map(load_member, sorted({base for member in members for base in member.bases} - set(manifest.members)))
    return sorted(members, key=lambda member: bool(member.bases))


def assemble_ensemble(run_directory: RunDirectory, tables: StoredTables, manifest: EnsembleManifest) -> Ensemble:
    run_directory.require_trust()
    members = _read_members_with_bases(
        manifest, lambda trial: read_served_member(run_directory, tables, trial, manifest)
    )
    with translate_corruption_errors(run_directory.ensemble):
        return Ensemble(
            tables.encoder, members, manifest.calibration, manifest.id_effects, run_directory.settings.user_metric
        )


def read_members_by_split(
    run_directory: RunDirectory, tables: StoredTables, manifest: EnsembleManifest, records: list[TrialRecord]
) -> list[tuple[Split, list[Member]]]:
    """Return each split that has validation rows, with one replica per member that did not train on those rows."""
    plan = tables.dataset.plan
    members = _read_members_with_bases(
        manifest, lambda trial: read_member(run_directory, tables, trial, manifest.members.get(trial, 0))
    )

    def select_split_replica(member: Member, index: int) -> Member:
        return replace(
            member, model=member.model.select_replicas(np.array([index * records[member.trial].copies_per_split]))
        )

    if not plan.is_shared:
        return [
            (plan.get_splits(records[member.trial].seed)[0], [select_split_replica(member, 0)]) for member in members
        ]
    validation_splits = ((index, split) for index, split in enumerate(plan.fixed) if len(split.validation))
    return [(split, [select_split_replica(member, index) for member in members]) for index, split in validation_splits]
