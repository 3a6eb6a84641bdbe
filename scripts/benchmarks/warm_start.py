"""Compare a short search with `--from` against cold starts, on tables of `accuracy.py` that have grown by a third."""

import tempfile
from pathlib import Path

import pandas as pd
from accuracy import compute_test_loss
from common import create_parser, time_command

_SOURCE_RUN_SECONDS, _SHORT_RUN_SECONDS, _LONG_RUN_SECONDS = 60, 20, 120


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", metavar="TABLE", required=True)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the runs")
    arguments = parser.parse_args()
    index = pd.read_csv(arguments.directory / "index.csv", index_col="table").loc[arguments.only]
    for table, target, task in index[["target", "task"]].itertuples():
        train, test = (arguments.directory / table / f"{part}.csv" for part in ("train", "test"))
        rows, labels = (pd.read_csv(path, dtype=str, keep_default_na=False) for path in (train, test))
        options = ("--target", target, "--task", task, "--seed", arguments.seed)
        is_regression = task == "regression"
        losses = list[float]()
        with tempfile.TemporaryDirectory() as temporary_directory:
            subset_path, source_run, output_path = (
                Path(arguments.keep or temporary_directory, f"{table}-{name}") for name in ("old.csv", "run", "out.csv")
            )
            rows.sample(frac=0.75, random_state=arguments.seed).to_csv(subset_path, index=False)
            time_command("search", subset_path, *options, "--time", _SOURCE_RUN_SECONDS, "--out", source_run)
            for seconds, search_options in (
                (_SHORT_RUN_SECONDS, ("--from", source_run)),
                (_SHORT_RUN_SECONDS, options),
                (_LONG_RUN_SECONDS, options),
            ):
                time_command(
                    "search", train, *search_options, "--time", seconds, "--out", run := f"{source_run}{len(losses)}"
                )
                time_command("predict", run, test, *["--proba"] * (not is_regression), "--out", output_path)
                losses.append(compute_test_loss(pd.read_csv(output_path), labels[target], is_regression))
        print(
            f"{table}: {losses[2]:.5g} in {_LONG_RUN_SECONDS} s; in {_SHORT_RUN_SECONDS} s, {losses[0] / losses[2]:.3f} of that from a run and {losses[1] / losses[2]:.3f} from a cold start",
            flush=True,
        )


if __name__ == "__main__":
    main()
