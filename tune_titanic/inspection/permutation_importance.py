"""Permutation importance: the increase in the ensemble's validation loss when a column is shuffled."""

import numpy as np

from tune_titanic.ensemble.assembly import read_members_by_split
from tune_titanic.ensemble.manifest import EnsembleManifest
from tune_titanic.ensemble.model import predict_members
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables

_OPERATION_BUDGET = 1e10
_SAMPLE_ROW_BOUNDS = (100, 2000)
_MAX_COLUMNS = 100
_MAX_MODELS = 300
_CELLS_PER_BATCH = 4_000_000


def compute_column_importance(
    directory: RunDirectory,
    tables: StoredTables,
    manifest: EnsembleManifest,
    records: list[TrialRecord],
    effort: int = 1,
) -> dict[str, float]:
    """Return the importance of each source column, in descending order.

    Each row is predicted by the models that did not train on it. The computation is bounded in proportion to `effort`:
    a large ensemble is evaluated on fewer rows, and only the columns that it uses most are shuffled.
    """
    dataset, indices_by_column, rng = tables.dataset, tables.encoder.group_by_source_column(), np.random.default_rng(0)
    task, width, splits = dataset.task, dataset.x.shape[-1], read_members_by_split(directory, tables, manifest, records)
    if manifest.rule == "log-odds" and (stride := len(splits) * len(splits[0][1]) // (_MAX_MODELS * effort)) > 1:
        splits = [(split, members[index % stride :: stride]) for index, (split, members) in enumerate(splits)]
    member_usages = [
        (member.weight, member.model.estimate_column_usage(width)[:width])
        for _, members in splits[:2]
        for member in members
    ]
    total_usage = np.sum([weight * usage / (usage.sum() or 1) for weight, usage in member_usages], axis=0)
    names = sorted(indices_by_column, key=lambda name: -total_usage[indices_by_column[name]].sum())[
        : _MAX_COLUMNS * effort
    ]

    predictable = dataset.plan.get_predictable_rows()
    cost = sum(len(split.validation) * member.model.cost for split, members in splits for member in members)
    row_count = np.clip(
        effort * _OPERATION_BUDGET * len(predictable) / (cost * len(names)),
        _SAMPLE_ROW_BOUNDS[0],
        _SAMPLE_ROW_BOUNDS[1] * effort**0.5,
    )
    sample = rng.permutation(predictable)[: int(row_count)]
    shuffled_indices = [[], *(indices_by_column[name] for name in names)]
    sums, weight_sums = (
        np.zeros((len(shuffled_indices), len(sample), task.width), np.float32),
        np.zeros(len(sample), np.float32),
    )
    for split, members in splits:
        if not len(held_out := np.flatnonzero(np.isin(sample, split.validation))):
            continue
        x, donor_rows = (
            dataset.x[split.view, rows] for rows in (sample[held_out], rng.choice(split.validation, len(held_out)))
        )
        batch_size = _CELLS_PER_BATCH // x.size + 1
        for start in range(0, len(shuffled_indices), batch_size):
            batch = np.repeat(x[None], len(shuffled_indices[start : start + batch_size]), axis=0)
            for variant, columns in zip(batch, shuffled_indices[start:], strict=False):
                variant[:, columns] = donor_rows[:, columns]
            total = sum(
                weight * predictions for weight, predictions in predict_members(members, batch.reshape(-1, width))
            )
            sums[start : start + batch_size, held_out] += np.reshape(total, (len(batch), len(held_out), -1))
        weight_sums[held_out] += sum(member.weight for member in members)
    inverse_temperature, labels = manifest.calibration.inverse_temperature, dataset.labels[sample[weight_sums > 0]]
    baseline_loss, *losses = (
        task.compute_loss(
            task.apply_temperature_scaling(
                prediction_sum[weight_sums > 0] / weight_sums[weight_sums > 0, None], inverse_temperature
            ),
            labels,
        )
        for prediction_sum in sums
    )
    importances = {name: loss - baseline_loss for name, loss in zip(names, losses, strict=True)}
    return dict(sorted(importances.items(), key=lambda item: -item[1]))
