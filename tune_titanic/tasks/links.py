"""Links: the mappings between a model's outputs and a task's predictions."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

if TYPE_CHECKING:
    from tune_titanic.utils.onnx_graph import Graph

TargetScale = Literal["compressed", "plain", "robust"]
_MAX_EXPONENT = 60.0


class OutputCorrection(NamedTuple):
    """A factor and offsets for the outputs of a model's last layer, before any softmax."""

    factor: float
    offsets: NDArray[np.float32]


class _Link(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


class SoftmaxLink(_Link):
    """The identity link, for a model that ends in a softmax."""

    kind: Literal["softmax"] = "softmax"

    def encode_targets(self, y: NDArray[Any]) -> NDArray[np.float32]:
        return y.astype(np.float32)

    def to_predictions(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        return outputs

    def to_outputs(self, predictions: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return the model outputs that map to `predictions`."""
        return predictions.astype(np.float32)

    def compute_point_predictions(self, outputs: Any) -> Any:
        """Return the prediction columns that are decoded into labels, in torch."""
        return outputs

    def add_onnx_nodes(self, graph: "Graph", outputs: str) -> str:
        """Add nodes to `graph` that are equivalent to `compute_point_predictions`."""
        return outputs


class NumericLink(_Link):
    """The link for a model whose two outputs are the target and its expected absolute error, on the model's scale.

    Predictions are in the task's standard units. An output z maps to `output_scale * z + offset` or, with a `rate`, to
    `output_scale * sinh(rate * z + shift) + offset`, which is exponential for large values.
    """

    kind: Literal["numeric"] = "numeric"
    center: float
    unit: float = Field(gt=0)
    """A standard value v is the target `center + unit * v`."""
    low: float
    high: float
    """Predictions are clamped to these."""
    outlier: float = Field(gt=0)
    """The error, on the model's scale, beyond which the gradient of the loss decreases."""
    rate: float | None = None
    shift: float = 0.0
    output_scale: float = 1.0
    offset: float = 0.0

    def encode_targets(self, y: NDArray[Any]) -> NDArray[np.float32]:
        z = ((y - self.center) / self.unit - self.offset) / self.output_scale
        if self.rate:
            z = (np.arcsinh(z) - self.shift) / self.rate
        return z.clip(-1e15, 1e15).astype(np.float32)

    def to_standard_units(self, z: Any) -> Any:
        """Convert the float64 outputs `z` to standard units, in NumPy or torch."""
        if self.rate:
            exponential = math.e ** (self.rate * z + self.shift).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
            z = (exponential - 1 / exponential) / 2
        return (self.output_scale * z + self.offset).clip(self.low, self.high)

    def to_predictions(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the value, its expected error, and its square, whose mean gives the variance between members."""
        z, error = outputs.T.astype(float)
        value, error = self.to_standard_units(z), error.clip(0)
        spread = (self.to_standard_units(z + error) - self.to_standard_units(z - error)) / 2
        return np.array([value, spread, value**2], np.float32).T

    def to_outputs(self, predictions: NDArray[np.floating]) -> NDArray[np.float32]:
        value, spread = predictions.T[:2]
        z, high, low = (
            self.encode_targets(self.center + self.unit * standard_value)
            for standard_value in (value, value + spread, value - spread)
        )
        return np.stack([z, (high - low) / 2], axis=1)

    def compute_point_predictions(self, outputs: Any) -> Any:
        return self.to_standard_units(outputs[..., :1].double())

    def add_onnx_nodes(self, graph: "Graph", outputs: str) -> str:
        add_node, double = graph.add_node, np.float64
        z = graph.add_cast(add_node("Gather", outputs, np.zeros(1, np.int64), axis=1), double)
        if self.rate:
            exponent = add_node("Add", add_node("Mul", z, double(self.rate)), double(self.shift))
            exponential = add_node("Exp", add_node("Clip", exponent, double(-_MAX_EXPONENT), double(_MAX_EXPONENT)))
            z = add_node("Div", add_node("Sub", exponential, add_node("Div", double(1), exponential)), double(2))
        z = add_node("Add", add_node("Mul", z, double(self.output_scale)), double(self.offset))
        return graph.add_cast(add_node("Clip", z, double(self.low), double(self.high)), np.float32)


Link = Annotated[SoftmaxLink | NumericLink, Field(discriminator="kind")]
