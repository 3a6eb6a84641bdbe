"""The entry point for reading a table from a file or an in-memory object."""

import os
from collections.abc import Collection
from pathlib import Path

from tune_titanic.io import files, in_memory
from tune_titanic.io.request import FileOptions, TrainingTableInfo
from tune_titanic.io.table import Source, Table


def read_table(
    source: Source,
    options: FileOptions | None = None,
    expected_names: Collection[str] = (),
    training_info: TrainingTableInfo | None = None,
) -> Table:
    """Read `source` into a `Table`.

    Args:
        options: Overrides for the detected encoding, separator, sheet and header of a file.
        expected_names: Column names that the header is expected to contain.
        training_info: Properties of the training table, if `source` is read for prediction.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return files.read_file(
            path, files.create_read_request(path, options or FileOptions(), expected_names, training_info)
        )
    return in_memory.read_object(source, expected_names, training_info)
