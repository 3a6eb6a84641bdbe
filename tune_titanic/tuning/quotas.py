"""Fair allocation of a shared cluster's devices among searches."""

import math
from typing import NamedTuple


class ResourceClaim(NamedTuple):
    """A search's requests for one device type."""

    placed: int = 0
    pending: int = 0


class ResourceSnapshot(NamedTuple):
    """The state of one device type in the cluster."""

    total: int
    free: int
    claims: dict[str, ResourceClaim]
    """By search id."""


class WorkerQuota(NamedTuple):
    allocated_count: int
    """The number of existing devices allocated to the search."""
    request_count: int
    """The number to request. A value above `allocated_count` makes an autoscaler add nodes."""


def compute_worker_quota(
    snapshot: ResourceSnapshot, search_id: str, requested_count: int | None, rotation: int
) -> WorkerQuota:
    """Return the max-min fair allocation of the devices that no other program holds.

    With fewer devices than searches, `rotation` decides the round-robin order. If `requested_count` is None, the search
    never requests more than its allocation, since that would grow an autoscaling cluster without limit.
    """
    demands: dict[str, float] = {name: sum(claim) for name, claim in snapshot.claims.items()}
    demands[search_id] = math.inf if requested_count is None else requested_count
    remaining_count = min(snapshot.total, snapshot.free + sum(claim.placed for claim in snapshot.claims.values()))
    names, allocations = sorted(demands), dict[str, int]()
    first = rotation % len(names) if remaining_count < len(names) else 0
    for name in sorted(names[first:] + names[:first], key=lambda name: demands[name] * (remaining_count >= len(names))):
        allocations[name] = int(min(demands[name], math.ceil(remaining_count / (len(names) - len(allocations)))))
        remaining_count -= allocations[name]
    has_starved_search = any(
        claim.placed < allocations[name] for name, claim in snapshot.claims.items() if name != search_id
    )
    return WorkerQuota(
        allocations[search_id],
        allocations[search_id] if requested_count is None or has_starved_search else requested_count,
    )
