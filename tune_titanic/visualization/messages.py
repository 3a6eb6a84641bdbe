"""Text and summaries that the console and the HTML pages have in common."""

from collections import Counter, defaultdict
from typing import TypeVar

from tune_titanic.ensemble.manifest import OrderCheck
from tune_titanic.schema.schema import Schema
from tune_titanic.storage.records import TrialRecord
from tune_titanic.tasks.catalog import METRICS
from tune_titanic.tasks.task import Task
from tune_titanic.utils.formatting import format_score

T = TypeVar("T")
_KIND_LABELS = {"number": "numeric", "category": "categorical"}


def get_metric_label(name: str) -> str:
    return METRICS[name].label if name in METRICS else name


def sort_scores(scores: dict[str, T], task: Task) -> dict[str, T]:
    """Return `scores` with the metric that the user chose first."""
    return dict(sorted(scores.items(), key=lambda item: item[0] != task.metric_name))


def rank_complete_trials(records: list[TrialRecord]) -> list[TrialRecord]:
    """Return the complete trials of `records`, with the best objective first."""
    return sorted((record for record in records if record.state == "complete"), key=lambda record: record.objective)


def group_exceptions_by_learner(records: list[TrialRecord]) -> dict[str, list[TrialRecord]]:
    """Return the trials of `records` that have a traceback, by learner."""
    groups = defaultdict(list)
    for record in records:
        if record.traceback:
            groups[record.learner].append(record)
    return dict(groups)


def format_trial_counts(records: list[TrialRecord]) -> str:
    states = Counter(record.state for record in records)
    parts = ", ".join(
        f"{states[state]:,} {state}" for state in ("complete", "pruned", "failed", "running") if states[state]
    )
    return f"{len(records):,} trial{'s' * (len(records) > 1)} ({parts})" if records else "no trials"


def group_columns_by_kind(schema: Schema) -> dict[str, list[str]]:
    names = defaultdict(list)
    for column in schema.columns:
        names[_KIND_LABELS.get(column.kind, column.kind)].append(column.name)
    return names


def describe_order_check(order: str, check: OrderCheck | None) -> list[str]:
    """Return sentences that report `check` for a table whose rows appear to be sorted by `order`."""
    prefix = f"The rows look ordered by {order}"
    if check is None:
        return [
            f"{prefix}, but no trial that checks the last rows completed. These scores hold for shuffled rows only."
        ]
    name = next(iter(check.shuffled))
    comparison = (
        f"{prefix}, so a few trials also predicted the last {check.row_count:,} rows from the earlier ones: "
        f"{get_metric_label(name)} {format_score(check.last_rows[name].expected)} there, "
        f"against {format_score(check.shuffled[name])} on shuffled rows."
    )
    if not check.is_worse:
        return [comparison, "That is not clearly worse, so the expected scores stand."]
    return [
        comparison,
        "Later rows are harder, so the expected scores are those of the last rows, and their intervals cover both.",
        "To predict later rows, pass `order=COLUMN`. If new rows will be like shuffled ones, pass `folds=N`.",
    ]
