"""Time `predict` on 1,000,000 rows against AutoGluon, after a 60 s search by each on a table of `accuracy.py`.

The rows are sampled from the test file. tune-titanic's time is the complete command. AutoGluon's covers reading,
predicting and writing, without imports and with its models in memory.
"""

import subprocess
import tempfile
from pathlib import Path

import pandas as pd
from accuracy import compute_test_loss
from common import create_parser, measure_command, time_command


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("table")
    parser.add_argument("--peer", metavar="PYTHON", required=True)
    parser.add_argument("--run", type=Path, help="a finished search on that table")
    arguments = parser.parse_args()
    target, task = pd.read_csv(arguments.directory / "index.csv", index_col="table").loc[
        arguments.table, ["target", "task"]
    ]
    train, test = (arguments.directory / arguments.table / f"{part}.csv" for part in ("train", "test"))
    rows = pd.read_csv(test, dtype=str, keep_default_na=False).sample(
        1_000_000, replace=True, random_state=arguments.seed
    )
    labels, is_regression = rows[target].reset_index(drop=True), task == "regression"
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_path, output_path, bundle, run = (
            Path(temporary_directory, name) for name in ("new.csv", "out.csv", "bundle", "run")
        )
        rows.to_csv(input_path, index=False)
        script = Path(__file__).with_name("autogluon_peer.py")
        baseline_seconds = float(
            subprocess.check_output([arguments.peer, script, train, input_path, target, task, output_path]).split()[-1]
        )
        print(
            f"AutoGluon: {baseline_seconds:.1f} s, loss {compute_test_loss(pd.read_csv(output_path), labels, is_regression):.5g}"
        )
        if not arguments.run:
            time_command("search", train, "--target", target, "--task", task, "--seed", arguments.seed, "--out", run)
        for options in ((), ("--max-nets", 10), ("--distill",)):
            time_command("export", arguments.run or run, *options, "--out", bundle)
            seconds, _, gigabytes, _ = measure_command(
                "predict", bundle, input_path, *["--proba"] * (not is_regression), "--out", output_path
            )
            loss = compute_test_loss(pd.read_csv(output_path), labels, is_regression)
            print(
                f"export{options}: {seconds:.1f} s in {gigabytes:.2f} GB, {baseline_seconds / seconds:.1f}x, loss {loss:.5g}"
            )


if __name__ == "__main__":
    main()
