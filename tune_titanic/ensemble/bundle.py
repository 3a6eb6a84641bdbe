"""The bundle: an ensemble in one safetensors file. `docs/formats.md` describes the format."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tune_titanic.ensemble.id_effects import IdEffects
from tune_titanic.ensemble.model import Ensemble, Member
from tune_titanic.exceptions import UserError
from tune_titanic.learners.base import BUILT_IN_LEARNERS, Parameters, get_planner_class
from tune_titanic.metrics.user_metric import StoredMetric
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.storage import migration
from tune_titanic.tasks.task import Calibration
from tune_titanic.utils.files import (
    Tensors,
    check_format,
    read_tensors,
    serialize_tensors,
    translate_corruption_errors,
    write_bytes,
)
from tune_titanic.utils.user_code import require_trust

_ALL_REPLICAS_KEY = "all"
_FORMAT_KEY = "tune_titanic_format"


class _StoredMember(BaseModel):
    model_config = ConfigDict(extra="forbid")

    trial: int
    weight: float
    learner: str
    architecture: dict[str, Any]
    bases: tuple[int, ...] = ()


class _BundleManifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    encoder: Encoder
    members: list[_StoredMember]
    calibration: Calibration
    id_effects: IdEffects | None = None
    user_metric: StoredMetric | None = None


def compute_checksum(manifest_json: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(manifest_json.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name}{value.shape}{value.dtype.str}".encode() + value.tobytes())
    return digest.hexdigest()


def write_bundle(ensemble: Ensemble, path: Path, *, as_state_dict: bool = False) -> None:
    """Write `ensemble` to `path`.

    Each member's replicas are stacked, which loads faster. With `as_state_dict`, they are separate tensors, named as in
    the torch module.
    """
    members = []
    tensors: Tensors = {}
    for index, member in enumerate(ensemble.members):
        model = member.model
        if as_state_dict and model.learner not in BUILT_IN_LEARNERS:
            model.to_torch_module()  # Raises the error that names the learner.
        architecture = model.architecture.model_dump()
        members.append(
            _StoredMember(
                trial=member.trial,
                weight=member.weight,
                learner=model.learner,
                architecture=architecture,
                bases=member.bases,
            )
        )
        for name, stacked in model.parameters.items():
            by_replica: Iterable[tuple[object, Any]] = (
                enumerate(stacked) if as_state_dict else [(_ALL_REPLICAS_KEY, stacked)]
            )
            tensors |= {f"members.{index}.{replica}.{name}": value for replica, value in by_replica}
    manifest_json = _BundleManifest(
        encoder=ensemble.encoder,
        members=members,
        calibration=ensemble.calibration,
        id_effects=ensemble.id_effects,
        user_metric=ensemble.user_metric,
    ).model_dump_json()
    metadata = {
        _FORMAT_KEY: str(migration.FORMAT_VERSION),
        "ensemble": manifest_json,
        "sha256": compute_checksum(manifest_json, tensors),
    }
    write_bytes(path, serialize_tensors(tensors, metadata))


def read_bundle(path: Path, trust_code: bool = False) -> Ensemble:
    tensors, metadata = read_tensors(path)
    if not metadata.get(_FORMAT_KEY, "").isdecimal():
        raise UserError(f"{path} is not a bundle. Make one with `tune-titanic export`.")
    check_format(path, int(metadata[_FORMAT_KEY]), migration.FORMAT_VERSION)
    if compute_checksum(metadata.get("ensemble", ""), tensors) != metadata.get("sha256"):
        raise UserError(f"{path} is damaged: its checksum does not match. Export it again.")
    with translate_corruption_errors(path):
        manifest = _BundleManifest.model_validate(migration.migrate_bundle(json.loads(metadata["ensemble"])))
        if any(member.learner not in BUILT_IN_LEARNERS for member in manifest.members):
            require_trust(path, trust_code)
        encoder, parameters = manifest.encoder, _group_parameters_by_member(tensors)
        task = encoder.table_schema.target.create_task()
        members = [
            Member(
                stored.trial,
                stored.weight,
                get_planner_class(stored.learner).load_model(
                    stored.architecture, parameters[index], encoder.width + len(stored.bases) * task.width, task
                ),
                stored.bases,
            )
            for index, stored in enumerate(manifest.members)
        ]
        return Ensemble(encoder, members, manifest.calibration, manifest.id_effects, manifest.user_metric)


def _group_parameters_by_member(tensors: Tensors) -> dict[int, Parameters]:
    replicas: dict[tuple[int, str], dict[str, NDArray[Any]]] = defaultdict(dict)
    for key, value in tensors.items():
        _, member, replica, name = key.split(".", 3)
        replicas[int(member), name][replica] = value
    parameters: dict[int, Parameters] = defaultdict(dict)
    for (index, name), by_replica in replicas.items():
        parameters[index][name] = (
            by_replica[_ALL_REPLICAS_KEY]
            if _ALL_REPLICAS_KEY in by_replica
            else np.array([by_replica[str(replica_index)] for replica_index in range(len(by_replica))])
        )
    return parameters
