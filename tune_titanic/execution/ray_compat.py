"""Every use of Ray's private interfaces. Check this module against each new minor version of Ray."""

import atexit
import ctypes
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray._private import auto_init_hook, external_storage, node, ray_constants, services, utils, worker
from ray.experimental import internal_kv

from tune_titanic.execution.environment import override_environment, replace_attribute

_HELPER_PROCESS_STARTERS = ("start_api_server", "start_monitor", "start_log_monitor")
"""They serve the dashboard and the autoscaler. Each costs a core-second to start."""
_IDLE_SLEEP_SECONDS = 0.05
_LIBC = ctypes.CDLL(None)


def _skip_call(*arguments: Any, **options: Any) -> None:
    pass


# The driver


def init_driver(address: str, **options: Any) -> Any:
    """Call `ray.init` without its logging setup, signal handlers, `uv run` hook and exit on a lost connection."""
    variables = {"RAY_gcs_rpc_server_reconnect_timeout_s": "1000000", "RAY_RAYLET_PID": str(os.getpid())}
    if (name := "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO") not in os.environ:
        variables[name] = "0"  # the default of Ray 2.61; Ray 2.55 warns without it
    with (
        override_environment(variables),
        replace_attribute(worker, "listen_error_messages", _skip_call),
        replace_attribute(worker, "setup_logger", _skip_call),
        replace_attribute(utils, "set_sigterm_handler", _skip_call),
        replace_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        replace_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        _isolate_random_state(ray._raylet, node, external_storage),
    ):
        reload_config()
        context = ray.init(address, log_to_driver=False, _skip_env_hook=True, **options)
    for name in ("gcs_error_subscriber", "gcs_log_subscriber"):  # closing them blocks on an unresponsive head
        vars(worker.global_worker).pop(name, None)
    return context


@contextmanager
def _isolate_random_state(*modules: Any) -> Iterator[None]:
    """Give `modules` their own generator. Restoring the global one would repeat the numbers of other threads."""
    with ExitStack() as stack:
        for module in modules:
            if vars(module).get("random") is random:
                stack.enter_context(replace_attribute(module, "random", random.Random()))
        yield


def reload_config() -> None:
    """Read the `RAY_*` variables and the token again. Ray caches both for the life of the process."""
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def disable_auto_init() -> Iterator[None]:
    with replace_attribute(auto_init_hook, "enable_auto_connect", False):
        yield


def is_job_driver() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def get_log_directory() -> Path:
    return Path(worker._global_node.get_logs_dir_path())


def is_connection_inherited() -> bool:
    """Return whether another process called `ray.init`. The name of a driver's log file ends with its pid."""
    if worker._global_node is None or not worker.global_worker.connected:
        return False
    paths = list(get_log_directory().glob(f"python-core-driver-{worker.global_worker.worker_id.hex()}_*.log"))
    return bool(paths) and not any(f"_{os.getpid()}." in path.name for path in paths)


def detach_forked_child() -> None:
    """Keep a forked child's exit from stopping the parent's Ray, or from joining threads that the child lacks."""
    atexit.unregister(worker.shutdown)
    if worker._global_node is not None:
        worker._global_node.kill_all_processes = worker._global_node.destroy_external_storage = _skip_call
    state = vars(worker.global_worker)
    # The destructor of a GCS client or core worker crashes in a child, also between `subprocess`'s fork and exec.
    prevent_finalization((dict(state), dict(vars(internal_kv)), worker._global_node, ray._private.state.state))
    state.pop("core_worker", None)
    internal_kv._internal_kv_reset()  # Tune's exit handler would delete the parent's trainables from the store
    if hasattr(_LIBC, "on_exit"):  # glibc: call `_exit(status)` before the destructors of Ray's C++ singletons
        _LIBC.on_exit(_LIBC._exit, None)


def prevent_finalization(value: object) -> None:
    """Leak a reference to `value`, so that neither it nor what it refers to is finalized at interpreter exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# A local head node


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    with replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def configure_local_node(
    spawn: Callable[..., subprocess.Popen[bytes]], directory: Path, preloaded_modules: list[str], has_dashboard: bool
) -> Iterator[dict[str, Any]]:
    """Yield the options for `init_driver("local")`, which must run in the block. `spawn` replaces `Popen`."""

    def spawn_without_prestart(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """`ray.init` would wait for prestarted workers, with no timeout and in a call that no signal interrupts."""
        flag = "--num_prestart_python_workers="
        return spawn([f"{flag}0" if argument.startswith(flag) else argument for argument in command], **options)

    with ExitStack() as stack:
        stack.enter_context(replace_attribute(services, "ConsolePopen", spawn_without_prestart))
        if not has_dashboard:
            variables = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
            stack.enter_context(override_environment(variables))
            # With this error, the dashboard agent loads none of its optional modules.
            stack.enter_context(replace_attribute(utils, "get_dashboard_dependency_error", ImportError))
            for name in _HELPER_PROCESS_STARTERS:
                stack.enter_context(replace_attribute(node.Node, name, _skip_call))
        yield {
            "include_dashboard": has_dashboard,
            "_temp_dir": str(directory),
            "_system_config": {
                "preload_python_modules": preloaded_modules,
                "process_group_cleanup_enabled": False,  # otherwise each worker moves to its own process group
            },
        }


def call_after_shutdown(callback: Callable[[], object]) -> None:
    """Call `callback` when any caller's `ray.shutdown` has stopped the current local node."""
    kill_all_processes = worker._global_node.kill_all_processes

    def kill_and_notify(*arguments: Any, **options: Any) -> None:
        kill_all_processes(*arguments, **options)
        callback()

    worker._global_node.kill_all_processes = kill_and_notify


