"""A private Ray on this machine that listens on loopback and contacts no other host."""

import atexit
import ipaddress
import os
import secrets
import site
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from tune_titanic.exceptions import UserError
from tune_titanic.execution import driver, ray_compat
from tune_titanic.execution.environment import SINGLE_THREAD_VARIABLES, override_environment
from tune_titanic.execution.health import HealthMonitor, format_disk_full_message
from tune_titanic.execution.kernels import ENTRY_POINTS
from tune_titanic.utils.cpu_limits import count_local_cores
from tune_titanic.utils.files import is_disk_full
from tune_titanic.utils.jit import get_cache_directory

_MAX_TEMPORARY_PATH_LENGTH = 20
"""Ray creates its sockets under the temporary directory, and a socket's path is limited to 107 bytes."""
_PRELOADED_MODULES = ["tune_titanic.execution.trainable", "tune_titanic.learners.mlp.training"]
_NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}


class LocalRay:
    """A head node that later searches in the process reuse, until `stop_node` is called or the process exits."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._start_options: tuple[Any, ...] | None = None
        self._session_name: str | None = None
        self._health: HealthMonitor | None = None
        self._servers: list[subprocess.Popen[bytes]] = []
        self._guard: subprocess.Popen[bytes] | None = None
        self.idle_actors: Any = None
        """The `ActorRegistry` with the idle workers of the previous search."""
        self.dashboard: str | None = None
        """The dashboard's URL and token, formatted for the user."""

    @property
    def is_running(self) -> bool:
        return self._session_name is not None and ray.is_initialized() and _get_session_name() == self._session_name

    def ensure_started(self, cpus: int | None, dashboard: bool) -> HealthMonitor:
        if (
            self._health
            and self.is_running
            and self._start_options == (cpus, dashboard)
            and not self._health.detect_failure()
        ):
            return self._health
        self.stop_node()
        default_parent = tempfile.gettempdir()
        parent = Path(default_parent if len(default_parent) <= _MAX_TEMPORARY_PATH_LENGTH else "/tmp")
        if is_disk_full(parent):
            raise UserError(format_disk_full_message(parent))
        temporary_directory = Path(tempfile.mkdtemp(prefix="tt", dir=parent))
        try:
            self._start_node(temporary_directory, cpus, dashboard)
            self._health = HealthMonitor(temporary_directory)
        except BaseException as error:
            is_full = is_disk_full(parent)
            self.stop_node()
            if is_full and isinstance(error, Exception):
                raise UserError(format_disk_full_message(temporary_directory)) from error
            raise
        return self._health

    def _start_node(self, temporary_directory: Path, cpus: int | None, dashboard: bool) -> None:
        self._cleanup = ExitStack()
        self._guard = self._cleanup.enter_context(_start_guard(temporary_directory))
        self._cleanup.enter_context(ray_compat.restrict_to_loopback())
        self._cleanup.callback(ray_compat.reload_config)
        token = secrets.token_hex(16)
        spawn = partial(self._spawn_server, self._guard.pid, _prepare_server_environment(temporary_directory))
        with (
            override_environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} | _NO_USAGE_STATS),
            ray_compat.configure_local_node(spawn, temporary_directory, _PRELOADED_MODULES, dashboard) as options,
        ):
            context = driver.init_ray("local", num_cpus=cpus or count_local_cores(), **options)
        ray_compat.call_after_shutdown(self._cleanup.close)  # the user may call `ray.shutdown` to start another Ray
        self.dashboard = f"http://{context.dashboard_url} (token {token})" if dashboard else None
        self._start_options, self._session_name = (cpus, dashboard), _get_session_name()
        atexit.register(self.stop_node)
        urls = (ray.get_runtime_context().gcs_address, context.dashboard_url)
        hosts = [node["NodeManagerAddress"] for node in ray.nodes()]
        check_loopback([urlsplit(f"//{url}").hostname or url for url in urls if url] + hosts)

    def _spawn_server(
        self, process_group: int, variables: dict[str, str], *arguments: Any, **options: Any
    ) -> subprocess.Popen[bytes]:
        options["env"] = {**(options.get("env") or os.environ), **variables}
        if threading.current_thread() is not threading.main_thread():
            # It sets PR_SET_PDEATHSIG, which kills the server when this thread ends. The guard covers the process.
            options.pop("preexec_fn", None)
        self._servers.append(subprocess.Popen(*arguments, process_group=process_group, **options))
        return self._servers[-1]

    def stop_node(self) -> None:
        if self.is_running:
            if dead := bool(self._health and self._health.detect_failure()):
                for server in self._servers:  # a hung server would block the shutdown
                    server.kill()
            driver.shutdown_ray(dead=dead)
        self._session_name, self._health, self._servers, self.idle_actors = None, None, [], None
        self._cleanup.close()
        atexit.unregister(self.stop_node)

    def detach_forked_child(self) -> None:
        """Forget the parent's Ray without any cleanup, which would stop it."""
        ray_compat.prevent_finalization(dict(vars(self)))
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()  # the guard must get EOF when the parent dies, even if this child lives on
        self._session_name, self._guard, self._cleanup = None, None, ExitStack()


def check_loopback(hosts: list[str]) -> None:
    """Raise `UserError` unless all `hosts` are loopback. Another Ray version might ignore the private setting."""
    for host in hosts:
        with suppress(ValueError):
            if host == "localhost" or ipaddress.ip_address(host).is_loopback:
                continue
        raise UserError(
            f"Ray {ray.__version__} bound to {host} instead of loopback, so it was stopped. "
            "Install a version of Ray that tune-titanic was tested with; see docs/installation.md."
        )


@contextmanager
def _start_guard(temporary_directory: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the leader of a process group for Ray. It kills the group when the block or this process ends.

    Ray's own cleanup misses an agent that is still starting. And in this process's group, Ray would also receive the
    signals that are meant to stop the search.
    """
    script = 'read line; rm -rf "$0"; kill -KILL 0'
    guard = subprocess.Popen(["/bin/sh", "-c", script, temporary_directory], stdin=subprocess.PIPE, process_group=0)
    try:
        yield guard
    finally:
        guard.communicate(b"\n")


def _prepare_server_environment(temporary_directory: Path) -> dict[str, str]:
    """Return the variables for Ray's processes, which query cloud metadata addresses unless `HOME` has this file."""
    (temporary_directory / "ray_bootstrap_config.yaml").write_text("{}")
    is_cached = all(entry_point.is_cached for entry_point in ENTRY_POINTS)
    return SINGLE_THREAD_VARIABLES | {
        "HOME": str(temporary_directory),
        # These paths default to locations under the real `HOME`.
        "PYTHONUSERBASE": site.getuserbase(),
        "NUMBA_CACHE_DIR": str(get_cache_directory().parent if is_cached else temporary_directory),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _get_session_name() -> str:
    return str(ray.get_runtime_context().get_session_name())


LOCAL_RAY = LocalRay()
os.register_at_fork(after_in_child=LOCAL_RAY.detach_forked_child)
