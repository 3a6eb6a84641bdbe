"""Limits on the model count and byte size of a served ensemble."""

import numpy as np

from tune_titanic.ensemble.manifest import EnsembleManifest
from tune_titanic.ensemble.model import Ensemble
from tune_titanic.ensemble.score_estimation import Score, apply_score_degradation
from tune_titanic.ensemble.synthetic_rows import generate_synthetic_rows
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.utils.arrays import Labels

MAX_LOG_ODDS_MEMBERS = 200
"""Greedy selection needs no such limit, since it takes far fewer members."""
MAX_MODELS = 400
MAX_ENSEMBLE_BYTES = 100_000_000
_SYNTHETIC_ROW_COUNT = 3000


def limit_replicas(
    manifest: EnsembleManifest,
    run_directory: RunDirectory,
    records: list[TrialRecord],
    served_splits: list[bool],
    max_models: int = MAX_MODELS,
) -> EnsembleManifest:
    """Return `manifest` with replica limits that respect `max_models` and `MAX_ENSEMBLE_BYTES`.

    Every member keeps one replica. Each further replica goes to the member where it reduces the variance of the
    weighted mean most.
    """
    trials, is_served = manifest.list_required_trials(records), served_splits or [True]
    replicas_per_split = np.array([records[trial].copies_per_split for trial in trials])
    replica_bytes = np.array([run_directory.trials.count_parameter_bytes(trial) for trial in trials]) / (
        replicas_per_split * len(is_served)
    )
    weights = np.array([max(manifest.members.get(trial, 0), 0.01 * max(manifest.members.values())) for trial in trials])
    available_counts, kept_counts = replicas_per_split * sum(is_served), np.ones(len(trials), int)
    for _ in range(max_models - len(trials)):
        if not (
            allowed := (kept_counts < available_counts)
            & (kept_counts @ replica_bytes + replica_bytes <= MAX_ENSEMBLE_BYTES)
        ).any():
            break
        kept_counts[np.argmax(allowed * weights**2 / (kept_counts * (kept_counts + 1)))] += 1
    replica_limits = {
        trial: int(count)
        for trial, count, available_count in zip(trials, kept_counts, available_counts, strict=True)
        if count < available_count
    }
    return manifest.model_copy(update={"replica_limits": replica_limits})


def estimate_reduced_scores(
    tables: StoredTables, full_ensemble: Ensemble, reduced_ensemble: Ensemble, scores: dict[str, Score]
) -> dict[str, Score]:
    """Estimate the scores of `reduced_ensemble` from `scores`, which are those of `full_ensemble`.

    Validation uses one replica per member, so it cannot measure the gain from averaging replicas. Instead, both
    ensembles predict synthetic rows, and are scored against the label distribution that `full_ensemble` predicts.
    """
    dataset, rng = tables.dataset, np.random.default_rng(0)
    split = next(split for split in dataset.plan.get_splits(0) if split.is_served)
    rows = rng.permutation(len(dataset.labels))[:_SYNTHETIC_ROW_COUNT]
    x, source_rows = generate_synthetic_rows(tables.encoder, dataset.x[split.view, rows], _SYNTHETIC_ROW_COUNT, rng)
    predictions = [ensemble.predict_encoded(x).astype(np.float32) for ensemble in (full_ensemble, reduced_ensemble)]
    label_rows, labels = dataset.task.compute_expected_labels(predictions[0], full_ensemble.calibration)
    labels = Labels(labels.y, labels.row_weights * dataset.labels.row_weights[rows[source_rows[label_rows]]])
    before, after = (
        dataset.task.compute_scores(values[label_rows], labels, ensemble.calibration)
        for values, ensemble in zip(predictions, (full_ensemble, reduced_ensemble), strict=True)
    )
    return apply_score_degradation(dataset.task, scores, before, after)
