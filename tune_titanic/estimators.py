"""The search as scikit-learn estimators."""

import inspect
import signal
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from tune_titanic.api import checks
from tune_titanic.api.default_directory import find_unused_directory
from tune_titanic.api.destination import FORMATS, MODEL_FORMATS, resolve_export_format, resolve_output_path
from tune_titanic.api.exporting import write_model
from tune_titanic.api.overwrite import check_overwrite
from tune_titanic.api.run import Export, Run
from tune_titanic.api.searching import search
from tune_titanic.api.warm_start import ESTIMATOR_COLUMNS, list_typed_columns
from tune_titanic.config import PARAMETERS, append_args_section
from tune_titanic.datasets.selection import DROPPED_ON_REQUEST
from tune_titanic.exceptions import DataWarning, SearchStopped, UserError, make_unknown_name_error
from tune_titanic.io.limits import MIN_ROWS
from tune_titanic.io.reader import read_table
from tune_titanic.io.table import Table
from tune_titanic.schema.inference import ID_NAME
from tune_titanic.schema.labels import choose_default_positive, infer_target
from tune_titanic.schema.options import ColumnOptions

EXEMPTIONS = dict.fromkeys(
    ("check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"),
    "The check has 9 rows with a weight, and a search needs 10. It also expects equal predictions, and a repeated row, "
    "though equal to a weight in the gradient and the scores, changes the folds and the batches.",
)
"""The `expected_failed_checks` for scikit-learn's `check_estimator`."""
_SILENT_EXCLUSION_REASONS = (DROPPED_ON_REQUEST, "constant", "empty")
_POSITIONAL_PARAMETERS = (
    *("time", "trials", "space", "cutoff", "weights", "metric", "seed"),
    *("cpus", "gpus", "drop", "categorical", "numeric", "address"),
)
_KEYWORD_PARAMETERS = ("text", "order", "folds", "out", "from_run", "trust_code", "learners", "cv")
_HELP_OVERRIDES = {
    "time": "The time limit of each fit, in seconds. With neither `time` nor `trials`: 60.",
    "cutoff": "The maximum validation error of a member; for a regression, in the unit of `metric`.",
    "weights": "The ensemble method: greedy, or for a classification log-odds.",
    "cv": "A scikit-learn splitter, a list of (training, validation) index pairs, or an integer. Excludes `folds`.",
    "out": "Keep the run in this directory, as `run_`. Further fits add `-2`, `-3` and so on to its name.",
}
_EstimatorType = TypeVar("_EstimatorType", bound="_Estimator")


def _declare_parameters(*extra_names: str) -> Callable[[type[_EstimatorType]], type[_EstimatorType]]:
    """Generate an estimator's `__init__` and the `Args` of its docstring from the fields of `SearchConfig`.

    Args:
        *extra_names: The keyword parameters that the estimator has besides the shared ones.
    """
    names = (*_POSITIONAL_PARAMETERS, *_KEYWORD_PARAMETERS, *extra_names)
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        PARAMETERS[name].replace(kind=positional) if name in _POSITIONAL_PARAMETERS else PARAMETERS[name]
        for name in names
    ]
    signature = inspect.Signature([inspect.Parameter("self", positional), *parameters], return_annotation=None)

    def decorate_class(estimator_class: type[_EstimatorType]) -> type[_EstimatorType]:
        def __init__(self: _Estimator, *args: Any, **kwargs: Any) -> None:
            arguments = signature.bind(self, *args, **kwargs).arguments
            for name in names:
                setattr(self, name, arguments.get(name, PARAMETERS[name].default))

        __init__.__signature__ = signature  # type: ignore[attr-defined]  # scikit-learn's `get_params` reads it
        estimator_class.__init__ = __init__  # type: ignore[method-assign]
        estimator_class.__doc__ = append_args_section(estimator_class.__doc__, names, _HELP_OVERRIDES)
        return estimator_class

    return decorate_class


