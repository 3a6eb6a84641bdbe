"""The public `Run` class. Each method imports its own dependencies, so that listing trials stays fast."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from signal import Signals
from time import monotonic
from typing import TYPE_CHECKING, Any

from tune_titanic.api import checks
from tune_titanic.api.destination import FORMATS, MODEL_FORMATS, resolve_export_format, resolve_output_path
from tune_titanic.exceptions import UserError, translate_resource_errors
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.visualization.trial_table import build_trial_rows

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray

    from tune_titanic.ensemble.model import Ensemble
    from tune_titanic.ensemble.score_estimation import Score
    from tune_titanic.io.table import Source
    from tune_titanic.learners.base import TrainingResult
    from tune_titanic.storage.tables import StoredTables


@dataclass(frozen=True)
class Export:
    path: Path
    n_nets: int
    scores: dict[str, Score]


class Run:
    """The directory of a finished or running search.

    ```python
    run = tune_titanic.Run("runs/titanic")
    run.trials.nsmallest(5, "log_loss")
    run.export("titanic.bundle")
    ```

    Args:
        path: The directory that `search` wrote.
        trust_code: Allow the user learners and the user metric that are stored in the run to execute. Reading
            trials and scores does not need it.
    """

    def __init__(self, path: str | PathLike[str], trust_code: bool = False) -> None:
        self.directory = RunDirectory.open_existing(path, trust_code)
        self.path = self.directory.path
        self.stopped_by: Signals | None = None
        """SIGINT or SIGTERM, if one of them ended the search that returned this object."""
        self._cached_ensemble: tuple[Any, Ensemble] | None = None

    @cached_property
    def tables(self) -> StoredTables:
        from tune_titanic.storage.tables import StoredTables

        return StoredTables(self.directory)

    @property
    def trials(self) -> pd.DataFrame:
        """One row per trial."""
        import pandas as pd

        rows, columns = build_trial_rows(self.directory)
        return pd.DataFrame(rows, columns=columns)

    @property
    def best_params(self) -> dict[str, Any]:
        """The learner and every hyperparameter of the trial with the lowest validation loss, as it was trained.

        It works as a `space`, as a space's `parameters`, and as an element of a space's `start`.
        """
        records = self.directory.load_records()
        if not (complete := [record for record in records if record.state == "complete" and not record.bases]):
            raise UserError(
                f"No trial has completed. Give the run more time with: tune-titanic resume {self.directory}"
            )
        best = min(complete, key=lambda record: record.objective)
        if best.learner not in self.directory.settings.user_learners or not self.directory.trust_code:
            return best.configuration
        from tune_titanic.learners.interface import resolve_params

        return resolve_params(self.tables.dataset.user_learners[best.learner].value, best.configuration)

    @property
    def importance(self) -> pd.DataFrame:
        """For each `column`, its `importance`: the increase of the ensemble's validation loss when it is shuffled."""
        import pandas as pd

        from tune_titanic.ensemble.manifest import read_manifest
        from tune_titanic.inspection.permutation_importance import compute_column_importance

        self.directory.require_trust()
        loss_increases = compute_column_importance(
            self.directory, self.tables, read_manifest(self.directory), self.directory.load_records(), effort=25
        )
        return pd.DataFrame(loss_increases.items(), columns=["column", "importance"])

    @property
    def scores(self) -> dict[str, Score]:
        """The scores by metric: `error` and `log_loss`, or `rmse`, `mae` and `r2`, and the search's `metric`.

        Each has `expected`, `low`, `high` and `validation`.
        """
        from tune_titanic.ensemble.manifest import read_manifest

        return read_manifest(self.directory).scores

    @property
    def known_id_scores(self) -> dict[str, Score]:
        """The `scores` for rows whose repeating ids occur in the training table. Empty without repeating ids."""
        from tune_titanic.ensemble.manifest import read_manifest

        return read_manifest(self.directory).known_id_scores

    def load(self) -> Ensemble:
        """Load the run's current ensemble."""
        from tune_titanic.ensemble.assembly import assemble_ensemble
        from tune_titanic.ensemble.manifest import read_manifest

        manifest = read_manifest(self.directory)
        if self._cached_ensemble is None or self._cached_ensemble[0] != manifest:
            self._cached_ensemble = manifest, assemble_ensemble(self.directory, self.tables, manifest)
        return self._cached_ensemble[1]

    def predict(self, table: Source, **file_options: Any) -> NDArray[Any]:
        """Predict one label or number for each row.

        Args:
            table: A path, or a pandas, polars or Arrow table, with the training table's columns.
            **file_options: For a file: `encoding`, `separator`, `sheet` and `no_header`, as in `search`.
        """
        return self.load().predict(table, **file_options)

    def predict_proba(self, table: Source, **file_options: Any) -> NDArray[Any]:
        """Predict probabilities [rows, classes], in the order of `load().classes_`.

        Args:
            table: The rows to predict.
            **file_options: As in `predict`.
        """
        return self.load().predict_proba(table, **file_options)

    def predict_interval(self, table: Source, interval: float = 0.9, **file_options: Any) -> NDArray[Any]:
        """Predict a lower and an upper bound [rows, 2] for a numeric target.

        Args:
            table: The rows to predict.
            interval: The fraction of new rows whose true value should lie between their bounds.
            **file_options: As in `predict`.
        """
        return self.load().predict_interval(table, interval, **file_options)

    def ensemble(
        self, cutoff: float | None = None, weights: str | None = None, threshold: float | None = None
    ) -> Ensemble:
        """Rebuild the ensemble from the stored trials. The run stores the arguments that are not None.

        With `cutoff` or `weights`, a trial whose checkpoint was deleted may be selected, and is then retrained.

        Args:
            cutoff: The maximum validation error of a member.
            weights: The ensemble method: `log-odds` or `greedy`.
            threshold: The minimum probability at which the positive class is predicted.
        """
        from tune_titanic.api.results import create_publisher, write_results

        self.directory.require_trust()
        options, dataset = checks.validate_ensemble_options(cutoff, weights, threshold), self.tables.dataset
        with translate_resource_errors(self.path), self._lock_for_writing(quiet=True):
            settings = replace(self.directory.settings, **options)
            checks.check_ensemble_compatibility(settings, dataset.task, shared_splits=dataset.plan.is_shared)
            publisher = create_publisher(self.directory, self.tables, settings)
            records = self.directory.load_verified_records()
            write_results(
                self.directory,
                self.tables,
                publisher,
                records,
                allow_retraining=bool({"cutoff", "weights"} & {*options}),
            )
            self.directory.write_settings(settings)
        return self.load()

    def resume(
        self,
        time: float | None = None,
        trials: int | None = None,
        *,
        cpus: int | None = None,
        gpus: int | None = None,
        address: str | None = None,
        ray_dashboard: bool = False,
        tensorboard: bool = False,
        quiet: bool = False,
        started: float | None = None,
    ) -> Run:
        """Continue the search, and return the updated run.

        Args:
            time: The additional seconds. With neither `time` nor `trials`: 60.
            trials: The number of additional trials.
            cpus: The number of CPU workers. Default: the run's setting.
            gpus: The number of GPUs. Default: the run's setting.
            address: A running Ray cluster to join.
            ray_dashboard: Start Ray's dashboard and print its address.
            tensorboard: Write TensorBoard logs and print their address.
            quiet: Print nothing.
            started: The `time.monotonic()` from which `time` counts. Default: now.
        """
        started = started or monotonic()
        from tune_titanic.api.execution import execute_search
        from tune_titanic.api.reporting import LoggingConsole
        from tune_titanic.execution.workers import WorkerOptions
        from tune_titanic.tuning.budget import Budget

        checks.validate_budget(time, trials)
        self.directory.require_trust()
        cpus, gpus = checks.validate_integer("cpus", cpus, 1), checks.validate_integer("gpus", gpus, 0)
        settings = self.directory.settings
        workers = WorkerOptions(
            address, cpus or settings.cpus, settings.gpus if gpus is None else gpus, ray_dashboard, tensorboard
        )
        resumed, budget = Run(self.path, self.directory.trust_code), Budget.from_limits(time, trials, started)
        with resumed._lock_for_writing(quiet):
            resumed.stopped_by = execute_search(resumed.directory, workers, budget, LoggingConsole(quiet))
        return resumed

    def export(
        self,
        out: str | PathLike[str],
        format: str | None = None,
        max_nets: int | None = None,
        distill: bool = False,
        *,
        overwrite: bool = False,
    ) -> Export:
        """Write the ensemble to one file.

        Args:
            out: The file or stream. `-` is standard output.
            format: `bundle`, `onnx` or `torch`; `oof` for a table of the validation rows' predictions; or `space` for
                a search space that starts with the members' configurations. Default: by the suffix of `out`, or
                else `bundle`. A format that contradicts the suffix is an error.
            max_nets: Write the best ensemble of at most this many models instead.
            distill: Write one small net instead, which is distilled from the ensemble now.
            overwrite: Allow replacing a table with the model's inputs and target, a model with something else, or
                another run's files.
        """
        from tune_titanic.api.exporting import export_ensemble
        from tune_titanic.api.overwrite import check_overwrite

        path, schema = resolve_output_path(out), self.tables.encoder.table_schema
        format = resolve_export_format(path, checks.validate_choice("format", format, FORMATS))
        check_overwrite(path, [self.path], schema, writes_model=format in MODEL_FORMATS, overwrite=overwrite)
        model_count, scores = export_ensemble(
            self.directory, self.tables, path, format, checks.validate_integer("max_nets", max_nets, 1), distill
        )
        return Export(path, model_count, scores)

    def retrain(self, trial: int) -> TrainingResult:
        """Retrain a trial to completion in this process, from its hyperparameters and seed. The run is unchanged.

        Args:
            trial: The trial's number.
        """
        from tune_titanic.api.retraining import retrain_trial

        records = self.directory.load_records()
        if trial not in range(len(records)):
            raise UserError(f"There is no trial {trial!r}: this run has {len(records)}, numbered from 0.")
        if not records[trial].net:
            raise UserError(f"The hyperparameters of trial {trial} are missing from the journal.")
        return retrain_trial(self.directory, self.tables.dataset, records[trial])

    def status(self) -> str:
        """Return a detached search's state on the cluster, and its latest output."""
        from tune_titanic.execution import jobs

        return "{}\n{}".format(*jobs.get_status(self.directory))

    def stop(self) -> None:
        """Stop a detached search. It writes its ensemble first."""
        from tune_titanic.execution import jobs

        jobs.stop_job(self.directory)

    def fetch(self, quiet: bool = False) -> bool:
        """Download a detached search's results, and return whether it has ended.

        Args:
            quiet: Show no progress.
        """
        from tune_titanic.execution import jobs
        from tune_titanic.visualization.transfers import make_progress_callback

        with translate_resource_errors(self.path), self.directory.lock_for_writing():
            return jobs.fetch_results(self.directory, make_progress_callback("Fetched", quiet))

    @contextmanager
    def _lock_for_writing(self, quiet: bool) -> Iterator[None]:
        """Hold the writer lock. A detached run is first downloaded from its cluster."""
        with self.directory.lock_for_writing():
            if self.directory.job.exists():
                from tune_titanic.execution import jobs
                from tune_titanic.visualization.transfers import make_progress_callback

                jobs.restore_local_run(self.directory, make_progress_callback("Fetched", quiet))
            yield

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        from tune_titanic.visualization.page import render_notebook_summary

        return render_notebook_summary(self.directory, self.tables)
