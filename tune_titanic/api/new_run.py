"""Turning a search's configuration into the contents of its directory. Invalid input is detected before Ray starts."""

import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from tune_titanic import __version__
from tune_titanic.api import checks
from tune_titanic.api.run import Run
from tune_titanic.api.stored_config import format_command, serialize_config
from tune_titanic.api.user_objects import UserObjectLoader
from tune_titanic.api.warm_start import InheritedOptions, list_member_records, load_stored_learners, load_stored_metric
from tune_titanic.config import SearchConfig
from tune_titanic.datasets.preparation import PreparedData, prepare_dataset, prepare_with_holdout
from tune_titanic.datasets.selection import ColumnSelection, select_columns
from tune_titanic.datasets.titanic import TEST_PATH, TRAIN_PATH
from tune_titanic.ensemble.manifest import read_manifest
from tune_titanic.exceptions import UserError, format_names
from tune_titanic.io.reader import read_table
from tune_titanic.io.request import FileOptions
from tune_titanic.io.table import Source, Table
from tune_titanic.learners.interface import Learner
from tune_titanic.metrics.user_metric import Metric, StoredMetric
from tune_titanic.preprocessing import titanic
from tune_titanic.schema.labels import attach_user_metric
from tune_titanic.schema.options import ColumnOptions, Validation
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.settings import Settings
from tune_titanic.storage.tables import TestRows, write_tables
from tune_titanic.tasks.task import Calibration
from tune_titanic.tuning.spaces.files import get_space_name, parse_space, prepend_starting_trials, read_space
from tune_titanic.tuning.spaces.learner_selection import pickle_learners, select_learners
from tune_titanic.tuning.spaces.space import Space
from tune_titanic.utils.files import write_bytes
from tune_titanic.utils.user_code import UserCode

_VERSIONED_PACKAGES = ("ray", "optuna", "numba", "numpy", "pandas", "pyarrow")


@dataclass(frozen=True)
class NewRun:
    settings: Settings
    space_text: str
    prepared: PreparedData
    test: TestRows | None
    notes: list[str]
    source_stats: list[os.stat_result | None]
    """The status of the user's table files, which limits the run's permissions. None for a table in memory."""
    metric_code: UserCode | None

    def write_files(self, directory: RunDirectory) -> None:
        """Write the run to `directory`. `run.json` is last, so a directory that has it holds a complete run."""
        write_bytes(directory.space, self.space_text.encode())
        write_tables(directory.tables, self.prepared, self.test, self.metric_code)
        directory.write_settings(self.settings)


