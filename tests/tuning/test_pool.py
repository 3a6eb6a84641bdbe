"""Worker requests and releases on a simulated cluster."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_titanic.tuning import pool as pools
from tune_titanic.tuning.pool import DEVICES, WorkerPool
from tune_titanic.tuning.quotas import ResourceClaim, ResourceSnapshot, compute_worker_quota
from tune_titanic.tuning.startup_timer import StartupTimer


class Cluster:
    """Schedules requests in order. The `rejected_count` slow GPUs are allocated first, as Ray would."""

    def __init__(self, cpus, gpus=0, rejected_count=0):
        self.total, self.rejected_count = {"cpu": cpus, "gpu": gpus}, rejected_count
        self.requests, self.pools, self.lines = {}, [], []

    def start_search(self, cpus=None, gpus=None, trials=1000):
        self.pools.append(
            WorkerPool(
                str(len(self.pools)),
                self.get_snapshots,
                {"cpu": cpus, "gpu": gpus},
                trials,
                self.lines.append,
                StartupTimer(is_local=True),
            )
        )
        return self.pools[-1]

    def get_snapshots(self):
        def get_snapshot(device):
            requests = [
                (pool.search_id, worker.state != "asked")
                for worker, pool in self.requests.items()
                if worker.device == device
            ]
            claims = {
                name: ResourceClaim(requests.count((name, True)), requests.count((name, False))) for name, _ in requests
            }
            return ResourceSnapshot(
                self.total[device], self.total[device] - sum(placed for _, placed in requests), claims
            )

        return {device: get_snapshot(device) for device in DEVICES}

    def run_until_stable(self):
        for _ in range(12):
            for pool in self.pools:
                pool.poll_cluster()
                for worker in pool.remove_surplus_workers():
                    del self.requests[worker]
                self.requests |= dict.fromkeys(iter(pool.request_worker, None), pool)
            for worker, pool in self.requests.items():
                if worker.state == "asked" and self.get_snapshots()[worker.device].free:
                    name = min(
                        {*range(self.total[worker.device])}
                        - {other.name for other in self.requests if other.device == worker.device}
                    )
                    pool.on_worker_initialized(
                        worker, name, "it is slow" if worker.device == "gpu" and name < self.rejected_count else None
                    )

    def count_workers(self, pool, device="cpu", state="idle"):
        return sum(
            owner is pool and (other.device, other.state) == (device, state) for other, owner in self.requests.items()
        )

    def lose_worker(self, pool, device):
        worker = next(other for other in iter(pool.acquire_worker, None) if other.device == device)
        del self.requests[worker]
        pool.on_worker_lost(worker, "CUDA error")


@pytest.fixture(autouse=True, scope="module")
def _disable_poll_intervals():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "_POLL_INTERVAL_SECONDS": 0,
            "_MAX_POLL_TIME_FRACTION": 1e9,
            "_WORKER_TIMEOUT_SECONDS": 0,
            "_ROUND_ROBIN_SECONDS": 1e12,
        }.items():
            patch.setattr(pools, name, value)
        yield


@pytest.mark.parametrize(
    ("cluster", "options", "on_cpus", "on_gpus", "pending"),
    [
        ((8,), {}, 8, 0, 0),
        ((8,), {"cpus": 3}, 3, 0, 0),
        ((8,), {"trials": 2}, 2, 0, 0),
        ((2,), {"cpus": 64}, 2, 0, 62),
        ((0,), {}, 0, 0, 1),
        ((8, 1), {}, 7, 1, 0),
        ((16, 8), {}, 8, 8, 0),
        ((8, 1), {"gpus": 0}, 8, 0, 0),
        ((8, 2), {"gpus": 1, "cpus": 4}, 4, 1, 0),
        ((2, 4), {}, 1, 4, 0),
        ((8, 4, 1), {}, 5, 3, 0),
        ((8, 2, 2), {}, 8, 0, 0),
        ((8, 2, 1), {"trials": 1}, 1, 0, 0),
    ],
)
def test_worker_counts_of_a_single_search(cluster, options, on_cpus, on_gpus, pending):
    cluster = Cluster(*cluster)
    pool = cluster.start_search(**options)
    cluster.run_until_stable()
    assert (
        cluster.count_workers(pool),
        cluster.count_workers(pool, "gpu"),
        cluster.count_workers(pool, state="asked"),
    ) == (
        on_cpus,
        on_gpus,
        pending,
    )
    assert cluster.count_workers(pool, "gpu", "unfit") == cluster.rejected_count * bool(on_gpus)
    assert sum("gets no trials: it is slow" in line for line in cluster.lines) == cluster.rejected_count


@given(st.integers(4, 20), st.lists(st.none() | st.integers(1, 30), min_size=2, max_size=4))
def test_sequentially_started_searches_get_fair_quotas(cpus, requested_counts):
    cluster = Cluster(cpus)
    for request in requested_counts:
        cluster.start_search(request)
        cluster.run_until_stable()
    held = [cluster.count_workers(pool) for pool in cluster.pools]
    assert sum(held) == min(cpus, sum(request or cpus for request in requested_counts))
    assert all(
        count == request or count >= max(held) - 1 for count, request in zip(held, requested_counts, strict=True)
    )
    assert not any(
        cluster.count_workers(pool, state="asked")
        for pool, request in zip(cluster.pools, requested_counts, strict=True)
        if not request
    )


def test_two_searches_alternate_on_one_cpu():
    snapshot = ResourceSnapshot(1, 0, {"a": ResourceClaim(1, 0), "b": ResourceClaim(0, 1)})
    assert [
        [compute_worker_quota(snapshot, name, None, rotation).allocated_count for name in "ab"] for rotation in (0, 1)
    ] == [
        [1, 0],
        [0, 1],
    ]


def test_search_logs_its_wait_reason_and_uses_added_nodes():
    cluster = Cluster(0)
    pool = cluster.start_search(cpus=4, gpus=1)
    cluster.run_until_stable()
    assert cluster.lines == [f"The search is waiting for workers: {pool.wait_reason}."]
    assert pool.wait_reason == "it needs 4 CPUs, and the cluster has 0; it needs 1 GPU, and the cluster has 0"
    cluster.total["cpu"] = 3
    cluster.run_until_stable()
    assert (cluster.count_workers(pool), pool.wait_reason) == (3, None)


def test_two_searches_keep_pending_requests_on_an_empty_cluster():
    cluster = Cluster(0)
    both = cluster.start_search(), cluster.start_search()
    cluster.run_until_stable()
    assert [cluster.count_workers(pool, state="asked") for pool in both] == [1, 1]


def test_a_gpus_worker_is_replaced_twice():
    cluster = Cluster(2, 1)
    pool, held = cluster.start_search(cpus=1), []
    for _ in range(3):
        cluster.run_until_stable()
        held.append(cluster.count_workers(pool, "gpu"))
        cluster.lose_worker(pool, "gpu")
    cluster.run_until_stable()
    assert (held, cluster.get_snapshots()["gpu"].free) == ([1, 1, 1], 1)
    assert cluster.lines == ["0 gets no trials: its worker was lost 3 times."]


def test_workers_that_never_start_end_the_search():
    cluster = Cluster(1, 1)
    pool = cluster.start_search()
    pool.poll_cluster()
    while not pool.abort_reason:
        pool.on_worker_lost(pool.request_worker(), "ImportError")
    assert cluster.lines == [f"A {name} worker cannot start: ImportError" for name in ("GPU", "CPU")]
