"""The worker pool of a search: requesting, tracking and releasing workers."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Literal

from tune_titanic.learners.base import Device
from tune_titanic.tuning.quotas import ResourceClaim, ResourceSnapshot, compute_worker_quota
from tune_titanic.tuning.startup_timer import STARTUP_TIMEOUT, StartupTimer

DEVICES: tuple[Device, ...] = ("gpu", "cpu")
_POLL_INTERVAL_SECONDS = 1.0
_MAX_POLL_TIME_FRACTION = 0.02
"""The maximum fraction of the driver's time spent on polling the cluster."""
_ROUND_ROBIN_SECONDS = 20
_WORKER_TIMEOUT_SECONDS = 0.9
"""Just under the poll interval, since a single poll may miss resources that were just released."""
_MAX_ATTEMPTS = 3


@dataclass(eq=False)
class Worker:
    number: int
    device: Device
    state: Literal["asked", "idle", "busy", "unfit"] = "asked"
    name: str = ""
    has_started: bool = False
    """Whether its process is running. It may still be compiling the kernel."""


class WorkerPool:
    """Trials go only to initialized workers, so no trial waits for a node or is timed with a worker's startup."""

    def __init__(
        self,
        search_id: str,
        get_resource_snapshots: Callable[[], dict[Device, ResourceSnapshot]],
        requested_counts: dict[Device, int | None],
        max_workers: float,
        log: Callable[[str], None],
        startup_timer: StartupTimer,
    ) -> None:
        """`requested_counts` are the user's `cpus` and `gpus`. `max_workers` limits the workers of each device type."""
        self.search_id = search_id
        self.expected_worker_count = 0
        """The search's quota of the cluster."""
        self.wait_reason: str | None = None
        """What the search is waiting for, while it has no worker and none is starting, or the start is overdue."""
        self.abort_reason: str | None = None
        """Why workers cannot start, once that has aborted the search."""
        self._get_resource_snapshots, self._log = get_resource_snapshots, log
        self._requested_counts, self._max_workers = requested_counts, max_workers
        self._workers: dict[Device, dict[int, Worker]] = {device: {} for device in DEVICES}
        self._idle_workers: list[Worker] = []
        self._worker_numbers, self._logged_keys = count(), set[str]()
        self._request_limits, self._retention_limits = dict.fromkeys(DEVICES, 0), dict.fromkeys(DEVICES, 0)
        self._next_poll_time, self._last_available_time = -math.inf, math.inf
        self._failed_start_counts: Counter[Device] = Counter()
        self._lost_worker_counts: Counter[str] = Counter()
        self._rejected_gpu_count = 0
        self._startup_timer = startup_timer

    def poll_cluster(self) -> None:
        """Update the worker limits from the cluster's resources, if the poll interval has passed."""
        if (start := time.monotonic()) < self._next_poll_time:
            return
        snapshots, rotation = self._get_resource_snapshots(), int(time.time() // _ROUND_ROBIN_SECONDS)
        self.expected_worker_count = 0
        for device in DEVICES:
            allocated_count, request_count = compute_worker_quota(
                snapshots[device], self.search_id, self._requested_counts[device], rotation
            )
            if device == "cpu" and self._requested_counts["cpu"] is None:  # each GPU's worker needs a core
                gpu_count = sum(member.state in ("idle", "busy") for member in self._workers["gpu"].values())
                is_unclaimed = not any(claim.placed for claim in snapshots["cpu"].claims.values())
                request_count = max(request_count - gpu_count, min(request_count, 1), is_unclaimed)
            request_count = int(min(request_count, self._max_workers))
            request_count = 0 if device == "gpu" and request_count <= self._rejected_gpu_count else request_count
            # A snapshot is not atomic, so a worker is released only after two consecutive polls agree.
            self._retention_limits[device] = max(request_count, self._request_limits[device])
            self._request_limits[device] = request_count
            self.expected_worker_count += min(allocated_count, request_count)
        self._last_available_time = min(self._last_available_time, start)
        self._update_wait_reason(snapshots, start)
        self._check_startup(start)
        self._next_poll_time = start + max(_POLL_INTERVAL_SECONDS, (time.monotonic() - start) / _MAX_POLL_TIME_FRACTION)

    def _update_wait_reason(self, snapshots: dict[Device, ResourceSnapshot], now: float) -> None:
        rejected_count = sum(member.state == "unfit" for member in self._workers["gpu"].values())
        if self.expected_worker_count > rejected_count and (
            any(snapshots[device].free and self._request_limits[device] for device in DEVICES)
            or sum(snapshot.claims.get(self.search_id, ResourceClaim()).placed for snapshot in snapshots.values())
            > rejected_count
        ):
            self.wait_reason, self._last_available_time = None, time.monotonic()
        if now - self._last_available_time < _WORKER_TIMEOUT_SECONDS:
            return
        needed_counts = {device: max(self._request_limits[device], device == "cpu") for device in reversed(DEVICES)}
        self.wait_reason = "; ".join(
            f"it needs {needed} {device.upper()}{'s' * (needed > 1)}, and the cluster has {snapshots[device].total}"
            + ", all in use" * bool(snapshots[device].total)
            for device, needed in needed_counts.items()
            if needed
        )
        self._log_once(f"The search is waiting for workers: {self.wait_reason}.")

    def _check_startup(self, now: float) -> None:
        workers = [worker for by_number in self._workers.values() for worker in by_number.values()]
        if any(worker.state in ("idle", "busy") for worker in workers):
            self._startup_timer.reset_timer()
        elif self.wait_reason and not self.wait_reason.startswith(STARTUP_TIMEOUT):  # no worker is placed
            self._startup_timer.pause_timer()
        else:
            is_initializing = any(worker.has_started and worker.state == "asked" for worker in workers)
            self._startup_timer.advance_timer(now, is_initializing=is_initializing)
            if self._startup_timer.is_overdue:
                self.wait_reason = self._startup_timer.get_message()
                self._log_once(f"The search is waiting for workers: {self.wait_reason}.", key=STARTUP_TIMEOUT)
            if self._startup_timer.has_expired:
                self.abort_reason = self.wait_reason

    def request_worker(self) -> Worker | None:
        """Return a new worker to request from the cluster, or None if the pool is at its limits."""
        for device, workers in self._workers.items():
            if len(workers) < self._request_limits[device]:
                number = next(self._worker_numbers)
                return workers.setdefault(number, Worker(number, device))
        return None

    def on_worker_initialized(self, worker: Worker, name: str, rejection_reason: str | None) -> None:
        worker.name, self._failed_start_counts[worker.device] = name, 0
        if worker.device == "gpu" and self._lost_worker_counts[name] >= _MAX_ATTEMPTS:
            rejection_reason = f"its worker was lost {_MAX_ATTEMPTS} times"
        if rejection_reason:
            worker.state = "unfit"
            self._log_once(f"{name} gets no trials: {rejection_reason}.")
        else:
            self.release_worker(worker)

    def acquire_worker(self) -> Worker | None:
        if not self._idle_workers:
            return None
        (worker := self._idle_workers.pop()).state = "busy"
        return worker

    def release_worker(self, worker: Worker) -> None:
        worker.state = "idle"
        self._idle_workers.append(worker)

    def on_worker_lost(self, worker: Worker, reason: str) -> None:
        """Remove `worker`, so that a replacement is requested, and give up after repeated failed starts."""
        device = worker.device
        del self._workers[device][worker.number]
        self._lost_worker_counts[worker.name] += 1
        self._failed_start_counts[device] += worker.state == "asked"
        if self._failed_start_counts[device] < _MAX_ATTEMPTS * max(1, self._request_limits[device]):
            return
        self._log_once(f"A {device.upper()} worker cannot start: {reason}", key=device)
        if device == "gpu":
            self._requested_counts["gpu"] = self._request_limits["gpu"] = sum(
                member.state != "asked" for member in self._workers["gpu"].values()
            )
        elif all(
            member.state in ("asked", "unfit") for workers in self._workers.values() for member in workers.values()
        ):
            self.abort_reason = reason

    def remove_surplus_workers(self) -> list[Worker]:
        """Return the workers to release. A rejected GPU stays reserved while others work, so no new worker gets it."""
        gpus, released = self._workers["gpu"], []
        if gpus and all(member.state == "unfit" for member in gpus.values()):
            self._rejected_gpu_count, self._request_limits["gpu"], self._retention_limits["gpu"] = len(gpus), 0, 0
        for device, workers in self._workers.items():
            if (surplus_count := len(workers) - self._retention_limits[device]) > 0:
                releasable = [
                    member
                    for state in ("asked", "unfit", "idle")
                    for member in reversed(workers.values())
                    if member.state == state
                ]
                released += [workers.pop(member.number) for member in releasable[:surplus_count]]
        if released:
            self._idle_workers = [member for member in self._idle_workers if member not in released]
        return released

    def _log_once(self, line: str, key: str = "") -> None:
        if (key or line) not in self._logged_keys:
            self._logged_keys.add(key or line)
            self._log(line)
