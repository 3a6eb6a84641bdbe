"""Tabulate and plot test loss against time, for tune-titanic and AutoGluon, which stacks in its longest run.

The tables and options are those of `accuracy.py`. Runs that are already in the results file are not repeated.
"""

import subprocess
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.express as px
from accuracy import compute_test_loss, measure_accuracy
from common import create_parser
from playwright.sync_api import sync_playwright

TUNE_TITANIC, AUTOGLUON = "tune-titanic", "AutoGluon"
_TIME_LIMITS = {TUNE_TITANIC: (10, 30, 60, 300), AUTOGLUON: (30, 60, 300)}


def measure_test_loss(
    system: str, entry: dict[Any, Any], seconds: int, arguments: Namespace, temporary_directory: Path
) -> float:
    if system == TUNE_TITANIC:
        options = vars(arguments) | {"time": [seconds], "peer": None, "order": None, "space": None}
        return float(next(measure_accuracy(entry, Namespace(**options), temporary_directory))["loss"])
    train, test = (arguments.directory / entry["table"] / f"{part}.csv" for part in ("train", "test"))
    script, output_path = Path(__file__).with_name("autogluon_peer.py"), temporary_directory / "out.csv"
    command_arguments = [
        script,
        train,
        test,
        entry["target"],
        entry["task"],
        output_path,
        seconds,
        int(seconds == max(_TIME_LIMITS[AUTOGLUON])),
    ]
    subprocess.run([arguments.peer, *map(str, command_arguments)], check=True, capture_output=True)
    labels = pd.read_csv(test, dtype=str, keep_default_na=False)[entry["target"]]
    return compute_test_loss(pd.read_csv(output_path), labels, entry["task"] == "regression")


def plot_loss_over_time(results: pd.DataFrame, path: Path) -> None:
    figure = px.line(
        results.sort_values(["system", "table", "seconds"], ascending=[False, True, True]),
        *("seconds", "loss"),
        **{"color": "system", "facet_col": "table", "facet_col_spacing": 0.05, "markers": True, "log_x": True},
        labels={"loss": "test log loss or RMSE", "system": ""},
        template="plotly_white",
    )
    figure.update_yaxes(matches=None, showticklabels=True).update_xaxes(tickvals=_TIME_LIMITS[TUNE_TITANIC])
    figure.for_each_annotation(lambda title: title.update(text=title.text.partition("=")[2]))
    figure.update_layout(margin={"t": 30, "b": 0, "l": 0, "r": 10}, legend={"orientation": "h", "y": -0.22})
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path="/usr/bin/chromium").new_page(
            viewport={"width": 1200, "height": 320}
        )
        page.set_content(figure.to_html(config={"displayModeBar": False}, default_height="300px"))
        page.locator(".main-svg").first.wait_for()
        page.screenshot(path=path)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", metavar="TABLE", required=True)
    parser.add_argument("--peer", metavar="PYTHON", required=True)
    parser.add_argument("--spaces", type=Path, metavar="POOL")
    parser.add_argument("--systems", nargs="+", choices=list(_TIME_LIMITS), default=list(_TIME_LIMITS))
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.results).to_dict("records") if arguments.results.exists() else []
    entries = [
        entry
        for entry in pd.read_csv(arguments.directory / "index.csv").to_dict("records")
        if entry["table"] in arguments.only
    ]
    for entry in entries:
        for system, seconds in ((name, time_limit) for name in arguments.systems for time_limit in _TIME_LIMITS[name]):
            run = {"table": entry["table"], "system": system, "seconds": seconds}
            if not any(run.items() <= row.items() for row in rows):
                with tempfile.TemporaryDirectory() as temporary_directory:
                    rows.append(
                        run | {"loss": measure_test_loss(system, entry, seconds, arguments, Path(temporary_directory))}
                    )
                pd.DataFrame(rows).to_csv(arguments.results, index=False)
    print(pd.DataFrame(rows).pivot(index="table", columns=["system", "seconds"], values="loss").sort_index(axis=1))
    if arguments.plot:
        plot_loss_over_time(pd.DataFrame(rows), arguments.plot)


if __name__ == "__main__":
    main()
