"""Which trials keep their model parameters. Any other can be retrained from its record."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord

SEARCH_SPARE_BYTES, FINAL_SPARE_BYTES = 250_000_000, 16_000_000
"""The byte budgets for checkpoints of non-members, during and after a search."""
_MAX_TOTAL_TO_SPARE_RATIO = 4
"""Checkpoints of non-members never raise the total size above this multiple of their budget."""


class CheckpointRetentionPolicy:
    """Drops checkpoints, for the holder of the run's lock. It reads the size of each trial's file once."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self._files, self._sizes = run_directory.trials, dict[int, int]()
        self._last_served_generation, self._generation = dict[int, int](), 0
        self._pinned_trials: set[int] = set()

    def get_checkpoint_size(self, number: int) -> int:
        if number not in self._sizes:
            self._sizes[number] = self._files.count_parameter_bytes(number)
        return self._sizes[number]

    def discard_cached_size(self, number: int) -> None:
        del self._sizes[number]

    def prune_checkpoints(
        self, served_trials: Collection[int], records: Sequence[TrialRecord], spare_bytes: int
    ) -> None:
        """Keep the checkpoints of `served_trials`, and up to `spare_bytes` of others.

        The most recently served trials have priority, and then those with the lowest loss.
        """
        self._generation += 1
        self._last_served_generation |= dict.fromkeys(served_trials, self._generation)
        kept = {*served_trials, *self._pinned_trials}
        spare_bytes = max(
            0,
            min(
                spare_bytes, _MAX_TOTAL_TO_SPARE_RATIO * spare_bytes - sum(map(self.get_checkpoint_size, served_trials))
            ),
        )
        candidates = [record for record in records if record.state == "complete" and record.number not in kept]
        dropped = []
        for record in sorted(
            candidates, key=lambda record: (-self._last_served_generation.get(record.number, 0), record.loss)
        ):
            if (size := self.get_checkpoint_size(record.number)) > spare_bytes:
                dropped.append(record.number)
            else:
                spare_bytes -= size
        with ThreadPoolExecutor(4) as pool:  # Each rewrite blocks on fsync.
            results = list(pool.map(lambda number: self._files.replace_parameters(number, {}), dropped))
        for number, was_dropped in zip(dropped, results, strict=True):
            self.discard_cached_size(number) if was_dropped else self._pinned_trials.add(number)
