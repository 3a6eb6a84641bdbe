"""`Ensemble`: prediction with an encoder, weighted members and a calibration."""

import math
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_titanic.ensemble.id_effects import IdEffects
from tune_titanic.ensemble.stacking import append_base_predictions
from tune_titanic.exceptions import DataWarning, UserError
from tune_titanic.io.request import FileOptions
from tune_titanic.io.table import Source, Table, is_single_row
from tune_titanic.learners.base import Model
from tune_titanic.metrics.user_metric import StoredMetric
from tune_titanic.preprocessing.drift import encode_new_rows, read_new_row, read_new_rows
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.ids import IdColumn, hash_row_ids, hash_table_ids
from tune_titanic.schema.labels import ClassificationTarget
from tune_titanic.tasks.regression import Regression
from tune_titanic.tasks.task import Calibration, Task
from tune_titanic.utils.arrays import Doubles, Floats
from tune_titanic.utils.parallel import map_columns

_BLOCK_ROWS = 4096
_MAX_CHUNK_CELLS = 2_000_000


@dataclass(frozen=True)
class Member:
    """A trial's model and its ensemble weight."""

    trial: int
    weight: float
    model: Model
    bases: tuple[int, ...] = ()
    """Trial numbers of the earlier members whose predictions are inputs of this one. Their weight may be 0."""


def combine_predictions(
    task: Task, calibration: Calibration, weighted_predictions: Iterable[tuple[float, Floats]]
) -> Doubles:
    """Return the weighted mean of `weighted_predictions`, after temperature scaling."""
    return task.apply_temperature_scaling(
        sum(np.float64(weight) * predictions for weight, predictions in weighted_predictions),
        calibration.inverse_temperature,
    )


def predict_members(members: list[Member], x: Floats) -> Iterator[tuple[float, Floats]]:
    """Yield each member's weight and its predictions for the encoded rows `x`."""
    bases, base_predictions = {base for member in members for base in member.bases}, dict[int, Floats]()
    for member in members:
        predictions = member.model.predict(
            append_base_predictions(x, [base_predictions[base] for base in member.bases])
        )
        if member.trial in bases:
            base_predictions[member.trial] = predictions
        yield member.weight, predictions


