"""The report's figures of the search and of the columns."""

from typing import Any

import numpy as np

from tune_titanic.datasets.summary import Imputation
from tune_titanic.ensemble.manifest import EnsembleCurvePoint, EnsembleManifest
from tune_titanic.learners.base import BUILT_IN_LEARNERS, CurvePoint
from tune_titanic.storage.records import TrialRecord
from tune_titanic.tasks.task import Task
from tune_titanic.visualization.plotly_json import (
    COLORS,
    GREY,
    Figure,
    escape_label,
    make_axis,
    make_figure,
    make_named_ticks,
)

_MAX_PLOTTED_COLUMNS = 20


def _make_step_trace(name: str, seconds: list[float], losses: list[float], **line: str) -> dict[str, Any]:
    mode = "lines" if len(seconds) > 1 else "markers"
    return {"name": escape_label(name), "x": seconds, "y": losses, "mode": mode, "line": {"shape": "hv"} | line}


def plot_search_progress(
    records: list[TrialRecord], manifest: EnsembleManifest | None, cutoff: float | None, task: Task
) -> dict[str, Figure]:
    """Return the plots of the loss over time and of each trial's score, by element id."""
    return {
        "time": _plot_loss_over_time(records, manifest, task),
        "errors": _plot_trial_scores(records, manifest.members if manifest else {}, cutoff, task),
    }


def _plot_loss_over_time(records: list[TrialRecord], manifest: EnsembleManifest | None, task: Task) -> Figure:
    complete = sorted((record for record in records if record.state == "complete"), key=lambda record: record.seconds)
    best = np.minimum.accumulate(np.array([record.loss for record in complete], float)).tolist()
    times = [*(record.seconds for record in complete), max((record.seconds for record in records), default=0)]
    traces = [_make_step_trace("best trial", times, best + best[-1:], color=GREY)]
    if manifest and manifest.curve:
        seconds, losses, _ = map(list, zip(*manifest.curve, strict=True))
        traces.append(_make_step_trace("ensemble", seconds, losses, color=COLORS[0]))
    return make_figure(
        traces, make_axis("seconds", rangemode="tozero"), make_axis(f"validation {task.loss_label}"), showlegend=True
    )


def plot_run_comparison(curves: dict[str, list[EnsembleCurvePoint]], label: str) -> Figure:
    traces = [
        _make_step_trace(name, [point.seconds for point in curve], [point.loss for point in curve])
        for name, curve in curves.items()
    ]
    axes = make_axis("seconds", rangemode="tozero"), make_axis(f"validation {label}")
    return make_figure(traces, *axes, showlegend=True, legend={}, height=400)


def _plot_trial_scores(
    records: list[TrialRecord], members: dict[int, float], cutoff: float | None, task: Task
) -> Figure:
    """Plot each trial's value of the user's metric, or else its error and the `cutoff` that applies to it."""
    key, label = (task.user_metric.label,) * 2 if task.user_metric else ("error", task.error_label)
    scored = [record for record in records if key in record.scores]
    complete = [record for record in scored if record.state == "complete"]
    groups = (
        ("pruned", GREY, [record for record in scored if record.state == "pruned"]),
        ("running or failed", COLORS[3], [record for record in scored if record.state in ("running", "failed")]),
        ("complete", COLORS[1], [record for record in complete if record.number not in members]),
        ("member", COLORS[0], [record for record in scored if record.number in members]),
    )
    traces: list[dict[str, Any]] = [
        {
            "name": name,
            "x": [record.number for record in trials],
            "y": [record.scores[key] for record in trials],
            "text": [escape_label(record.net) for record in trials],
            "mode": "markers",
            "marker": {"color": color, "size": 6 if len(records) < 500 else 3},
        }
        for name, color, trials in groups
    ]
    if cutoff is not None and not task.user_metric:
        line = {"color": COLORS[4], "dash": "dash"}
        traces.append(
            {"name": f"cutoff {cutoff:g}", "x": [0, len(records)], "y": [cutoff] * 2, "mode": "lines", "line": line}
        )
    return make_figure(traces, make_axis("trial"), make_axis(f"validation {label}"), showlegend=True)


def is_fitted_by_split(record: TrialRecord) -> bool:
    """Return whether `record` is of a user's learner that is not incremental, whose progress is a fraction."""
    return record.learner not in BUILT_IN_LEARNERS and bool(record.curve) and record.curve[0][0] < 1


def _get_progress_unit(record: TrialRecord) -> str:
    """Return the unit of `CurvePoint.epoch` for the learner of `record`."""
    if record.learner in BUILT_IN_LEARNERS:
        return "epoch" if record.learner == "nets" else "round"
    return "fraction of splits" if is_fitted_by_split(record) else "epoch"


def plot_learning_curves(records: list[TrialRecord], quantity: str, label: str) -> Figure:
    """Plot the training and validation `quantity` of `records`: `loss`, `error` or `accuracy`."""
    traces = []
    for record, color in zip(records, COLORS, strict=False):
        points = [CurvePoint(*point) for point in record.curve]
        for prefix, dash in (("train_", "dot"), ("", "solid")):
            values = [getattr(point, prefix + quantity.replace("accuracy", "error")) for point in points]
            values = [1 - value for value in values] if quantity == "accuracy" else values
            name, line = f"trial {record.number}", {"color": color, "dash": dash}
            mode = "lines" if len(points) > 1 else "markers"
            trace = {"x": [point.epoch for point in points], "y": values, "mode": mode, "line": line}
            traces.append(trace | {"name": name, "legendgroup": name, "showlegend": dash == "solid"})
    unit = " or ".join(dict.fromkeys(map(_get_progress_unit, records))) or "epoch"
    return make_figure(traces, make_axis(unit), make_axis(label), showlegend=True)


def plot_trial_curve(record: TrialRecord, task: Task) -> Figure:
    """Plot the learning curve of `record`, and mark the checkpoint that it kept or at which it was pruned."""
    plot = plot_learning_curves([record], "loss", task.loss_label)
    for trace, name in zip(plot["data"], ("training", "validation"), strict=True):
        trace |= {"name": name, "legendgroup": name, "showlegend": True, "mode": "lines+markers", "marker": {"size": 4}}
    if record.curve and (record.state == "pruned" or "kept_epoch" in record.scores):
        epoch = record.scores.get("kept_epoch", record.curve[-1][0])
        point = CurvePoint(*min(record.curve, key=lambda point: abs(point[0] - epoch)))
        marker_trace = {
            "x": [point.epoch],
            "y": [point.loss],
            "mode": "markers",
            "marker": {"size": 12, "color": COLORS[4]},
        }
        plot["data"].append(marker_trace | {"name": "pruned" if record.state == "pruned" else "kept"})
    return plot


def plot_column_importance(importances: dict[str, float], task: Task) -> Figure:
    names = list(importances)[:_MAX_PLOTTED_COLUMNS]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [importances[name] for name in names],
        "marker": {"color": COLORS[0]},
    }
    y_axis = make_named_ticks(names) | {"autorange": "reversed"}
    return make_figure(
        [bars], make_axis(f"increase in {task.loss_label} when shuffled"), y_axis, height=100 + 22 * len(names)
    )


def plot_imputation(column: Imputation) -> Figure:
    centers = np.convolve(column.edges, [0.5, 0.5], "valid").tolist()
    traces = [
        {"type": "bar", "name": name, "x": centers, "y": counts, "marker": {"color": color}}
        for name, counts, color in (("before", column.before, COLORS[0]), ("after", column.after, COLORS[1]))
    ]
    return make_figure(traces, make_axis(column.column), make_axis("rows"), height=260)
