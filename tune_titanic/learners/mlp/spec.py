"""The MLP's hyperparameters, architecture and parameter initialization."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from tune_titanic.datasets.dataset import InputOptions
from tune_titanic.learners.base import Parameters
from tune_titanic.tasks.links import Link, SoftmaxLink, TargetScale

Activation = Literal[
    "sigmoid", "tanh", "ReLU", "softplus", "LeakyReLU", "logsigmoid", "PReLU", "ReLU6", "softsign", "SELU", "SiLU"
]
Optimizer = Literal["SGD", "Adam", "Adagrad", "RMSprop"]
Loss = Literal["cross-entropy", "squared-error", "absolute-error"]
Embedding = Literal["none", "scale", "ramps", "waves"]

MAX_WIDTH = 4096
MAX_LAYERS = 16
HiddenSizes = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_WIDTH)], ...], Field(min_length=1, max_length=MAX_LAYERS)
]
PRELU_INITIAL_SLOPE = 0.25
_MAX_FAN_IN_CATEGORIES = 48
SMOOTH_L1_BETA = 0.02
"""The absolute-error loss is quadratic for errors below this value."""
SCALE_LEARNING_RATE_FACTOR = 2.0
"""With `init = "scaled"`, the learning rate of the input scales as a multiple of `learning_rate`."""
BIAS_LEARNING_RATE_FACTOR = 0.2
"""With `init = "scaled"`, the learning rate factor of biases and of the embedding's frequencies and offsets."""


