"""A trial's models from a user's learner."""

from base64 import b64decode
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from tune_titanic.exceptions import UserError
from tune_titanic.learners.base import Model, Parameters
from tune_titanic.learners.interface import Learner
from tune_titanic.tasks.links import Link, NumericLink
from tune_titanic.utils.arrays import Floats
from tune_titanic.utils.user_code import UserCode

_MIN_PROBABILITY = 1e-5
_ASSUMED_OPERATIONS = 1e6
"""For one replica and one row. It bounds the work of permutation importance."""


class UserArchitecture(BaseModel):
    """A model's outputs are its log-probabilities or its number on `link`'s scale, times `factor` plus `offsets`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    learner: str
    code: str
    """The pickled learner, in Base64."""
    source: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1)
    categories: tuple[int, ...]
    """For each input, the code in its source column that it indicates, or -1 for the column's own value."""
    link: Link
    factor: float = 1.0
    offsets: tuple[float, ...]

    def select_inputs(self, x: Floats) -> Floats:
        inputs, categories = x.take(self.source, axis=1), np.array(self.categories, np.float32)
        return np.where(categories < 0, inputs, inputs == categories)

    def convert_predictions(self, predicted: Any, row_count: int) -> Floats:
        """Check what `Learner.predict` returned, and convert it to uncalibrated outputs."""
        predicted, is_numeric = np.asarray(predicted, float), isinstance(self.link, NumericLink)
        expected = (row_count,) if is_numeric else (row_count, len(self.offsets))
        if predicted.shape not in (expected, (*expected, 1)):
            raise ValueError(f"`predict` of {self.learner!r} must return the shape {expected}, got {predicted.shape}.")
        if is_numeric:
            return np.stack([self.link.encode_targets(predicted.ravel()), np.zeros(row_count, np.float32)], axis=1)
        if (predicted < 0).any() or (np.abs(predicted.sum(axis=1) - 1) > 0.01).any():
            raise ValueError(f"`predict` of {self.learner!r} must return probabilities that sum to 1 in each row.")
        return predicted.astype(np.float32)

    def calibrate_outputs(self, outputs: Floats) -> Floats:
        if isinstance(self.link, NumericLink):
            return outputs + np.array(self.offsets, np.float32)
        raised = (outputs + np.float32(_MIN_PROBABILITY)) ** np.float32(self.factor)
        return raised / raised.sum(axis=1, keepdims=True)


def pack_models(saved: Sequence[bytes]) -> Parameters:
    """Return serialised models as arrays of one length. Stored parameters all have four bytes."""
    width = 4 * (max(map(len, saved)) // 4 + 1)
    states = np.frombuffer(b"".join(data.ljust(width) for data in saved), np.int32).reshape(len(saved), -1)
    return {"states": states, "sizes": np.array(list(map(len, saved)), np.uint32)}


class UserModel(Model):
    """Runs the user's code when it first predicts. The replicas' outputs are averaged before calibration."""

    architecture: UserArchitecture

    def __init__(self, architecture: UserArchitecture, parameters: Parameters) -> None:
        self.architecture, self.parameters, self.learner = architecture, parameters, architecture.learner

    def __reduce__(self) -> tuple[Any, ...]:
        return UserModel, (self.architecture, self.parameters)

    @cached_property
    def _loaded(self) -> tuple[Learner, list[Any]]:
        learner = UserCode(b64decode(self.architecture.code)).value
        saved = zip(self.parameters["states"], self.parameters["sizes"], strict=True)
        return learner, [learner.load(state.tobytes()[:size]) for state, size in saved]

    @property
    def cost(self) -> float:
        return _ASSUMED_OPERATIONS

    def select_replicas(self, replicas: NDArray[np.integer]) -> Self:
        return type(self)(self.architecture, {name: value[replicas] for name, value in self.parameters.items()})

    def predict(self, x: Floats) -> Floats:
        architecture, total = self.architecture, np.zeros((len(x), len(self.architecture.offsets)), np.float32)
        (learner, models), inputs = self._loaded, architecture.select_inputs(x)
        for model in models if len(x) else ():
            total += architecture.convert_predictions(learner.predict(model, inputs), len(x))
        return architecture.link.to_predictions(architecture.calibrate_outputs(total / np.float32(len(models))))

    def estimate_column_usage(self, column_count: int) -> NDArray[np.floating]:
        return np.isin(np.arange(column_count), self.architecture.source).astype(float)

    def add_onnx_nodes(self, graph: Any, x: str) -> NoReturn:
        self._refuse_export("onnx")

    def to_torch_module(self) -> NoReturn:
        self._refuse_export("torch")

    def _refuse_export(self, format: str) -> NoReturn:
        raise UserError(
            f"The ensemble has a member from the learner {self.learner!r}, which has no {format} export. Export a "
            "bundle, or one net with `distill=True`."
        )
