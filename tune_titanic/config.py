"""The options of a search, declared once for `search`, the CLI, the estimators and `run.json`.

This module imports nothing heavy, because `--help` imports it.
"""

# ruff: noqa: RUF009  (the functions that declare options return `dataclasses.field` objects)

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, fields
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tune_titanic.api.run import Run
    from tune_titanic.io.table import Source
    from tune_titanic.learners.interface import Learner
    from tune_titanic.tuning.spaces.files import SpaceSource


class Option(NamedTuple):
    """What a field of `SearchConfig` declares besides its type and default."""

    help: str
    metavar: str | None = None
    python_help: str = ""
    """Appended to `help` in docstrings: the values that only Python can pass."""
    flag: str | None = None
    """The command-line flag, if it is not the name with hyphens."""
    is_repeatable: bool = False
    is_python_only: bool = False
    is_stored: bool = True
    """Whether `run.json` records the option. It omits those that say only where and how a search is executed."""


def _declare_option(default: Any, help: str, metavar: str | None = None, **attributes: Any) -> Any:
    return field(default=default, metadata={"option": Option(help, metavar, **attributes)})


def _declare_columns(default: Any, help: str) -> Any:
    return _declare_option(default, help, "COLUMN", is_repeatable=True)


@dataclass(frozen=True)
class SearchConfig:
    """The arguments of one search. Each field's `Option` describes it."""

    train: "Source | None" = _declare_option(
        None,
        "The training table: CSV, Excel, Parquet or another file. Default: Titanic.",
        "[TRAIN]",
        python_help="Also takes a pandas, polars or Arrow table.",
    )
    target: str | None = _declare_option(
        None, "The column to predict. Default: the one that `test` lacks, or else Survived.", "COLUMN"
    )
    _: KW_ONLY
    test: "Source | None" = _declare_option(None, "Rows to predict into submission.csv.", "FILE")
    task: str | None = _declare_option(None, "classification or regression. Default: inferred from the target.", "TASK")
    space: "SpaceSource | None" = _declare_option(
        None,
        "The search space: titanic, tabular, nets, fcdnn, three-layer, or a TOML file.",
        "NAME|FILE",
        python_help="Also takes a dict of such a file's contents.",
    )
    from_run: "str | PathLike[str] | Run | None" = _declare_option(
        None,
        "An earlier run. Its members' configurations are the first trials, and its options are the defaults.",
        "RUN",
        flag="--from",
    )
    trust_code: bool = _declare_option(
        False, "Allow the learners and the metric that are stored in `from_run` to execute.", is_stored=False
    )
    time: float | None = _declare_option(
        None, "The time limit in seconds, start-up included; inf runs until Ctrl-C. Without any limit: 60.", "SECONDS"
    )
    trials: int | None = _declare_option(None, "Stop after this many trials.", "N")
    cutoff: float | None = _declare_option(None, "The maximum validation error of a member. On Titanic: 0.2.", "E")
    weights: str | None = _declare_option(
        None, "The ensemble method: log-odds (the default on Titanic) or greedy (the default elsewhere).", "METHOD"
    )
    seed: int = _declare_option(0, "The seed of the folds, the sampler and the models. Default: 0.", "N")
    cpus: int | None = _declare_option(None, "The number of CPU workers. Default: all cores.", "N")
    gpus: int | None = _declare_option(None, "The number of GPUs. Default: all that are faster than a core.", "N")
    learners: "str | Learner | Iterable[str | Learner] | None" = _declare_option(
        None,
        "Search exactly these learners: nets, boosting, forest, or FILE.py:NAME for a Learner instance or class. "
        "Default: those of the space.",
        "NAME|FILE.py:NAME",
        python_help="Also takes `Learner` objects.",
        flag="--learner",
        is_repeatable=True,
    )
    metric: Any = _declare_option(
        None,
        "For classification log_loss, accuracy, balanced_accuracy, auc, f1 or average_precision; for regression rmse, "
        "mae, rmsle or r2; or FILE.py:NAME for a Metric, a scikit-learn scorer or a function to minimize.",
        "NAME|FILE.py:NAME",
        python_help="Also takes a `Metric` or a scorer object.",
    )
    positive: Any = _declare_option(
        None, "The positive one of two classes, for `threshold`, AUC, F1 and average precision.", "LABEL"
    )
    threshold: float | None = _declare_option(
        None, "The minimum probability at which the positive class is predicted.", "P"
    )
    row_weights: str | None = _declare_option(
        None, "The column of sample weights for the loss, the ensemble and the scores.", "COLUMN"
    )
    drop: str | Iterable[str] = _declare_columns((), "Columns to exclude.")
    categorical: str | Iterable[str] = _declare_columns(
        (), "Columns to treat as categories, even if they look like ids."
    )
    numeric: str | Iterable[str] = _declare_columns((), "Columns to treat as numbers, even if they look like ids.")
    text: str | Iterable[str] = _declare_columns((), "Columns to treat as free text.")
    id: str | Iterable[str] | None = _declare_columns(
        None, "Columns to copy into prediction files. They are inputs only if `categorical` or `numeric` names them."
    )
    group: str | None = _declare_option(None, "Rows with the same value in this column stay in one fold.", "COLUMN")
    order: str | None = _declare_option(
        None, "A column of dates or numbers. Models are then validated only on later rows.", "COLUMN"
    )
    folds: int | None = _declare_option(
        None, "The number of folds, or with `order` of windows. They then depend on neither the budget nor `seed`.", "N"
    )
    cv: Any = _declare_option(
        None,
        "A scikit-learn splitter, an iterable of (training, validation) index pairs, or an integer, which is the same "
        "as `folds`. Excludes `folds` and `validation`.",
        is_python_only=True,
    )
    validation: "Source | None" = _declare_option(None, "Labelled rows to validate on, instead of folds.", "FILE")
    encoding: str | None = _declare_option(
        None, "The encoding of text files, such as cp1250. Default: detected.", "NAME"
    )
    separator: str | None = _declare_option(
        None, "The separator of text files, such as ';' or tab. Default: detected.", "S"
    )
    sheet: str | None = _declare_option(None, "The sheet to read from workbooks.", "NAME")
    no_header: bool = _declare_option(False, "The first row of the files is data.")
    address: str | None = _declare_option(None, "A running Ray cluster to join.", "ADDRESS", is_stored=False)
    detach: bool = _declare_option(
        False, "Submit the search to that cluster as a Ray job, and return.", is_stored=False
    )
    out: str | PathLike[str] | None = _declare_option(
        None, "A new or empty directory for the run. Default: a new one under runs/.", "RUN", is_stored=False
    )
    ray_dashboard: bool = _declare_option(False, "Start Ray's dashboard and print its address.", is_stored=False)
    tensorboard: bool = _declare_option(False, "Write TensorBoard logs and print their address.", is_stored=False)
    quiet: bool = _declare_option(False, "Print nothing but errors.", is_stored=False)
    started: float | None = _declare_option(
        None, "The `time.monotonic()` from which `time` counts. Default: now.", is_python_only=True, is_stored=False
    )


