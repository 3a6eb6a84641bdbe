"""Loading the learners and the metric that a search names as `FILE.py:NAME`."""

import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tune_titanic.exceptions import UserError, make_unknown_name_error
from tune_titanic.learners.interface import Learner
from tune_titanic.metrics.user_metric import Metric, convert_scorer

_REFERENCE_PATTERN = re.compile(r"(.+\.py)(?::(.*))?", re.DOTALL)


class Reference(NamedTuple):
    """A global variable of a Python file."""

    path: str
    name: str

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


def parse_reference(text: str) -> Reference | None:
    """Split `text` of the form `FILE.py:NAME`. Return None if it names no Python file."""
    if not (match := _REFERENCE_PATTERN.fullmatch(text)):
        return None
    if not match[2]:
        raise UserError(f"{match[1]} needs the name of an object that it defines: write {match[1]}:NAME.")
    return Reference(match[1], match[2])


class UserObjectLoader:
    """Resolves references for one search, and executes each file once."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._globals_by_path: dict[Path, dict[str, Any]] = {}

    def load_learner(self, learner: str | Learner) -> str | Learner:
        """Return the `Learner` that `learner` refers to. Built-in names and objects are returned unchanged."""
        if not isinstance(learner, str) or not (reference := parse_reference(learner)):
            return learner
        value = self._load_object(reference)
        if inspect.isclass(value) and issubclass(value, Learner):
            with _enter_user_file(reference.path, f"Calling {reference.name}() of {reference.path}"):
                value = value()
        if not isinstance(value, Learner):
            raise UserError(
                f"`learners` needs a tune_titanic.Learner instance or class, but {reference} is of type "
                f"{type(value).__name__}. Wrap an estimator in SklearnLearner, and a function that builds a torch "
                "module in TorchLearner."
            )
        return value

    def load_metric(self, metric: str | Metric | None) -> Metric | None:
        """Return the user's `Metric` that `metric` is or refers to. Return None for a built-in name or None."""
        if not isinstance(metric, str):
            return metric
        if not (reference := parse_reference(metric)):
            return None
        value = self._load_object(reference)
        if isinstance(value, Metric) or hasattr(value, "_score_func"):  # scikit-learn's scorers have no public class
            return convert_scorer(value)
        if not callable(value) or inspect.isclass(value):
            raise UserError(
                f"`metric` needs a tune_titanic.Metric, a scikit-learn scorer or a function, but {reference} is of "
                f"type {type(value).__name__}."
            )
        self.notes.append(
            f"The metric {reference.name} is a plain function, so lower is better. To maximize it, wrap it as "
            f"tune_titanic.Metric({reference.name}, greater_is_better=True)."
        )
        return Metric(value)

    def _load_object(self, reference: Reference) -> Any:
        path = Path(reference.path).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"There is no file {reference.path}.")
        if path not in self._globals_by_path:
            with _enter_user_file(reference.path, f"Executing {reference.path}"):
                self._globals_by_path[path] = runpy.run_path(str(path))
        variables = self._globals_by_path[path]
        if reference.name not in variables:
            names = [name for name, value in variables.items() if not (name.startswith("_") or inspect.ismodule(value))]
            raise make_unknown_name_error(f"object in {reference.path} called", reference.name, names)
        return variables[reference.name]


@contextmanager
def _enter_user_file(file: str, action: str) -> Iterator[None]:
    """Make the directory of `file` importable, and turn an exception of `action` into a `UserError` with its line."""
    path = Path(file).expanduser().resolve()
    sys.path.insert(0, str(path.parent))
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" in line {lines[-1]}" if lines else ""
        raise UserError(f"{action} failed{location}: {type(error).__name__}: {error}") from error
    finally:
        if str(path.parent) in sys.path:
            sys.path.remove(str(path.parent))
