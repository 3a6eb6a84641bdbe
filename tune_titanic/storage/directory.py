"""A run's directory: its files and its writer lock. `docs/formats.md` describes the format."""

import json
import os
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import TypeAdapter

from tune_titanic.exceptions import UserError, format_names
from tune_titanic.storage import migration
from tune_titanic.storage.lease import is_lease_file
from tune_titanic.storage.lock import WriterLock
from tune_titanic.storage.records import StopReason, TrialRecord, make_placeholder_record, read_records
from tune_titanic.storage.settings import Settings
from tune_titanic.storage.trial_files import PARAMETER_PREFIX, TrialFiles
from tune_titanic.utils.files import (
    Tensors,
    check_format,
    is_temporary_file,
    make_directory,
    translate_corruption_errors,
    write_bytes,
)
from tune_titanic.utils.permissions import LOCK_FILE_NAME, apply_umask, compute_umask, read_umask
from tune_titanic.utils.user_code import require_trust

_SETTINGS = TypeAdapter(Settings)


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str], trust_code: bool = False) -> None:
        self.trust_code = trust_code
        self.path = Path(path).expanduser().resolve()
        self.manifest = self.path / "run.json"
        self.space = self.path / "space.toml"
        self.journal = self.path / "study.log"
        self.ensemble = self.path / "ensemble.json"
        self.submission = self.path / "submission.csv"
        self.report = self.path / "report.html"
        self.job = self.path / "job.json"
        self.tables = self.path / "tables"
        self.trials = TrialFiles(self.path / "trials")
        self._lock_file = self.path / LOCK_FILE_NAME
        self._lock = WriterLock(self._lock_file)

    def __str__(self) -> str:
        """Return the shell-quoted path, relative to the working directory if it is inside it."""
        working_directory = Path.cwd()
        use_relative_path = self.path.is_relative_to(working_directory) and not str(
            self.path.relative_to(working_directory)
        ).startswith("-")
        return shlex.quote(str(self.path.relative_to(working_directory) if use_relative_path else self.path))

    @classmethod
    def open_existing(cls, path: str | os.PathLike[str], trust_code: bool = False) -> "RunDirectory":
        run_directory = cls(path, trust_code)
        if not run_directory.manifest.is_file():
            if run_directory._list_partial_files():
                raise UserError(f"{path} is not a run yet. If its search was killed, repeat that command.")
            raise UserError(f"{path} is not a run: it has no run.json. Pass the directory that a search wrote.")
        with translate_corruption_errors(run_directory.manifest):
            check_format(run_directory.path, read_json(run_directory.manifest)["format"], migration.FORMAT_VERSION)
        return run_directory

    def check_unused(self) -> None:
        if self._list_partial_files() is None:
            raise UserError(
                f"{self.path} already exists. Choose another `out`, or continue the run with tune-titanic resume."
            )

    def _list_partial_files(self) -> list[Path] | None:
        """Return the files of a search that was killed while it created the directory, or None if there are others."""
        if not self.path.is_dir():
            return None if self.path.exists() else []
        paths = [path for path in self.path.iterdir() if path != self._lock_file and not is_lease_file(path)]
        if self.tables.is_dir() and not self.tables.is_symlink():
            paths = [*self.tables.iterdir(), *paths]

        def is_run_file(path: Path) -> bool:
            is_table = path.parent == self.tables and path.suffix in (".npy", ".arrow")
            has_known_name = path in (self.space, self.tables / "description.json")
            return path.is_dir() if path == self.tables else is_table or has_known_name or is_temporary_file(path)

        return paths if not paths or (self._lock_file.exists() and all(map(is_run_file, paths))) else None

    @contextmanager
    def lock_for_creation(self, sources: Sequence[os.stat_result | None] = ()) -> Iterator[None]:
        """Lock an empty directory for a new run, and make it no more readable than `sources` (see `compute_umask`)."""
        make_directory(self.path)
        with self.lock_for_writing():
            self.check_unused()
            for path in self._list_partial_files() or []:
                path.rmdir() if path == self.tables else path.unlink()
            for path in (self.path, self._lock_file, *filter(is_lease_file, self.path.iterdir())):
                apply_umask(path, compute_umask(sources, path.stat().st_gid))
            yield

    def restrict_permissions(self) -> None:
        """Apply the run's restriction to the paths that are not created through `utils.files`."""
        if umask := read_umask(self._lock_file):
            tensorboard = self.path / "tensorboard"
            for path in (self.journal, self.tables, tensorboard, *tensorboard.rglob("*")):
                apply_umask(path, umask)

    def requires_file(self, path: Path) -> bool:
        """Return whether `path` is, links to, or would become one of the files that define the run."""
        files = (self.manifest, self.space, self.journal, self.ensemble, self.job, self._lock_file)
        directories = (self.tables, self.trials.directory)
        if any(path.resolve().is_relative_to(required.resolve()) for required in (*files, *directories)):
            return True
        members = (member for directory in directories for member in directory.glob("*"))
        return path.is_file() and any(file.is_file() and file.samefile(path) for file in (*files, *members))

    @property
    def settings(self) -> Settings:
        with translate_corruption_errors(self.manifest):
            document = read_json(self.manifest)
            if unknown_keys := set(document) - {"format", "settings"}:
                raise ValueError(f"unknown keys {sorted(unknown_keys)}")
            return _SETTINGS.validate_python(migration.migrate_settings(document["settings"]))

    def require_trust(self) -> None:
        """Raise a `UserError` if the run holds a user's code that may not be run."""
        if self.settings.has_user_code:
            require_trust(self.path, self.trust_code)

    def write_settings(self, settings: Settings) -> None:
        write_bytes(
            self.manifest,
            json.dumps(
                {"format": migration.FORMAT_VERSION, "settings": _SETTINGS.dump_python(settings, mode="json")}, indent=2
            ).encode(),
        )

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Hold the run's writer lock, which expires if this process dies."""
        with self._lock.acquire_lock(read_umask(self.manifest)):
            try:
                if self.manifest.exists() and read_json(self.manifest)["format"] < migration.FORMAT_VERSION:
                    self.write_settings(self.settings)  # Makes earlier releases refuse the run.
                yield
            finally:
                self.restrict_permissions()

    def is_being_written(self) -> bool:
        """Return whether another object or process holds the writer lock. The test writes nothing."""
        return self._lock.is_held_by_other()

    def is_searching(self) -> bool:
        """Return whether a search is running locally or, according to `job.json`, on a cluster."""
        return self.job.exists() or self.is_being_written()

    def load_records(self) -> list[TrialRecord]:
        """Return the records, indexed by trial number.

        Regardless of the journal, a trial is complete if and only if its file is intact, and no trial is running unless
        a search is.
        """
        saved_numbers = self.trials.list_trial_numbers()  # List first: a search journals a trial before saving it.
        with translate_corruption_errors(self.journal):
            journal = read_records(self.journal)
        is_searching = self.is_searching()
        records = []
        for number in range(max([*saved_numbers, *journal], default=-1) + 1):
            record = journal.get(number) or make_placeholder_record(number)
            if record.state == "complete":
                record = record if self.trials.has_valid_header(number) else _mark_corrupt(record)
            elif number in saved_numbers:
                record = self.trials.read_record(number) or _mark_corrupt(record)
            elif record.state == "running" and not is_searching:
                record = replace(record, state="pruned", reason=StopReason.INTERRUPTED)
            records.append(record)
        return records

    def load_verified_records(self) -> list[TrialRecord]:
        """Verify every trial's file, warn of corrupt ones, and return the records. Requires the writer lock."""
        self.trials.move_corrupt_files()
        records = self.load_records()
        if corrupt_names := [
            f"{record.number:05d}.safetensors" for record in records if record.reason == StopReason.FILE_CORRUPT
        ]:
            warnings.warn(
                f"Continuing without the trials whose files in {self.trials.directory} are damaged or missing: "
                f"{format_names(corrupt_names)}.",
                stacklevel=3,
            )
        return records

    def read_member_weights(self) -> dict[int, float]:
        members = read_json(self.ensemble)["members"] if self.ensemble.exists() else {}
        return {int(number): weight for number, weight in members.items()}

    def read_parameters(self, number: int) -> tuple[Tensors, dict[str, str]]:
        """Return the model parameters of trial `number`, and the metadata of its file."""
        return self._read_trial(number, PARAMETER_PREFIX)

    def read_predictions(self, number: int, name: str = "validation") -> NDArray[Any]:
        (predictions,) = self._read_trial(number, name)[0].values()
        return predictions

    def _read_trial(self, number: int, prefix: str) -> tuple[Tensors, dict[str, str]]:
        if stored := self.trials.read_trial(number, prefix):
            return stored
        raise UserError(
            f"The file of trial {number} in {self.trials.directory} is damaged or missing. "
            f"Form the ensemble without it: tune-titanic ensemble {self}"
        )


def _mark_corrupt(record: TrialRecord) -> TrialRecord:
    return replace(record, state="failed", reason=StopReason.FILE_CORRUPT)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error
