"""The dashboard's own pages. `live.js` polls each page's URL, so all view state is in the query string."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from tune_titanic.ensemble.manifest import EnsembleCurvePoint, NoEnsembleError
from tune_titanic.ensemble.selection import EnsembleSelector
from tune_titanic.exceptions import UserError
from tune_titanic.tasks.task import Task
from tune_titanic.visualization import figures
from tune_titanic.visualization.page import TEMPLATES, build_overview_context, render_report_page
from tune_titanic.visualization.run_monitor import RunMonitor, RunRegistry, RunSnapshot
from tune_titanic.visualization.trial_table import build_trial_row, format_cell

_ROWS_PER_PAGE = 250


def build_navigation_links(registry: RunRegistry, run: RunMonitor | None) -> dict[str, str]:
    """Return the URLs by label for the pages of `run`, or for the list of runs if `run` is None."""
    links = {} if registry.is_single_run and run else {"All runs": "/"}
    if run:
        links |= {"Overview": run.url, "Trial table": f"{run.url}trials", "Ensemble report": f"{run.url}report"}
        return links | {"Optuna's plots": f"/dashboard/studies/{run.number}"}
    return links | {"Compare in Optuna": "/dashboard/compare-studies"}


def render_runs_page(registry: RunRegistry) -> str:
    """Render the list of runs, with one plot for all runs that have the same target and loss."""
    rows: list[tuple[RunMonitor, RunSnapshot | str]] = []
    curves: dict[tuple[str, str], dict[str, list[EnsembleCurvePoint]]] = defaultdict(dict)
    for run in registry.list_runs():
        try:
            rows.append((run, snapshot := run.get_snapshot()))
        except (UserError, OSError) as error:
            rows.append((run, str(error)))
            continue
        if snapshot.ensemble_manifest and snapshot.ensemble_manifest.curve:
            curves[snapshot.target, snapshot.task.loss_label][run.name] = snapshot.ensemble_manifest.curve
    keys_by_plot_id = {f"compared{index}": key for index, key in enumerate(curves)}
    return TEMPLATES.get_template("runs.html").render(
        directory_name=registry.path.name,
        rows=rows,
        titles={plot_id: target for plot_id, (target, _) in keys_by_plot_id.items()},
        plots={plot_id: figures.plot_run_comparison(curves[key], key[1]) for plot_id, key in keys_by_plot_id.items()},
        links=build_navigation_links(registry, None),
    )


def render_run_page(run: RunMonitor, links: dict[str, str], query: dict[str, str]) -> str:
    snapshot = run.get_snapshot()
    records, manifest, task = snapshot.records, snapshot.ensemble_manifest, snapshot.task
    return TEMPLATES.get_template("run.html").render(
        **build_overview_context(run.directory, records, manifest, task),
        run=run,
        snapshot=snapshot,
        plots=figures.plot_search_progress(records, manifest, run.directory.settings.cutoff, task),
        links=links,
    )


def _get_column_headings(task: Task) -> dict[str, str]:
    headings = {"trial": "trial", "state": "state", "learner": "learner", "net": "model"}
    headings |= {task.user_metric.label: task.user_metric.label} if task.user_metric else {}
    headings |= {"loss": task.loss_label}
    headings |= {} if task.error_label == task.loss_label else {"error": task.error_label}
    headings |= {"weight": "weight", "epochs": "epochs, all models", "train_seconds": "seconds"}
    return headings | {"device": "device", "reason": "reason"}


def render_trials_page(run: RunMonitor, links: dict[str, str], query: dict[str, str]) -> str:
    """Render the trial table. `query` may hold `sort` (a column, descending after `-`), `page` and `trial`."""
    snapshot = run.get_snapshot()
    records, manifest, task = snapshot.records, snapshot.ensemble_manifest, snapshot.task
    headings, weights, sort = (
        _get_column_headings(task),
        manifest.members if manifest else {},
        query.get("sort", "trial"),
    )
    rows: list[dict[str, Any]] = [
        build_trial_row(record, weights, headings) | {"loss": record.pruning_loss} for record in records
    ]
    if (key := sort.removeprefix("-")) in headings:
        sortable = sorted((row for row in rows if row[key] is not None), key=lambda row: row[key], reverse=sort != key)
        rows = sortable + [row for row in rows if row[key] is None]
    page_index = int(query["page"]) if query.get("page", "").isdecimal() else 0
    page_rows = rows[page_index * _ROWS_PER_PAGE : (page_index + 1) * _ROWS_PER_PAGE]
    selected = next((record for record in records if str(record.number) == query.get("trial")), None)

    def build_url(**overrides: Any) -> str:
        return "?" + urlencode(query | overrides)

    return TEMPLATES.get_template("trials.html").render(
        **build_overview_context(run.directory, records, manifest, task),
        run=run,
        headings=headings,
        rows=[{name: format_cell(name, value) for name, value in row.items()} for row in page_rows],
        sort=sort,
        page_index=page_index,
        page_count=math.ceil(len(rows) / _ROWS_PER_PAGE),
        build_url=build_url,
        selected=selected,
        plots={"curve": figures.plot_trial_curve(selected, task)} if selected and selected.curve else {},
        links=links,
    )


def render_live_report(run: RunMonitor, links: dict[str, str], query: dict[str, str]) -> str:
    """Render the report of `run` in its current state.

    A running or killed search has stored no expected scores, so the ensemble is selected and scored here. With a
    user's metric, which the dashboard never runs, the stored ensemble is shown instead.
    """

    def render_snapshot(snapshot: RunSnapshot) -> str:
        directory, manifest = run.directory, snapshot.ensemble_manifest
        selector = EnsembleSelector(directory, snapshot.tables, directory.settings)
        if not (manifest and manifest.scores) and not snapshot.task.user_metric:
            with suppress(NoEnsembleError):
                manifest = selector.select_ensemble(
                    snapshot.records, with_scores=True, is_available=directory.trials.count_parameter_bytes
                )
                if stored := snapshot.ensemble_manifest:
                    manifest.curve, manifest.id_effects = [*stored.curve, *manifest.curve], stored.id_effects
        return render_report_page(directory, snapshot.tables, selector, snapshot.records, manifest, links)

    return run.get_view("report", render_snapshot)


PAGE_RENDERERS = {"": render_run_page, "trials": render_trials_page, "report": render_live_report}
