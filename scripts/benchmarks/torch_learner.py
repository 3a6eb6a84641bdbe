"""Time 100 trials of one small torch module: `TorchLearner` against a stock Ray Tune and Optuna script.

Both sides train the same module, folds, batch size and epochs, without pruning, in a fresh process whose whole run is
timed. The stock script gets the encoded table for free, and builds no ensemble or report. It runs on the private Ray,
so that it contacts no other host.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import create_parser, make_synthetic_table

BATCH_SIZE = 64


def build_module(input_count: int, output_count: int, width: int, is_nested: bool = False) -> Any:
    from torch import nn

    module = nn.Sequential(nn.Linear(input_count, 2 * width), nn.GLU(), nn.Linear(width, output_count))
    return nn.Sequential(module) if is_nested else module


def run_torch_learner(directory: Path, trials: int, folds: int, epochs: int, seed: int, is_nested: bool) -> None:
    from optuna.distributions import IntDistribution

    import tune_titanic

    space = {"width": IntDistribution(8, 64), "batch_size": BATCH_SIZE, "epochs": epochs, "is_nested": is_nested}
    run = tune_titanic.search(
        directory / "table.csv",
        "y",
        learners=[tune_titanic.TorchLearner(build_module, space)],
        space={"parameters": {}, "early_stopping": {"rungs": 0}},
        trials=trials,
        folds=folds,
        seed=seed,
        out=directory / "run",
        quiet=True,
    )
    dataset = run.tables.dataset
    architecture: Any = run.load().members[0].model.architecture
    inputs = architecture.select_inputs(dataset.x[0])
    np.savez(directory / "encoded.npz", x=inputs, y=dataset.labels.y)
    print(int(run.trials.epochs.sum()), run.trials.log_loss.min())


def train_stock_trial(config: dict[str, Any], x: Any, y: Any, folds: int, epochs: int) -> None:
    import torch
    from ray import tune
    from sklearn.model_selection import StratifiedKFold
    from torch.nn.functional import cross_entropy

    torch.set_num_threads(1)
    splits, losses = StratifiedKFold(folds, shuffle=True, random_state=0).split(x, y), []
    x, y = torch.tensor(x), torch.tensor(y).long()
    for training, validation in splits:
        module, rows = build_module(x.shape[1], 2, config["width"], config["is_nested"]), torch.tensor(training)
        optimizer = torch.optim.AdamW(
            module.parameters(), config["learning_rate"], weight_decay=config["weight_decay"], fused=True
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        for _ in range(epochs):
            for batch in rows[torch.randperm(len(rows))].split(BATCH_SIZE):
                optimizer.zero_grad()
                cross_entropy(module(x[batch]), y[batch]).backward()
                optimizer.step()
            schedule.step()
        with torch.no_grad():
            losses.append(cross_entropy(module(x[validation]), y[validation]).item())
    tune.report({"loss": float(np.mean(losses)), "epochs": folds * epochs})


def run_stock_script(directory: Path, trials: int, folds: int, epochs: int, seed: int, is_nested: bool) -> None:
    from ray import tune
    from ray.tune.search.optuna import OptunaSearch

    from tune_titanic.execution.local import LOCAL_RAY

    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    LOCAL_RAY.ensure_started(None, dashboard=False)
    results = tune.Tuner(
        tune.with_parameters(train_stock_trial, **np.load(directory / "encoded.npz"), folds=folds, epochs=epochs),
        param_space={
            "is_nested": is_nested,
            "width": tune.randint(8, 65),
            "learning_rate": tune.loguniform(5e-4, 3e-2),
            "weight_decay": tune.loguniform(1e-4, 0.3),
        },
        tune_config=tune.TuneConfig(
            mode="min", metric="loss", search_alg=OptunaSearch(seed=seed), num_samples=trials, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=str(directory / "tune"), verbose=0),
    ).fit()
    metrics = [result.metrics for result in results]
    print(sum(values["epochs"] for values in metrics), min(values["loss"] for values in metrics))


def main() -> None:
    sides = {"TorchLearner": run_torch_learner, "stock": run_stock_script}
    parser = create_parser(__doc__)
    for name, default in {"rows": 1000, "trials": 100, "folds": 5, "epochs": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--nested", action="store_true", help="wrap the module, so that it needs torch.vmap")
    parser.add_argument("--side", nargs=2, metavar=("NAME", "DIRECTORY"), help="run one side in this process")
    options = parser.parse_args()
    if options.side:
        sides[options.side[0]](
            Path(options.side[1]), options.trials, options.folds, options.epochs, options.seed, options.nested
        )
        return
    with tempfile.TemporaryDirectory() as directory:
        make_synthetic_table(options.rows, 20, options.seed).to_csv(Path(directory) / "table.csv", index=False)
        seconds = {}
        for name in sides:
            start = time.perf_counter()
            command = [sys.executable, *sys.argv, "--seed", str(options.seed), "--side", name, directory]
            epoch_count, loss = subprocess.run(command, text=True, check=True, capture_output=True).stdout.split()[-2:]
            seconds[name] = time.perf_counter() - start
            print(f"{name}: {seconds[name]:.1f} s, {epoch_count} epochs, best validation log loss {float(loss):.4f}")
    print(f"Time ratio: {seconds['TorchLearner'] / seconds['stock']:.2f}")


if __name__ == "__main__":
    main()