# Ray Jobs


def send_request(client: Any, method: str, endpoint: str, **options: Any) -> Any:
    """Send an authenticated HTTP request to the dashboard of a `JobSubmissionClient`."""
    return client._do_request(method, endpoint, **options)


def get_auth_headers() -> dict[str, str]:
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    return get_auth_headers_if_auth_enabled({})


def get_stored_value(key: str) -> bytes | None:
    """Return the value of `key` in the head's key-value store."""
    return internal_kv._internal_kv_get(key)


def delete_stored_value(key: str, *, is_prefix: bool = False) -> None:
    internal_kv._internal_kv_del(key, del_by_prefix=is_prefix)


# Ray Tune


@contextmanager
def isolate_tune_random_state() -> Iterator[None]:
    """`ray.tune` must have been imported."""
    with _isolate_random_state(sys.modules["ray.air.execution._internal.actor_manager"]):
        yield


def copy_asha_bracket(scheduler: Any) -> Any:
    return deepcopy(scheduler._brackets[0])


def get_asha_rungs(bracket: Any) -> list[dict[Any, float]]:
    """Return the mutable results of each rung, from the lowest rung to the highest."""
    return [results for _, results in reversed(bracket._rungs)]


def assign_asha_bracket(scheduler: Any, trial_id: str, bracket: Any) -> None:
    scheduler._trial_info[trial_id] = bracket


class TuneController:
    """Patches Tune's controller so that the caller decides when its actors stop."""

    def __init__(self, scheduler_view: Any, actor_manager: Any) -> None:
        """`scheduler_view` is a scheduler's `tune_controller` argument. `actor_manager` is an earlier one, or None."""
        self._controller = controller = scheduler_view._tune_controller
        update_trial_queue = controller._update_trial_queue

        def update_without_blocking(blocking: bool) -> bool:
            """With no running trial, Tune would poll the searcher for ten minutes and call no callback."""
            if not (has_trial := update_trial_queue()) and blocking:
                time.sleep(_IDLE_SLEEP_SECONDS)
            return has_trial

        controller._update_trial_queue = update_without_blocking
        # Tune gives its actors environment variables, which rules out the reuse of Ray's idle processes.
        controller._class_cache.get = cache(ray.remote)
        controller._actor_cache._may_keep_one = False
        controller._cleanup_trials = _skip_call  # it would wait for running trials, and stop the idle actors too
        self.actor_manager = controller._actor_manager = actor_manager or controller._actor_manager
        self.actor_manager._resource_manager.clear = _skip_call  # its finalizer calls this, even on a dead Ray

    def reserve_cache_slot(self, trial: Any, idle_actor: Any) -> None:
        """Keep the actor of `trial` alive while it is idle. `idle_actor` is one to reuse for it, or None."""
        self._controller._actor_cache.increase_max(trial.placement_group_factory)
        if idle_actor:
            idle_actor.set_on_stop(self._controller._actor_stopped)
            idle_actor.set_on_error(self._controller._actor_failed)
            self._controller._actor_cache.cache_object(trial.placement_group_factory, idle_actor)

    def release_cache_slot(self, trial: Any) -> None:
        request, actor_cache = trial.placement_group_factory, self._controller._actor_cache
        actor_cache.decrease_max(request, actor_cache._max_num_objects[request])

    def pop_idle_actor(self, trial: Any) -> Any:
        return self._controller._actor_cache.pop_cached_object(trial.placement_group_factory)

    def stop_trial(self, trial: Any) -> None:
        self._controller.stop_trial(trial)

    def kill_actors(self, excluded: list[Any]) -> None:
        for actor in self.actor_manager.all_actors:
            actor.set_on_stop(None)
            actor.set_on_error(None)
            if actor not in excluded:
                self.actor_manager.remove_actor(actor, kill=True)
        while self.actor_manager._try_kill_actor():
            pass
