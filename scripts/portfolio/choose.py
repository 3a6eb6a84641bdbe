"""Choose the default space's starting trials from a pool, and write them into the space's file.

Selection is greedy. Each step adds the trial with the largest reduction in ensemble loss (on validation and test rows
together) relative to the fraction by which it lengthens the search, both summed over the tables.

Each quarter of the tables is also held out in turn: the pool receives `TABLE/space.toml`, whose trials were chosen
without that table, for `benchmarks/accuracy.py --spaces`.
"""

import argparse
import json
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np
from pool import Configuration
from results import GROUP_COUNT, TableResults, read_pool
from threadpoolctl import threadpool_limits

from tune_titanic.tuning.spaces.files import parse_space
from tune_titanic.utils.arrays import Doubles, Floats, Labels

SPACE_PATH = Path(__file__).parents[2] / "search_spaces" / "tabular.toml"
_STARTING_TRIAL_COUNT = 22
_CANDIDATE_WEIGHTS = np.array([0, 0.08, 0.2, 0.45, 1], np.float32)
_STARTUP_CORE_SECONDS = 6.0
"""The approximate core-seconds that a search spends before its first trial."""
_REGRESSION_WEIGHT = 0.2
"""The weight of a regression table. RMSE varies far more between configurations than log loss, and would dominate."""
_MAX_ROWS = 3000
"""The maximum number of validation rows, and of test rows."""
_COLUMN_LIMITS = [0, 8, 40, 0, 5, 16, 0, 150]
"""Values of `columns`, through which each learner's starting trials cycle, because the pool has no wide table."""


class Replay:
    """One table's ensemble as trials are added. A row is reduced to its true class's probability or its residual."""

    def __init__(self, table: TableResults) -> None:
        self.table, self.elapsed, self.trials = table, _STARTUP_CORE_SECONDS, list[int]()
        row_sets = (table.validation.predictions, table.validation.labels), (table.test, table.test_labels)
        self._row_values = np.hstack([self._compute_row_values(*row_set) for row_set in row_sets])
        self._ensemble_weights = np.zeros(len(table.seconds), np.float32)
        # The first trial's gain is measured against the configuration at the upper quartile of the losses.
        self._ensemble_weights[np.argsort(self._compute_loss(self._row_values))[len(table.seconds) * 3 // 4]] = 1

    def _compute_row_values(self, predictions: Floats, labels: Labels) -> Floats:
        rows, task = np.random.default_rng(0).permutation(len(labels))[:_MAX_ROWS], self.table.validation.task
        if scaling := getattr(task, "scaling", None):
            return np.ascontiguousarray(predictions[:, rows, 0] - scaling.to_standard(labels.y[rows]), np.float32)
        return np.ascontiguousarray(predictions[:, rows, labels.y[rows]] + np.float32(1e-7))

    def _compute_loss(self, row_values: Any) -> Any:
        return np.sqrt((row_values**2).mean(-1)) if self.table.is_numeric else -np.log(row_values).mean(-1)

    def compute_gains(self) -> Doubles:
        """Return each configuration's gain, log(loss before / loss after), at the best of `_CANDIDATE_WEIGHTS`."""
        ensemble_values = self._ensemble_weights @ self._row_values
        losses = [
            self._compute_loss((1 - weight) * ensemble_values + weight * self._row_values)
            for weight in _CANDIDATE_WEIGHTS[0 if self.trials else -1 :]
        ]
        gains = np.log(self._compute_loss(ensemble_values) / np.min(losses, axis=0))
        return gains * (_REGRESSION_WEIGHT if self.table.is_numeric else 1)

    def add_trial(self, trial: int) -> None:
        self.trials.append(trial)
        self.elapsed += self.table.seconds[trial]
        member_values, total, self._ensemble_weights[:] = self._row_values[self.trials], 0, 0
        for size in range(1, 21):
            best = np.argmin(self._compute_loss((total + member_values) / size))
            total += member_values[best]
            self._ensemble_weights[self.trials[best]] += 1 / 20


def choose_starting_trials(tables: list[TableResults]) -> list[int]:
    replays = [Replay(table) for table in tables]
    for _ in range(_STARTING_TRIAL_COUNT):
        gains = np.sum([replay.compute_gains() for replay in replays], axis=0)
        gain_per_cost = gains / np.sum([np.log1p(replay.table.seconds / replay.elapsed) for replay in replays], axis=0)
        gain_per_cost[replays[0].trials] = -np.inf
        for replay in replays:
            replay.add_trial(int(np.argmax(gain_per_cost)))
    return replays[0].trials


def render_space(starts: list[Configuration]) -> str:
    header = SPACE_PATH.read_text().partition("\n[[start]]")[0]
    learner_spaces, blocks = parse_space(header, SPACE_PATH.name).learner_spaces, []
    for number, start in enumerate(starts):
        learner_index = sum(earlier["learner"] == start["learner"] for earlier in starts[:number])
        cases = learner_spaces[start["learner"]].cases
        values = start | {"columns": _COLUMN_LIMITS[learner_index % len(_COLUMN_LIMITS)]}
        start_params = {
            name: value for name, value in values.items() if name == "learner" or cases[name][0].value is None
        }
        blocks.append(
            "\n[[start]]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in start_params.items())
        )
    return header + "".join(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path)
    pool = parser.parse_args().pool
    configurations, tables = read_pool(pool)
    training_tables = [
        [table for index, table in enumerate(tables) if index % GROUP_COUNT != group] for group in range(GROUP_COUNT)
    ]
    with threadpool_limits(1), Pool() as workers:
        *held_out_trials, final_trials = workers.map(choose_starting_trials, [*training_tables, tables], 1)
    for number, table in enumerate(tables):
        trials = held_out_trials[number % GROUP_COUNT]
        (pool / table.name / "starts.json").write_text(json.dumps(trials))
        (pool / table.name / "space.toml").write_text(render_space([configurations[trial] for trial in trials]))
    SPACE_PATH.write_text(render_space([configurations[trial] for trial in final_trials]))
    print(f"Wrote {len(final_trials)} starting trials to {SPACE_PATH}")


if __name__ == "__main__":
    main()
