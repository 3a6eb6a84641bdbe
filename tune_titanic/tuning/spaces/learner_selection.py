"""Fitting a space's tables to the learners that a search names."""

import tomllib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tomli_w

from tune_titanic.exceptions import UserError, format_names, make_unknown_name_error
from tune_titanic.learners.base import BUILT_IN_LEARNERS
from tune_titanic.learners.distributions import compile_user_space
from tune_titanic.learners.interface import Learner
from tune_titanic.tuning.spaces.files import read_space
from tune_titanic.utils.user_code import UserCode


def select_learners(text: str, learners: Sequence[str | Learner]) -> str:
    """Return the space `text` with exactly these learners. A built-in one without a table gets the default space's."""
    tables, names = tomllib.loads(text), [_get_name(learner) for learner in learners]
    if not names:
        raise UserError("`learners` must name at least one learner.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"`learners` has {format_names(duplicates)} more than once. Give each learner its own name.")
    for name in (name for name in names if name in BUILT_IN_LEARNERS):
        section = "parameters" if name == "nets" else name
        if section not in tables:
            tables[section] = tomllib.loads(read_space("tabular"))[section]
    if "nets" not in names:
        tables.pop("stack", None)
    starts = [start for start in tables.get("start", []) if start.get("learner", "nets") in names]
    user_tables = {learner.name: _describe_learner(learner) for learner in learners if isinstance(learner, Learner)}
    return tomli_w.dumps(tables | {"learners": names, "start": starts, "user_learners": user_tables})


def _get_name(learner: object) -> str:
    if isinstance(learner, str) and learner not in BUILT_IN_LEARNERS:
        raise make_unknown_name_error("built-in learner", learner, BUILT_IN_LEARNERS)
    if not isinstance(learner, str | Learner):
        raise UserError(
            f"`learners` takes built-in names and tune_titanic.Learner objects, got {learner!r}. Wrap an estimator in "
            "SklearnLearner, and a function that builds a torch module in TorchLearner."
        )
    return learner if isinstance(learner, str) else learner.name


def _describe_learner(learner: Learner) -> dict[str, Any]:
    return {
        "supports_gpu": learner.supports_gpu,
        "is_incremental": learner.is_incremental,
        "is_reproducible": learner.is_reproducible,
        "parameters": compile_user_space(learner.space)[0],
    }


def pickle_learners(learners: Sequence[str | Learner]) -> dict[str, UserCode]:
    return {
        learner.name: UserCode.from_object(learner, f"The learner {learner.name!r}")
        for learner in learners
        if isinstance(learner, Learner)
    }
