"""Validating the `out` argument of `predict` and `export`: the path, and the export format that it stands for."""

import fcntl
import os
from pathlib import Path

from tune_titanic.exceptions import UserError
from tune_titanic.io.output_formats import check_suffix_is_supported, has_table_suffix, split_suffixes
from tune_titanic.utils.streams import STANDARD_OUTPUT, find_descriptor, is_stream

MODEL_FORMATS = ("bundle", "onnx", "torch")
FORMATS = (*MODEL_FORMATS, "oof", "space")
_FORMATS_BY_SUFFIX = {
    ".bundle": ("bundle",),
    ".safetensors": ("bundle", "torch"),
    ".onnx": ("onnx",),
    ".pt": ("torch",),
    ".pth": ("torch",),
    ".toml": ("space",),
}
"""The export formats that each suffix allows. The first is the default."""


def resolve_output_path(out: str | os.PathLike[str]) -> Path:
    """Return `out` as a path that can be written to. The string `-` is standard output."""
    path = STANDARD_OUTPUT if out == "-" else Path(out).expanduser()
    directory = Path(os.path.realpath(path)).parent
    if (descriptor := find_descriptor(path)) is not None:
        if not _is_open_for_writing(descriptor):
            raise UserError(f"`out` {out} names the file descriptor {descriptor}, which is not open for writing.")
    elif path.is_dir() or not (is_stream(path) or directory.is_dir()):
        raise UserError(f"`out` must name a file in an existing directory, got {out}.")
    elif not is_stream(path) and not os.access(directory, os.W_OK | os.X_OK):
        raise UserError(f"`out` {out} is in the directory {directory}, which is not writable.")
    return path


def resolve_export_format(path: Path, format: str | None) -> str:
    """Return `format`, or if it is None the one that the suffix of `path` stands for. A contradiction is an error."""
    check_suffix_is_supported(path)
    suffix, compression = split_suffixes(path)
    if compression and suffix in _FORMATS_BY_SUFFIX:
        raise UserError(f"Cannot write {path.name}: only tables are compressed. Remove the suffix {compression}.")
    allowed = ("oof",) if has_table_suffix(path) else _FORMATS_BY_SUFFIX.get(suffix, FORMATS)
    if format is not None and format not in allowed:
        raise UserError(
            f"`format={format!r}` contradicts `out={path.name!r}`, whose suffix {path.suffix} stands for "
            f"{' or '.join(allowed)}. Change one of them."
        )
    return format or allowed[0]


def _is_open_for_writing(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    except (OSError, OverflowError):
        return False
