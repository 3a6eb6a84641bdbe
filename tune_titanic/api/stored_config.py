"""Converting a search's configuration to its form in `run.json`, and to a shell command."""

import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_titanic.api.run import Run
from tune_titanic.api.user_objects import parse_reference
from tune_titanic.config import OPTIONS, SearchConfig, get_flag
from tune_titanic.tuning.spaces.files import get_space_name


def serialize_config(config: SearchConfig) -> dict[str, Any]:
    """Return the stored options that the validated `config` sets, as JSON values.

    Absolute paths are reduced to file names, since a run must not contain any. Objects become placeholder names.
    """
    stored = {}
    for name, option in OPTIONS.items():
        value = getattr(config, name)
        if not option.is_stored or value is None or value is False:
            continue
        if not option.is_repeatable:
            stored[name] = _serialize_value(name, value)
        elif value:
            stored[name] = [_serialize_value(name, item) for item in value]
    return stored


def format_command(stored: Mapping[str, Any]) -> str:
    """Return the shell command that repeats the search whose configuration is `stored`."""
    arguments = ["tune-titanic", "search"]
    for name, value in stored.items():
        if name == "train":
            arguments.append(value)
        elif value is True:
            arguments.append(get_flag(name))
        elif not OPTIONS[name].is_python_only:
            for item in value if isinstance(value, list) else [value]:
                arguments += [get_flag(name), f"{item:.12g}" if isinstance(item, float) else str(item)]
    return shlex.join(arguments)


def _serialize_value(name: str, value: Any) -> Any:
    match name:
        case "train" | "test" | "validation":
            return _shorten_path(value) if isinstance(value, str | os.PathLike) else "DATAFRAME.csv"
        case "space":
            return _shorten_path(get_space_name(value))
        case "from_run":
            return (value.path if isinstance(value, Run) else Path(value).expanduser().resolve()).name
        case "learners" | "metric" if not isinstance(value, str):
            return f"{name.upper()}.py:{value.name}"
        case "learners" | "metric" if reference := parse_reference(value):
            return f"{_shorten_path(reference.path)}:{reference.name}"
        case "cv":
            return type(value).__name__
        case "time":
            return float(value) if math.isfinite(value) else "inf"  # JSON has no infinity
        case "encoding" | "separator" | "sheet":
            return str(value)
        case "no_header":
            return bool(value)
    return value


def _shorten_path(path: str | os.PathLike[str]) -> str:
    return Path(path).name if Path(path).is_absolute() else str(path)
