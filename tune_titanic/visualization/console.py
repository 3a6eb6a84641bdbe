"""The console output of a search or an export."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO, cast

from tune_titanic.config import format_message
from tune_titanic.datasets.summary import TableSummary
from tune_titanic.ensemble.manifest import EnsembleManifest, read_manifest
from tune_titanic.ensemble.score_estimation import Score
from tune_titanic.exceptions import format_names
from tune_titanic.execution.process_state import preserve_random_state
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import StopReason, TrialRecord
from tune_titanic.storage.settings import Settings
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tasks.task import Task
from tune_titanic.tuning.budget import Budget
from tune_titanic.tuning.supervisor import MEMORY_ADVICE, ProgressCallback
from tune_titanic.utils.formatting import format_score
from tune_titanic.visualization.messages import (
    describe_order_check,
    format_trial_counts,
    get_metric_label,
    group_columns_by_kind,
    group_exceptions_by_learner,
)
from tune_titanic.visualization.output_stream import FailSafeStdout

with preserve_random_state():  # importing `rich.style` draws from the global generator
    import rich.console
    from rich.live import Live
    from rich.text import Text

_MAX_LISTED_NAMES = 100
_LOG_INTERVAL_SECONDS = 5.0
"""The interval between progress lines on a stream that is not a terminal."""


def _format_best_score(records: list[TrialRecord], task: Task) -> str:
    """Format the best value of the user's metric, or else the lowest error, among the complete `records`."""
    metric = task.user_metric
    key, label, sign = (metric.label, metric.label, metric.sign) if metric else ("error", task.error_label, 1)
    values = [record.scores[key] for record in records if record.state == "complete" and key in record.scores]
    return f"best {label} {format_score(min(values, key=lambda value: sign * value)) if values else '-'}"


class Console:
    """Prints to standard output. Text is never parsed as markup, and write errors are suppressed."""

    def __init__(self, quiet: bool = False) -> None:
        self._rich_console = rich.console.Console(
            file=cast(TextIO, FailSafeStdout()), quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def log(self, line: str) -> None:
        """Print `line`. In the CLI, the parameters that it names in backticks are converted to flags."""
        self._rich_console.print(format_message(line))

    def print_table_summary(self, summary: TableSummary, encoder: Encoder, settings: Settings) -> None:
        schema = encoder.table_schema
        self.log(f"Table: {summary.source}, {summary.row_count:,} rows.")
        self.log(f"Target: {schema.target.name!r}, with {schema.target.describe_values()}.")
        for kind, names in group_columns_by_kind(schema).items():
            self.log(f"Columns, {len(names):,} {kind}: {format_names(names, _MAX_LISTED_NAMES)}.")
        for reason in dict.fromkeys(summary.excluded_columns.values()):
            names = [name for name, column_reason in summary.excluded_columns.items() if column_reason == reason]
            self.log(f"Left out {format_names(names, 20)}: {reason}.")
        for note in summary.notes:
            self.log(note)
        features = encoder.recipe.feature_description
        self.log(f"Searching the space {settings.space!r}{features}, validating on {summary.validation}.")

    @contextmanager
    def track_progress(self, budget: Budget, task: Task) -> Iterator[ProgressCallback]:
        next_log_seconds = 0.0
        limit = "" if math.isinf(budget.seconds) else f" of {budget.seconds:g}"

        def update_progress(records: list[TrialRecord], manifest: EnsembleManifest | None) -> None:
            nonlocal next_log_seconds
            elapsed = budget.get_elapsed_seconds()
            line = f"{elapsed:.0f}{limit} s | {format_trial_counts(records)} | {_format_best_score(records, task)}"
            line += f" | {len(manifest.members) if manifest else 0} members"
            line += f", {task.loss_label} {format_score(manifest.curve[-1].loss)}" if manifest else ""
            if self._rich_console.is_terminal:
                live.update(Text(line), refresh=True)
            elif elapsed >= next_log_seconds and (records or elapsed > 2 * _LOG_INTERVAL_SECONDS):
                next_log_seconds = elapsed + _LOG_INTERVAL_SECONDS
                self.log(line)

        live = Live(
            console=self._rich_console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        if self._rich_console.is_terminal:
            live.start()
        try:
            yield update_progress
        finally:
            live.stop()

    def print_search_result(self, directory: RunDirectory, tables: StoredTables, records: list[TrialRecord]) -> None:
        manifest = read_manifest(directory)
        cutoff = "" if manifest.cutoff is None else f", cutoff {manifest.cutoff:g}"
        self.log(
            f"Ensemble: {len(manifest.members):,} of {format_trial_counts(records)}; {manifest.rule} weights{cutoff}."
        )
        validation_scores = {name: score.validation for name, score in manifest.scores.items()}
        if "error" in validation_scores:
            validation_scores = {"accuracy": 1 - validation_scores.pop("error")} | validation_scores
        score_text = ", ".join(
            f"{get_metric_label(name)} {format_score(value)}" for name, value in validation_scores.items()
        )
        self.log(f"  on the validation rows: {score_text}")
        new_rows = "new rows with new ids" if manifest.known_id_scores else "new rows"
        for rows, scores in ((new_rows, manifest.scores), ("new rows with known ids", manifest.known_id_scores)):
            for name, score in scores.items():
                self.log(
                    f"  expected {get_metric_label(name)} on {rows}: {format_score(score.expected)} "
                    f"(95% interval {format_score(score.low)} to {format_score(score.high)})"
                )
        if order := tables.summary.checked_order:
            self.log("\n".join(describe_order_check(order, manifest.order_check)))
        if out_of_memory_count := sum(record.reason.startswith(StopReason.OUT_OF_MEMORY) for record in records):
            self.log(f"{out_of_memory_count:,} of the trials ran out of memory. {MEMORY_ADVICE}")
        for reason in sorted(
            {record.reason for record in records if record.reason.startswith(StopReason.LIBRARY_UNAVAILABLE)}
        ):
            self.log(f"One learner was left out, because {reason}.")
        for learner, failed in group_exceptions_by_learner(records).items():
            trial_count = f"{len(failed):,} trial{'s' * (len(failed) > 1)}"
            self.log(f"{trial_count} of {learner!r} raised an exception. Trial {failed[0].number}:")
            self.log(failed[0].traceback.rstrip())
        for label, path in (("Submission", directory.submission), ("Report", directory.report)):
            if path.exists():
                self.log(f"{label}: {path}")
        self.log(f"Next: tune-titanic dashboard {directory}")

    def print_export_result(
        self, path: str, model_count: int, scores: dict[str, Score], full_scores: dict[str, Score] | None
    ) -> None:
        """Print the export's `path`. For a reduced model, compare its `scores` with the ensemble's `full_scores`."""
        self.log(f"Wrote {path}" + (f" ({model_count:,} model{'s' * (model_count > 1)})." if model_count else "."))
        for name, full_score in (full_scores or {}).items():
            after, before = scores[name].expected, full_score.expected
            self.log(
                f"  expected {get_metric_label(name)}: {format_score(after)}, against {format_score(before)} "
                f"for the whole ensemble ({'+' * (after >= before)}{format_score(after - before)})"
            )
