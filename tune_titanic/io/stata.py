"""Stata files and their value labels."""

import io
from collections.abc import Mapping

import pandas as pd

from tune_titanic.exceptions import UserError, format_names
from tune_titanic.io.frames import from_pandas
from tune_titanic.io.limits import MAX_ROWS, check_expansion
from tune_titanic.io.normalization import normalize_name
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.table import Table


def read_stata(data: bytes, request: ReadRequest) -> Table:
    """Parse the Stata file `data` and apply its value labels.

    pandas' `convert_categoricals` is disabled: it mixes partial labels with numbers, and rejects duplicate labels.
    """
    chunk_row_count = 1000 if b"<strls>GSO" in data else MAX_ROWS  # many rows may refer to one long string
    byte_count, chunks = 0, []
    try:
        with pd.read_stata(io.BytesIO(data), convert_categoricals=False, chunksize=chunk_row_count) as reader:
            for chunk in reader:
                chunks.append(chunk)
                byte_count += chunk.select_dtypes(exclude="number").memory_usage(deep=True).sum()
                if byte_count > request.max_bytes:
                    break
            label_sets = reader.value_labels()
            label_set_names = reader._lbllist  # one per column; pandas has no public accessor
    except Exception as error:  # pandas raises arbitrary exception types for a corrupt file
        raise UserError(f"{request.source} cannot be read as a Stata file: {error}") from error
    check_expansion(request.source, byte_count, request.max_bytes)
    frame = pd.concat(chunks) if chunks else pd.DataFrame()
    request.check_size(*frame.shape)

    partially_labelled = []
    for name, label_set_name in zip(list(frame), label_set_names, strict=False):
        labels = label_sets.get(label_set_name)
        if not labels or not pd.api.types.is_numeric_dtype(frame[name]):
            continue
        counts = frame[name].value_counts()
        if _should_use_labels(name, counts.index, labels, request):
            texts = {value: labels.get(value, str(value)) for value in counts.index}
            byte_count += sum(len(texts[value]) * count for value, count in counts.items())
            check_expansion(request.source, byte_count, request.max_bytes)
            frame[name] = frame[name].map(texts).astype("category")
        else:
            partially_labelled.append(name)
    table = from_pandas(frame, request.source)
    if partially_labelled and not request.training_info:
        table.add_note(
            f"read as numbers, since only some values have value labels: {format_names(partially_labelled)}."
        )
    return table


def _should_use_labels(name: str, values: pd.Index, labels: Mapping[int, str], request: ReadRequest) -> bool:
    """Return whether `labels` replace the distinct `values` of column `name`.

    In training, every value must have a label. For prediction, a model input keeps its training type.
    """
    is_labelled = values.isin(list(labels))
    if request.training_info and request.count_expected_names([name]):
        was_categorical = normalize_name(name) in map(normalize_name, request.training_info.categorical_columns)
        return was_categorical and 2 * is_labelled.sum() >= len(values)
    return bool(is_labelled.all())
