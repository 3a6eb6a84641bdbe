"""The torch `FCDNN`: the reference implementation of a net, against which both back ends are tested."""

from collections.abc import Callable
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from tune_titanic.learners.base import Parameters
from tune_titanic.learners.mlp.spec import PRELU_INITIAL_SLOPE, SMOOTH_L1_BETA, Architecture, Loss
from tune_titanic.tasks.links import NumericLink

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "ReLU": functional.relu,
    "softplus": functional.softplus,
    "LeakyReLU": functional.leaky_relu,
    "logsigmoid": functional.logsigmoid,
    "ReLU6": functional.relu6,
    "softsign": functional.softsign,
    "SELU": functional.selu,
    "SiLU": functional.silu,
}


class FCDNN(nn.Module):
    """A fully connected net from an encoded table [rows, columns] to class probabilities [rows, classes], or for a
    numeric target to a value and its expected error [rows, 2], both on the scale of `net.link`.

    Args:
        net: The input mapping, layer widths, activation and link function.

    >>> net = Architecture(source=(0, 1), category_codes=(-1, -1), plain_input_count=2,
    ...                    hidden=(8,), output_count=2, activation="tanh")
    >>> FCDNN(net)(torch.zeros(5, 2)).shape
    torch.Size([5, 2])
    """

    source: Tensor
    category_codes: Tensor

    def __init__(self, net: Architecture) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("source", torch.tensor(net.source), persistent=False)
        self.register_buffer("category_codes", torch.tensor(net.category_codes, dtype=torch.float32), persistent=False)
        self._has_identity_input_mapping = net.source == tuple(range(len(net.source))) and max(net.category_codes) < 0
        if net.embedding != "none":
            self.input_scale = nn.Parameter(torch.ones(len(net.source)))
            self.input_weight = nn.Parameter(torch.ones(len(net.source)))
            self.input_bias = nn.Parameter(torch.zeros(len(net.source)))
        self.layers = nn.ModuleList(
            nn.Linear(input_width, output_width) for input_width, output_width in pairwise(net.sizes)
        )
        if net.activation == "PReLU":
            self.slope = nn.Parameter(torch.tensor([PRELU_INITIAL_SLOPE]))

    @classmethod
    def from_parameters(cls, net: Architecture, parameters: Parameters, index: int) -> "FCDNN":
        """Build one of a trial's nets from stored parameters.

        Args:
            net: The architecture of the nets.
            parameters: Arrays by parameter name, each [nets, *shape].
            index: The index of the net to build.
        """
        module = cls(net)
        module.load_state_dict({name: torch.tensor(value[index]) for name, value in parameters.items()})
        return module

    def forward(self, x: Tensor, dropout_mask: Tensor | None = None, *, logits: bool = False) -> Tensor:
        """Compute the net's outputs.

        Args:
            x: An encoded table, [rows, columns].
            dropout_mask: [rows, hidden units], which multiplies the hidden layers' outputs.
            logits: Whether to skip the softmax.
        """
        x = self._transform_inputs(x)
        masks = None if dropout_mask is None else dropout_mask.split(list(self.net.hidden), dim=-1)
        *hidden_layers, output_layer = self.layers
        for index, layer in enumerate(hidden_layers):
            x = self._apply_activation(layer(x))
            if masks is not None:
                x = x * masks[index]
        x = self._apply_activation(output_layer(x)) if self.net.output_activation else output_layer(x)
        return x.softmax(-1) if self.net.ends_in_softmax and not logits else x

    def _transform_inputs(self, x: Tensor) -> Tensor:
        if self._has_identity_input_mapping:
            x = x[..., : len(self.net.source)]
        else:
            x = x.index_select(-1, self.source)
            x = torch.where(self.category_codes < 0, x, (x == self.category_codes).to(x.dtype))
        if self.net.embedding == "none":
            return x
        plain_count = self.net.plain_input_count
        z = x[..., plain_count:] * self.input_weight[plain_count:] + self.input_bias[plain_count:]
        embedded = functional.hardtanh(z) if self.net.embedding == "ramps" else z.sin()
        return torch.cat([x[..., :plain_count], embedded], dim=-1) * self.input_scale

    def _apply_activation(self, z: Tensor) -> Tensor:
        if self.net.activation == "PReLU":
            return torch.where(z > 0, z, self.slope * z)
        return _ACTIVATIONS[self.net.activation](z)

    def extra_repr(self) -> str:
        """Return the layer sizes and the activation, for torch's `repr`."""
        return str(self.net)


class MeanOfNets(nn.ModuleList):
    """Averages the outputs of a trial's nets and applies their link function."""

    def forward(self, x: Tensor) -> Tensor:
        link = cast(FCDNN, self[0]).net.link
        return link.compute_point_predictions(sum(net(x) for net in self) / len(self))


def compute_batch_loss(
    net: Architecture, loss: Loss | None, logits: Tensor, targets: Tensor, row_weights: Tensor
) -> Tensor:
    """Return each net's `loss`, averaged over the rows with `row_weights` and summed over the nets.

    `logits` is [..., rows, outputs], before any softmax. For classification, the squared error is summed over the rows
    instead, as in the classic recipe. `targets` with the shape of `logits` are soft targets for distillation.
    """
    has_soft_targets, row_count = targets.shape == logits.shape, logits.shape[-2]
    if isinstance(net.link, NumericLink):
        residuals = logits[..., 0] - (targets[..., 0] if has_soft_targets else targets)
        errors = targets[..., 1] if has_soft_targets else residuals.detach().abs()
        row_losses = _compute_regression_loss(loss, net.link.outlier, residuals.abs())
        row_losses = row_losses + (logits[..., 1] - errors.clamp(max=net.link.outlier)) ** 2 / 2
    else:
        classes = torch.arange(logits.shape[-1], device=targets.device)
        target_probabilities = targets if has_soft_targets else (targets[..., None] == classes).to(logits.dtype)
        if loss == "cross-entropy":
            row_losses = -(logits.log_softmax(-1) * target_probabilities).sum(-1)
        else:
            row_losses = (logits.softmax(-1) - target_probabilities).square().mean(-1) * row_count
    return (row_losses * row_weights).sum() / row_count


def _compute_regression_loss(loss: Loss | None, outlier: float, absolute_errors: Tensor) -> Tensor:
    """Return the loss of each row. The squared error grows logarithmically beyond `outlier`."""
    if loss == "absolute-error":
        return functional.smooth_l1_loss(
            absolute_errors, torch.zeros_like(absolute_errors), reduction="none", beta=SMOOTH_L1_BETA
        )
    return torch.where(
        absolute_errors <= outlier,
        absolute_errors**2 / 2,
        outlier**2 * (0.5 + (absolute_errors.clamp(min=outlier) / outlier).log()),
    )
