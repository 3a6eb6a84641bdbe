"""The report's figures of the ensemble's errors on the validation rows."""

import numpy as np

from tune_titanic.metrics.classification import compute_confusion_matrix
from tune_titanic.schema.labels import ClassificationTarget, Target
from tune_titanic.tasks.task import Calibration, Task
from tune_titanic.utils.arrays import Doubles, Floats, Labels
from tune_titanic.utils.formatting import round_significant
from tune_titanic.visualization.plotly_json import COLORS, GREY, Figure, make_axis, make_figure, make_named_ticks

_CALIBRATION_BIN_COUNT = 10
_MAX_SCATTER_POINTS = 2000
_RESIDUAL_BIN_COUNT = 40


def plot_diagnostics(
    target: Target, task: Task, calibration: Calibration, predictions: Floats, labels: Labels
) -> list[tuple[str, str, Figure]]:
    """Return the `(element id, title, figure)` of each diagnostic plot of `predictions` against `labels`."""
    y_pred = task.decode_predictions(predictions, calibration)
    if isinstance(target, ClassificationTarget):
        return [
            (
                "confusion",
                "Confusion matrix",
                _plot_confusion_matrix(compute_confusion_matrix(y_pred, labels, task.width), target.classes),
            ),
            ("calibration", "Calibration", _plot_calibration(predictions, labels, target)),
        ]
    return [
        ("predicted", "Predicted against true", _plot_predicted_against_true(y_pred, labels.y, target.name)),
        ("residuals", "Residuals", _plot_residuals(labels.y - y_pred, labels)),
    ]


def _make_diagonal_trace(low: float, high: float) -> Figure:
    line = {"color": GREY, "dash": "dash"}
    return {"x": [low, high], "y": [low, high], "mode": "lines", "line": line, "hoverinfo": "skip"}


def _plot_confusion_matrix(counts: Doubles, classes: list[str]) -> Figure:
    colors = [[0, "#eff6ff"], [1, COLORS[0]]]
    trace = {"type": "heatmap", "z": counts.round().tolist(), "colorscale": colors, "showscale": False}
    if len(classes) <= 15:
        trace["texttemplate"] = "%{z}"
    ticks = make_named_ticks(classes) | {"showgrid": False}
    return make_figure([trace], make_axis("predicted", **ticks), make_axis("true", autorange="reversed", **ticks))


def _plot_calibration(probabilities: Floats, labels: Labels, target: ClassificationTarget) -> Figure:
    """Plot the reliability curve of the positive class, or of the most probable class if there are over two."""
    is_binary = len(target.classes) == 2
    class_indices = np.full(len(labels), target.positive) if is_binary else probabilities.argmax(axis=1)
    confidences, is_true_class = probabilities[np.arange(len(labels)), class_indices], labels.y == class_indices
    bins = np.array_split(np.argsort(confidences), min(_CALIBRATION_BIN_COUNT, len(labels)))
    x, observed = (
        [labels[rows].compute_weighted_mean(values[rows]) for rows in bins] for values in (confidences, is_true_class)
    )
    trace = {"x": x, "y": observed, "mode": "lines+markers", "line": {"color": COLORS[0]}}
    class_label = repr(target.classes[target.positive]) if is_binary else "the most probable class"
    axes = make_axis(f"predicted probability of {class_label}"), make_axis("observed frequency")
    return make_figure([_make_diagonal_trace(0, 1), trace], *axes, showlegend=False)


def _plot_predicted_against_true(predicted: Doubles, true: Doubles, name: str) -> Figure:
    rows = np.random.default_rng(0).permutation(len(true))[:_MAX_SCATTER_POINTS]
    x, y = ([round_significant(value, 12) for value in values[rows]] for values in (true, predicted))
    points = {"x": x, "y": y, "mode": "markers", "marker": {"color": COLORS[0], "size": 4, "opacity": 0.45}}
    return make_figure(
        [points, _make_diagonal_trace(min(y), max(y))],
        make_axis(f"true {name}"),
        make_axis("predicted"),
        showlegend=False,
    )


def _plot_residuals(residuals: Doubles, labels: Labels) -> Figure:
    """Plot a histogram of `residuals`, clipped to the 99th percentile of their magnitude."""
    limit = float(np.quantile(np.abs(residuals), 0.99)) or 1.0
    counts, edges = np.histogram(
        residuals.clip(-limit, limit), _RESIDUAL_BIN_COUNT, (-limit, limit), weights=labels.row_weights
    )
    centers = np.convolve(edges, [0.5, 0.5], "valid").tolist()
    bars = {"type": "bar", "x": centers, "y": counts.round(1).tolist(), "marker": {"color": COLORS[0]}}
    return make_figure([bars], make_axis("true minus predicted"), make_axis("rows"), bargap=0.05)