class _Estimator(BaseEstimator):
    if TYPE_CHECKING:  # `_declare_parameters` generates the implementation

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def _run_search(self, X: Any, y: NDArray[Any], groups: Any, sample_weight: Any, name: Any, **options: Any) -> Self:
        frame = _to_dataframe(X, min_row_count=2)
        validate_data(self, frame if _is_table(X) else np.empty(frame.shape, bool), skip_check_array=True)
        self._column_names = frame.columns
        table = read_table(frame if self.order and self.order in frame.index.names else frame.reset_index(drop=True))
        options = self.get_params() | options | {"numeric": self._list_numeric_columns(table)}
        added_columns = {"target": y, "group": groups, "row_weights": sample_weight}
        names = ESTIMATOR_COLUMNS | (
            {"target": name.strip()} if isinstance(name, str) and name.strip() and not table.find_column(name) else {}
        )
        for option, values in added_columns.items():
            if values is not None:
                values = _convert_to_1d(values, ESTIMATOR_COLUMNS[option].strip("()"))
                check_consistent_length(frame, values)
                options[option] = names[option]
                table.columns |= read_table({names[option]: values}).columns
        with tempfile.TemporaryDirectory(prefix="tune-titanic-") as temporary_directory:
            reserved = None if self.out is None else find_unused_directory(self.out)
            options["out"] = reserved.path if reserved else Path(temporary_directory, "run")
            try:
                run = search(table, quiet=True, **options)
            except SearchStopped as error:
                signal.raise_signal(error.signal)
                raise
            self.ensemble_, self.trials_, self.scores_ = run.load(), run.trials, run.scores
            self._run_path = None if self.out is None else run.path
            for column, reason in run.tables.summary.excluded_columns.items():
                if reason not in _SILENT_EXCLUSION_REASONS and column not in ESTIMATOR_COLUMNS.values():
                    warnings.warn(f"The column {column!r} is left out: {reason}.", DataWarning, stacklevel=3)
        if run.stopped_by:  # otherwise a loop of fits, as in cross-validation, would continue
            signal.raise_signal(run.stopped_by)
        return self

    @property
    def run_(self) -> Run:
        """The run, if `out` kept it."""
        if not getattr(self, "_run_path", None):
            raise AttributeError(f"The run is kept only by a fit of {type(self).__name__}(out=DIRECTORY).")
        return Run(self._run_path or "", trust_code=True)

    def export(
        self,
        out: str | PathLike[str],
        format: str | None = None,
        max_nets: int | None = None,
        distill: bool = False,
        *,
        overwrite: bool = False,
    ) -> Export:
        """Write the ensemble to one file. Any export but the full model needs the run that the estimator's `out` keeps.

        Args:
            out: The file.
            format: As in `Run.export`.
            max_nets: Write the best ensemble of at most this many models instead.
            distill: Write one small net instead, which is distilled from the ensemble.
            overwrite: As in `Run.export`.
        """
        check_is_fitted(self)
        if getattr(self, "_has_encoded_labels", False):
            raise UserError("A model file cannot hold these labels as they are. Fit on plain strings or numbers.")
        if self._run_path:
            return self.run_.export(out, format, max_nets, distill, overwrite=overwrite)
        path = resolve_output_path(out)
        format = resolve_export_format(path, checks.validate_choice("format", format, FORMATS))
        if max_nets or distill or format not in MODEL_FORMATS:
            raise UserError(f"This export needs the run. Keep it with {type(self).__name__}(out=DIRECTORY).")
        check_overwrite(path, [], self.ensemble_.encoder.table_schema, writes_model=True, overwrite=overwrite)
        write_model(self.ensemble_, path, format)
        return Export(path, self.ensemble_.model_count, self.scores_)

    def _list_numeric_columns(self, table: Table) -> list[str]:
        """Return `numeric` and the columns of distinct integers, which in `X` are ids only if they are named so."""
        typed_columns = {
            table.require_column(name)
            for names in (self.drop, self.categorical)
            for name in checks.normalize_names(names)
        }
        if self.from_run is not None:  # a type inferred here must not override an inherited option
            source_run = self.from_run if isinstance(self.from_run, Run) else Run(self.from_run)
            typed_columns.update(filter(None, map(table.find_column, list_typed_columns(source_run.directory))))
        distinct_columns = [
            name
            for name, cells in table.columns.items()
            if (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))
            and not (name in typed_columns or name.startswith("Unnamed: ") or ID_NAME.search(name))
            and len(cells[:1000].unique()) == len(cells[:1000])
            and not (cells[:1000].to_numpy(zero_copy_only=False) % 1).any()
        ]
        return [*checks.normalize_names(self.numeric), *distinct_columns]

    def _assign_column_names(self, X: Any) -> Any:
        """Return `X` with the column names of `fit`. An array is matched by position, so it must have all columns."""
        check_is_fitted(self)
        is_dict = isinstance(X, Mapping) and not hasattr(X, "toarray")  # as one kind of sparse matrix is
        if is_dict or (_is_table(X) and hasattr(self, "feature_names_in_")):
            return X
        frame = _to_dataframe(X, min_row_count=0)
        if isinstance(frame.columns, pd.MultiIndex):
            return frame
        validate_data(self, frame if _is_table(X) else np.empty(frame.shape, bool), reset=False, skip_check_array=True)
        return frame.set_axis(self._column_names, axis=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.non_deterministic = self.trials is None or self.time is not None or self.cpus != 1
        return tags


@_declare_parameters("positive", "threshold")
class TuneTitanicClassifier(ClassifierMixin, _Estimator):
    """A classifier whose `fit` runs a search. It sets `classes_`, `ensemble_`, `trials_` and `scores_`.

    `X` is an array, or a pandas, polars or Arrow table with columns of any type. By default, no files remain.

    ```python
    cross_val_score(TuneTitanicClassifier(time=10), X, y, cv=3)
    ```
    """

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Run a search, and keep its ensemble.

        Args:
            X: The training rows.
            y: The class labels.
            groups: Rows with the same value stay in one fold.
            sample_weight: The weight of each row.
        """
        y, name = _validate_target(y, self), getattr(y, "name", None)
        check_classification_targets(y)
        self.classes_, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
        labels, positive = self.classes_.tolist(), None
        if self.positive is not None:
            if self.positive not in labels:
                raise make_unknown_name_error("class for `positive` called", str(self.positive), map(str, labels))
            positive = labels.index(self.positive)
        elif len(labels) == 2:
            by_text = dict(zip(map(str, labels), counts.tolist(), strict=True))
            positive = list(by_text).index(choose_default_positive(by_text))
        self._has_encoded_labels = not _are_labels_preserved(self.classes_)
        search_labels = np.arange(len(labels)) if self._has_encoded_labels else self.classes_
        positive = None if positive is None else search_labels[positive]
        self._run_search(X, search_labels[codes], groups, sample_weight, name, task="classification", positive=positive)
        self._class_indices = [search_labels.tolist().index(label) for label in self.ensemble_.classes_.tolist()]
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Predict probabilities [rows, classes], in the order of `classes_`.

        Args:
            X: The rows to predict.
        """
        table = self._assign_column_names(X)
        probabilities = np.zeros((len(predicted := self.ensemble_.predict_proba(table)), len(self.classes_)))
        probabilities[:, self._class_indices] = predicted  # a class whose rows all have weight 0 stays at 0
        return probabilities

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict one label for each row.

        Args:
            X: The rows to predict.
        """
        table = self._assign_column_names(X)
        indices = pd.Index(self.ensemble_.classes_).get_indexer(self.ensemble_.predict(table))
        return self.classes_[self._class_indices][indices]


@_declare_parameters()
class TuneTitanicRegressor(RegressorMixin, _Estimator):
    """A regressor whose `fit` runs a search. It sets `ensemble_`, `trials_` and `scores_`.

    `X` is an array, or a pandas, polars or Arrow table with columns of any type. By default, no files remain.

    ```python
    TuneTitanicRegressor(time=10).fit(X, y).predict_interval(new, 0.9)
    ```
    """

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Run a search, and keep its ensemble.

        Args:
            X: The training rows.
            y: The numeric targets.
            groups: Rows with the same value stay in one fold.
            sample_weight: The weight of each row.
        """
        numbers = check_array(_validate_target(y, self), ensure_2d=False, dtype=float, input_name="y")
        return self._run_search(X, numbers, groups, sample_weight, getattr(y, "name", None), task="regression")

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Predict one number for each row.

        Args:
            X: The rows to predict.
        """
        table = self._assign_column_names(X)
        return self.ensemble_.predict(table)

    def predict_interval(self, X: Any, interval: float = 0.9) -> NDArray[np.float64]:
        """Predict a lower and an upper bound [rows, 2].

        Args:
            X: The rows to predict.
            interval: The fraction of new rows whose true value should lie between their bounds.
        """
        table = self._assign_column_names(X)
        return self.ensemble_.predict_interval(table, interval)


def _convert_to_1d(values: Any, input_name: str) -> Any:
    """Call `column_or_1d` and name `input_name` in its error. scikit-learn 1.6 always names `y`."""
    try:
        return column_or_1d(values)
    except ValueError as error:
        raise ValueError(str(error).replace("y should be", f"{input_name} should be", 1)) from None


def _validate_target(y: Any, estimator: _Estimator) -> NDArray[Any]:
    if y is None:
        raise UserError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return column_or_1d(y, warn=True)


def _are_labels_preserved(labels: NDArray[Any]) -> bool:
    """Return whether a search keeps `labels` unchanged. Some parse as missing, or as another label's spelling."""
    with suppress(UserError):
        table = read_table({"y": np.tile(labels, MIN_ROWS)})
        target = infer_target(table, "y", ColumnOptions(task="classification"), ".")[0]
        return set(target.to_numpy(slice(None)).tolist()) == set(labels.tolist())
    return False


def _is_table(X: Any) -> bool:
    return hasattr(X, "columns")


def _to_dataframe(X: Any, min_row_count: int) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame):
        return X
    if _is_table(X):
        return pa.table(X).to_pandas(types_mapper=pd.ArrowDtype)
    cells = np.array(X, object) if isinstance(X, list) else X.toarray() if hasattr(X, "toarray") else X
    return pd.DataFrame(
        check_array(cells, dtype=None, ensure_all_finite=False, ensure_min_samples=min_row_count)
    ).infer_objects()
