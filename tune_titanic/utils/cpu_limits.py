"""The number of cores that this process may use."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def count_local_cores() -> int:
    """Return the number of cores that the affinity mask and the cgroup quotas allow."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    quotas = read_cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, int(min([len(os.sched_getaffinity(0)), *quotas])))


def read_cgroup_quotas(membership: Path, root: Path) -> list[float]:
    """Return the CPU quotas, in cores, of the cgroups (v1 or v2) in `membership` and their ancestors under `root`."""
    quotas = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            with suppress(OSError, ValueError):  # another controller's group, or the quota "max"
                text = " ".join((root / controllers / ancestor / file).read_text() for file in files)
                quota, period = map(int, text.split())
                quotas.append(quota / period)
    return [quota for quota in quotas if quota > 0]
