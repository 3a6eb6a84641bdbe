"""Rendering of `report.html` and of a run's summary in a notebook."""

import re
from dataclasses import replace
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from tune_titanic.ensemble.manifest import EnsembleManifest, read_manifest
from tune_titanic.ensemble.selection import EnsembleSelector
from tune_titanic.ensemble.weighting import Mixture, is_within_cutoff
from tune_titanic.inspection.hyperparameter_importance import MIN_TRIAL_COUNT, compute_hyperparameter_importances
from tune_titanic.inspection.permutation_importance import compute_column_importance
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tasks.task import Calibration, Task
from tune_titanic.utils.arrays import Labels
from tune_titanic.utils.formatting import format_score
from tune_titanic.visualization import figures
from tune_titanic.visualization.diagnostics import plot_diagnostics
from tune_titanic.visualization.messages import (
    describe_order_check,
    format_trial_counts,
    get_metric_label,
    group_columns_by_kind,
    group_exceptions_by_learner,
    rank_complete_trials,
    sort_scores,
)

_TOP_TRIAL_COUNT = 4


def read_script(name: str) -> str:
    """Return the source of `plotly.js`, or of the script `name` in `templates/`."""
    if name == "plotly.js":
        return (files("plotly") / "package_data/plotly.min.js").read_text("utf-8")
    return (files(__package__) / "templates" / name).read_text("utf-8")


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and convert its spans in backticks to `<code>` elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


TEMPLATES = Environment(loader=PackageLoader("tune_titanic.visualization"), autoescape=True, undefined=StrictUndefined)
TEMPLATES.filters["metric"] = get_metric_label
TEMPLATES.filters["heading"] = lambda text: text if "_" in text else text[:1].upper() + text[1:]
TEMPLATES.filters["score"] = format_score
TEMPLATES.filters["count"] = "{:,}".format
TEMPLATES.filters["inline_code"] = _format_inline_code
TEMPLATES.globals["describe_order_check"] = describe_order_check
TEMPLATES.globals["read_script"] = read_script


def _explain_missing_ensemble(records: list[TrialRecord], cutoff: float | None, is_searching: bool) -> str:
    errors = np.array([record.error for record in records if record.state == "complete"], float)
    if len(errors) and is_within_cutoff(errors, cutoff).any():
        return "The ensemble has not been formed yet."
    cause = f"no completed trial has passed the cutoff of {cutoff:g}" if len(errors) else "no trial has completed"
    return f"There is no ensemble{' yet' * is_searching}: {cause}."


def build_overview_context(
    directory: RunDirectory, records: list[TrialRecord], manifest: EnsembleManifest | None, task: Task
) -> dict[str, Any]:
    """Return the template variables that all pages of a run use."""
    members = sorted(manifest.members.items(), key=lambda item: -item[1]) if manifest else []
    return {
        "trial_counts": format_trial_counts(records),
        "manifest": manifest,
        "no_ensemble_reason": (
            None
            if manifest
            else _explain_missing_ensemble(records, directory.settings.cutoff, directory.is_searching())
        ),
        "task": task,
        "members": [(records[number], weight) for number, weight in members],
        "scores": sort_scores(manifest.scores, task) if manifest else {},
        "known_id_scores": sort_scores(manifest.known_id_scores, task) if manifest else {},
        "has_splitwise_trials": any(map(figures.is_fitted_by_split, records)),
        "exceptions": group_exceptions_by_learner(records),
    }


def _score_trial(record: TrialRecord, selector: EnsembleSelector, labels: Labels) -> dict[str, float]:
    """Return the validation scores of `record` under its own decision rule.

    If the user's metric is not trusted, its stored value is returned. The decision rule that is fitted to that metric
    is then unknown, so the scores that depend on it are omitted.
    """
    candidates = selector.stored_predictions.load_candidates([record])
    predictions, is_predicted = Mixture(np.ones(1)).blend_predictions(candidates)
    task, predictions, labels = candidates.task, predictions[is_predicted], labels[is_predicted]
    scores = task.compute_scores(predictions, labels, task.fit_decision_rule(predictions, labels))
    if not task.user_metric or task.follows_user_metric:
        return scores
    if task.user_metric.input_kind == "answers":
        scores = {name: value for name, value in scores.items() if task.get_metric(name).input_kind != "answers"}
    return scores | {task.user_metric.label: record.scores[task.user_metric.label]}


