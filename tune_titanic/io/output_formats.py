"""Mapping from an output file's suffixes to its table format and compression."""

from pathlib import PurePath
from typing import NamedTuple

from tune_titanic.exceptions import UserError

_FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), "feather"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".xlsx": "xlsx",
}
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
_UNSUPPORTED_SUFFIXES = (
    *(".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".psv", ".xml"),
    *(".dta", ".arff", ".sav", ".sas7bdat", ".xpt", ".rds", ".rda", ".rdata", ".mat"),
    *(".orc", ".avro", ".h5", ".hdf", ".hdf5", ".pkl", ".pickle", ".npy", ".npz", ".db", ".sqlite", ".duckdb", ".dbf"),
    *(".zst", ".zstd", ".lz4", ".lzma", ".br", ".7z", ".rar", ".tar", ".tgz"),
)


class TableFormat(NamedTuple):
    name: str
    compression: str | None
    """One of `_COMPRESSION_SUFFIXES`."""


def split_suffixes(path: PurePath) -> tuple[str, str | None]:
    """Return the lower-case suffix of the contents, and that of the compression if there is one."""
    suffix = path.suffix.lower()
    return (PurePath(path.stem).suffix.lower(), suffix) if suffix in _COMPRESSION_SUFFIXES else (suffix, None)


def has_table_suffix(path: PurePath) -> bool:
    suffix, compression = split_suffixes(path)
    return compression is not None or suffix in _FORMAT_BY_SUFFIX


def check_suffix_is_supported(path: PurePath) -> None:
    if (suffix := split_suffixes(path)[0]) in _UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"Cannot write {path.name}: the {suffix} format is not supported for output. Tables are written as "
            f"{', '.join(_FORMAT_BY_SUFFIX)}, optionally followed by {', '.join(_COMPRESSION_SUFFIXES)}."
        )


def get_table_format(path: PurePath) -> TableFormat:
    """Return the format of `path`: CSV for an unknown suffix. Raise `UserError` for a known format without a writer."""
    check_suffix_is_supported(path)
    suffix, compression = split_suffixes(path)
    return TableFormat(_FORMAT_BY_SUFFIX.get(suffix, "csv"), compression)
