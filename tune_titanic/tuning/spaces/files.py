"""Finding and parsing a search space."""

import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from pydantic import ValidationError

from tune_titanic.exceptions import UserError, make_unknown_name_error
from tune_titanic.learners.distributions import convert_distribution
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.storage.records import TrialRecord
from tune_titanic.tuning.spaces.space import Space, format_first_error, split_learner_and_values

SpaceSource = str | PathLike[str] | Mapping[str, Any]


def _parse_toml(text: str, source: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{source} is not valid TOML: {error}") from error


def parse_space(text: str, source: str) -> Space:
    try:
        return Space.model_validate(_parse_toml(text, source))
    except ValidationError as error:
        raise UserError(f"In the search space {source}: {format_first_error(error)}") from error


def read_built_in_spaces() -> dict[str, str]:
    """Return the TOML texts by name. The files are beside the package in a checkout, and inside it in a wheel."""
    package = Path(__file__).parents[2]
    directory = package / "search_spaces" if (package / "search_spaces").is_dir() else package.parent / "search_spaces"
    return {path.stem: path.read_text("utf-8") for path in sorted(directory.glob("*.toml"))}


def get_space_name(source: SpaceSource) -> str:
    return "SPACE.toml" if isinstance(source, Mapping) else str(source)


def read_space(source: SpaceSource) -> str:
    """Return the TOML text of a built-in space, a file or a dict, with `extends` resolved."""
    built_in, name = read_built_in_spaces(), get_space_name(source)
    if isinstance(source, Mapping):
        try:
            text = tomli_w.dumps(_to_builtin_types(source))
        except TypeError as error:
            raise UserError(f"A search space holds numbers, strings, booleans, lists and dicts. {error}.") from error
    elif name in built_in or (path := Path(name).expanduser()).is_file():
        text = built_in.get(name) or path.read_text(encoding="utf-8-sig", errors="replace")
    else:
        raise make_unknown_name_error("space file or built-in space", name, built_in)
    parsed = _parse_toml(text, name)
    tables = _merge_base_space(_expand_learner_configuration(parsed))
    return text if tables == parsed else tomli_w.dumps(tables)


def _to_builtin_types(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            name: _to_builtin_types(convert_distribution(name, item))
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple | range | np.ndarray):
        return list(map(_to_builtin_types, value))
    return value.item() if isinstance(value, np.generic) else value


def _expand_learner_configuration(tables: dict[str, Any]) -> dict[str, Any]:
    """Convert a trial's configuration, given as `[parameters]` or as the whole space, to a one-learner space."""
    if "learner" in tables:
        configuration = {name: value for name, value in tables.items() if name not in ("extends", *Space.model_fields)}
        tables = {name: value for name, value in tables.items() if name not in configuration} | {
            "parameters": configuration
        }
    if not (isinstance(values := tables.get("parameters"), dict) and "learner" in values):
        return tables
    values = dict(values)
    learner = str(values.pop("learner"))
    return tables | {"learners": [learner], "parameters": {}} | {"parameters" if learner == "nets" else learner: values}


def _merge_base_space(tables: dict[str, Any]) -> dict[str, Any]:
    """Merge `tables` into the space that they extend, key by key. Their starting trials come first."""
    if "extends" not in tables:
        return tables
    if (name := str(tables["extends"])) not in read_built_in_spaces():
        raise make_unknown_name_error("built-in space to extend called", name, read_built_in_spaces())
    merged = _parse_toml(read_space(name), name)
    for key, value in tables.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] |= value
        elif key != "extends":
            merged[key] = value + merged.get(key, []) if key == "start" and isinstance(value, list) else value
    return merged


def prepend_starting_trials(text: str, records: Iterable[TrialRecord]) -> str:
    """Return the space `text` with its complete starting trials replaced by the configurations of `records`."""
    tables = tomllib.loads(text)
    learner_spaces = Space.model_validate(tables).learner_spaces

    def is_complete(start: dict[str, Any]) -> bool:
        learner, values = split_learner_and_values(start)
        return learner in learner_spaces and learner_spaces[learner].build_complete_hyperparameters(values) is not None

    configurations = [record.configuration for record in records if record.learner in learner_spaces]
    return tomli_w.dumps(
        tables | {"start": configurations + [start for start in tables.get("start", []) if not is_complete(start)]}
    )


def load_stored_space(directory: RunDirectory) -> Space:
    return parse_space(directory.space.read_text("utf-8"), str(directory.space))
