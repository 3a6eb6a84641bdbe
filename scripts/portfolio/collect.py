"""Train random configurations of the default space on each table, and store their predictions.

An interrupted call is resumed. `choose.py` and `replay.py` read the pool.
"""

import argparse
import json
import os
import pickle
from functools import cache
from itertools import product
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import optuna
from pool import Configuration, Problem, hash_configuration, read_table_index
from threadpoolctl import threadpool_limits

from tune_titanic.tuning.spaces.files import parse_space, read_space
from tune_titanic.utils.formatting import round_significant

_LEARNERS = ["nets", "nets", "boosting"] * 7 + ["nets", "forest"]
_MAX_TRIAL_SECONDS = 22
_FIXED_INPUT_PARAMS = {"columns": 0, "parts": True}


def sample_configurations(count: int) -> list[Configuration]:
    space, configurations = parse_space(read_space("tabular"), "tabular"), []
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for number in range(count):
        learner_space, trial = space.learner_spaces[_LEARNERS[number % len(_LEARNERS)]], study.ask()
        learner_space.sample_hyperparameters(trial)
        values = {name: cases[0].value for name, cases in learner_space.cases.items() if cases[0].value is not None}
        for label, value in trial.params.items():
            values[label.rpartition(".")[2]] = round_significant(value, 2) if isinstance(value, float) else value
        configurations.append({"learner": learner_space.learner} | values | _FIXED_INPUT_PARAMS)
    return configurations


@cache
def load_problem(directory: Path) -> Problem:
    return pickle.loads((directory / "problem.pickle").read_bytes())


def cache_problem(tables: Path, entry: dict[Any, Any], directory: Path) -> None:
    if not (directory / "problem.pickle").exists():
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "problem.pickle").write_bytes(pickle.dumps(Problem.from_index_entry(tables, entry)))


def train_configuration(directory: Path, configuration: Configuration) -> None:
    if not (path := directory / f"{hash_configuration(configuration)}.pickle").exists():
        path.write_bytes(pickle.dumps(load_problem(directory).train_configuration(configuration, _MAX_TRIAL_SECONDS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a directory of tables in the format of benchmarks/accuracy.py")
    parser.add_argument("pool", type=Path)
    parser.add_argument("--configurations", type=int, default=200)
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    arguments = parser.parse_args()
    entries = read_table_index(arguments.tables, arguments.only)
    configurations = sample_configurations(arguments.configurations)
    directories = [arguments.pool / entry["table"] for entry in entries]
    with threadpool_limits(1), Pool(os.cpu_count()) as workers:
        workers.starmap(cache_problem, [(arguments.tables, *job) for job in zip(entries, directories, strict=True)], 1)
        for stop in range(10, len(configurations) + 10, 10):
            workers.starmap(train_configuration, product(directories, configurations[stop - 10 : stop]), 1)
            (arguments.pool / "configurations.json").write_text(json.dumps(configurations[:stop]))
            print(f"{len(configurations[:stop])} configurations", flush=True)


if __name__ == "__main__":
    main()
