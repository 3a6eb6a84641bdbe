"""The number of cores that are available to a search."""

import sys

from tune_titanic.execution.ray_lock import RAY_LOCK
from tune_titanic.execution.workers import WorkerOptions
from tune_titanic.utils.cpu_limits import count_local_cores


def count_search_cores(workers: WorkerOptions, *, detached: bool = False) -> int:
    """Return the search's core count, without starting Ray. A cluster with no CPUs is assumed to scale up."""
    cluster_cpu_count = None
    if detached and workers.address is not None:
        from tune_titanic.execution import jobs

        cluster_cpu_count = jobs.count_cluster_cpus(workers.address)
    elif workers.address is not None or "ray" in sys.modules:
        with RAY_LOCK.acquire():
            from tune_titanic.execution import cluster

            cluster_cpu_count = cluster.count_cluster_cpus(workers.address)
    core_count = count_local_cores() if cluster_cpu_count is None else cluster_cpu_count or workers.cpus or 1
    return min(core_count, workers.cpus or core_count)
