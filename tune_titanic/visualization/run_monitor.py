"""Cached access to the runs of a dashboard. Runs are opened without `trust_code`, so no stored code is executed."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from tune_titanic.ensemble.manifest import EnsembleManifest, read_manifest
from tune_titanic.ensemble.score_estimation import Score
from tune_titanic.exceptions import UserError
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tasks.task import Task
from tune_titanic.utils.formatting import format_score
from tune_titanic.visualization.messages import get_metric_label, rank_complete_trials, sort_scores

T = TypeVar("T")
_MAX_REFRESH_CPU_FRACTION = 0.1
"""The fraction of one core that each view of a changing run may use, so that its search is not slowed."""
_CLUSTER_POLL_SECONDS = 5
_CLUSTER_POLL_LOCK = threading.Lock()
"""Ray's client is configured by environment variables, so only one cluster is polled at a time."""


@dataclass(frozen=True, eq=False)
class RunSnapshot:
    state: str
    tables: StoredTables
    task: Task
    records: list[TrialRecord]
    ensemble_manifest: EnsembleManifest | None

    @property
    def target(self) -> str:
        return self.tables.encoder.table_schema.target.name

    @property
    def seconds(self) -> float:
        return max((record.seconds for record in self.records), default=0)

    @property
    def scores(self) -> dict[str, Score]:
        """The ensemble's stored scores, with the chosen metric first. Empty until the search has finished."""
        return sort_scores(self.ensemble_manifest.scores, self.task) if self.ensemble_manifest else {}

    @property
    def score_summary(self) -> str:
        """The ensemble's validation scores. A user's metric is known only for single trials until the search ends."""
        if self.ensemble_manifest is None:
            return ""
        values = {get_metric_label(name): score.validation for name, score in [*self.scores.items()][:2]}
        if not values and self.ensemble_manifest.curve:
            point = self.ensemble_manifest.curve[-1]
            values = {self.task.error_label: point.error, self.task.loss_label: point.loss}
            if (metric := self.task.user_metric) and (ranked := rank_complete_trials(self.records)):
                values[f"best trial's {metric.label}"] = ranked[0].scores[metric.label]
        return ", ".join(f"{label} {format_score(value)}" for label, value in values.items())


class RunMonitor:
    def __init__(self, path: Path, number: int) -> None:
        self.directory, self.number = RunDirectory(path), number
        self.name, self.url = os.fsencode(path.name).decode(errors="replace"), f"/runs/{quote(os.fsencode(path.name))}/"
        self._locks, self._view_cache = dict[str, threading.Lock](), dict[str, tuple[Any, float, Any]]()
        self._cluster_status, self._next_poll_time = "Polling the cluster.", 0.0

    def _get_cached(self, name: str, version: object, compute_value: Callable[[], T]) -> T:
        """Return the cached value `name`. Recompute it if `version` changed, at a limited rate during a search."""
        with self._locks.setdefault(name, threading.Lock()):
            start, (cached_version, next_refresh_time, value) = (
                time.monotonic(),
                self._view_cache.get(name, (None, 0.0, None)),
            )
            if version != cached_version and (start >= next_refresh_time or not self.directory.is_being_written()):
                value = compute_value()
                self._view_cache[name] = version, start + (time.monotonic() - start) / _MAX_REFRESH_CPU_FRACTION, value
            return value

    def get_view(self, name: str, build_view: Callable[[RunSnapshot], T]) -> T:
        """Return `build_view(snapshot)` for a recent snapshot, cached under `name`."""
        return self._get_cached(name, snapshot := self.get_snapshot(), lambda: build_view(snapshot))

    @cached_property
    def _tables(self) -> StoredTables:
        return StoredTables(RunDirectory.open_existing(self.directory.path))

    def get_snapshot(self) -> RunSnapshot:
        directory = self.directory

        def read_snapshot() -> RunSnapshot:
            tables = self._tables
            manifest, settings = read_manifest(directory) if directory.ensemble.exists() else None, directory.settings
            state = "finished" if manifest and manifest.scores else "stopped"
            state = "detached" if directory.job.exists() else "searching" if directory.is_being_written() else state
            task = tables.create_task(settings)
            return RunSnapshot(state, tables, task, directory.load_records(), manifest)

        files = (directory.manifest, directory.journal, directory.ensemble, directory.job)
        version = [directory.is_being_written(), *(path.exists() and path.stat().st_ctime_ns for path in files)]
        return self._get_cached("snapshot", version, read_snapshot)

    @property
    def cluster_status(self) -> str | None:
        """The last polled status of a detached run's job, or None if the run is not detached."""
        if not self.directory.job.exists():
            return None
        if time.monotonic() > self._next_poll_time:
            self._next_poll_time = float("inf")
            threading.Thread(target=self._poll_cluster_status, daemon=True).start()
        return self._cluster_status

    def _poll_cluster_status(self) -> None:
        from tune_titanic.execution import jobs

        try:
            with _CLUSTER_POLL_LOCK:
                state, output = jobs.get_status(self.directory, unasked=True)
            progress_lines = [line for line in output.splitlines() if " | " in line] if state == "running" else []
            self._cluster_status = f"On the cluster: {state}. {''.join(progress_lines[-1:])}"
        except UserError as error:
            self._cluster_status = str(error)
        finally:
            self._next_poll_time = time.monotonic() + _CLUSTER_POLL_SECONDS


class RunRegistry:
    """The run at `path`, or the runs that are currently its subdirectories."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock, self._monitors = path, threading.Lock(), dict[tuple[Path, int], RunMonitor]()
        self.is_single_run = RunDirectory(path).manifest.exists()

    def list_runs(self) -> list[RunMonitor]:
        """Return the monitors. Their numbers are stable; a run that reuses a deleted run's name gets a new one."""
        monitors = []
        with self._lock:
            for path in (
                [self.path] if self.is_single_run else sorted(file.parent for file in self.path.glob("*/run.json"))
            ):
                with suppress(OSError):
                    key = path, RunDirectory(path).tables.stat().st_mtime_ns
                    monitors.append(self._monitors.setdefault(key, RunMonitor(path, len(self._monitors))))
        return monitors
