"""Replay searches from a pool, each table with the starting trials that `choose.py` chose without it.

It compares ensemble methods, and the time that 2 and 64 workers take to reach the same test loss. The pool's other
configurations follow the starting trials in their random order. TPE, pruning and scaling up are not replayed.
"""

import argparse
import heapq
import json
from collections.abc import Callable
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from results import TableResults, read_pool
from threadpoolctl import threadpool_limits

from tune_titanic.ensemble.weighting import Candidates, GreedySelection, Mixture
from tune_titanic.utils.arrays import Doubles

_CORE_SECONDS = (12, 110, 600)
"""The approximate training core-seconds of searches of 10, 60 and 300 s on 2 cores."""
_DRIVER_SECONDS = 0.03
"""The driver's time to start a trial. It starts them sequentially."""
_TARGET_SECONDS = (30, 60, 150, 300)
_TIME_GRID = np.geomspace(1, 400, 32)


def fit_greedy_weights(candidates: Candidates) -> Mixture:
    return GreedySelection(candidates)(np.ones(len(candidates.labels), int))


def fit_temperature_scaling(candidates: Candidates, weights: Any) -> Mixture:
    mean = Mixture(weights := weights / weights.sum()).blend_predictions(candidates)[0]
    return Mixture(weights, candidates.task.fit_inverse_temperature(mean, candidates.labels))


def make_top_k_rule(count: int) -> Callable[[Candidates], Mixture]:
    def fit_top_k_weights(candidates: Candidates) -> Mixture:
        losses = [
            candidates.task.compute_loss(predictions, candidates.labels) for predictions in candidates.predictions
        ]
        return fit_temperature_scaling(candidates, 1.0 * (np.argsort(np.argsort(losses)) < count))

    return fit_top_k_weights


def fit_bagged_weights(candidates: Candidates) -> Mixture:
    rng, weighting = np.random.default_rng(0), GreedySelection(candidates)
    return fit_temperature_scaling(
        candidates, sum(weighting(rng.poisson(1, len(candidates.labels))).weights for _ in range(6))
    )


RULES = {
    "greedy": fit_greedy_weights,
    "bagged greedy": fit_bagged_weights,
    "best one": make_top_k_rule(1),
    "mean of the best 8": make_top_k_rule(8),
}


def simulate_end_times(table: TableResults, order: list[int], worker_count: int) -> Doubles:
    """Return the end time of each trial in `order`, if each is assigned to the first free worker."""
    free_times, started, end_times = [0.0] * worker_count, 0.0, []
    for trial in order:
        started = max(heapq.heappop(free_times), started + _DRIVER_SECONDS)
        end_times.append(started + table.seconds[trial])
        heapq.heappush(free_times, end_times[-1])
    return np.array(end_times)


def compute_loss_at_time(
    table: TableResults, order: list[int], times: Doubles, seconds: float, rule: str = "greedy"
) -> float:
    trials = [trial for trial, end in zip(order, times, strict=True) if end <= max(seconds, times.min())]
    return table.compute_test_loss(trials, RULES[rule](table.select_candidates(trials)))


def replay_searches(table: TableResults, starts: list[int]) -> tuple[dict[tuple[str, int], float], list[list[float]]]:
    """Return the test losses by ensemble method and core-seconds, and for 2 and 64 workers along `_TIME_GRID`."""
    shuffled = list(range(len(table.seconds)))
    order = starts + [trial for trial in shuffled if trial not in starts]
    losses: dict[tuple[str, int], float] = {}
    for seconds in _CORE_SECONDS:
        losses |= {
            (rule, seconds): compute_loss_at_time(table, order, simulate_end_times(table, order, 1), seconds, rule)
            for rule in RULES
        }
        losses["greedy, no starting trials", seconds] = compute_loss_at_time(
            table, shuffled, simulate_end_times(table, shuffled, 1), seconds
        )
    return losses, [
        [compute_loss_at_time(table, order, simulate_end_times(table, order, count), time) for time in _TIME_GRID]
        for count in (2, 64)
    ]


def find_time_to_loss(curve: Doubles, target_loss: float) -> float:
    return float(np.exp(np.interp(-target_loss, -np.minimum.accumulate(curve), np.log(_TIME_GRID), right=np.inf)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path)
    pool = parser.parse_args().pool
    _, tables = read_pool(pool)
    jobs = [(table, json.loads((pool / table.name / "starts.json").read_text())) for table in tables]
    with threadpool_limits(1), Pool() as workers:
        losses, curves = zip(*workers.starmap(replay_searches, jobs, 1), strict=True)
    log_losses = np.log(pd.DataFrame(losses, [table.name for table in tables]))
    log_losses.columns = pd.MultiIndex.from_tuples(log_losses.columns)
    print(f"Test loss by core-seconds, relative to greedy at {_CORE_SECONDS[1]}:")
    print(np.exp(log_losses.sub(log_losses["greedy", _CORE_SECONDS[1]], axis=0).mean()).unstack().round(4))
    curve_2_workers, curve_64_workers = np.log(curves).mean(axis=0)
    for seconds in _TARGET_SECONDS:
        target_loss = np.interp(np.log(seconds), np.log(_TIME_GRID), curve_2_workers)
        seconds_2_workers = find_time_to_loss(curve_2_workers, target_loss)
        seconds_64_workers = find_time_to_loss(curve_64_workers, target_loss)
        print(
            f"The loss that 2 workers reach in {seconds_2_workers:.0f} s takes 64 workers "
            f"{seconds_64_workers:.1f} s: {seconds_2_workers / seconds_64_workers:.1f} times sooner"
        )


if __name__ == "__main__":
    main()
