"""Loading of the pool that `collect.py` writes."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pool import Configuration, hash_configuration

from tune_titanic.ensemble.weighting import Candidates, Mixture
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.arrays import Doubles, Floats, Labels

_TRIAL_OVERHEAD_SECONDS = 0.06
"""The overhead of Tune and the driver per trial."""
GROUP_COUNT = 4


@dataclass(frozen=True)
class TableResults:
    """The results of all configurations on one table. A diverged configuration predicts the constant baseline."""

    name: str
    validation: Candidates
    test: Floats
    test_labels: Labels
    seconds: Doubles

    @classmethod
    def from_directory(cls, directory: Path, configurations: list[Configuration]) -> "TableResults":
        problem = pickle.loads((directory / "problem.pickle").read_bytes())
        dataset, rows = problem.dataset, problem.dataset.plan.get_predictable_rows()
        baseline = dataset.task.predict_baseline(dataset.labels)[:1]
        diverged_result = {
            "validation": baseline.repeat(len(rows), 0),
            "test": baseline.repeat(len(problem.test_x), 0),
            "seconds": 1,
        }
        stored = [
            pickle.loads((directory / f"{hash_configuration(configuration)}.pickle").read_bytes()) or diverged_result
            for configuration in configurations
        ]
        validation, test, seconds = (np.array([result[key] for result in stored]) for key in diverged_result)
        candidates = Candidates(dataset.task, validation, dataset.labels[rows], dataset.plan.groups[rows])
        return cls(directory.name, candidates, test, problem.test_labels, seconds + _TRIAL_OVERHEAD_SECONDS)

    @property
    def is_numeric(self) -> bool:
        return self.validation.task.name == "regression"

    def select_candidates(self, trials: list[int]) -> Candidates:
        candidates = self.validation
        return Candidates(candidates.task, candidates.predictions[trials], candidates.labels, candidates.groups)

    def compute_test_loss(self, trials: list[int], mixture: Mixture) -> float:
        task = self.validation.task
        blend = task.apply_temperature_scaling(
            np.tensordot(mixture.weights, self.test[trials], 1), mixture.inverse_temperature
        )
        return task.compute_score("rmse" if self.is_numeric else "log_loss", blend, self.test_labels, Calibration())


def read_pool(pool: Path) -> tuple[list[Configuration], list[TableResults]]:
    configurations = json.loads((pool / "configurations.json").read_text())
    tables = [
        TableResults.from_directory(path.parent, configurations) for path in sorted(pool.glob("*/problem.pickle"))
    ]
    return configurations, sorted(tables, key=lambda table: (table.is_numeric, len(table.test_labels)))
