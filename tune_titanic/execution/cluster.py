"""Connecting to Ray: the user's own connection, a cluster, or a private local instance."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_titanic.exceptions import UserError
from tune_titanic.execution import driver, ray_compat
from tune_titanic.execution.addresses import ADDRESS_HINT, check_reachable
from tune_titanic.execution.environment import SINGLE_THREAD_VARIABLES
from tune_titanic.execution.health import HealthMonitor
from tune_titanic.execution.local import LOCAL_RAY

PACKAGE_DIRECTORY = Path(__file__).parents[1]
TOKEN_HINT = "Set RAY_AUTH_MODE=token and put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
_NODE_CHECK_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Connection:
    is_local: bool
    dashboard: str | None
    health: HealthMonitor


def build_runtime_env() -> dict[str, Any]:
    """Return the runtime environment that ships this package to the cluster."""
    return {"py_modules": [str(PACKAGE_DIRECTORY)], "excludes": ["__pycache__"], "env_vars": SINGLE_THREAD_VARIABLES}


@contextmanager
def connect_to_ray(address: str | None, cpus: int | None, dashboard: bool) -> Iterator[Connection]:
    if _is_user_managed_ray():
        if ray.util.client.ray.is_connected():
            raise UserError("This process is connected through Ray Client (ray://), which is not supported.")
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise UserError(f"This process is connected to another Ray. Call ray.shutdown() before joining {address}.")
        with _watch_health(disconnect=False) as health:
            if len(ray.nodes()) > 1:
                _check_nodes(health)
            yield Connection(is_local=False, dashboard=None, health=health)
    elif address is None:
        with LOCAL_RAY.ensure_started(cpus, dashboard) as health:
            try:
                yield Connection(is_local=True, dashboard=LOCAL_RAY.dashboard, health=health)
            finally:
                if health.detect_failure():
                    LOCAL_RAY.stop_node()
    else:
        LOCAL_RAY.stop_node()
        url = _join_cluster(address)
        with _watch_health(disconnect=True) as health:
            _check_nodes(health)
            yield Connection(is_local=False, dashboard=url and f"http://{url}", health=health)


@contextmanager
def _watch_health(*, disconnect: bool) -> Iterator[HealthMonitor]:
    """Monitor Ray in the block. Always disconnect from a dead cluster, since Ray would terminate this process."""
    with HealthMonitor(None) as health:
        try:
            yield health
        finally:
            if (dead := bool(health.detect_failure())) or disconnect:
                driver.shutdown_ray(dead=dead)


def _is_user_managed_ray() -> bool:
    return ray.is_initialized() and not LOCAL_RAY.is_running


def count_cluster_cpus(address: str | None) -> int | None:
    """Return the cluster's CPU count, or None if a search with `address` would run on a private local Ray."""
    if _is_user_managed_ray():
        return int(ray.cluster_resources().get("CPU", 0))
    if address is None:
        return None
    LOCAL_RAY.stop_node()
    _join_cluster(address)
    try:
        return int(ray.cluster_resources().get("CPU", 0))
    finally:
        ray.shutdown()


def _join_cluster(address: str) -> str | None:
    if address not in ("auto", "local"):
        check_reachable(address)
    if "://" in address or address == "local":
        raise UserError(f"`address` {address} cannot be joined. {ADDRESS_HINT}")
    is_shipped = ray_compat.is_job_driver()  # a job's runtime environment already has the package
    try:
        context = driver.init_ray(address, runtime_env=None if is_shipped else build_runtime_env())
    except ray.exceptions.AuthenticationError as error:
        raise UserError(f"The cluster at {address} rejected this process's token. {TOKEN_HINT}") from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        ray.shutdown()
        raise UserError(f"Cannot join the cluster at {address}: {' '.join(str(error).split())[:500]}") from error
    return context.dashboard_url


def _check_nodes(health: HealthMonitor) -> None:
    """Raise `UserError` unless every worker node has the required modules and the same Python and Ray versions."""
    version_part_count = 2 if os.environ.get("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL") == "minor" else 3

    def inspect_node(modules: list[str]) -> tuple[str, list[str]]:  # nested, so it is pickled by value
        import importlib

        missing = []
        for module in modules:
            try:
                importlib.import_module(module)
            except ImportError as error:
                missing.append(f"{module} ({error})")
                break
        return f"Python {'.'.join(map(str, sys.version_info[:version_part_count]))} with Ray {ray.__version__}", missing

    required_modules = ["numba", "ray.tune", "tune_titanic.execution.trainable", "tune_titanic.learners.mlp.training"]
    futures = {}
    for node in ray.nodes():
        if node["Alive"] and {"CPU", "GPU"} & node["Resources"].keys():
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            task = ray.remote(num_cpus=0, scheduling_strategy=strategy)(inspect_node)
            futures[node["NodeID"], node["NodeManagerAddress"]] = task.remote(
                required_modules + ["torch"] * ("GPU" in node["Resources"])
            )
    local_versions, deadline = inspect_node([])[0], time.monotonic() + _NODE_CHECK_TIMEOUT_SECONDS
    while futures and ray.wait(list(futures.values()), num_returns=len(futures), timeout=0.2)[1]:
        if health.failure:
            raise UserError(f"{health.failure} Retry when it is running again.")
        if time.monotonic() > deadline:
            break
    for (node_id, host), future in futures.items():
        name = f"Node {host} ({node_id[:8]})"
        try:
            versions, missing = ray.get(future, timeout=1)
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):  # the node has just left
            continue
        except ray.exceptions.RayError as error:
            raise UserError(
                f"{name} cannot run this package; it needs {local_versions}. {str(error).strip()[-400:]}"
            ) from error
        if versions != local_versions:
            raise UserError(f"{name} runs {versions}, and this machine {local_versions}. They must be the same.")
        if missing:
            raise UserError(f"{name} cannot import {', '.join(missing)}. Install the missing packages on that node.")