def _score_baseline(task: Task, labels: Labels) -> dict[str, float]:
    predictions = task.predict_baseline(labels)
    try:
        return task.compute_scores(predictions, labels, Calibration())
    except Exception:  # A user's metric, such as a correlation, can be undefined for constant predictions.
        return replace(task, user_metric=None).compute_scores(predictions, labels, Calibration())


def render_report_page(
    directory: RunDirectory,
    tables: StoredTables,
    selector: EnsembleSelector,
    records: list[TrialRecord],
    manifest: EnsembleManifest | None,
    links: dict[str, str] | None = None,
) -> str:
    """Return the report's HTML: a dashboard page with the navigation `links`, or else a self-contained file.

    A user's code runs only if `directory.trust_code` is set. Otherwise the values that need it are omitted.
    """
    summary, schema, settings = tables.summary, tables.encoder.table_schema, directory.settings
    dataset = selector.stored_predictions.dataset
    task, labels = dataset.task, dataset.labels[selector.stored_predictions.rows]
    top_trials = rank_complete_trials(records)[:_TOP_TRIAL_COUNT]
    plots = figures.plot_search_progress(records, manifest, (manifest or settings).cutoff, task)
    plots["loss"] = figures.plot_learning_curves(top_trials, "loss", task.loss_label)
    plots |= {f"imputed{index}": figures.plot_imputation(column) for index, column in enumerate(summary.imputations)}
    if "accuracy" in task.metrics:
        plots["accuracy"] = figures.plot_learning_curves(top_trials, "accuracy", "accuracy")
    diagnostic_titles, validation_scores = {}, {}
    if manifest:
        _, blend, is_predicted = selector.blend_members(manifest, records)
        scored_rows = blend[is_predicted], labels[is_predicted]
        for name, title, plot in plot_diagnostics(schema.target, task, manifest.calibration, *scored_rows):
            diagnostic_titles[name], plots[name] = title, plot
        validation_scores = {name: score.validation for name, score in manifest.scores.items()}
        validation_scores = validation_scores or task.compute_scores(*scored_rows, manifest.calibration)
        if directory.trust_code or not settings.has_user_code:
            importances = compute_column_importance(directory, tables, manifest, records)
            plots["importance"] = figures.plot_column_importance(importances, task)
    id_effect_tables = manifest.id_effects.tables if manifest and manifest.id_effects else []
    baseline_scores = _score_baseline(task, labels)
    return TEMPLATES.get_template("report.html").render(
        **build_overview_context(directory, records, manifest, task),
        directory=directory,
        summary=summary,
        target=schema.target,
        columns_by_kind=group_columns_by_kind(schema),
        id_effect_columns=[tables.encoder.repeating_ids[table.column].name for table in id_effect_tables],
        settings=settings,
        metric_names=list(dict.fromkeys([*filter(None, [task.metric_name]), *(validation_scores or baseline_scores)])),
        validation_scores=validation_scores,
        best_trial=next(iter(top_trials), None),
        best_trial_scores=_score_trial(top_trials[0], selector, labels) if top_trials else {},
        baseline_scores=baseline_scores,
        diagnostic_titles=diagnostic_titles,
        hyperparameter_importances=compute_hyperparameter_importances(records, dataset),
        min_trial_count=MIN_TRIAL_COUNT,
        plots=plots,
        links=links,
    )


def render_notebook_summary(directory: RunDirectory, tables: StoredTables) -> str:
    manifest = read_manifest(directory) if directory.ensemble.exists() else None
    context = build_overview_context(directory, directory.load_records(), manifest, tables.dataset.task)
    return TEMPLATES.get_template("notebook.html").render(**context, directory=directory)
