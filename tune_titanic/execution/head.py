"""The entry point of the Ray jobs that a detached search runs on the head. Its only dependency is Ray."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

RUNS_DIRECTORY = "~/tune-titanic-runs"
FILE_LIST_MARKER = "tune-titanic-files:"
RESULT_FILES = ("study.log", "ensemble.json", "submission.csv", "report.html")
_UPLOAD_TIMEOUT_SECONDS = 600
_SNAPSHOT_DIRECTORY = ".snapshot"


def format_chunk_name(job_id: str, index: int) -> str:
    return f"_ray_pkg_{job_id}-{index}.zip"


def _iter_uploaded_chunks(job_id: str) -> Iterator[bytes]:
    """Yield the chunks of `job_id` as they are uploaded, and delete each from the head's key-value store."""
    from tune_titanic.execution import ray_compat

    for key in (f"gcs://{format_chunk_name(job_id, index)}" for index in count()):
        deadline = time.monotonic() + _UPLOAD_TIMEOUT_SECONDS
        while (chunk := ray_compat.get_stored_value(key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("The upload of the table timed out.")
            time.sleep(0.05)
        ray_compat.delete_stored_value(key)
        yield chunk


def _receive_files(job_id: str, run_directory: Path) -> None:
    """Write the uploaded files into `run_directory`. The first chunk maps their names to their sizes."""
    chunks = _iter_uploaded_chunks(job_id)
    try:
        for name, size in json.loads(next(chunks)).items():
            run_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (run_directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (run_directory / name).open("wb") as file:
                while file.tell() < size:
                    file.write(next(chunks))
    except BaseException:
        shutil.rmtree(run_directory, ignore_errors=True)
        raise


def _publish_snapshot(run_directory: Path, link: Path) -> None:
    """Hard-link the current results and expose them at `link`, in the log directory that Ray's dashboard serves.

    Files that refer to trials are linked before the trial files, so a snapshot of a running search is consistent.
    """
    shutil.rmtree(snapshot := run_directory / _SNAPSHOT_DIRECTORY, ignore_errors=True)
    files = {}
    if run_directory.exists():
        (snapshot / "trials").mkdir(parents=True)
        for pattern in (*reversed(RESULT_FILES), "trials/*.safetensors"):
            for name in (str(path.relative_to(run_directory)) for path in run_directory.glob(pattern)):
                os.link(run_directory / name, snapshot / name)
                files[name] = (stat := (snapshot / name).stat()).st_size, stat.st_mtime_ns
        link.unlink(missing_ok=True)
        link.symlink_to(snapshot)
    print(FILE_LIST_MARKER + json.dumps(files), flush=True)


def main(action: str, job_id: str, *limits: str) -> None:
    import ray

    from tune_titanic.execution import ray_compat

    ray.init("auto", logging_level="ERROR", log_to_driver=False)
    run_directory, link = Path(RUNS_DIRECTORY, job_id).expanduser(), ray_compat.get_log_directory() / job_id
    if action == "run":
        _receive_files(job_id, run_directory)
        ray.shutdown()
        os.chdir(run_directory)  # Ray puts the driver's working directory on its workers' `sys.path`
        os.execv(
            sys.executable,
            [
                sys.executable,
                "-m",
                "tune_titanic",
                "resume",
                str(run_directory),
                "--trust-code",
                "--address",
                "auto",
                *limits,
            ],
        )
    elif action == "snapshot":
        _publish_snapshot(run_directory, link)
    else:
        link.unlink(missing_ok=True)
        ray_compat.delete_stored_value(f"gcs://_ray_pkg_{job_id}-", is_prefix=True)
        if run_directory.exists():
            shutil.rmtree(run_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
