"""The command line: a thin layer on `tune_titanic.api`, which each command imports only when it runs."""

import inspect
import os
import sys
import warnings
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, TextIO

import typer
from typer.core import TyperCommand

from tune_titanic import __version__
from tune_titanic.cli.termination import exit_on_termination
from tune_titanic.config import (
    OPTIONS,
    PARAMETERS,
    convert_parameters_to_flags,
    get_flag,
    get_scalar_type,
    use_flags_in_messages,
)
from tune_titanic.exceptions import UserError, translate_resource_errors

_START_TIME = monotonic()

app = typer.Typer(
    help="From a table to a well-tuned neural ensemble.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _Command(TyperCommand):
    """Rejects a repeated option, of which the parser would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(parameters).items():
            if count > 1 and not parameter.multiple and not parameter.is_eager:
                raise UserError(f"{parameter.opts[0]} is given {count} times, but is not repeatable.")
        return super().parse_args(ctx, args)


def _make_option(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def _make_search_option(name: str, help: str | None = None) -> Any:
    """Return the Typer option for the field `name` of `SearchConfig`. `help` replaces the field's help text."""
    option = OPTIONS[name]
    help = convert_parameters_to_flags(help or option.help) + " Repeatable." * option.is_repeatable
    return _make_option(help, option.metavar, get_flag(name))


def _build_search_signature() -> inspect.Signature:
    """Return the signature from which Typer derives the arguments and options of `search`."""
    parameters = []
    for name, option in OPTIONS.items():
        if option.is_python_only:
            continue
        value_type: Any = list[str] if option.is_repeatable else get_scalar_type(name)
        is_argument = name == "train"
        declaration = (
            typer.Argument(metavar=option.metavar, help=option.help) if is_argument else _make_search_option(name)
        )
        default = None if option.is_repeatable else PARAMETERS[name].default
        parameters.append(PARAMETERS[name].replace(annotation=Annotated[value_type, declaration], default=default))
    return inspect.Signature(parameters)


RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The directory that `search` wrote.")]
Time = Annotated[float | None, _make_search_option("time")]
Trials = Annotated[int | None, _make_search_option("trials")]
Cutoff = Annotated[float | None, _make_search_option("cutoff")]
EnsembleMethodOption = Annotated[str | None, _make_search_option("weights")]
Cpus = Annotated[int | None, _make_search_option("cpus", "The number of CPU workers. Default: the run's setting.")]
Gpus = Annotated[int | None, _make_search_option("gpus", "The number of GPUs. Default: the run's setting.")]
Address = Annotated[str | None, _make_search_option("address")]
RayDashboard = Annotated[bool, _make_search_option("ray_dashboard")]
Tensorboard = Annotated[bool, _make_search_option("tensorboard")]
Quiet = Annotated[bool, _make_search_option("quiet")]
Threshold = Annotated[float | None, _make_search_option("threshold")]
Encoding = Annotated[str | None, _make_search_option("encoding")]
Separator = Annotated[str | None, _make_search_option("separator")]
Sheet = Annotated[str | None, _make_search_option("sheet")]
NoHeader = Annotated[bool, _make_search_option("no_header")]
TrustCode = Annotated[bool, _make_search_option("trust_code", "Allow the stored user learners and metric to execute.")]
Overwrite = Annotated[
    bool, _make_option("Allow replacing a training table, a model or a run's file.", None, "--overwrite")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tune-titanic {__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def search(**options: Any) -> None:
    """Search models for a table and build their ensemble."""
    from tune_titanic.api import searching

    searching.search(**{name: value for name, value in options.items() if value is not None}, started=_START_TIME)


search.__signature__ = _build_search_signature()  # type: ignore[attr-defined]
app.command(cls=_Command)(search)


@app.command(cls=_Command)
def resume(
    run: RunArgument,
    time: Time = None,
    trials: Trials = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    address: Address = None,
    ray_dashboard: RayDashboard = False,
    tensorboard: Tensorboard = False,
    quiet: Quiet = False,
    trust_code: TrustCode = False,
) -> None:
    """Continue a run for additional time or trials."""
    options = dict(locals())
    from tune_titanic.api import searching

    searching.resume(**options, started=_START_TIME)


@app.command(cls=_Command)
def trials(
    run: RunArgument,
    csv: Annotated[bool, _make_option("Print every trial as CSV.", None, "--csv")] = False,
    trust_code: Annotated[bool, _make_search_option("trust_code", "Has no effect: listing executes no code.")] = False,
) -> None:
    """List a run's trials, also while it searches."""
    from tune_titanic.visualization.trial_table import print_trials

    with exit_on_termination():
        print_trials(_open_run(run).directory, as_csv=csv)


@app.command(cls=_Command)
def ensemble(
    run: RunArgument,
    cutoff: Cutoff = None,
    weights: EnsembleMethodOption = None,
    threshold: Threshold = None,
    trust_code: TrustCode = False,
) -> None:
    """Rebuild the ensemble from the stored trials."""
    from tune_titanic.api.reporting import LoggingConsole

    opened_run = _open_run(run, trust_code)
    opened_run.ensemble(cutoff, weights, threshold)
    LoggingConsole().print_search_result(opened_run.directory, opened_run.tables, opened_run.directory.load_records())


@app.command(cls=_Command)
def predict(
    model: Annotated[str, typer.Argument(metavar="RUN|BUNDLE")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="The rows to predict.")],
    out: Annotated[str, _make_option("The table to write, in the format of its suffix. - is standard output.", "FILE")],
    proba: Annotated[bool, _make_option("Write one column of probabilities per class.", None, "--proba")] = False,
    interval: Annotated[
        float | None, _make_option("Add bounds that cover this fraction of true values, such as 0.9.", "FRACTION")
    ] = None,
    encoding: Encoding = None,
    separator: Separator = None,
    sheet: Sheet = None,
    no_header: NoHeader = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Predict the rows of a file."""
    from tune_titanic.api.loading import write_predictions
    from tune_titanic.io.request import FileOptions

    with exit_on_termination():
        options = FileOptions(encoding, separator, sheet, no_header)
        row_count = write_predictions(model, file, out, proba, interval, options, overwrite, trust_code)
        print(f"Wrote {row_count:,} rows to {out}", file=_select_status_stream(out, sys.stderr))


@app.command(cls=_Command)
def export(
    run: RunArgument,
    out: Annotated[str, _make_option("The file to write. - is standard output.", "FILE")],
    format: Annotated[
        str | None,
        _make_option("bundle, onnx, torch, oof or space. Default: by the suffix, or bundle.", "FORMAT", "--format"),
    ] = None,
    max_nets: Annotated[int | None, _make_option("The best ensemble of at most this many models.", "N")] = None,
    distill: Annotated[bool, _make_option("One small net, distilled from the ensemble.", None, "--distill")] = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Write the ensemble to one file."""
    from tune_titanic.api.reporting import LoggingConsole

    with exit_on_termination():
        opened_run = _open_run(run, trust_code)
        exported = opened_run.export(out, format, max_nets, distill, overwrite=overwrite)
        with redirect_stdout(_select_status_stream(out, sys.stdout)):
            LoggingConsole().print_export_result(
                out, exported.n_nets, exported.scores, opened_run.scores if max_nets or distill else None
            )


@app.command(cls=_Command)
def dashboard(
    path: Annotated[str, typer.Argument(metavar="RUN|DIRECTORY", help="A run, or a directory of runs to compare.")],
    port: Annotated[int | None, _make_option("Default: 8080, or any free one.", "N")] = None,
) -> None:
    """Serve a live view of runs on this machine."""
    from tune_titanic.visualization.dashboard import serve_dashboard

    serve_dashboard(path, port)


@app.command(cls=_Command)
def status(run: RunArgument) -> None:
    """Show the status of a detached search."""
    print(_open_run(run).status())


@app.command(cls=_Command)
def stop(run: RunArgument) -> None:
    """Stop a detached search."""
    opened_run = _open_run(run)
    opened_run.stop()
    print(f"Stopped. Download the run with: tune-titanic fetch {opened_run.directory}")


@app.command(cls=_Command)
def fetch(run: RunArgument) -> None:
    """Download a detached search's results."""
    opened_run = _open_run(run)
    print(
        f"Fetched the complete run: {opened_run.directory}"
        if opened_run.fetch()
        else "Fetched the results so far; the search is still running."
    )


def _select_status_stream(out: str, default: TextIO) -> TextIO:
    """Return a stream for status messages that does not carry the output `out`."""
    from tune_titanic.utils.streams import find_descriptor

    descriptor = 1 if out == "-" else find_descriptor(Path(out).expanduser())
    return default if descriptor is None else sys.stdout if descriptor == 2 else sys.stderr


def _open_run(path: str, trust_code: bool = False) -> Any:
    from tune_titanic.api.run import Run

    return Run(path, trust_code)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads would spin on the workers' cores
    warnings.formatwarning = lambda message, *origin, **line: convert_parameters_to_flags(f"Warning: {message}\n")
    try:
        with use_flags_in_messages(), translate_resource_errors():
            app(prog_name="tune-titanic")
    except (UserError, OSError) as error:
        sys.exit(convert_parameters_to_flags(f"Error: {error}"))
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. An install for prediction has only `predict`; `pip install .` adds the others.")