def prepare_new_run(explicit: SearchConfig, count_core_seconds: Callable[[], float]) -> NewRun:
    """Read and encode the tables of a search, and resolve its space and settings. Nothing is written.

    Args:
        explicit: The result of `checks.validate_config`.
        count_core_seconds: Returns the budget. It may query a cluster, so it is called only after the tables are read.
    """
    source_run, loader = _open_source_run(explicit), UserObjectLoader()
    if explicit.learners is None and source_run and source_run.settings.user_learners:
        explicit = replace(explicit, learners=load_stored_learners(source_run))
    learners = None if explicit.learners is None else [*map(loader.load_learner, explicit.learners)]  # type: ignore[arg-type]
    user_metric = loader.load_metric(explicit.metric)

    train, test_source = explicit.train, explicit.test
    if train is None:
        train, test_source = TRAIN_PATH, TEST_PATH if test_source is None else test_source
    space_name, space_text = None, None
    if explicit.space is not None:
        space_name, space_text = get_space_name(explicit.space), read_space(explicit.space)
    elif source_run:
        space_name, space_text = source_run.settings.space, source_run.space.read_text("utf-8")
    features = parse_space(space_text, space_name).titanic_features if space_name and space_text else "titanic"
    inheritance = InheritedOptions.from_run(source_run, explicit) if source_run else InheritedOptions()
    selection = _read_selection(
        train, test_source, replace(explicit, metric=user_metric or explicit.metric), inheritance, features
    )
    checks.check_metric_compatibility(selection.task)
    config = inheritance.merge_config(explicit)
    if source_run and isinstance(config.metric, StoredMetric):
        user_metric = load_stored_metric(source_run, config.metric)
    stored_metric, metric_code = None, None
    if user_metric:
        stored_metric, metric_code = _prepare_user_metric(user_metric, selection, config.row_weights is not None)

    needs_extrapolation = config.order is not None and selection.task.name == "regression"  # trees cannot extrapolate
    space_name = space_name or ("nets" if needs_extrapolation else selection.recipe.space)
    space_text = read_space(space_name) if space_text is None else space_text
    if learners is not None:
        space_text = select_learners(space_text, learners)
    members = []
    if source_run:
        if source_run.settings.task == selection.task.name:
            searched = parse_space(space_text, space_name).learner_spaces
            members = list_member_records(source_run, read_manifest(source_run))
            members = [record for record in members if record.learner in searched]
        space_text = prepend_starting_trials(space_text, members)
    space = parse_space(space_text, space_name).filter_for_task(selection.task)
    learner_code = _pickle_user_learners(learners or (), space)

    if not selection.task.supports_threshold:
        inheritance.skip_option("threshold", "the target does not have two classes")
    validation = space.validation if config.folds is None and config.cv is None else Validation(folds=config.folds)
    shared_splits = validation.split != "random" or config.validation is not None or config.order is not None
    if not shared_splits and inheritance.options.get("weights") == "greedy":
        inheritance.skip_option("weights", "each trial of this space draws its own split")
    config = inheritance.merge_config(explicit)
    settings = _resolve_settings(config, selection, space, space_name, stored_metric, [*learner_code], shared_splits)
    checks.check_ensemble_compatibility(settings, selection.task, shared_splits=shared_splits)

    notes = [f"Starting from {len(members)} members of {source_run}, as: {settings.command}"] if source_run else []
    notes += filter(None, [*loader.notes, *inheritance.notes, space.describe_dropped_starts()])

    schema, file_options = selection.schema, _get_file_options(config)
    test = None if test_source is None else schema.open_table(test_source, file_options)
    if config.validation is None:
        seed = 0 if config.folds else config.seed
        prepared = prepare_dataset(selection, validation, count_core_seconds(), seed, space.families, cv=config.cv)
    else:
        holdout = schema.open_table(config.validation, file_options)
        prepared = prepare_with_holdout(selection, holdout, config.row_weights, space.families)
    test_rows = TestRows.from_table(prepared.encoder, test) if test else None
    prepared = replace(prepared, dataset=replace(prepared.dataset, user_learners=learner_code))
    return NewRun(settings, space_text, prepared, test_rows, notes, _read_source_stats(config), metric_code)


def _open_source_run(config: SearchConfig) -> RunDirectory | None:
    """Open `config.from_run`. Its code is trusted if `config.trust_code` is set, or if it is a trusted `Run`."""
    if isinstance(config.from_run, Run):
        return RunDirectory.open_existing(
            config.from_run.path, config.trust_code or config.from_run.directory.trust_code
        )
    return None if config.from_run is None else RunDirectory.open_existing(config.from_run, config.trust_code)


def _resolve_settings(
    config: SearchConfig,
    selection: ColumnSelection,
    space: Space,
    space_name: str,
    user_metric: StoredMetric | None,
    user_learners: Sequence[str],
    shared_splits: bool,
) -> Settings:
    """Build the run's settings. An option of `config` takes precedence over `space`, and that over the recipe."""
    cutoffs = (config.cutoff, space.ensemble.cutoff, selection.recipe.cutoff)
    default_method = (
        ("greedy" if user_metric else selection.recipe.default_ensemble_method) if shared_splits else "log-odds"
    )
    ensemble_method: Any = config.weights or space.ensemble.weights or default_method
    stored_config = serialize_config(config)
    return Settings(
        seed=config.seed,
        space=Path(space_name).name,
        task=selection.task.name,
        cutoff=next((cutoff for cutoff in cutoffs if cutoff is not None), None),
        weights=ensemble_method,
        metric=None if user_metric else config.metric,
        threshold=config.threshold,
        cpus=config.cpus,
        gpus=config.gpus,
        command=format_command(stored_config),
        versions={"tune-titanic": __version__, "python": platform.python_version()}
        | {package: version(package) for package in _VERSIONED_PACKAGES},
        user_metric=user_metric,
        user_learners=tuple(user_learners),
        config=stored_config,
    )


