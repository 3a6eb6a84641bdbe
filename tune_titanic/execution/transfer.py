"""Chunked transfers of a run's files through Ray's dashboard. `head.py` is the remote side."""

import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tune_titanic.execution.head import RESULT_FILES, format_chunk_name
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.utils.files import make_directory, replace_atomically

TransferCallback = Callable[[int, int], None]
"""Called for each chunk with its size and the total size of the transfer, in bytes."""

_CHUNK_BYTES = 2**24
"""The dashboard limits a request to 100 MiB."""
_READ_TIMEOUT_SECONDS = 60
_DOWNLOAD_TIMEOUT_SECONDS = 86_400


def upload_run(client: Any, job_id: str, run_directory: RunDirectory, on_progress: TransferCallback) -> None:
    from tune_titanic.execution.ray_compat import send_request

    paths = [run_directory.space, *run_directory.tables.iterdir(), run_directory.manifest]
    sizes = {str(path.relative_to(run_directory.path)): path.stat().st_size for path in paths}

    def iter_chunks() -> Iterator[bytes]:
        yield json.dumps(sizes).encode()
        for path in paths:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk
                    on_progress(len(chunk), sum(sizes.values()))

    for index, chunk in enumerate(iter_chunks()):
        url = f"/api/packages/gcs/{format_chunk_name(job_id, index)}"
        # After this GET, Ray deletes the chunk unless a job consumes it.
        send_request(client, "GET", url, timeout=_READ_TIMEOUT_SECONDS)
        send_request(client, "PUT", url, data=chunk, timeout=_READ_TIMEOUT_SECONDS).raise_for_status()


def download_results(
    client: Any,
    job_id: str,
    node_id: str,
    remote_files: dict[str, list[int]],
    run_directory: RunDirectory,
    on_progress: TransferCallback,
) -> None:
    """Download the `remote_files` whose size or modification time differs locally, trial files first."""
    from tune_titanic.execution.ray_compat import send_request

    def has_changed(name: str) -> bool:
        path = run_directory.path / name
        return not path.exists() or [path.stat().st_size, path.stat().st_mtime_ns] != remote_files[name]

    def download_file(name: str) -> None:
        (size, modified_ns), query = (
            remote_files[name],
            {"node_id": node_id, "lines": -1, "timeout": _DOWNLOAD_TIMEOUT_SECONDS},
        )
        options = {"params": query | {"filename": f"{job_id}/{name}"}, "stream": True, "timeout": _READ_TIMEOUT_SECONDS}
        with (
            send_request(client, "GET", "/api/v0/logs/file", **options) as response,
            replace_atomically(run_directory.path / name) as path,
        ):
            response.raise_for_status()
            with path.open("wb") as file:
                for chunk in response.iter_content(2**20):
                    on_progress(file.write(chunk[: size - file.tell()]), total_bytes)  # the journal may have grown
            if path.stat().st_size != size:
                raise RuntimeError(f"{name} arrived with {path.stat().st_size:,} of its {size:,} bytes")
            os.utime(path, ns=(modified_ns, modified_ns))

    trial_names = [
        name for name in remote_files if re.fullmatch(r"trials/\d+\.safetensors", name) and has_changed(name)
    ]
    result_names = [name for name in RESULT_FILES if name in remote_files and has_changed(name)]
    total_bytes = sum(remote_files[name][0] for name in (*trial_names, *result_names))
    make_directory(run_directory.trials.directory)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(download_file, trial_names))
    for name in result_names:
        download_file(name)
