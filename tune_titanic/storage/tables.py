"""The run's copy of the encoded tables, which makes it independent of its input files."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.feather
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.datasets.preparation import PreparedData
from tune_titanic.datasets.summary import TableSummary
from tune_titanic.io.table import Table
from tune_titanic.model_selection.splits import SERVED_PURPOSES, Split, SplitPlan, SplitPurpose
from tune_titanic.preprocessing.drift import encode_new_rows
from tune_titanic.preprocessing.encoder import Encoder
from tune_titanic.preprocessing.ids import IdHashes, hash_table_ids
from tune_titanic.schema.labels import attach_user_metric
from tune_titanic.storage import migration
from tune_titanic.storage.directory import RunDirectory, read_json
from tune_titanic.storage.settings import Settings
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Floats, Labels, Rows
from tune_titanic.utils.files import replace_atomically, translate_corruption_errors, write_bytes
from tune_titanic.utils.user_code import UserCode

_TRAINING_ROLE, _VALIDATION_ROLE = 1, 2


@dataclass(frozen=True)
class TestRows:
    x: Floats
    ids: pa.Table | None
    id_hashes: IdHashes

    @classmethod
    def from_table(cls, encoder: Encoder, table: Table) -> "TestRows":
        id_hashes = hash_table_ids(encoder.repeating_ids, table)
        return cls(encode_new_rows(encoder, table), encoder.table_schema.read_ids(table), id_hashes)


class _StoredSplit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    purpose: SplitPurpose
    view: int = Field(ge=0)


class _Description(BaseModel):
    model_config = ConfigDict(extra="forbid")

    encoder: Encoder
    summary: TableSummary
    splits: list[_StoredSplit]
    holdout_fraction: float | None = Field(gt=0, lt=1)


def write_tables(
    directory: Path, prepared: PreparedData, test: TestRows | None, metric_code: UserCode | None = None
) -> None:
    directory.mkdir()
    dataset, plan = prepared.dataset, prepared.dataset.plan
    splits = plan.splits_with_check
    description = _Description(
        encoder=prepared.encoder,
        summary=prepared.summary,
        splits=[_StoredSplit(purpose=split.purpose, view=split.view) for split in splits],
        holdout_fraction=plan.holdout_fraction,
    )
    write_bytes(directory / "description.json", description.model_dump_json().encode())
    roles = np.zeros((len(splits), len(dataset.labels)), np.int8)
    for role, split in zip(roles, splits, strict=True):
        role[split.training], role[split.validation] = _TRAINING_ROLE, _VALIDATION_ROLE
    arrays = {
        "x": dataset.x,
        "y": dataset.labels.y,
        "row_weights": dataset.labels.row_weights,
        "roles": roles,
        "groups": plan.groups,
        "ranks": np.array(ranks) if (ranks := [split.ranks for split in splits if split.ranks is not None]) else None,
        "test_x": test.x if test else None,
        "id_hashes": prepared.id_hashes if prepared.encoder.repeating_ids else None,
        "duplicates": prepared.duplicates if prepared.encoder.repeating_ids else None,
        "test_id_hashes": test.id_hashes if test and prepared.encoder.repeating_ids else None,
    }
    code = {f"learner_code_{index}": code for index, code in enumerate(dataset.user_learners.values())}
    code |= {"metric_code": metric_code} if metric_code else {}
    arrays |= {name: np.frombuffer(pickled.data, np.uint8) for name, pickled in code.items()}
    for name, array in arrays.items():
        if array is not None:
            with replace_atomically(directory / f"{name}.npy") as temporary_path, temporary_path.open("wb") as file:
                np.save(file, array, allow_pickle=False)
    for name, ids in (("ids", prepared.ids), ("test_ids", test.ids if test else None)):
        if ids is not None:
            with replace_atomically(directory / f"{name}.arrow") as temporary_path:
                pyarrow.feather.write_feather(ids, temporary_path)


class StoredTables:
    """A run's memory-mapped tables. Their shapes are validated here, because the kernel does not check bounds."""

    def __init__(self, run: RunDirectory) -> None:
        self._run, self._directory = run, run.tables
        with translate_corruption_errors(self._directory):
            arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in self._directory.glob("[!.]*.npy")}
            stored, self._arrays = migration.migrate_tables(read_json(self._directory / "description.json"), arrays)
            self._description = _Description.model_validate(stored)
        self.encoder, self.summary = self._description.encoder, self._description.summary

    @property
    def served_splits(self) -> list[bool]:
        """For each fixed split, whether its models predict new rows."""
        return [split.purpose in SERVED_PURPOSES for split in self._description.splits if split.purpose != "check"]

    @cached_property
    def dataset(self) -> Dataset:
        create_task, settings = self.encoder.table_schema.target.create_task, self._run.settings
        with translate_corruption_errors(self._directory):
            x = self._get_validated_array("x", np.float32, None, None, self.encoder.width)
            view_count, row_count, _ = x.shape
            labels = Labels(
                self._get_validated_array("y", None, row_count),
                self._get_validated_array("row_weights", np.float64, row_count),
            )
            if not create_task().are_labels_valid(labels.y):
                raise ValueError("y.npy does not hold labels of the target")
            plan = self._build_split_plan(view_count, row_count)
            learners = {
                name: self._read_code(f"learner_code_{index}")
                for index, name in enumerate(settings.user_learners if self._run.trust_code else ())
            }
        return Dataset(x, self.encoder.describe_columns(), labels, self.create_task(settings), plan, learners)

    def create_task(self, settings: Settings) -> Task:
        """Return the task for `settings`. It can compute a user's metric only if the run's code is trusted."""
        code = self.read_metric_code() if settings.user_metric and self._run.trust_code else None
        target = self.encoder.table_schema.target
        return attach_user_metric(
            target.create_task(settings.metric, settings.threshold), target, settings.user_metric, code
        )

    def read_metric_code(self) -> UserCode:
        return self._read_code("metric_code")

    def _read_code(self, name: str) -> UserCode:
        return UserCode(self._get_validated_array(name, np.uint8, None).tobytes())

    def get_dataset_with_settings(self, settings: Settings) -> Dataset:
        """Return the dataset with the task for `settings`, which may differ from the stored settings."""
        return replace(self.dataset, task=self.create_task(settings))

    def _build_split_plan(self, view_count: int, row_count: int) -> SplitPlan:
        stored_splits, groups = self._description.splits, self._get_validated_array("groups", np.int32, row_count)
        splits = [
            Split.from_masks(role == _TRAINING_ROLE, role == _VALIDATION_ROLE, split.purpose)._replace(view=split.view)
            for split, role in zip(
                stored_splits, self._get_validated_array("roles", np.int8, len(stored_splits), row_count), strict=True
            )
        ]
        if "ranks" in self._arrays:
            ranks = self._get_validated_array("ranks", np.int32, len(splits), self.encoder.width)
            splits = [split._replace(ranks=split_ranks) for split, split_ranks in zip(splits, ranks, strict=True)]
        if not all(len(split.training) and split.view < view_count for split in splits) or not view_count:
            raise ValueError("a split has no training rows, or reads a view that x.npy lacks")
        if groups.min() < 0 or groups.max() >= row_count:
            raise ValueError(f"groups.npy has a group index outside [0, {row_count})")
        check = splits.pop() if splits and splits[-1].purpose == "check" else None
        return SplitPlan(splits, groups, self._description.holdout_fraction, check)

    @cached_property
    def test(self) -> TestRows | None:
        if "test_x" not in self._arrays:
            return None
        with translate_corruption_errors(self._directory):
            x = self._get_validated_array("test_x", np.float32, None, self.encoder.width)
            return TestRows(x, self._read_ids("test_ids", len(x)), self._get_id_hashes("test_id_hashes", len(x)))

    @cached_property
    def ids(self) -> pa.Table | None:
        with translate_corruption_errors(self._directory):
            return self._read_ids("ids", len(self.dataset.labels))

    @cached_property
    def id_hashes(self) -> IdHashes:
        with translate_corruption_errors(self._directory):
            return self._get_id_hashes("id_hashes", len(self.dataset.labels))

    @cached_property
    def duplicates(self) -> Rows:
        """For a run with repeating ids: each row's group of duplicate rows."""
        with translate_corruption_errors(self._directory):
            return self._get_validated_array("duplicates", np.int32, len(self.dataset.labels))

    def _get_id_hashes(self, name: str, row_count: int) -> IdHashes:
        column_count = len(self.encoder.repeating_ids)
        return (
            self._get_validated_array(name, np.uint32, column_count, row_count)
            if column_count
            else np.zeros((0, row_count), "u4")
        )

    def _get_validated_array(self, name: str, dtype: type[np.generic] | None, *shape: int | None) -> NDArray[Any]:
        """Return the array `name` after checking `dtype` and `shape`, in which None matches anything."""
        array = self._arrays[name]
        has_shape = array.ndim == len(shape) and all(
            expected_size in (None, actual_size) for expected_size, actual_size in zip(shape, array.shape, strict=True)
        )
        if not has_shape or array.dtype != (dtype or array.dtype) or not array.flags.c_contiguous:
            raise ValueError(f"{name}.npy has an unexpected dtype, shape or layout: {array.dtype} {array.shape}")
        return array

    def _read_ids(self, name: str, row_count: int) -> pa.Table | None:
        path = self._directory / f"{name}.arrow"
        ids = pyarrow.feather.read_table(path) if path.exists() else None
        if ids is not None and len(ids) != row_count:
            raise ValueError(f"{path.name} does not have an id for each row")
        id_columns = self.encoder.table_schema.id_columns  # Formats 1 and 2 store their only id column as "id".
        return ids.rename_columns(id_columns) if ids is not None and len(id_columns) == 1 else ids