def _pickle_user_learners(learners: Sequence[str | Learner], space: Space) -> dict[str, UserCode]:
    """Pickle the objects among `learners`, which must include every user learner that `space` names."""
    code = pickle_learners(learners)
    if missing := space.user_learners.keys() - code.keys():
        raise UserError(f"The space names {format_names(sorted(missing))}. Pass their Learner objects in `learners`.")
    return code


def _prepare_user_metric(
    metric: Metric, selection: ColumnSelection, has_row_weights: bool
) -> tuple[StoredMetric, UserCode]:
    """Pickle `metric`, and call it once on arbitrary predictions, so that an error is raised before Ray starts."""
    if metric.response_method == "predict_proba" and selection.task.name == "regression":
        raise UserError(f"The metric {metric.name} reads probabilities, but the task of this target is regression.")
    stored = StoredMetric(
        name=metric.name,
        greater_is_better=metric.greater_is_better,
        response_method=metric.response_method,
        has_row_weights=has_row_weights,
    )
    code = UserCode.from_object(metric.function, f"The metric {metric.name}")
    task = attach_user_metric(selection.task, selection.schema.target, stored, code)
    predictions = task.predict_baseline(selection.labels)
    predictions *= np.random.default_rng(0).uniform(0.5, 1.5, predictions.shape).astype(np.float32)
    predictions[:, 0] += np.linspace(0, 0.1, len(predictions))
    try:
        task.compute_objective(predictions, selection.labels, Calibration())
    except Exception as error:
        raise UserError(f"The metric {metric.name} failed on this target: {type(error).__name__}: {error}") from error
    return stored, code


def _read_selection(
    train: Source,
    test: Source | None,
    explicit: SearchConfig,
    inheritance: InheritedOptions,
    features: titanic.FeatureSet,
) -> ColumnSelection:
    """Read `train` and select its columns. The options that do not apply to it are removed from `inheritance`."""
    target, file_options = inheritance.merge_config(explicit).target, _get_file_options(explicit)
    table = read_table(train, file_options, [] if target is None else [target])
    inheritance.skip_missing_columns(table, explicit)

    def select_from_table(training_table: Table) -> ColumnSelection:
        config = inheritance.merge_config(explicit)
        test_table = None if test is None or config.target is not None else read_table(test, file_options)
        options = ColumnOptions(**{option.name: getattr(config, option.name) for option in fields(ColumnOptions)})
        if not isinstance(config.metric, Metric | StoredMetric):
            return select_columns(training_table, test_table, options, features)
        # Like log loss, a user's metric of probabilities makes an ambiguous integer target a classification.
        proxy_metric = "log_loss" if config.metric.response_method == "predict_proba" else None
        selection = select_columns(training_table, test_table, replace(options, metric=proxy_metric), features)
        return replace(selection, task=selection.schema.target.create_task())

    if "positive" in inheritance.options:
        try:
            return select_from_table(replace(table, columns=dict(table.columns)))  # a copy: selection removes rows
        except UserError:  # an error with another cause is raised again below
            inheritance.skip_option("positive", "it is not one of two classes of the target")
            inheritance.skip_option("threshold", "it applied to that class")
    return select_from_table(table)


def _get_file_options(config: SearchConfig) -> FileOptions:
    return FileOptions(config.encoding, config.separator, config.sheet, config.no_header)


def _read_source_stats(config: SearchConfig) -> list[os.stat_result | None]:
    tables = (source for source in (config.train, config.test, config.validation) if source is not None)
    return [Path(table).expanduser().stat() if isinstance(table, str | os.PathLike) else None for table in tables]
