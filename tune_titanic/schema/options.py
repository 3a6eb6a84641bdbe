"""Column options and validation settings, as given by the user and the search space."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tune_titanic.tasks.task import TaskName

MAX_FOLDS = 50


@dataclass(frozen=True)
class ColumnOptions:
    target: str | None = None
    task: TaskName | None = None
    metric: str | None = None
    positive: str | None = None
    id: tuple[str, ...] = ()
    group: str | None = None
    order: str | None = None
    row_weights: str | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    text: tuple[str, ...] = ()


class Validation(BaseModel):
    """The `[validation]` table of a search space."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    split: Literal["folds", "random", "last"] = "folds"
    folds: int | None = Field(None, ge=2, le=MAX_FOLDS)
    share: float = Field(0.1, gt=0, le=0.5)
