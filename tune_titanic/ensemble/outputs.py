"""The columns of prediction files."""

import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_titanic.ensemble.manifest import EnsembleManifest
from tune_titanic.ensemble.model import Ensemble
from tune_titanic.ensemble.selection import EnsembleSelector
from tune_titanic.exceptions import DataWarning
from tune_titanic.io.table import Table
from tune_titanic.io.writers import Columns
from tune_titanic.schema.labels import ClassificationTarget, Target
from tune_titanic.schema.schema import Schema
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tasks.regression import Regression
from tune_titanic.tasks.task import Calibration, Task
from tune_titanic.utils.arrays import Doubles, Floats


def warn_about_escaped_cells(cell_count: int, path: Path) -> None:
    if cell_count:
        message = (
            f"{cell_count:,} cells of {path.name} were prefixed with ', so that a spreadsheet does not evaluate them "
            "as formulas. A .parquet file keeps them unchanged."
        )
        warnings.warn(message, DataWarning, stacklevel=3)


def _split_by_class(target: ClassificationTarget, probabilities: NDArray[np.floating]) -> dict[str, Floats]:
    return dict(zip(target.classes, probabilities.T.astype(np.float32), strict=True))


def _insert_id_columns(ids: pa.Table | None, columns: Columns) -> Columns:
    id_columns = [] if ids is None else [(name, ids[name].combine_chunks()) for name in ids.column_names]
    return [*id_columns, *columns]


def build_prediction_columns(
    ensemble: Ensemble, table: Table, predictions: Doubles, proba: bool, interval: float | None
) -> Columns:
    target, schema = ensemble.target, ensemble.encoder.table_schema
    if proba and isinstance(target, ClassificationTarget):
        columns = [(name, pa.array(column)) for name, column in _split_by_class(target, predictions).items()]
    else:
        columns = [(target.name, target.to_arrow(ensemble.task.decode_predictions(predictions, ensemble.calibration)))]
    if interval and isinstance(ensemble.task, Regression):
        bounds = ensemble.task.compute_interval_bounds(predictions, ensemble.calibration, interval)
        name_conflicts = {target.name, *schema.id_columns} & {"low", "high"}
        names = [f"{target.name}:{name}" if name_conflicts else name for name in ("low", "high")]
        columns += zip(names, map(pa.array, bounds.T), strict=True)
    return _insert_id_columns(schema.read_ids(table), columns)


def build_submission_columns(
    schema: Schema, task: Task, calibration: Calibration, predictions: Doubles, ids: pa.Table | None
) -> Columns:
    """Return the id and target columns, with probabilities if the metric uses them. Without `ids`, number the rows."""
    target = schema.target
    if (
        task.metric_name
        and task.get_metric(task.metric_name).input_kind == "probabilities"
        and isinstance(target, ClassificationTarget)
    ):
        columns = [(name, pa.array(column)) for name, column in _split_by_class(target, predictions).items()]
        if len(columns) == 2:
            columns = [(target.name, columns[target.positive][1])]
    else:
        columns = [(target.name, target.to_arrow(task.decode_predictions(predictions, calibration)))]
    if ids is None:
        return [("id", pa.array(np.arange(len(predictions)))), *columns]
    return _insert_id_columns(ids, columns)


def build_out_of_fold_columns(
    selector: EnsembleSelector, tables: StoredTables, manifest: EnsembleManifest, records: list[TrialRecord]
) -> Columns:
    schema, rows, plan = tables.encoder.table_schema, selector.stored_predictions.rows, tables.dataset.plan
    members, blend, covered = selector.blend_members(manifest, records)
    columns = [("fold", pa.array(plan.get_fold_indices()[rows]))] if plan.is_shared else []
    columns.append((schema.target.name, schema.target.to_arrow(members.labels.y)))
    columns += _build_masked_columns("ensemble", schema.target, blend, covered)
    for index, trial in enumerate(manifest.members):
        has_prediction = covered if members.prediction_mask is None else members.prediction_mask[index]
        columns += _build_masked_columns(f"trial{trial}", schema.target, members.predictions[index], has_prediction)
    return [("row", pa.array(rows)), *_insert_id_columns(tables.ids and tables.ids.take(rows), columns)]


def _build_masked_columns(name: str, target: Target, predictions: Floats, has_prediction: NDArray[np.bool_]) -> Columns:
    """Return the columns of `predictions`, with nulls where `has_prediction` is false."""
    if isinstance(target, ClassificationTarget):
        by_class = _split_by_class(target, predictions).items()
        return [(f"{name}:{label}", pa.array(column, mask=~has_prediction)) for label, column in by_class]
    return [(name, pa.array(target.create_task().decode_predictions(predictions, Calibration()), mask=~has_prediction))]
