"""The `fcdnn` search with stock Ray Tune, OptunaSearch, ASHA and eager PyTorch, with actors reused.

The arguments are a tune-titanic run (for its encoded table) and the seconds to search. It prints the epochs trained.
Its time limit excludes startup, which favors it. It uses tune-titanic's private Ray instance, so that it contacts no
other host.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch
from peers import TorchBaseline
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from torch.nn.functional import cross_entropy

import tune_titanic
from tune_titanic.datasets.dataset import Dataset
from tune_titanic.execution.local import LOCAL_RAY
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.tuning.spaces.files import load_stored_space
from tune_titanic.tuning.spaces.space import Space


def train_trial(config: dict[str, Any], dataset: Dataset) -> None:
    torch.set_num_threads(1)
    hyperparameters = config["hyperparameters"]
    baseline, rows = TorchBaseline(dataset, hyperparameters), dataset.plan.get_splits(0)[0].validation
    x, y = torch.tensor(dataset.x[0, rows]), torch.tensor(dataset.labels.y[rows]).long()
    for epoch in range(1, int(hyperparameters.epochs) + 1):
        for batch in torch.randperm(len(baseline.x)).split(hyperparameters.batch_size):
            baseline.train_batch(batch)
        if epoch % 5 == 0:
            with torch.no_grad():
                tune.report(
                    {"epoch": epoch, "loss": cross_entropy(baseline.compute_logits(x, training=False), y).item()}
                )


def sample_trial_config(space: Space, trial: optuna.Trial) -> dict[str, Any]:
    return {"hyperparameters": Hyperparameters(**space.sample_configuration(trial).hyperparameters)}


def main(path: str, seconds: str) -> None:
    run = tune_titanic.Run(path)
    space = load_stored_space(run.directory)
    os.environ |= {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "PYTHONPATH": str(Path(__file__).resolve().parent)}
    LOCAL_RAY.ensure_started(None, dashboard=False)
    with tempfile.TemporaryDirectory() as temporary_directory:
        searcher = OptunaSearch(
            partial(sample_trial_config, space),
            "loss",
            "min",
            sampler=optuna.samplers.RandomSampler(run.directory.settings.seed),
        )
        config = tune.TuneConfig(
            search_alg=searcher,
            scheduler=ASHAScheduler("epoch", "loss", "min", max_t=3500, grace_period=50, reduction_factor=3),
            num_samples=-1,
            time_budget_s=float(seconds),
            reuse_actors=True,
        )
        trainable = tune.with_parameters(train_trial, dataset=run.tables.dataset)
        results = tune.Tuner(
            trainable, tune_config=config, run_config=tune.RunConfig(storage_path=temporary_directory, verbose=0)
        ).fit()
        print(sum((result.metrics or {}).get("epoch", 0) for result in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
