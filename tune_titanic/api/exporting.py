"""Exporting a run's ensemble, or a smaller approximation of it, as one file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from tune_titanic.api.destination import MODEL_FORMATS
from tune_titanic.api.retraining import retrain_trial
from tune_titanic.api.warm_start import list_member_records
from tune_titanic.ensemble.assembly import assemble_ensemble
from tune_titanic.ensemble.bundle import write_bundle
from tune_titanic.ensemble.manifest import EnsembleManifest, read_manifest
from tune_titanic.ensemble.model import Ensemble
from tune_titanic.ensemble.outputs import build_out_of_fold_columns, warn_about_escaped_cells
from tune_titanic.ensemble.score_estimation import Score
from tune_titanic.ensemble.selection import EnsembleSelector
from tune_titanic.ensemble.size_limits import MAX_MODELS, estimate_reduced_scores, limit_replicas
from tune_titanic.exceptions import UserError
from tune_titanic.io.writers import write_table
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tuning.spaces.files import prepend_starting_trials
from tune_titanic.utils.files import write_bytes


def export_ensemble(
    directory: RunDirectory, tables: StoredTables, path: Path, format: str, max_nets: int | None, distill: bool
) -> tuple[int, dict[str, Score]]:
    """Write the run's ensemble to `path`, and return the model count and the scores of what was written."""
    if distill and (max_nets or format not in MODEL_FORMATS):
        raise UserError("`distill` writes one net as a bundle, ONNX or torch file, and excludes `max_nets`.")
    if max_nets or format != "space":  # only the full ensemble's space is written without the user's code
        directory.require_trust()
    full_manifest = read_manifest(directory)
    manifest = _limit_ensemble_size(directory, tables, full_manifest, max_nets) if max_nets else full_manifest
    if format == "space":
        text = prepend_starting_trials(directory.space.read_text("utf-8"), list_member_records(directory, manifest))
        write_bytes(path, text.encode())
        return 0, manifest.scores
    ensemble, scores = assemble_ensemble(directory, tables, manifest), manifest.scores
    if distill:
        from tune_titanic.ensemble.distillation import distill_ensemble  # other exports do not wait for Numba

        ensemble, scores = distill_ensemble(directory, tables, manifest, ensemble, partial(retrain_trial, directory))
    elif manifest != full_manifest:
        scores = estimate_reduced_scores(
            tables, assemble_ensemble(directory, tables, full_manifest), ensemble, full_manifest.scores
        )
    if format == "oof":
        columns = build_out_of_fold_columns(
            EnsembleSelector(directory, tables, directory.settings), tables, manifest, directory.load_records()
        )
        warn_about_escaped_cells(write_table(path, columns), path)
    else:
        write_model(ensemble, path, format)
    return ensemble.model_count, scores


def _limit_ensemble_size(
    directory: RunDirectory, tables: StoredTables, manifest: EnsembleManifest, max_nets: int
) -> EnsembleManifest:
    records, id_effects = directory.load_records(), manifest.id_effects
    if len(manifest.list_required_trials(records)) > max_nets:
        candidates = [
            record if directory.trials.count_parameter_bytes(record.number) else replace(record, state="pruned")
            for record in records
        ]
        manifest = EnsembleSelector(directory, tables, directory.settings).select_ensemble(
            candidates, with_scores=True, max_members=max_nets
        )
        manifest.id_effects = id_effects
    return limit_replicas(manifest, directory, records, tables.served_splits, min(max_nets, MAX_MODELS))


def write_model(ensemble: Ensemble, path: Path, format: str) -> None:
    if format == "onnx":
        from tune_titanic.export.onnx_export import write_onnx

        write_onnx(ensemble, path)
    else:
        write_bundle(ensemble, path, as_state_dict=format == "torch")
