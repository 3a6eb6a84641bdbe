import io
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from tune_titanic.datasets.preparation import prepare_dataset, prepare_with_holdout
from tune_titanic.datasets.selection import select_columns
from tune_titanic.io.reader import read_table
from tune_titanic.schema.options import ColumnOptions

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "tune_titanic"]
QUICK_SPACE = """
[early_stopping]
rungs = 1
reduction = 2

[parameters]
layers = { low = 1, high = 2 }
width = { choices = [8, 16], per_layer = true }
init = "scaled"
embedding = ["scale", "ramps", "waves"]
embedding_size = 3
numbers = ["scaled", "both"]
learning_rate = { low = 0.02, high = 0.2, log = true }
schedule = "cosine"
epochs = 20
keep = "best"
calibrate = true
"""


def run_cli(*arguments, prefix=(), status=0, **options):
    process = subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert "Traceback" not in process.stderr, process.stderr
    assert process.returncode == status, process.stdout + process.stderr
    return process


def start_cli(*arguments, prefix=(), **options):
    command = [*prefix, *COMMAND, *map(str, arguments)]
    return psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def read_trial_records(path, state=None):
    from tune_titanic.storage.directory import RunDirectory

    return (
        [record for record in RunDirectory(path).load_records() if state in (None, record.state)]
        if (path / "run.json").exists()
        else []
    )


def read_trials_csv(run):
    return pd.read_csv(io.StringIO(run_cli("trials", run, "--csv").stdout))


def filter_running_processes(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))


def skip_missing_requirement(requirement):
    """Skip the test, or fail it in CI, which must run every test."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test needs {requirement}.")


def prepare_table(source, holdout=None, features="titanic", options=None, **column_arguments):
    column_options = ColumnOptions(**column_arguments)
    selection = select_columns(
        read_table(source, expected_names=list(filter(None, [column_options.target]))), None, column_options, features
    )
    if holdout is None:
        return prepare_dataset(selection, **options or {})
    return prepare_with_holdout(selection, selection.schema.open_table(holdout), column_options.row_weights)


def make_house_table(row_count, seed=0):
    """Return a table with a skewed price, whose noise is relative, and 4 times larger for old houses."""
    rng = np.random.default_rng(seed)
    area, old = rng.lognormal(4.5, 0.4, row_count).round(1), rng.random(row_count) < 0.3
    street, rooms = rng.integers(60, size=row_count), rng.integers(1, 7, row_count)
    expected_price = 2000 * area * (1 + 0.5 * (street % 3 == 0)) * 1.03**rooms
    return pd.DataFrame(
        {
            "house_id": [f"H{seed}{number:05d}" for number in range(row_count)],
            "area": area,
            "rooms": np.where(rng.random(row_count) < 0.1, np.nan, rooms),
            "street": [f"street {number}" for number in street],
            "old": old,
            "price": (expected_price * rng.lognormal(0, np.where(old, 0.2, 0.05))).round(),
        }
    )


def make_review_table(row_count, seed=0):
    """Return a table whose `stars` depend on a few of the words in `review`."""
    rng = np.random.default_rng(seed)
    word_scores = {"delicious": 1, "friendly": 0.5, "cold": -0.5, "awful": -1} | {f"word{n}": 0 for n in range(30)}
    words = rng.choice(list(word_scores), (row_count, 12))
    stars = 3 + np.vectorize(word_scores.get, otypes=[float])(words).sum(axis=1) + rng.normal(0, 0.3, row_count)
    return pd.DataFrame({"review": list(map(" ".join, words)), "price": rng.normal(size=row_count), "stars": stars})


def make_customer_table(row_count, seed=0):
    """Return a table with every kind of column, whose three classes depend on most of them."""
    rng = np.random.default_rng(seed)
    spend, region = rng.lognormal(6, 1, row_count).round(2), rng.choice(["NA", "EU", "AS"], row_count)
    shop, joined = (
        rng.integers(70, size=row_count),
        pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
    )
    signal = np.log(spend) - 6 + (region == "NA") + 0.7 * (shop % 2) - 0.7 + rng.normal(0, 0.3, row_count)
    return pd.DataFrame(
        {
            "customer_id": [f"C{seed}{number:05d}" for number in range(row_count)],
            "spend": spend,
            "<script>alert(1)</script>": np.where(
                rng.random(row_count) < 0.2, np.nan, rng.normal(40, 10, row_count).round(1)
            ),
            "region": region,
            "shop": [f"shop {number}" for number in shop],
            "joined": joined.strftime("%Y-%m-%d"),
            "active": rng.random(row_count) < 0.5,
            "<b>same</b>": 1,
            "plan": np.array(["01", 'say "a, b"', "是"])[np.digitize(signal, [-0.4, 0.6])],
        }
    )
