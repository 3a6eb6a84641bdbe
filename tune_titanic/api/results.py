"""Writing a run's results."""

from functools import partial

from tune_titanic.api.retraining import retrain_trial
from tune_titanic.ensemble.manifest import NoEnsembleError
from tune_titanic.ensemble.outputs import warn_about_escaped_cells
from tune_titanic.ensemble.publisher import EnsemblePublisher
from tune_titanic.learners.base import BUILT_IN_LEARNERS
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import StopReason, TrialRecord
from tune_titanic.storage.settings import Settings
from tune_titanic.storage.tables import StoredTables
from tune_titanic.tuning.spaces.files import load_stored_space
from tune_titanic.tuning.supervisor import MEMORY_ADVICE
from tune_titanic.utils.files import write_bytes
from tune_titanic.visualization.page import render_report_page


def create_publisher(directory: RunDirectory, tables: StoredTables, settings: Settings) -> EnsemblePublisher:
    directory.require_trust()
    reproducible = [
        name
        for name, learner_table in load_stored_space(directory).user_learners.items()
        if learner_table.is_reproducible
    ]
    retrain = partial(retrain_trial, directory, tables.dataset)
    return EnsemblePublisher(directory, tables, settings, retrain, [*BUILT_IN_LEARNERS, *reproducible])


def write_results(
    directory: RunDirectory,
    tables: StoredTables,
    publisher: EnsemblePublisher,
    records: list[TrialRecord],
    *,
    allow_retraining: bool,
) -> None:
    """Write the ensemble, the submission and the report. A run without an ensemble still gets its report."""
    try:
        manifest = publisher.publish_ensemble(records, is_final=True, allow_retraining=allow_retraining)
    except NoEnsembleError as error:
        if not directory.ensemble.exists():
            write_bytes(
                directory.report, render_report_page(directory, tables, publisher.selector, records, None).encode()
            )
        reasons = [record.reason for record in records if record.reason.startswith(StopReason.OUT_OF_MEMORY)]
        if reasons and not any(record.state == "complete" for record in records):
            raise NoEnsembleError(
                f"No trial completed: {reasons[-1]}. {MEMORY_ADVICE} "
                f"The run is kept. Continue with: tune-titanic resume {directory}"
            ) from error
        raise
    warn_about_escaped_cells(publisher.escaped_cell_count, directory.submission)
    write_bytes(directory.report, render_report_page(directory, tables, publisher.selector, records, manifest).encode())
