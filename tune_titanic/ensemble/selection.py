"""Selecting a run's ensemble from its stored validation predictions."""

import math
from collections.abc import Callable
from decimal import ROUND_CEILING, Context

import numpy as np
from numpy.typing import NDArray

from tune_titanic.ensemble.manifest import EnsembleCurvePoint, EnsembleManifest, NoEnsembleError
from tune_titanic.ensemble.order_check import check_order, merge_order_check_scores
from tune_titanic.ensemble.predictions import StoredPredictions
from tune_titanic.ensemble.score_estimation import estimate_scores
from tune_titanic.ensemble.size_limits import MAX_LOG_ODDS_MEMBERS
from tune_titanic.ensemble.stacking import has_enough_errors
from tune_titanic.ensemble.weighting import (
    Candidates,
    GreedySelection,
    LogOddsWeighting,
    Mixture,
    Weighting,
    is_within_cutoff,
)
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.settings import EnsembleMethod, Settings
from tune_titanic.storage.tables import StoredTables
from tune_titanic.utils.arrays import Floats
from tune_titanic.utils.formatting import format_score

_SHORTLIST_SIZE = 64
_INITIAL_TRIAL_COUNT = 24
"""The first trials are always candidates of greedy selection: they are diverse by design, and later ones converge."""
_MAX_CELLS = 300_000
"""Rows times prediction width. Above this, greedy selection uses a sample of the rows."""


class EnsembleSelector:
    def __init__(self, run_directory: RunDirectory, tables: StoredTables, settings: Settings) -> None:
        self._run_directory, self._settings, self._order = run_directory, settings, tables.summary.checked_order
        self.stored_predictions = StoredPredictions(run_directory, tables.get_dataset_with_settings(settings))

    def blend_members(
        self, manifest: EnsembleManifest, records: list[TrialRecord]
    ) -> tuple[Candidates, Floats, NDArray[np.bool_]]:
        """Return the members' validation predictions, their blend, and the mask of rows that have a prediction."""
        members = self.stored_predictions.load_candidates([records[number] for number in manifest.members])
        return members, *Mixture(
            np.array(list(manifest.members.values())), manifest.calibration.inverse_temperature
        ).blend_predictions(members)

    def select_ensemble(
        self,
        records: list[TrialRecord],
        *,
        with_scores: bool,
        max_members: int | None = None,
        is_available: Callable[[int], object] = lambda number: True,
    ) -> EnsembleManifest:
        """Select and calibrate an ensemble of `records`. With `with_scores`, also estimate its scores.

        A stacked trial needs all its bases, and is excluded if `max_members` is given. Trials for which `is_available`
        is false still count in the score estimate, and become members only if no other trial qualifies.
        """
        method = "greedy" if max_members and self.stored_predictions.dataset.plan.is_shared else self._settings.weights
        allows_stacking = not max_members and has_enough_errors(records, len(self.stored_predictions.rows))
        usable_bases = {record.number for record in records if record.state == "complete" and allows_stacking}
        shortlist = self._select_candidates(
            [record for record in records if usable_bases.issuperset(record.bases)], method
        )
        candidates = self.stored_predictions.load_candidates(shortlist)
        if method == "greedy" and (stride := math.ceil(candidates.predictions[0].size / _MAX_CELLS)) > 1:
            candidates = candidates.select_rows(np.random.default_rng(0).permutation(len(candidates.labels))[::stride])

        def create_weighting(trials: Candidates) -> Weighting:
            if method == "greedy":
                return GreedySelection(trials, max_members)
            return LogOddsWeighting(
                trials, self._settings.cutoff, min(max_members or MAX_LOG_ODDS_MEMBERS, MAX_LOG_ODDS_MEMBERS)
            )

        is_eligible = np.array([all(map(is_available, (record.number, *record.bases))) for record in shortlist])
        is_eligible |= not is_within_cutoff(
            np.array([record.error for record in shortlist])[is_eligible], self._settings.cutoff
        ).any()
        eligible_mixture = create_weighting(candidates.select_trials(is_eligible))(np.ones(len(candidates.labels), int))
        weights = np.zeros(len(shortlist))
        weights[is_eligible] = eligible_mixture.weights
        mixture = Mixture(weights, eligible_mixture.inverse_temperature)
        blend, covered = mixture.blend_predictions(candidates)
        task, predictions_and_labels = candidates.task, (blend[covered], candidates.labels[covered])
        seconds = max(record.seconds for record in records)
        manifest = EnsembleManifest(
            rule=method,
            cutoff=self._settings.cutoff,
            members={
                record.number: weight for record, weight in zip(shortlist, mixture.weights, strict=True) if weight > 0
            },
            calibration=task.fit_calibration(*predictions_and_labels, mixture.inverse_temperature),
            curve=[
                EnsembleCurvePoint(
                    seconds,
                    task.compute_loss(*predictions_and_labels),
                    task.compute_trial_scores(*predictions_and_labels)["error"],
                )
            ],
        )
        if with_scores:
            manifest.scores = estimate_scores(candidates, create_weighting(candidates), mixture, manifest.calibration)
            if (intervals := manifest.calibration.intervals) and (mae := manifest.scores["mae"]).validation:
                # Selection bias also shrinks the residuals: scale them by expected MAE / validation MAE.
                intervals = intervals.scale_width(mae.expected / mae.validation)
                manifest.calibration = manifest.calibration.model_copy(update={"intervals": intervals})
        if with_scores and self._order:
            manifest.order_check = check_order(self.stored_predictions, records, self._order, manifest.calibration)
            if manifest.order_check and manifest.order_check.is_worse:
                manifest.scores = merge_order_check_scores(manifest.scores, manifest.order_check)
        return manifest

    def _select_candidates(self, records: list[TrialRecord], method: EnsembleMethod) -> list[TrialRecord]:
        """Return the shortlist for `method`. For log-odds it includes trials over the cutoff, which may pass on a
        resample.
        """
        complete, run = [record for record in records if record.state == "complete"], self._run_directory
        if not complete:
            causes = sorted({record.reason for record in records})
            traceback = next((f"\n{record.traceback.rstrip()}" for record in records if record.traceback), "")
            raise NoEnsembleError(
                f"No trial completed ({'; '.join(causes) or 'there was no time to start one'}). "
                f"The run is kept; give it more time with: tune-titanic resume {run} --time 60{traceback}"
            )
        errors, cutoff = np.array([record.error for record in complete], float), self._settings.cutoff
        if not (is_passing := is_within_cutoff(errors, cutoff)).any():
            min_cutoff = Context(4, ROUND_CEILING).create_decimal(repr(float(errors.min())))
            error_label = self.stored_predictions.dataset.task.error_label
            raise NoEnsembleError(
                f"No trial passed the cutoff of {cutoff:g}: the best {error_label} was "
                f"{format_score(errors.min())}. The trials are kept. "
                f"To form an ensemble from the best, run: tune-titanic ensemble {run} --cutoff {min_cutoff:f}"
            )
        if method == "log-odds":
            return [complete[index] for index in np.sort(np.argsort(errors, kind="stable")[: 3 * MAX_LOG_ODDS_MEMBERS])]
        passed = [record for record, passes in zip(complete, is_passing, strict=True) if passes]
        return (
            passed[:_INITIAL_TRIAL_COUNT]
            + sorted(passed[_INITIAL_TRIAL_COUNT:], key=lambda record: record.objective)[:_SHORTLIST_SIZE]
        )
