"""The options and context that are passed to a file reader."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tune_titanic.io.limits import check_size
from tune_titanic.io.normalization import normalize_name


@dataclass(frozen=True)
class FileOptions:
    """The user's options for reading a file. An option that is not set is detected from the file."""

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    no_header: bool = False


@dataclass(frozen=True)
class TrainingTableInfo:
    """The properties of the training table that determine how a table is read for prediction."""

    encoding: str | None
    headerless: bool
    id_column: str | None
    categorical_columns: Collection[str]
    """Columns in which any word may be a value."""
    missing_tokens: Collection[str]
    """Tokens that denote missing values in numeric columns."""


@dataclass(frozen=True)
class ReadRequest:
    source: str
    options: FileOptions
    expected_names: frozenset[str]
    """The normalized column names that the header is expected to contain."""
    training_info: TrainingTableInfo | None
    max_bytes: int
    is_chunked: bool = False

    def check_size(self, row_count: int, column_count: int) -> None:
        check_size(
            self.source, 0 if self.is_chunked else row_count, column_count, is_training=self.training_info is None
        )

    def count_expected_names(self, cells: Iterable[str]) -> int:
        return len(self.expected_names.intersection(map(normalize_name, cells))) if self.expected_names else 0
