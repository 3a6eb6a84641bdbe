"""The public base class of a user's learner."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from tune_titanic.exceptions import UserError
from tune_titanic.learners.base import BUILT_IN_LEARNERS
from tune_titanic.learners.distributions import compile_user_space


@dataclass(frozen=True)
class TrainingData:
    """The training rows of one split.

    Args:
        x: [rows, inputs]: scaled numbers, one-hot categories, target encodings and text scores, without missing values.
        y: Class indices from 0, or numbers in the target's own unit.
        sample_weight: The row weights, or None.
        class_count: None for a regression. A rare class may be absent from `y`.
        seed: The seed of this split's model.
        device: Where to train. It is "cuda" only for a learner with `supports_gpu`.
    """

    x: NDArray[np.float32]
    y: NDArray[Any]
    sample_weight: NDArray[np.float64] | None
    class_count: int | None
    seed: int
    device: Literal["cpu", "cuda"] = "cpu"


class Learner:
    """A kind of model to search. Subclass it and implement `predict`, and `fit` or `fit_incrementally`.

    The search supplies the encoding, the splits, sampling, pruning, calibration and the ensemble. A learner is pickled
    with its code, so it may be defined in a notebook or in `__main__`.

    Args:
        space: The parameters to search, as Optuna's distributions, Tune's, a space file's forms or fixed values.
        name: Shown in the trial table. Default: the class's name in lower case.
    """

    supports_gpu = False
    """If set, a trial on a GPU worker gets `data.device == "cuda"`. Its saved models must load on a CPU."""
    is_reproducible = False
    """If set, a model that was dropped to save space may be trained again from `data.seed`."""

    def __init__(self, space: Mapping[str, Any] | None = None, name: str | None = None) -> None:
        self.space = dict(space or {})
        self.name = name or type(self).__name__.lower()
        if self.name in BUILT_IN_LEARNERS or not re.fullmatch(r"\w[\w -]{0,59}", self.name):
            raise UserError(
                f"A learner's `name` must have up to 60 letters, digits, spaces, '_' or '-', and must not be a "
                f"built-in learner's, got {self.name!r}."
            )

    def fit(self, data: TrainingData, params: dict[str, Any]) -> Any:
        """Train a model and return it.

        Args:
            data: One split's training rows.
            params: A value for each parameter of the space.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `fit` or `fit_incrementally`.")

    def predict(self, model: Any, x: NDArray[np.float32]) -> NDArray[np.floating]:
        """Return probabilities [rows, class_count], or numbers [rows]. Threads may share a model.

        Args:
            model: From `fit`, `fit_incrementally` or `load`.
            x: Encoded rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `predict`.")

    def save(self, model: Any) -> bytes:
        """Serialise a model. The default is a pickle.

        Args:
            model: From `fit` or `fit_incrementally`.
        """
        return cloudpickle.dumps(model)

    def load(self, data: bytes) -> Any:
        """Return the model that `save` serialised.

        Args:
            data: From `save`.
        """
        return cloudpickle.loads(data)

    def fit_incrementally(self, data: TrainingData, params: dict[str, Any]) -> Iterator[Any]:
        """Optional: yield the model after each of `count_epochs(params)` epochs. The search keeps the best epoch.

        Args:
            data: One split's training rows.
            params: A value for each parameter of the space.
        """
        raise NotImplementedError

    def count_epochs(self, params: dict[str, Any]) -> int:
        """Return how many models `fit_incrementally` yields. The default is the parameter `epochs`.

        Args:
            params: A value for each parameter of the space.
        """
        return int(params["epochs"])

    def fit_splits(self, splits: Sequence[TrainingData], params: dict[str, Any]) -> Iterator[Sequence[Any]]:
        """Optional: train all splits as one batch, and yield their models after each epoch.

        Args:
            splits: Each split's training rows.
            params: A value for each parameter of the space.
        """
        return zip(*(self.fit_incrementally(data, dict(params)) for data in splits), strict=False)

    @property
    def is_incremental(self) -> bool:
        """Whether the class implements `fit_incrementally` or `fit_splits`."""
        return any(
            getattr(type(self), name) is not getattr(Learner, name) for name in ("fit_incrementally", "fit_splits")
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"


def resolve_params(learner: Learner, labelled: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the labels that a trial's record has in place of objects with those objects."""
    objects = compile_user_space(learner.space)[1]
    return {name: objects.get(name, {}).get(value, value) for name, value in labelled.items()}
