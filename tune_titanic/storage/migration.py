"""Migration from formats 1 and 2 to format 3. Each stored document is migrated as it is read.

A document that is already current passes unchanged, so a run of format 1 opens on a read-only disk, and one that was
resumed may hold documents of both formats.
"""

import math
import shlex
from typing import Any

FORMAT_VERSION = 3
Document = dict[str, Any]

_RENAMED_KEYS = {
    "bend": "asinh_scale",
    "gaps": "max_missing_fraction",
    "holdout_share": "holdout_fraction",
    "left_out": "excluded_columns",
    "level": "category_codes",
    "n_classes": "output_count",
    "n_outputs": "output_count",
    "n_plain": "plain_input_count",
    "n_rows": "row_count",
    "power": "inverse_temperature",
    "rarity": "idf",
    "strays": "missing_tokens",
    "stretch": "output_scale",
    "thinned": "replica_limits",
    "unseen_levels": "max_unseen_fraction",
    "usual": "statistics",
    "usual_length": "median_log_length",
}
"""Keys of formats 1 and 2, with their names in format 3. No key of format 3 is among the old ones."""
_KEYED_BY_USER = ("excluded_columns", "scores", "known_id_scores", "shuffled", "last_rows")
"""The keys of these objects are names of columns or metrics."""
_REPEATABLE_OPTIONS = ("drop", "categorical", "numeric", "text", "id")
_NUMERIC_OPTIONS: dict[str, type] = dict.fromkeys(("trials", "seed", "cpus", "gpus", "folds"), int) | dict.fromkeys(
    ("time", "cutoff", "threshold"), float
)
"""The options in the commands of formats 1 and 2. They do not follow later changes of `SearchConfig`."""


def _rename_keys(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(_rename_keys, stored)) if stored and isinstance(stored[0], dict) else stored
    if not isinstance(stored, dict):
        return stored
    renamed = {_RENAMED_KEYS.get(key, key): value for key, value in stored.items()}
    return {key: value if key in _KEYED_BY_USER else _rename_keys(value) for key, value in renamed.items()}


def migrate_settings(stored: Document) -> Document:
    config = stored["config"] if "config" in stored else _parse_command(stored["command"])
    return {"task": "classification", "threshold": None} | stored | {"config": config}


def _parse_command(command: str) -> Document:
    """Derive the search's configuration from `command`, the only record of it in formats 1 and 2."""
    config: Document = {}
    arguments = iter(shlex.split(command)[2:])
    for argument in arguments:
        name = "from_run" if argument == "--from" else argument[2:].replace("-", "_")
        if not argument.startswith("--"):
            config["train"] = argument
        elif name == "no_header":
            config[name] = True
        elif name in _REPEATABLE_OPTIONS:
            config.setdefault(name, []).append(next(arguments, ""))
        else:
            text = next(arguments, "")
            value = _NUMERIC_OPTIONS.get(name, str)(text)
            config[name] = text if value == math.inf else value  # JSON has no infinity
    return config


def migrate_record(stored: Document) -> Document:
    if "scores" in stored:
        return stored
    stored = dict(stored)
    scores = {name: stored.pop(name) for name in ("error", "log_loss", "train_error", "train_log_loss")}
    return {
        "learner": "nets",
        "copies_per_split": stored.pop("nets_per_fold"),
        "loss": scores["log_loss"],
        "scores": {name: value for name, value in scores.items() if value is not None},
        **stored,
    }


def migrate_architecture(stored: Document) -> Document:
    return _rename_keys(stored)


def migrate_ensemble_manifest(stored: Document) -> Document:
    """Format 1 scored with one inverse temperature and predicted with another. Keep the latter."""
    if "calibration" not in stored:
        stored = dict(stored)
        stored["calibration"] = {"power": stored.pop("power_for_new_rows"), "decision_weights": stored.pop("stakes")}
        del stored["power"]
    return _rename_keys(_upgrade_calibration(stored))


def migrate_bundle(stored: Document) -> Document:
    if "calibration" in stored:
        return _rename_keys(_upgrade_calibration(stored) | {"encoder": _upgrade_format_2_encoder(stored["encoder"])})
    members = [
        {"trial": member["trial"], "weight": member["weight"], "learner": "nets", "architecture": member["net"]}
        for member in stored["members"]
    ]
    calibration = {"power": stored["power"], "decision_weights": stored["stakes"]}
    encoder = _upgrade_format_1_encoder(stored["encoder"])
    return _rename_keys({"encoder": encoder, "members": members, "calibration": calibration})


def migrate_tables(description: Document, arrays: Document) -> tuple[Document, Document]:
    """Convert the fold index of each row, which format 1 stored, to its role in each split."""
    if "splits" in description:
        return _rename_keys(description | {"encoder": _upgrade_format_2_encoder(description["encoder"])}), arrays
    import numpy as np

    folds, holdout_fraction = arrays["folds"], description["own_share"]
    fold_indices = np.arange(min(folds.max() + 1, len(folds)) if holdout_fraction is None else 0)
    migrated = {
        "encoder": _upgrade_format_1_encoder(description["encoder"]),
        "summary": description["summary"],
        "holdout_fraction": holdout_fraction,
        "splits": [{"purpose": "fold", "view": fold % len(arrays["x"])} for fold in fold_indices.tolist()],
    }
    roles = (folds == fold_indices[:, None]).astype(np.int8) + 1
    return _rename_keys(migrated), arrays | {"roles": roles, "row_weights": np.ones(len(folds))}


def _upgrade_calibration(stored: Document) -> Document:
    """Convert format 2's single set of residual quantiles, at evenly spaced levels, to `intervals`."""
    calibration = dict(stored["calibration"])
    spread_weights, quantiles = calibration.pop("spread_weights", None), calibration.pop("residual_quantiles", None)
    if quantiles:
        levels = [index / (len(quantiles) - 1) for index in range(len(quantiles))]
        calibration["intervals"] = {"spread_weights": spread_weights, "levels": levels, "quantiles": [quantiles]}
    return stored | {"calibration": calibration}


def _upgrade_format_1_encoder(stored: Document) -> Document:
    schema = stored["table_schema"]
    return _upgrade_format_2_encoder(
        {
            "table_schema": schema | {"target": schema["target"] | {"kind": "classes"}},
            "recipe": stored["titanic"] or {},
            "features": stored["features"],
        }
    )


def _upgrade_format_2_encoder(stored: Document) -> Document:
    schema = dict(stored["table_schema"])
    if "id_columns" in schema:
        return stored
    id_column = schema.pop("id")
    return stored | {"table_schema": schema | {"id_columns": [] if id_column is None else [id_column]}}
