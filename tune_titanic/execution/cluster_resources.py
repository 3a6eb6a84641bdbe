"""A cluster's resources, and the placed and pending requests of each search.

Each worker's placement group has its search's id in its name. Ray removes a search's groups when its driver dies.
"""

from collections import Counter
from importlib.metadata import version
from uuid import uuid4

import ray

from tune_titanic.exceptions import UserError
from tune_titanic.learners.base import Device
from tune_titanic.tuning.pool import DEVICES
from tune_titanic.tuning.quotas import ResourceClaim, ResourceSnapshot

_GROUP_NAME_PREFIX = "tune-titanic"


def make_group_name(search_id: str, device: Device) -> str:
    return f"{_GROUP_NAME_PREFIX}/{device}/{search_id}/{uuid4().hex[:12]}"


def get_resource_snapshots(*, is_private: bool) -> dict[Device, ResourceSnapshot]:
    """Return a snapshot per device. If `is_private`, count unclaimed resources as free: Ray's own count lags."""
    groups: Counter[tuple[str, str, bool]] = Counter()
    for group in ray.util.placement_group_table().values():
        if group["state"] != "REMOVED" and group["name"].startswith(f"{_GROUP_NAME_PREFIX}/"):
            _, device, search_id, _ = group["name"].split("/")
            groups[device, search_id, group["state"] in ("CREATED", "PREPARED")] += 1
    totals, available, snapshots = ray.cluster_resources(), ray.available_resources(), {}
    for device in DEVICES:
        claims = {
            name: ResourceClaim(groups[group_device, name, True], groups[group_device, name, False])
            for group_device, name, _ in groups
            if group_device == device
        }
        total, placed_count = int(totals.get(device.upper(), 0)), sum(claim.placed for claim in claims.values())
        snapshots[device] = ResourceSnapshot(
            total, total - placed_count if is_private else int(available.get(device.upper(), 0)), claims
        )
    return snapshots


def check_local_gpus(gpus: int) -> None:
    """Raise `UserError` unless this machine has `gpus` usable GPUs. Unlike a cluster, it cannot scale up."""
    if gpus > (gpu_count := int(ray.cluster_resources().get("GPU", 0))):
        raise UserError(
            f"`gpus={gpus}` was requested, but Ray finds {gpu_count or 'no'} GPU on this machine. Omit `gpus`."
        )
    if version("torch").endswith("+cpu"):
        raise UserError(f"`gpus={gpus}` needs a CUDA build of torch, and {version('torch')} is installed.")
