"""Starting and resuming searches."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from math import isfinite
from os import PathLike
from time import monotonic
from typing import ParamSpec, get_type_hints

from tune_titanic.api import checks
from tune_titanic.api.default_directory import choose_default_directory
from tune_titanic.api.execution import execute_search
from tune_titanic.api.new_run import NewRun, prepare_new_run
from tune_titanic.api.reporting import LoggingConsole
from tune_titanic.api.run import Run
from tune_titanic.config import OPTIONS, PARAMETERS, SearchConfig, append_args_section
from tune_titanic.exceptions import translate_resource_errors
from tune_titanic.execution.cores import count_search_cores
from tune_titanic.execution.workers import WorkerOptions
from tune_titanic.io.table import Source
from tune_titanic.learners.interface import Learner
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.tuning.budget import Budget
from tune_titanic.tuning.spaces.files import SpaceSource
from tune_titanic.visualization.transfers import make_progress_callback

_Parameters = ParamSpec("_Parameters")
_FORWARD_REFERENCES = {"Learner": Learner, "Run": Run, "Source": Source, "SpaceSource": SpaceSource}


def _expand_config_parameter(
    config_class: Callable[_Parameters, SearchConfig],
) -> Callable[[Callable[[SearchConfig], Run]], Callable[_Parameters, Run]]:
    """Make a function of one `SearchConfig` take that class's fields, also for `inspect`, `help` and type checkers."""

    def decorate_function(function: Callable[[SearchConfig], Run]) -> Callable[_Parameters, Run]:
        hints = get_type_hints(config_class, localns=_FORWARD_REFERENCES)
        parameters = [parameter.replace(annotation=hints[name]) for name, parameter in PARAMETERS.items()]
        signature = inspect.Signature(parameters, return_annotation=Run)

        @wraps(function)
        def call_with_config(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Run:
            try:
                config = config_class(*args, **kwargs)
            except TypeError as error:  # it would name the class, which the caller never used
                raise TypeError(str(error).replace("SearchConfig.__init__", function.__name__)) from None
            return function(config)

        call_with_config.__signature__ = signature  # type: ignore[attr-defined]
        call_with_config.__annotations__ = {name: hints[name] for name in PARAMETERS} | {"return": Run}
        call_with_config.__doc__ = append_args_section(function.__doc__, OPTIONS)
        return call_with_config

    return decorate_function


@_expand_config_parameter(SearchConfig)
def search(config: SearchConfig) -> Run:
    """Search models for a table and build their ensemble, as `tune-titanic search` does.

    ```python
    run = tune_titanic.search("customers.csv", target="churn", time=30)
    run.predict("new-customers.csv")
    ```
    """
    config = checks.validate_config(config)
    budget = Budget.from_limits(config.time, config.trials, config.started or monotonic())
    workers = WorkerOptions(config.address, config.cpus, config.gpus, config.ray_dashboard, config.tensorboard)
    directory = choose_default_directory(config.train) if config.out is None else RunDirectory(config.out)
    directory.check_unused()
    directory.trust_code = True

    def count_core_seconds() -> float:
        return budget.seconds * (count_search_cores(workers, detached=config.detach) if isfinite(budget.seconds) else 1)

    with translate_resource_errors(directory.path):
        new_run = prepare_new_run(config, count_core_seconds)
    console = LoggingConsole(config.quiet)
    console.print_table_summary(new_run.prepared.summary, new_run.prepared.encoder, new_run.settings)
    for note in new_run.notes:
        console.log(note)

    if config.detach and config.address is not None:
        return _submit_detached_search(new_run, directory, config.address, budget, config.quiet)

    @contextmanager
    def create_run() -> Iterator[None]:
        nonlocal new_run
        with directory.lock_for_creation(new_run.source_stats):
            new_run.write_files(directory)
            directory.journal.touch()
            directory.restrict_permissions()
            del new_run  # frees the encoded table, which is memory-mapped from the directory from here on
            yield

    stop_signal = execute_search(directory, workers, budget, console, create_run)
    run = Run(directory.path, trust_code=True)
    run.stopped_by = stop_signal
    return run


def resume(
    run: str | PathLike[str],
    *,
    time: float | None = None,
    trials: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    address: str | None = None,
    ray_dashboard: bool = False,
    tensorboard: bool = False,
    quiet: bool = False,
    started: float | None = None,
    trust_code: bool = False,
) -> Run:
    """Continue a run, after an interruption or a finished search.

    ```python
    run = tune_titanic.resume("runs/titanic", trials=20)
    ```

    Args:
        run: The run's directory.
        time: The additional seconds. With neither `time` nor `trials`: 60.
        trials: The number of additional trials.
        cpus: The number of CPU workers. Default: the run's setting.
        gpus: The number of GPUs. Default: the run's setting.
        address: A running Ray cluster to join.
        ray_dashboard: Start Ray's dashboard and print its address.
        tensorboard: Write TensorBoard logs and print their address.
        quiet: Print nothing.
        started: The `time.monotonic()` from which `time` counts. Default: now.
        trust_code: Allow the user learners and the user metric that are stored in the run to execute.
    """
    return Run(run, trust_code).resume(
        time,
        trials,
        cpus=cpus,
        gpus=gpus,
        address=address,
        ray_dashboard=ray_dashboard,
        tensorboard=tensorboard,
        quiet=quiet,
        started=started,
    )


def _submit_detached_search(new_run: NewRun, directory: RunDirectory, address: str, budget: Budget, quiet: bool) -> Run:
    from tune_titanic.execution import jobs

    jobs.check_cluster(address)
    with translate_resource_errors(directory.path), directory.lock_for_creation(new_run.source_stats):
        new_run.write_files(directory)
        job = jobs.submit_search(
            directory, address, budget.seconds, budget.trials, make_progress_callback("Sent", quiet)
        )
    console = LoggingConsole(quiet)
    console.log(f"The search runs on the cluster as the job {job}. You can disconnect.")
    for command, purpose in (("status", "show its status"), ("stop", "stop it early"), ("fetch", "download the run")):
        console.log(f"  tune-titanic {command} {directory}    # {purpose}")
    return Run(directory.path, trust_code=True)