class Ensemble:
    """Predicts the rows of a table that has the training table's columns, in any order.

    A table is a path, a pandas, polars or Arrow table, or a dict of one row or of columns.
    `tune_titanic.load` returns an ensemble.

    ```python
    ensemble = tune_titanic.load("titanic.bundle")
    ensemble.predict("test.csv")  # one label per row
    ensemble.predict_proba("test.csv")  # [rows, classes], in the order of ensemble.classes_
    ```

    Args:
        encoder: Converts a table into the members' input matrix.
        members: The trials' models and their weights, which sum to 1.
        calibration: Converts the members' weighted mean into labels, values and intervals.
        id_effects: Offsets for the predictions of rows with known ids.
        user_metric: Describes the user's metric that the ensemble was selected for, without its code.
    """

    def __init__(
        self,
        encoder: Encoder,
        members: list[Member],
        calibration: Calibration,
        id_effects: IdEffects | None = None,
        user_metric: StoredMetric | None = None,
    ) -> None:
        self.encoder, self.members, self.calibration, self.id_effects = encoder, members, calibration, id_effects
        self.user_metric = user_metric
        self.target = encoder.table_schema.target
        self.task = self.target.create_task()
        self.task.check_calibration(calibration)
        if not math.isclose(sum(member.weight for member in members), 1, abs_tol=1e-6):
            raise ValueError("the members' weights do not sum to 1")
        if any(
            set(member.bases) - {other.trial for other in members[:index]}
            for index, member in enumerate(members)
            if member.bases
        ):
            raise ValueError("a stacking base does not precede its member in `members`")
        if id_effects and max(table.column for table in id_effects.tables) >= len(encoder.repeating_ids):
            raise ValueError("an id effect refers to a column that is not among the repeating ids")

    @property
    def classes_(self) -> NDArray[Any]:
        """The labels, in the order of `predict_proba`'s columns."""
        if not isinstance(self.target, ClassificationTarget):
            raise AttributeError(f"The target {self.target.name!r} is a number, so it has no classes.")
        return self.target.to_numpy(slice(None))

    def predict(self, table: Source, **file_options: Any) -> NDArray[Any]:
        """Return one label or number for each row of `table`.

        Args:
            table: The rows to predict.
            **file_options: For a file: `encoding`, `separator`, `sheet` and `no_header`, as in `search`.
        """
        predictions = self._predict_table(table, file_options)
        return self.target.to_numpy(self.task.decode_predictions(predictions, self.calibration))

    def predict_proba(self, table: Source, **file_options: Any) -> Doubles:
        """Return class probabilities [rows, classes], in the order of `classes_`.

        Args:
            table: The rows to predict.
            **file_options: As in `predict`.
        """
        self.require_classes()
        return self._predict_table(table, file_options)

    def predict_interval(self, table: Source, interval: float = 0.9, **file_options: Any) -> Doubles:
        """Return lower and upper bounds [rows, 2] for a numeric target. Intervals are wider for less certain rows.

        Args:
            table: The rows to predict.
            interval: The coverage: the fraction of new rows whose true value should lie between their bounds.
            **file_options: As in `predict`.
        """
        task = self.require_interval(interval)
        return task.compute_interval_bounds(self._predict_table(table, file_options), self.calibration, interval)

    def encode(self, table: Source, **file_options: Any) -> Floats:
        """Return the float32 input matrix of the members and of the torch export. Id effects are its last columns.

        Args:
            table: The rows to encode.
            **file_options: As in `predict`.
        """
        opened = self._open_table(table, file_options)
        x = encode_new_rows(self.encoder, opened)
        if self.id_effects is None:
            return x
        return np.hstack([x, self.id_effects.compute_offsets(hash_table_ids(self.encoder.repeating_ids, opened))])

    def onnx_inputs(self, table: Source, **file_options: Any) -> dict[str, NDArray[Any]]:
        """Return the inputs of the ONNX export by name, including those that are derived from text or dates.

        Args:
            table: The rows to predict.
            **file_options: As in `predict`.
        """
        from tune_titanic.preprocessing.onnx_inputs import build_input_arrays

        opened = self._open_table(table, file_options)
        ids = {column.name: column.read_values(opened).to_array() for column in self.id_effect_columns}
        return build_input_arrays(self.encoder, opened) | ids

    @property
    def id_effect_columns(self) -> list[IdColumn]:
        """The repeating ids that have effects."""
        return [self.encoder.repeating_ids[table.column] for table in self.id_effects.tables] if self.id_effects else []

    def _open_table(self, table: Source, file_options: dict[str, Any]) -> Table:
        return self.encoder.table_schema.open_table(table, FileOptions(**file_options))

    def require_classes(self) -> None:
        """Raise a `UserError` for a numeric target."""
        if not isinstance(self.target, ClassificationTarget):
            raise UserError(
                f"The target {self.target.name!r} is a number, so there are no probabilities. "
                "For bounds, use predict_interval (`interval=0.9`)."
            )

    def require_interval(self, interval: float) -> Regression:
        """Return the regression task. Raise a `UserError` for a class target or an invalid `interval`.

        Args:
            interval: As in `predict_interval`.
        """
        if not isinstance(self.task, Regression):
            raise UserError(
                f"The target {self.target.name!r} has classes, so there is no interval. "
                "Use predict_proba (`proba=True`)."
            )
        if not (isinstance(interval, Real) and 0 < interval < 1):
            raise UserError(f"`interval` must be a fraction between 0 and 1, such as 0.9, got {interval!r}.")
        row_count = self.calibration.intervals and self.calibration.intervals.row_count
        if row_count and (row_count + 1) * (1 - float(interval)) < 2 - 1e-9:
            warnings.warn(
                f"{row_count:,} validation rows cannot support an interval of {interval}: it needs "
                f"{2 / (1 - float(interval)) - 1:,.0f}. Its bounds are extrapolated, and may cover fewer rows.",
                DataWarning,
                stacklevel=3,
            )
        return self.task

    def _predict_table(self, table: Any, file_options: dict[str, Any]) -> Doubles:
        if is_single_row(table):
            values = read_new_row(self.encoder, table)
            predictions = self.predict_encoded(self.encoder.encode_all(values))
            if self.id_effects is None:
                return predictions
            return self.id_effects.apply_effects(
                self.task, predictions, hash_row_ids(self.encoder.repeating_ids, table)
            )
        return np.concatenate(
            [predictions for _, predictions in self.predict_in_chunks(table, FileOptions(**file_options))]
        )

    def predict_in_chunks(self, source: Source, options: FileOptions) -> Iterator[tuple[Table, Doubles]]:
        """Yield chunks of `source` with their undecoded predictions, while a thread reads the next chunk.

        Args:
            source: The rows to predict.
            options: How to read `source` if it is a file.
        """
        chunks, warned = self.encoder.table_schema.iter_chunks(source, options), set[str]()
        table = next(chunks, None)
        with ThreadPoolExecutor(1) as reader:
            while table:
                next_table = reader.submit(next, chunks, None) if table.row_count > _BLOCK_ROWS else None
                yield from self._predict_chunks(table, warned)
                table = next_table.result() if next_table else next(chunks, None)

    def _predict_chunks(self, table: Table, warned: set[str]) -> Iterator[tuple[Table, Doubles]]:
        """Yield slices of `table` with their predictions, which have at most `_MAX_CHUNK_CELLS` cells."""
        values = read_new_rows(self.encoder, table, warned)

        def predict_block(start: int) -> Doubles:
            return self.predict_encoded(
                self.encoder.encode_rows(values, start, min(start + _BLOCK_ROWS, table.row_count))
            )

        chunk_size = _BLOCK_ROWS * (_MAX_CHUNK_CELLS // (_BLOCK_ROWS * self.task.width))
        for start in range(0, max(table.row_count, 1), chunk_size):
            chunk = table.slice_rows(start, min(start + chunk_size, table.row_count))
            starts = range(start, start + max(chunk.row_count, 1), _BLOCK_ROWS)
            predictions = np.concatenate(
                map_columns(predict_block, starts, (chunk.row_count - _BLOCK_ROWS) * (4 + self.model_count))
            )
            if self.id_effects:
                id_hashes = hash_table_ids(self.encoder.repeating_ids, chunk)
                predictions = self.id_effects.apply_effects(self.task, predictions, id_hashes)
            yield chunk, predictions

    def predict_encoded(self, x: Floats) -> Doubles:
        """Return the undecoded predictions [rows, `task.width`], without id effects.

        Args:
            x: Encoded rows, as `encode` returns them.
        """
        return combine_predictions(self.task, self.calibration, predict_members(self.members, x))

    @property
    def model_count(self) -> int:
        return sum(member.model.replica_count for member in self.members)

    def __repr__(self) -> str:
        return (
            f"<Ensemble of {self.model_count} models from {len(self.members)} trials, predicting {self.target.name!r}>"
        )
