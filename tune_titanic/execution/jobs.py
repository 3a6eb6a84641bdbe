"""Detached searches, submitted through Ray Jobs. All requests go to the dashboard's port, with its token."""

import hmac
import json
import math
import shlex
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from tune_titanic.exceptions import UserError
from tune_titanic.execution import head
from tune_titanic.execution.addresses import UnreachableError, check_reachable
from tune_titanic.execution.ray_lock import RAY_LOCK
from tune_titanic.execution.transfer import TransferCallback, download_results, upload_run
from tune_titanic.storage.directory import RunDirectory, read_json
from tune_titanic.utils.files import write_bytes

_STOP_TIMEOUT_SECONDS = "60"
_JOB_TIMEOUT_SECONDS = 600
_STATE_LABELS = {
    "PENDING": "starting",
    "RUNNING": "running",
    "STOPPED": "stopped",
    "SUCCEEDED": "finished",
    "FAILED": "failed",
}


class _HeadUnavailableError(UserError):
    """The head is unreachable, or cannot run this package's jobs."""


@contextmanager
def _open_client(address: str, before_connect: Callable[[], None] = lambda: None) -> Iterator[Any]:
    with RAY_LOCK.acquire(), _connect_client(address, before_connect) as client:
        yield client


@contextmanager
def _connect_client(address: str, before_connect: Callable[[], None]) -> Iterator[Any]:
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient
    from requests import RequestException

    from tune_titanic.execution.cluster import TOKEN_HINT
    from tune_titanic.execution.environment import override_environment
    from tune_titanic.execution.local import LOCAL_RAY

    LOCAL_RAY.stop_node()  # while it runs, this process uses its token instead of the cluster's
    if address != "auto":
        check_reachable(address)
    try:
        before_connect()
        # Either variable would override `address`, and send the table to another cluster.
        with override_environment(dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"), address)):
            yield JobSubmissionClient(address)
    except AuthenticationError as error:
        raise UserError(f"The cluster at {address} rejected this process's token. {TOKEN_HINT}") from error
    except (RuntimeError, ConnectionError, RequestException) as error:
        raise UserError(f"Ray Jobs at {address} failed: {' '.join(str(error).split())[:500]}") from error


def check_cluster(address: str) -> None:
    with _open_client(address) as client:
        client.list_jobs()


def count_cluster_cpus(address: str) -> int:
    with _open_client(address) as client:
        from ray.util.state import list_nodes

        client.list_jobs()  # unlike `list_nodes`, this raises a clear error for a wrong token
        nodes = list_nodes(client.get_address(), [("state", "=", "ALIVE")], 10_000, raise_on_missing_output=False)
    return int(sum(node.resources_total.get("CPU", 0) for node in nodes))


def submit_search(
    run_directory: RunDirectory, address: str, seconds: float, trials: float, on_progress: TransferCallback
) -> str:
    """Submit the search as a job, upload the run's files to it, and return the job's id."""
    job = f"tune-titanic-{uuid4().hex[:12]}"
    limits = ["--time", str(seconds), *([] if math.isinf(trials) else ["--trials", str(trials)])]
    with _open_client(address) as client:
        _start_job(client, job, "run", job, *limits)
        try:
            job_record = {
                "address": client.get_address(),
                "id": job,
                "seal": _compute_job_signature(client.get_address(), job),
            }
            write_bytes(run_directory.job, json.dumps(job_record).encode())
            upload_run(client, job, run_directory, on_progress)
        except BaseException:
            with suppress(Exception):
                client.stop_job(job)
            raise
    return job


def _compute_job_signature(address: str, job: str) -> str:
    """Return an HMAC that proves that this process's token has already been sent to `address`."""
    from tune_titanic.execution.ray_compat import get_auth_headers

    return hmac.new(repr(get_auth_headers()).encode(), f"{address} {job}".encode(), "sha256").hexdigest()


def _start_job(client: Any, name: str | None, *arguments: str) -> str:
    from tune_titanic.execution.cluster import build_runtime_env

    runtime_env = build_runtime_env()
    runtime_env["env_vars"] = runtime_env["env_vars"] | {
        "RAY_JOB_STOP_WAIT_TIME_S": _STOP_TIMEOUT_SECONDS,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    entrypoint = shlex.join(["exec", "python", "-P", "-m", head.__name__, *arguments])
    return client.submit_job(entrypoint=entrypoint, submission_id=name, runtime_env=runtime_env)


def _run_on_head(client: Any, *arguments: str) -> tuple[str, str]:
    """Run `head.main(*arguments)` as a short job, and return its output and its node's id."""
    job = _start_job(client, None, *arguments)
    info, output = _wait_for_job(client, job), client.get_job_logs(job)
    client.delete_job(job)
    if info.status != "SUCCEEDED":
        raise _HeadUnavailableError(f"The head cannot run a job: {_get_last_log_line(output or info.message)}")
    return output, info.driver_node_id


def _get_last_log_line(output: str | None) -> str:
    return (output or "").strip().rpartition("\n")[2][-300:]


def _wait_for_job(client: Any, job: str) -> Any:
    deadline = time.monotonic() + _JOB_TIMEOUT_SECONDS
    while not (info := client.get_job_info(job)).status.is_terminal():
        if time.monotonic() > deadline:
            raise UserError(f"The job {job} has not ended after {_JOB_TIMEOUT_SECONDS} seconds. Check Ray's dashboard.")
        time.sleep(0.2)
    return info


@contextmanager
def _open_job(run_directory: RunDirectory, *, unasked: bool = False) -> Iterator[tuple[Any, str, Any]]:
    """Yield the client, the job's id and its `JobDetails`, which are None after a restart of the head.

    `run_directory` may be untrusted. With `unasked`, for a request that the user did not make explicitly, the token is
    sent only to an address that has already received it.
    """
    if not run_directory.job.exists():
        raise UserError(
            f"{run_directory.path} is not on a cluster: it was not started with `detach=True`, or has been fetched."
        )
    job_record = read_json(run_directory.job)
    address, job = job_record["address"], job_record["id"]

    def verify_signature() -> None:
        if job_record.get("seal") != _compute_job_signature(address, job):
            raise UserError(
                f"This run was submitted to {address} with another token. "
                f"Fetch it with: tune-titanic fetch {run_directory}"
            )

    try:
        with _open_client(address, verify_signature if unasked else lambda: None) as client:
            from tune_titanic.execution.ray_compat import send_request

            is_known = send_request(client, "GET", f"/api/jobs/{job}").status_code != 404
            yield client, job, client.get_job_info(job) if is_known else None
    except (UnreachableError, _HeadUnavailableError) as error:
        cause = f"Cannot connect to {address}." if isinstance(error, UnreachableError) else str(error)
        advice = f"To continue locally from the fetched results: tune-titanic resume {run_directory}"
        raise _HeadUnavailableError(f"{cause} {advice}") from error


def _is_alive(info: Any) -> bool:
    return info is not None and not info.status.is_terminal()


def get_status(run_directory: RunDirectory, *, unasked: bool = False) -> tuple[str, str]:
    """Return the job's state and the last lines of its output."""
    with _open_job(run_directory, unasked=unasked) as (client, job, info):
        if info is None:
            advice = f"Fetch its files with: tune-titanic fetch {run_directory}"
            return "lost", f"The cluster has no record of the job. {advice}"
        lines = client.get_job_logs(job).splitlines()[-12:] if info.driver_node_id else []
        return _STATE_LABELS[info.status], "\n".join(lines) or info.message or ""


def stop_job(run_directory: RunDirectory) -> None:
    """Stop the job, and wait until the search has written its ensemble."""
    with _open_job(run_directory) as (client, job, info):
        if _is_alive(info):
            client.stop_job(job)
            _wait_for_job(client, job)


def fetch_results(run_directory: RunDirectory, on_progress: TransferCallback) -> bool:
    """Download changed files and return whether the job has ended. If it has, delete the head's copy of the run."""
    with _open_job(run_directory) as (client, job, info):
        output, node = _run_on_head(client, "snapshot", job)
        download_results(
            client,
            job,
            node,
            json.loads(output.partition(head.FILE_LIST_MARKER)[2].partition("\n")[0]),
            run_directory,
            on_progress,
        )
        if _is_alive(info):
            return False
        _run_on_head(client, "remove", job)
        if info and info.status == "FAILED":
            warnings.warn(f"The job had failed: {_get_last_log_line(info.message)}", stacklevel=3)
    run_directory.job.unlink()
    return True


def restore_local_run(run_directory: RunDirectory, on_progress: TransferCallback) -> None:
    """Convert a detached run to a local one, with all files that can be fetched. Raise if its job is running."""
    try:
        with _open_job(run_directory, unasked=True) as (_, _, info):
            if _is_alive(info):
                raise UserError(f"This run is searching on a cluster. Stop it with: tune-titanic stop {run_directory}")
        fetch_results(run_directory, on_progress)
    except _HeadUnavailableError:
        job_record = read_json(run_directory.job)
        warnings.warn(
            f"The run cannot be fetched from {job_record['address']}, so it continues from the local files. "
            "If that head still exists, it may hold the table and later trials, as a run in "
            f"{head.RUNS_DIRECTORY}/{job_record['id']}.",
            stacklevel=4,
        )
        run_directory.job.unlink()
