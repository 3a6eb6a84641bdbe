"""Overwrite protection: which existing files `predict` and `export` refuse to replace."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tune_titanic.exceptions import UserError
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.utils.streams import is_stream

if TYPE_CHECKING:
    from tune_titanic.schema.schema import Schema

_SIGNATURE_BYTES = 512
_MODEL_SIGNATURE = re.compile(
    rb'.{4}\x00{4}\{"'  # safetensors, as bundles and torch exports are: the header's length, then its JSON
    rb"|\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]"  # ONNX: `ir_version`, then another field of ModelProto
    rb"|PK\x03\x04.{26}[^/]*/data\.pkl",  # torch.save
    re.DOTALL,
)
_MANIFEST_SIGNATURE = re.compile(rb'\{\s*"format":\s*\d+,\s*"settings":')
_RUN_FILE_SIGNATURE = re.compile(_MANIFEST_SIGNATURE.pattern + rb'|\{"op_code":|\{"encoder":|\x93NUMPY')


def check_overwrite(
    path: Path, inputs: Iterable[str | os.PathLike[str]], schema: "Schema", *, writes_model: bool, overwrite: bool
) -> None:
    """Raise `UserError` if writing to `path` would destroy data.

    Args:
        path: The output.
        inputs: The files and runs that the command reads. They are protected even with `overwrite`.
        schema: The model's schema, by which its training table is recognized.
        writes_model: Whether the output is a model, which may replace another model.
        overwrite: Whether protected files other than `inputs` may be replaced.
    """
    input_paths = [Path(source).expanduser() for source in inputs]
    for source in input_paths:
        if RunDirectory(source).requires_file(path) if source.is_dir() else _is_same_file(path, source):
            raise UserError(f"`out` {path} would overwrite an input, {source}. Choose another file.")
    if overwrite or is_stream(path):
        return
    if description := _describe_protected_file(path, input_paths, schema, writes_model):
        raise UserError(f"`out` {path} is {description}. Choose another file, or replace it with `overwrite=True`.")


def _describe_protected_file(path: Path, inputs: list[Path], schema: "Schema", writes_model: bool) -> str | None:
    for run in _find_nearby_runs(path, inputs):
        if run.requires_file(path) or any(_is_same_file(path, output) for output in (run.submission, run.report)):
            return f"a file of the run {run}"
    if not path.is_file():
        return None
    signature = _read_signature(path)
    if path.stat().st_nlink > 1 and _RUN_FILE_SIGNATURE.match(signature):
        return "a hard link to a file of a run"
    if _MODEL_SIGNATURE.match(signature):
        return None if writes_model else "a model file"

    from tune_titanic.api.table_probe import has_model_columns

    if has_model_columns(path, schema):
        return f"a table with the model's inputs and its target {schema.target.name!r}"
    return None


def _find_nearby_runs(path: Path, inputs: list[Path]) -> list[RunDirectory]:
    """Return the runs that contain `path`. For a hard link, also return the siblings of `path` and `inputs`."""
    directories = [*path.absolute().parents[:2], *path.resolve().parents[:2]]
    if path.is_file() and path.stat().st_nlink > 1:
        for parent in {file.resolve().parent for file in (path, *inputs)}:
            with suppress(OSError):
                directories += parent.iterdir()
    return [run for run in map(RunDirectory, dict.fromkeys(directories)) if _is_run(run)]


def _is_run(run: RunDirectory) -> bool:
    """Other programs also write files called `run.json`. A run with a damaged one still has its tables."""
    try:
        return run.manifest.is_file() and bool(
            _MANIFEST_SIGNATURE.match(_read_signature(run.manifest)) or (run.space.is_file() and run.tables.is_dir())
        )
    except OSError:
        return False


def _is_same_file(path: Path, other: Path) -> bool:
    return path.is_file() and other.is_file() and path.samefile(other)


def _read_signature(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)
    return b""
