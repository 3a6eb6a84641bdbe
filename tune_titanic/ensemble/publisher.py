"""Updating a run's `ensemble.json` and `submission.csv`, and pruning the checkpoints that they do not need."""

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from tune_titanic.ensemble.assembly import MemberPredictions
from tune_titanic.ensemble.known_ids import KnownIdFitter
from tune_titanic.ensemble.manifest import EnsembleCurvePoint, EnsembleManifest, NoEnsembleError, read_manifest
from tune_titanic.ensemble.outputs import build_submission_columns
from tune_titanic.ensemble.selection import EnsembleSelector
from tune_titanic.ensemble.size_limits import limit_replicas
from tune_titanic.exceptions import UserError
from tune_titanic.io.writers import write_table
from tune_titanic.learners.base import BUILT_IN_LEARNERS, TrainingResult
from tune_titanic.storage import checkpoint_retention
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.settings import Settings
from tune_titanic.storage.tables import StoredTables, TestRows
from tune_titanic.utils.files import write_bytes
from tune_titanic.utils.parallel import map_in_threads

_RETRAIN_WARNING_SECONDS = 10
_MAX_CURVE_POINTS = 400
_MAX_RETRAINED_LOSS_RATIO = 1.1
"""Another processor or backend rounds differently, so retrained models are similar but not identical."""


def _append_curve_point(curve: list[EnsembleCurvePoint], new_point: EnsembleCurvePoint) -> list[EnsembleCurvePoint]:
    """Append `new_point`. Beyond `_MAX_CURVE_POINTS`, remove the point whose neighbours are closest in time."""
    curve = [*(point for point in curve if point.seconds < new_point.seconds), new_point]
    if len(curve) > _MAX_CURVE_POINTS:
        del curve[min(range(1, len(curve) - 1), key=lambda index: curve[index + 1].seconds - curve[index - 1].seconds)]
    return curve


class EnsemblePublisher:
    """Writes the current ensemble to a run. It caches test predictions, so an update evaluates only new members."""

    def __init__(
        self,
        run_directory: RunDirectory,
        tables: StoredTables,
        settings: Settings,
        retrain: Callable[[TrialRecord], TrainingResult],
        reproducible_learners: Collection[str] = tuple(BUILT_IN_LEARNERS),
    ) -> None:
        self.selector = EnsembleSelector(run_directory, tables, settings)
        self.escaped_cell_count = 0
        """The number of submission cells that were escaped because a spreadsheet would evaluate them as formulas."""
        self._run_directory, self._tables, self._retrain = run_directory, tables, retrain
        self._retention_policy = checkpoint_retention.CheckpointRetentionPolicy(run_directory)
        self._test_predictions = MemberPredictions(run_directory, tables, tables.test.x) if tables.test else None
        self._known_id_fitter = (
            KnownIdFitter(run_directory, tables, self.selector) if tables.encoder.repeating_ids else None
        )
        self._reproducible_learners, self._irreproducible_trials = reproducible_learners, set[int]()
        self._curve: list[EnsembleCurvePoint] = []
        with suppress(UserError):
            self._curve = read_manifest(run_directory).curve

    def publish_ensemble(
        self, records: list[TrialRecord], *, is_final: bool, allow_retraining: bool = False
    ) -> EnsembleManifest:
        """Select an ensemble from `records`, write it and the submission, and prune checkpoints.

        Only with `allow_retraining` may a trial whose checkpoint was dropped replace one that has a checkpoint.
        """
        spare_bytes = checkpoint_retention.FINAL_SPARE_BYTES if is_final else checkpoint_retention.SEARCH_SPARE_BYTES
        try:
            manifest = self.selector.select_ensemble(
                records,
                with_scores=is_final,
                is_available=lambda number: (
                    self._retention_policy.get_checkpoint_size(number)
                    or (allow_retraining and self._can_retrain(records[number]))
                ),
            )
        except NoEnsembleError:
            if not self._run_directory.ensemble.exists():
                self._retention_policy.prune_checkpoints((), records, spare_bytes)
            raise
        dropped = [
            records[trial]
            for trial in manifest.list_required_trials(records)
            if not self._retention_policy.get_checkpoint_size(trial)
        ]
        self._restore_checkpoints(dropped)
        if unavailable := {
            record.number for record in dropped if not self._retention_policy.get_checkpoint_size(record.number)
        }:
            remaining_records = [
                replace(record, state="pruned") if record.number in unavailable else record for record in records
            ]
            return self.publish_ensemble(remaining_records, is_final=is_final, allow_retraining=allow_retraining)
        manifest = limit_replicas(manifest, self._run_directory, records, self._tables.served_splits)
        if self._known_id_fitter:
            manifest = self._known_id_fitter.add_id_effects(manifest, records)
        self._curve = manifest.curve = _append_curve_point(self._curve, manifest.curve[-1])
        write_bytes(self._run_directory.ensemble, manifest.model_dump_json(indent=2).encode())
        if self._tables.test:
            self._write_submission(manifest, records, self._tables.test)
        running_bases = [base for record in records if record.state == "running" for base in record.bases]
        self._retention_policy.prune_checkpoints(
            {*manifest.list_required_trials(records), *running_bases}, records, spare_bytes
        )
        return manifest

    def _can_retrain(self, record: TrialRecord) -> bool:
        return record.learner in self._reproducible_learners and record.number not in self._irreproducible_trials

    def _restore_checkpoints(self, records: list[TrialRecord]) -> None:
        """Train `records` again, and store the models whose validation loss is still that of their predictions."""
        records = list(filter(self._can_retrain, records))

        def restore_checkpoint(record: TrialRecord) -> None:
            result = self._retrain(record)
            if result.loss > _MAX_RETRAINED_LOSS_RATIO * (record.loss or 0) + 1e-9:
                self._irreproducible_trials.add(record.number)
                return
            model = result.model
            self._run_directory.trials.replace_parameters(
                record.number, model.parameters, model.architecture.model_dump_json()
            )
            self._retention_policy.discard_cached_size(record.number)

        if (seconds := sum(record.train_seconds for record in records)) > _RETRAIN_WARNING_SECONDS:
            message = f"Training {len(records)} trials again, whose weights were dropped: {seconds:.0f} core-seconds."
            warnings.warn(message, stacklevel=5)
        map_in_threads(restore_checkpoint, records)

    def _write_submission(self, manifest: EnsembleManifest, records: list[TrialRecord], test: TestRows) -> None:
        assert self._test_predictions
        task, schema = self.selector.stored_predictions.dataset.task, self._tables.encoder.table_schema
        predictions = self._test_predictions.predict_ensemble(task, manifest, records)
        if manifest.id_effects:
            predictions = manifest.id_effects.apply_effects(task, predictions, test.id_hashes)
        columns = build_submission_columns(schema, task, manifest.calibration, predictions, test.ids)
        self.escaped_cell_count = write_table(self._run_directory.submission, columns)