class Hyperparameters(InputOptions):
    """One point of a search space. `docs/search-spaces.md` describes each field."""

    hidden: HiddenSizes = (32,)
    activation: Activation = "ReLU"
    output_activation: bool = False
    init: Literal["linear", "normal", "scaled"] = "linear"
    dropout: float = Field(0.0, ge=0, le=0.9)

    numbers: Literal["scaled", "ranked", "both"] = "scaled"
    value_rates: bool = False
    many_levels: bool = False
    embedding: Embedding = "none"
    embedding_size: int = Field(8, ge=1, le=128)
    frequency: float = Field(1.0, gt=0)

    loss: Loss | None = None
    """None selects the task's default loss."""
    target_scale: TargetScale = "compressed"
    optimizer: Optimizer = "Adam"
    momentum: float = Field(0.0, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    input_decay: float = Field(0.0, ge=0)
    learning_rate: float = Field(0.001, ge=0)
    schedule: Literal["fixed", "decayed", "cosine"] = "fixed"
    decay: float = Field(0.99, gt=0, le=1)
    epochs: float = Field(100, gt=0)
    batch_size: int = Field(32, ge=1)
    replacement: bool = False

    keep: Literal["last", "best"] = "last"
    calibrate: bool = False


class Architecture(BaseModel):
    """Everything that inference needs besides the parameters.

    Input `j` reads column `source[j]` of the encoded table. If `category_codes[j] >= 0`, that column holds category
    codes, and the input is 1 for that code and 0 otherwise. Inputs from index `plain_input_count` on are embedded.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    source: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1)
    category_codes: tuple[int, ...]
    plain_input_count: int
    hidden: HiddenSizes
    output_count: int = Field(ge=2)
    link: Link = SoftmaxLink()
    activation: Activation
    output_activation: bool = False
    embedding: Embedding = "none"

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        """Reject an inconsistent input mapping, because the kernel checks no bounds."""
        input_count = len(self.source)
        if len(self.category_codes) != input_count:
            raise ValueError(f"category_codes must have {input_count} entries, got {len(self.category_codes)}")
        if not 0 <= self.plain_input_count <= input_count:
            raise ValueError(f"plain_input_count must be from 0 to {input_count}, got {self.plain_input_count}")
        if self.embedding in ("none", "scale") and self.plain_input_count < input_count:
            raise ValueError(f"a net with embedding={self.embedding!r} cannot have embedded inputs")
        return self

    @property
    def ends_in_softmax(self) -> bool:
        return isinstance(self.link, SoftmaxLink)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (len(self.source), *self.hidden, self.output_count)

    @property
    def fan_ins(self) -> tuple[int, ...]:
        """The fan-in of each layer for `init = "scaled"`. At most `_MAX_FAN_IN_CATEGORIES` count per column."""
        return (sum(code < _MAX_FAN_IN_CATEGORIES for code in self.category_codes), *self.hidden)

    @property
    def multiplication_count(self) -> int:
        """The multiplications per row. A category lookup costs about as much as three dense inputs."""
        input_count = sum(code < 3 for code in self.category_codes)
        return self.weight_count - (len(self.source) - input_count) * self.hidden[0]

    @property
    def weight_count(self) -> int:
        return sum(input_width * output_width for input_width, output_width in pairwise(self.sizes))

    def __str__(self) -> str:
        return f"FCDNN({'-'.join(map(str, self.sizes))},{self.activation})"

    def get_parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter of one net, by name."""
        shapes: dict[str, tuple[int, ...]] = {}
        if self.embedding != "none":
            shapes |= {f"input_{part}": (len(self.source),) for part in ("scale", "weight", "bias")}
        for index, (input_width, output_width) in enumerate(pairwise(self.sizes)):
            shapes |= {f"layers.{index}.weight": (output_width, input_width), f"layers.{index}.bias": (output_width,)}
        if self.activation == "PReLU":
            shapes["slope"] = (1,)
        return shapes


@dataclass(frozen=True)
class ParameterGroup:
    """One parameter's multiple of the learning rate, and its weight decay as `torch.optim` defines it."""

    learning_rate_factor: float
    weight_decay: float


def build_parameter_groups(net: Architecture, hyperparameters: Hyperparameters) -> dict[str, ParameterGroup]:
    """Return the optimizer settings of each parameter of `net`, by name.

    With `init = "scaled"`, a layer's learning rate is divided by sqrt(fan-in), so that one rate suits every width.
    """
    is_scaled = hyperparameters.init == "scaled"
    groups = {}
    for name, shape in net.get_parameter_shapes().items():
        if len(shape) == 2:
            rate_factor = net.fan_ins[int(name.split(".")[1])] ** -0.5 if is_scaled else 1.0
            groups[name] = ParameterGroup(rate_factor, hyperparameters.weight_decay / rate_factor)
        elif name == "input_scale":
            rate_factor = SCALE_LEARNING_RATE_FACTOR if is_scaled else 1.0
            groups[name] = ParameterGroup(
                rate_factor, hyperparameters.input_decay * hyperparameters.weight_decay / rate_factor
            )
        else:
            groups[name] = ParameterGroup(BIAS_LEARNING_RATE_FACTOR if is_scaled else 1.0, 0.0)
    return groups


def initialize_parameters(
    net: Architecture, hyperparameters: Hyperparameters, net_count: int, rng: np.random.Generator
) -> Parameters:
    """Draw independent initial parameters for `net_count` nets from `rng`."""
    parameters: dict[str, NDArray[np.floating]] = {}
    if net.embedding != "none":
        parameters |= _initialize_embedding(net, hyperparameters, net_count, rng)
    for index, (input_width, output_width) in enumerate(pairwise(net.sizes)):
        shape = (net_count, output_width, input_width)
        if hyperparameters.init == "linear":
            bound = input_width**-0.5
            weight, bias = rng.uniform(-bound, bound, shape), rng.uniform(-bound, bound, shape[:2])
        elif hyperparameters.init == "normal":
            weight, bias = rng.normal(0, 0.01, shape), np.zeros(shape[:2])
        elif index == len(net.hidden):
            weight, bias = rng.normal(0, 0.1 * input_width**-0.5, shape), np.zeros(shape[:2])
        else:
            weight, bias = rng.normal(0, net.fan_ins[index] ** -0.5, shape), rng.uniform(-0.5, 0.5, shape[:2])
        parameters |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
    if net.activation == "PReLU":
        parameters["slope"] = np.full((net_count, 1), PRELU_INITIAL_SLOPE)
    return {name: value.astype(np.float32) for name, value in parameters.items()}


def _initialize_embedding(
    net: Architecture, hyperparameters: Hyperparameters, net_count: int, rng: np.random.Generator
) -> dict[str, NDArray[np.floating]]:
    """Return the initial `input_scale`, `input_weight` and `input_bias`.

    Ramps tile the range of the ranks, [-1, 1], with a random shift per net. Waves have a random frequency and phase.
    """
    shape = (net_count, len(net.source))
    scale, weight, bias = np.ones(shape), np.ones(shape), np.zeros(shape)
    embedded, size = np.s_[:, net.plain_input_count :], hyperparameters.embedding_size
    embedded_count = shape[1] - net.plain_input_count
    if net.embedding == "ramps":
        shift = rng.uniform(-1, 1, (net_count, embedded_count // size)).repeat(size, axis=1)
        weight[embedded] = size
        bias[embedded] = size - 1 - 2 * (np.arange(embedded_count) % size) + shift
    else:
        weight[embedded] = rng.normal(0, hyperparameters.frequency, (net_count, embedded_count))
        bias[embedded] = rng.uniform(-np.pi, np.pi, (net_count, embedded_count))
    scale[embedded] = 0.4 * size**-0.25
    return {"input_scale": scale, "input_weight": weight, "input_bias": bias}
