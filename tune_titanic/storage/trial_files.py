"""The files of completed trials: writing, reading and checksum verification."""

import json
import math
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from tune_titanic.exceptions import UserError
from tune_titanic.storage.records import TrialRecord
from tune_titanic.utils.files import (
    Tensors,
    make_directory,
    read_tensors,
    serialize_tensors,
    translate_corruption_errors,
    write_bytes,
)

PARAMETER_PREFIX = "weights/"
"""The prefix of the names of a model's parameter tensors."""
_CHECKSUMS_KEY = "crc32"
_CORRUPTION_ERRORS = (FileNotFoundError, SafetensorError, UserError, ValueError, KeyError, TypeError)


class TrialFiles:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, number: int) -> Path:
        return self.directory / f"{number:05d}.safetensors"

    def list_trial_numbers(self) -> set[int]:
        """Return the numbers of the trials that have a file, including corrupt ones."""
        return {int(path.stem) for path in self.directory.glob("*.*") if path.stem.isdecimal() and _is_trial_file(path)}

    def write_trial(self, record: TrialRecord, architecture: str, tensors: Tensors) -> None:
        make_directory(self.directory)
        self._write_file(record.number, {"record": json.dumps(vars(record)), "architecture": architecture}, tensors)

    def _write_file(self, number: int, metadata: dict[str, str], tensors: Tensors) -> None:
        checksums = json.dumps(_compute_checksums(tensors, metadata))
        write_bytes(self.get_path(number), serialize_tensors(tensors, metadata | {_CHECKSUMS_KEY: checksums}))

    def count_parameter_bytes(self, number: int) -> int:
        """Return the size of trial `number`'s parameters, or 0 if they were dropped. Read only the header."""
        with suppress(*_CORRUPTION_ERRORS), safe_open(self.get_path(number), "numpy") as file:
            names = [name for name in file.keys() if name.startswith(PARAMETER_PREFIX)]  # noqa: SIM118
            return 4 * sum(math.prod(file.get_slice(name).get_shape()) for name in names)
        return 0

    def replace_parameters(self, number: int, parameters: Tensors, architecture: str | None = None) -> bool:
        """Replace the model parameters of trial `number`, and return whether the file was rewritten.

        A trial of format 1 keeps its parameters, since retraining may not reproduce them.
        """
        if not (stored := self.read_trial(number, "")) or _CHECKSUMS_KEY not in stored[1]:
            return False
        tensors = {name: value for name, value in stored[0].items() if not name.startswith(PARAMETER_PREFIX)}
        metadata = stored[1] | ({"architecture": architecture} if architecture else {})
        self._write_file(
            number, metadata, tensors | {PARAMETER_PREFIX + name: value for name, value in parameters.items()}
        )
        return True

    def read_trial(self, number: int, prefix: str) -> tuple[Tensors, dict[str, str]] | None:
        """Return the tensors whose names start with `prefix` and the metadata. None for a missing or corrupt file."""
        try:
            tensors, metadata = read_tensors(self.get_path(number), prefix)
            actual = _compute_checksums({prefix + name: value for name, value in tensors.items()}, metadata)
            # Format 1 has no checksums.
            stored = json.loads(metadata[_CHECKSUMS_KEY]) if _CHECKSUMS_KEY in metadata else actual
            expected = {name: value for name, value in stored.items() if name in metadata or name.startswith(prefix)}
            is_intact = actual == expected and json.loads(metadata["record"])["number"] == number
        except _CORRUPTION_ERRORS:
            return None
        return (tensors, metadata) if is_intact else None

    def read_record(self, number: int) -> TrialRecord | None:
        stored = self.read_trial(number, "")
        with translate_corruption_errors(self.get_path(number)):
            return TrialRecord.from_stored(json.loads(stored[1]["record"])) if stored else None

    def has_valid_header(self, number: int) -> bool:
        """Return whether trial `number`'s header is valid. This detects truncation, but not changed tensor data."""
        try:
            with safe_open(self.get_path(number), "numpy"):
                return True
        except _CORRUPTION_ERRORS:
            return False

    def move_corrupt_files(self) -> None:
        """Verify every file in full, and rename corrupt ones to `.damaged`, which later readers treat as missing."""
        for number in self.list_trial_numbers():
            if (path := self.get_path(number)).exists() and self.read_trial(number, "") is None:
                path.replace(path.with_suffix(".damaged"))


def _is_trial_file(path: Path) -> bool:
    return path.suffix in (".safetensors", ".damaged")


def _compute_checksums(tensors: Tensors, metadata: dict[str, str]) -> dict[str, int]:
    texts = {name: zlib.crc32(metadata[name].encode()) for name in ("record", "architecture")}
    return texts | {name: zlib.crc32(np.ascontiguousarray(value).data) for name, value in tensors.items()}
