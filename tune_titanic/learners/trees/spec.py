"""The hyperparameters of gradient boosting and forests, and the architecture of a trained tree model."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tune_titanic.datasets.dataset import InputOptions
from tune_titanic.tasks.links import Link, TargetScale

MAX_ROUNDS = 100_000
PROBABILITY_SMOOTHING = 0.003
"""Added to a forest's class probabilities, so that no class has probability zero."""


class TreeHyperparameters(InputOptions):
    """`docs/search-spaces.md` describes each field."""

    rounds: int = Field(100, ge=1, le=MAX_ROUNDS)
    leaf_rows: int = Field(1, ge=1)
    column_share: float = Field(1.0, gt=0, le=1)
    row_share: float = Field(1.0, gt=0, le=1)
    target_scale: TargetScale = "compressed"


class Boosting(TreeHyperparameters):
    rounds: int = Field(1000, ge=1, le=MAX_ROUNDS)
    leaf_rows: int = Field(20, ge=1)
    learning_rate: float = Field(0.05, gt=0, le=1)
    leaves: int = Field(31, ge=2, le=4096)
    l2: float = Field(0.0, ge=0)
    random_splits: bool = False


class Architecture(BaseModel):
    """Everything that prediction needs besides the tree arrays. Inputs are mapped as for an MLP.

    The sum of the leaf values, times `factor` plus `offsets`, corresponds to an MLP's output before any softmax. A
    classification forest sums class probabilities, so the logarithm of its sum is taken first.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    learner: Literal["boosting", "forest"]
    source: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1)
    category_codes: tuple[int, ...]
    link: Link
    factor: float = 1.0
    offsets: tuple[float, ...]

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if len(self.category_codes) != len(self.source):
            raise ValueError(f"category_codes must have {len(self.source)} entries, got {len(self.category_codes)}")
        return self

    @property
    def output_count(self) -> int:
        return len(self.offsets)

    @property
    def uses_logarithm(self) -> bool:
        return self.learner == "forest" and self.link.kind == "softmax"
