"""Training one torch module for each split, as one batched computation where `torch.vmap` supports the module."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tune_titanic.learners.interface import TrainingData

_BETA1, _BETA2, _EPSILON = 0.9, 0.99, 1e-8
_WARMUP_FRACTION = 0.05
_MIN_BATCHED_MODULES = 3
"""With fewer, `torch.vmap` costs more than it saves."""
_ELEMENTWISE_LAYERS = (
    nn.Identity,
    nn.Dropout,
    nn.ReLU,
    nn.LeakyReLU,
    nn.GELU,
    nn.SiLU,
    nn.ELU,
    nn.SELU,
    nn.Tanh,
    nn.Sigmoid,
)


def _has_hooks(module: nn.Module) -> bool:
    return any(value for name, value in vars(module).items() if name.endswith("_hooks"))


def _is_plain_layer(layer: nn.Module) -> bool:
    """Return whether `layer` is linear, or has no state and acts on the last dimension alone."""
    is_supported = type(layer) in (nn.Linear, *_ELEMENTWISE_LAYERS) or (type(layer) is nn.GLU and layer.dim == -1)
    return is_supported and not _has_hooks(layer)


class _ModuleBatch:
    """Modules of one shape, whose trainable parameters are views of the rows of `flat`."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        named = [{name: p for name, p in module.named_parameters() if p.requires_grad} for module in modules]
        self.flat = torch.stack(
            [nn.utils.parameters_to_vector(module_tensors.values()).detach() for module_tensors in named]
        )
        parts = self.flat.split([parameter.numel() for parameter in named[0].values()], dim=1)
        self._stacked = {
            name: part.view(len(modules), *parameter.shape).requires_grad_()
            for (name, parameter), part in zip(named[0].items(), parts, strict=True)
        }
        self._batched_leaves = list(self._stacked.values())
        self._module_leaves = [parameter for module_tensors in named for parameter in module_tensors.values()]
        tensors = [dict(module.named_parameters()) | dict(module.named_buffers()) for module in modules]
        for name in tensors[0]:
            stacked = self._stacked.setdefault(
                name, torch.stack([module_tensors[name].detach() for module_tensors in tensors])
            )
            for module_tensors, view in zip(tensors, stacked.detach(), strict=True):
                module_tensors[name].data = view
        self._is_batched = len(modules) >= _MIN_BATCHED_MODULES
        first, layers = modules[0], list(modules[0]) if type(modules[0]) is nn.Sequential else []
        self._has_tied_weights = len(tensors[0]) < len(
            [*first.named_parameters(remove_duplicate=False), *first.named_buffers(remove_duplicate=False)]
        )
        self._call_vmapped = torch.vmap(self._call_first_module, randomness="different")
        is_plain = all(map(_is_plain_layer, layers)) and not (self._has_tied_weights or _has_hooks(first))
        self._plain_layers = dict(first.named_children()) if is_plain and len(set(layers)) == len(layers) else {}

    def _call_first_module(self, x: Tensor, *tensors: Tensor) -> Tensor:
        state = dict(zip(self._stacked, tensors, strict=True))
        return torch.func.functional_call(self._modules[0], state, (x,), tie_weights=self._has_tied_weights)

    def _call_batched(self, x: Tensor) -> Tensor:
        """Run all modules on `x`. A plain `nn.Sequential` needs no `torch.vmap`, which takes half as long again."""
        if not self._plain_layers:
            return self._call_vmapped(x, *self._stacked.values())
        for name, layer in self._plain_layers.items():
            if type(layer) is not nn.Linear:
                x = layer.forward(x)
            elif (bias := self._stacked.get(f"{name}.bias")) is None:
                x = torch.bmm(x, self._stacked[f"{name}.weight"].mT)
            else:
                x = torch.baddbmm(bias.unsqueeze(1), x, self._stacked[f"{name}.weight"].mT)
        return x

    def compute_gradient(self, x: Tensor, compute_loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the gradient of `flat` for inputs [modules, rows, inputs]."""
        if self._is_batched:
            try:
                loss = compute_loss(self._call_batched(x))
            except RuntimeError:  # vmap lacks some operations, and control flow that depends on values.
                self._is_batched = False
            else:
                gradients = torch.autograd.grad(loss, self._batched_leaves, materialize_grads=True)
                return torch.cat([gradient.reshape(len(x), -1) for gradient in gradients], dim=1)
        loss = compute_loss(torch.stack([module(inputs) for module, inputs in zip(self._modules, x, strict=True)]))
        gradients = torch.autograd.grad(loss, self._module_leaves, materialize_grads=True)
        return torch.cat([gradient.reshape(-1) for gradient in gradients]).view_as(self.flat)


def train_modules(
    modules: Sequence[nn.Module],
    splits: Sequence[TrainingData],
    *,
    learning_rate: float,
    weight_decay: float,
    batch_size: int,
    epochs: int,
) -> Iterator[None]:
    """Train `modules` in place with AdamW, and yield after each epoch with the modules in evaluation mode."""
    device, rng = splits[0].device, np.random.default_rng(splits[0].seed)
    batch = _ModuleBatch([module.to(device) for module in modules])
    row_counts = [len(data.y) for data in splits]
    x = torch.from_numpy(np.concatenate([data.x for data in splits])).to(device)
    y = torch.from_numpy(np.concatenate([data.y for data in splits])).to(device)
    y = y.long() if splits[0].class_count else y
    weights = [data.sample_weight for data in splits if data.sample_weight is not None]
    row_weights = torch.from_numpy(np.concatenate(weights)).float().to(device) if weights else None
    batch_size = min(int(batch_size), max(row_counts))
    steps_per_epoch = math.ceil(max(row_counts) / batch_size)
    step, step_count = 0, steps_per_epoch * int(epochs)
    mean, square = torch.zeros_like(batch.flat), torch.zeros_like(batch.flat)

    def compute_loss(outputs: Tensor) -> Tensor:
        targets, outputs = y.index_select(0, rows), outputs.reshape(len(rows), -1)
        reduction = "sum" if row_weights is None else "none"
        if splits[0].class_count:
            losses = functional.cross_entropy(outputs, targets, reduction=reduction)
        else:
            losses = functional.mse_loss(outputs.view(len(rows)), targets, reduction=reduction)
        return losses if row_weights is None else losses @ row_weights.index_select(0, rows)

    for _ in range(int(epochs)):
        # Each split takes the same number of full batches: a shorter permutation starts again.
        permutations = [
            start + np.resize(rng.permutation(count), (steps_per_epoch, batch_size))
            for start, count in zip(np.cumsum([0, *row_counts]), row_counts, strict=False)
        ]
        for module in modules:
            module.train()
        for rows in torch.from_numpy(np.hstack(permutations)).to(device):
            gradient = batch.compute_gradient(x.index_select(0, rows).view(len(modules), batch_size, -1), compute_loss)
            step += 1
            warmup = min(1.0, step / (_WARMUP_FRACTION * step_count))
            rate = learning_rate * warmup * (1 + math.cos(math.pi * (step - 1) / step_count)) / 2
            mean.lerp_(gradient, 1 - _BETA1)
            square.lerp_(gradient.square_(), 1 - _BETA2)
            corrected_rate = rate * math.sqrt(1 - _BETA2**step) / (1 - _BETA1**step)
            batch.flat.data.mul_(1 - rate * weight_decay).addcdiv_(
                mean, square.sqrt().add_(_EPSILON), value=-corrected_rate
            )
        for module in modules:
            module.eval()
        yield
