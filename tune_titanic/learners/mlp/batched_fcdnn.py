"""`FCDNN` with a leading net dimension on inputs and parameters, so that a trial's nets share each kernel launch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tune_titanic.learners.mlp.fcdnn import FCDNN
from tune_titanic.learners.mlp.spec import Architecture


class _BatchedLinear(nn.Module):
    """One linear layer per net. Its backward pass writes the parameter gradients in place."""

    def __init__(self, prefix: str, parameters: dict[str, Tensor], gradients: dict[str, Tensor]) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(parameters[f"{prefix}.weight"]), parameters[f"{prefix}.bias"][:, None]
        self._weight_gradient, self._bias_gradient = gradients[f"{prefix}.weight"], gradients[f"{prefix}.bias"]

    def forward(self, inputs: Tensor) -> Tensor:
        return _BatchedLinearFunction.apply(inputs, self.weight, self)

    def write_gradients(self, inputs: Tensor, output_gradient: Tensor) -> None:
        torch.bmm(output_gradient.mT, inputs, out=self._weight_gradient)
        torch.sum(output_gradient, dim=1, out=self._bias_gradient)


class _BatchedLinearFunction(torch.autograd.Function):
    """`weight` is an argument so that autograd calls `backward` even if `inputs` requires no gradient."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, layer: _BatchedLinear) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.layer = layer
        return torch.bmm(inputs, weight.mT).add_(layer.bias)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, None, None]:
        inputs, weight = context.saved_tensors
        context.layer.write_gradients(inputs, output_gradient)
        return torch.bmm(output_gradient, weight) if context.needs_input_grad[0] else None, None, None


class BatchedFCDNN(FCDNN):
    """Maps the result of `expand_inputs`, [nets, rows, inputs], to [nets, rows, outputs].

    Args:
        net: The architecture of every net.
        parameters: By name, [nets, *shape]. The module aliases these tensors, so in-place updates take effect.
        gradients: The destinations of `write_gradients`, with the names and shapes of `parameters`.
    """

    def __init__(self, net: Architecture, parameters: dict[str, Tensor], gradients: dict[str, Tensor]) -> None:
        super().__init__(net)
        self.to(parameters["layers.0.weight"].device)
        self._is_numeric = self.category_codes < 0
        self.layers = nn.ModuleList(
            _BatchedLinear(f"layers.{index}", parameters, gradients) for index in range(len(self.layers))
        )
        self._elementwise_gradients: dict[str, Tensor] = {}
        for name in [name for name in parameters if not name.startswith("layers.")]:
            start = net.plain_input_count if name in ("input_weight", "input_bias") else 0
            setattr(self, name, nn.Parameter(parameters[name][:, None, start:]))
            self._elementwise_gradients[name] = gradients[name][:, None, start:]

    def expand_inputs(self, x: Tensor) -> Tensor:
        """Map encoded columns to the first layer's inputs before the embedding, with categories one-hot encoded."""
        x = x.index_select(-1, self.source)
        return torch.where(self._is_numeric, x, x == self.category_codes) if max(self.net.category_codes) >= 0 else x

    def _transform_inputs(self, x: Tensor) -> Tensor:
        if (plain_count := self.net.plain_input_count) < x.shape[-1]:
            z = torch.addcmul(self.input_bias, x[..., plain_count:], self.input_weight)
            embedded = functional.hardtanh(z) if self.net.embedding == "ramps" else z.sin()
            x = torch.cat([x[..., :plain_count], embedded], dim=-1)
        return x if self.net.embedding == "none" else x * self.input_scale

    def write_gradients(self, loss: Tensor) -> None:
        """Overwrite the `gradients` tensors with the gradients of `loss`."""
        parameters = dict(self.named_parameters())
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        for name, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                self._elementwise_gradients[name].copy_(gradient)
