"""Tables given as Python objects: DataFrames, Arrow streams, dicts, lists of dicts and Series."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from tune_titanic.exceptions import UserError
from tune_titanic.io.frames import from_arrow, from_pandas, get_column_names
from tune_titanic.io.limits import check_size
from tune_titanic.io.normalization import normalize_name
from tune_titanic.io.request import TrainingTableInfo
from tune_titanic.io.table import Table, is_single_row

_SOURCE_NAME = "the DataFrame"


def read_object(source: Any, expected_names: Collection[str], training_info: TrainingTableInfo | None) -> Table:
    try:
        frame = _convert_to_frame(source, expected_names)
    except (ValueError, TypeError) as error:
        raise UserError(f"The {type(source).__name__} cannot be read as a table: {error}") from error
    try:
        if frame is not None:
            check_size(_SOURCE_NAME, 0 if training_info else len(frame), frame.shape[1], is_training=True)
            is_positional = bool(training_info and training_info.headerless)
            return from_pandas(frame.reset_index(drop=True) if is_positional else frame, _SOURCE_NAME)
        if hasattr(source, "__arrow_c_stream__"):
            contents = pa.RecordBatchReader.from_stream(source).read_all()
            check_size(_SOURCE_NAME, 0 if training_info else len(contents), contents.num_columns, is_training=True)
            return from_arrow(contents, _SOURCE_NAME, set(map(normalize_name, expected_names)))
    except (pa.ArrowException, UnicodeError) as error:
        raise UserError(f"The {type(source).__name__} cannot be read as a table: {error}") from error
    raise UserError(
        "A table must be a path, a DataFrame, an Arrow table, a dict, a list of dicts or a Series, "
        f"got {type(source).__name__}."
    )


def _convert_to_frame(source: Any, expected_names: Collection[str]) -> pd.DataFrame | None:
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, Mapping):
        return pd.DataFrame([source] if is_single_row(source) else dict(source))
    if isinstance(source, pd.Series):
        if _is_column(source, expected_names):
            return source.to_frame()
        return source.to_frame().T.reset_index(drop=True).infer_objects()
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        # With dtype=object, integers beside missing values are not rounded to floats.
        return pd.DataFrame(list(source), columns=None if source else list(expected_names), dtype=object)
    return None


def _is_column(series: pd.Series, expected_names: Collection[str]) -> bool:
    """Return whether `series` is one column, like `frame["text"]`, rather than one row, like `frame.iloc[0]`."""
    expected = set(map(normalize_name, expected_names))
    if expected == {normalize_name(str(series.name))}:
        return True
    if expected.intersection(map(normalize_name, get_column_names(series.index))):
        return False
    return isinstance(series.name, str) and series.index.inferred_type != "string"