OPTIONS: dict[str, Option] = {option.name: option.metadata["option"] for option in fields(SearchConfig)}
PARAMETERS = inspect.signature(SearchConfig).parameters
"""The options as function parameters, with their types and defaults."""

_OTHER_CLI_PARAMETERS = ("proba", "interval", "overwrite", "format", "max_nets", "distill", "port", "csv")
_PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=([^`\n]+))?`")
_USES_FLAGS = ContextVar("uses_flags", default=False)


def get_flag(name: str) -> str:
    """Return the command-line flag of the parameter `name`."""
    return (name in OPTIONS and OPTIONS[name].flag) or "--" + name.replace("_", "-")


def get_scalar_type(name: str) -> type:
    """Return the type of one value of the option `name` on the command line and in `run.json`."""
    annotation = PARAMETERS[name].annotation
    return next((scalar for scalar in (bool, int, float) if annotation in (scalar, scalar | None)), str)


def append_args_section(docstring: str | None, names: Iterable[str], overrides: Mapping[str, str] | None = None) -> str:
    """Return `docstring` followed by the help of the options `names`. `overrides` replaces some help texts."""
    help_texts = {name: f"{option.help} {option.python_help}".strip() for name, option in OPTIONS.items()}
    help_texts |= overrides or {}
    lines = "".join(f"    {name}: {help_texts[name]}\n" for name in names)
    return f"{inspect.cleandoc(docstring or '')}\n\nArgs:\n{lines}"


def convert_parameters_to_flags(message: str) -> str:
    """Rewrite each backticked `name`, `name=True` or `name=value` in `message` as its command-line flag.

    Backticked text that is not the name of a command-line option is left unchanged.
    """

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        has_flag = name in OPTIONS and name != "train" and not OPTIONS[name].is_python_only
        if not has_flag and name not in _OTHER_CLI_PARAMETERS:
            return match[0]
        if value in (None, "True"):
            return get_flag(name)
        if re.fullmatch(r"'[\w./:-]+'|\"[\w./:-]+\"", value):  # the shell needs no quotes for such a value
            value = value[1:-1]
        return f"{get_flag(name)} {value}"

    return _PARAMETER_PATTERN.sub(format_flag, message)


@contextmanager
def use_flags_in_messages() -> Iterator[None]:
    """Make `format_message` name command-line flags within this context."""
    token = _USES_FLAGS.set(True)
    try:
        yield
    finally:
        _USES_FLAGS.reset(token)


def format_message(message: str) -> str:
    """Return `message` with its parameters named as the caller knows them: as flags in the CLI, else unchanged."""
    return convert_parameters_to_flags(message) if _USES_FLAGS.get() else message
