"""Time uploading a table of 1,000,000 rows to a head node, and fetching 500 MB of trial files from it."""

import os
import tempfile
from pathlib import Path

from common import create_parser, make_synthetic_table, measure_command, time_command
from namespaces import restart_in_namespace, start_cluster


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    restart_in_namespace()
    with tempfile.TemporaryDirectory(dir="/tmp") as name, start_cluster(temporary_directory := Path(name), 0, 0):
        table, run = temporary_directory / "table.parquet", temporary_directory / "run"
        make_synthetic_table(1_000_000, 50, arguments.seed).to_parquet(table)
        options = ("--target", "y", "--time", "inf", "--address", "http://127.0.0.1:8265", "--detach", "--out", run)
        seconds = time_command("search", table, *options)
        print(
            f"search --detach: {seconds:.1f} s, with {sum(path.stat().st_size for path in run.rglob('*')) / 1e6:.0f} MB"
        )
        time_command("fetch", run)
        (remote_run_directory,) = temporary_directory.glob("tune-titanic-runs/*")
        (remote_run_directory / "trials").mkdir()
        for numbers in (range(1000), range(1000, 1010)):
            for number in numbers:
                (remote_run_directory / f"trials/{number:05d}.safetensors").write_bytes(os.urandom(500_000))
            seconds, _, gigabytes, _ = measure_command("fetch", run)
            print(f"fetch of {len(numbers)} new files of 0.5 MB: {seconds:.1f} s in {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
