"""The encoded training table that workers receive, and the selection of its columns for a trial."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from tune_titanic.model_selection.splits import UNUSED_RANK, Split, SplitPlan
from tune_titanic.preprocessing.encoded_columns import EncodedColumn, InputFamily, list_inputs
from tune_titanic.tasks.task import Task
from tune_titanic.utils.arrays import Floats, Labels
from tune_titanic.utils.user_code import UserCode


class InputOptions(BaseModel):
    """The hyperparameters that all learners have. `docs/search-spaces.md` describes each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    pairs: bool = False
    group_by: bool = False
    arithmetic: bool = False
    parts: bool = True
    columns: int = Field(0, ge=0)

    def get_readable_mask(self, split: Split, columns: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Return a mask of the encoded `columns` that the models of `split` may read."""
        return (
            np.ones(len(columns), bool) if split.ranks is None else split.ranks[columns] < (self.columns or UNUSED_RANK)
        )


@dataclass(frozen=True)
class Dataset:
    x: Floats
    """[views, rows, columns]. A split has its own view if its encoding must exclude rows that other splits use."""
    columns: list[EncodedColumn]
    labels: Labels
    task: Task
    plan: SplitPlan
    user_learners: Mapping[str, UserCode] = field(default_factory=dict)
    """Pickled learners by name. They are sent with the dataset, so that each worker receives them once."""

    def get_readable_mask(self, options: InputOptions) -> NDArray[np.bool_]:
        """Return a mask of the encoded columns that any model of a trial with `options` reads."""
        all_columns = np.arange(len(self.columns))
        readable = np.any(
            [options.get_readable_mask(split, all_columns) for split in self.plan.splits_with_check]
            or [all_columns >= 0],
            axis=0,
        )
        is_unsplit_source = np.array(
            [not column.is_part and column.role not in get_args(InputFamily) for column in self.columns]
        )
        without_parts = readable & ~np.array([column.is_part for column in self.columns])
        return readable if options.parts or not (readable & is_unsplit_source).any() else without_parts

    def select_inputs(self, roles: Collection[str], options: InputOptions) -> list[tuple[int, int]]:
        """Return `list_inputs` for `roles` and the input families that `options` enables, without masked columns."""
        readable = self.get_readable_mask(options)
        families = [family for family in get_args(InputFamily) if getattr(options, family)]
        return [(index, code) for index, code in list_inputs(self.columns, {*roles, *families}) if readable[index]]
