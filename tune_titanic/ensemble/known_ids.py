"""Fitting the id effects of a run's ensemble, and estimating its scores on rows with known ids."""

import numpy as np

from tune_titanic.ensemble.assembly import MemberPredictions
from tune_titanic.ensemble.id_effects import IdEffectModel, IdEffects
from tune_titanic.ensemble.manifest import EnsembleManifest
from tune_titanic.ensemble.score_estimation import compute_scores_with_intervals
from tune_titanic.ensemble.selection import EnsembleSelector
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables

_MIN_KNOWN_ROWS = 20


class KnownIdFitter:
    """Fits id effects. It caches predictions for the training rows, so an update evaluates only new members."""

    def __init__(self, run_directory: RunDirectory, tables: StoredTables, selector: EnsembleSelector) -> None:
        self._selector, dataset = selector, selector.stored_predictions.dataset
        self._member_predictions = MemberPredictions(run_directory, tables, dataset.x[0])
        self._model = IdEffectModel(
            dataset.task, dataset.labels, tables.id_hashes, tables.duplicates, tables.summary.row_count
        )

    def add_id_effects(self, manifest: EnsembleManifest, records: list[TrialRecord]) -> EnsembleManifest:
        dataset, (_, blend, covered) = (
            self._selector.stored_predictions.dataset,
            self._selector.blend_members(manifest, records),
        )
        task, rows = dataset.task, self._selector.stored_predictions.rows[covered]
        if (has_known_id := self._model.has_known_id[rows]).sum() < _MIN_KNOWN_ROWS:
            return manifest

        def predict_all_rows() -> np.ndarray:
            return self._member_predictions.predict_ensemble(task, manifest, records).astype(np.float32)

        predictions = predict_all_rows() if len(rows) < len(dataset.labels) else np.empty_like(blend)
        predictions[rows] = blend[covered]
        rows, labels = rows[has_known_id], dataset.labels[rows[has_known_id]]
        priors, with_effects = self._model.validate_effects(predictions, rows)
        effects = None
        if priors:
            after, before = (
                np.quantile(task.compute_row_losses(values, labels.y), 0.9)
                for values in (with_effects, predictions[rows])
            )
            scale = np.sqrt(after / before) if task.name == "regression" and after and before else 1.0
            effects = IdEffects(tables=self._model.fit(predict_all_rows(), priors), interval_scale=scale)
        corrections = {name: score.expected - score.validation for name, score in manifest.scores.items()}
        scores = manifest.scores and compute_scores_with_intervals(
            task, with_effects, labels, dataset.plan.groups[rows], manifest.calibration, corrections
        )
        return manifest.model_copy(update={"id_effects": effects, "known_id_scores": scores})
