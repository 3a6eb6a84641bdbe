"""The benchmarks' baselines, in conventional eager PyTorch."""

import time
from itertools import pairwise
from typing import Any

import optuna
import torch
from torch import Tensor
from torch.nn import functional

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.datasets.preparation import prepare_dataset
from tune_titanic.datasets.selection import select_columns
from tune_titanic.io.reader import read_table
from tune_titanic.io.table import Source
from tune_titanic.learners.mlp.fcdnn import FCDNN
from tune_titanic.learners.mlp.input_mapping import adapt_params_to_data, build_architecture
from tune_titanic.learners.mlp.spec import Hyperparameters
from tune_titanic.schema.options import ColumnOptions
from tune_titanic.tuning.spaces.files import parse_space, read_space


def sample_nets(
    table: Source, target: str | None, space_name: str, count: int, seed: int
) -> tuple[Dataset, list[Hyperparameters]]:
    space, parsed_table = parse_space(read_space(space_name), space_name), read_table(table)
    selection = select_columns(parsed_table, None, ColumnOptions(target), space.titanic_features)
    dataset = prepare_dataset(selection, space.validation).dataset
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    return dataset, [
        adapt_params_to_data(dataset, Hyperparameters(**space.sample_configuration(study.ask()).hyperparameters))
        for _ in range(count)
    ]


def create_fused_optimizer(
    parameters: Any, hyperparameters: Hyperparameters, device: str = "cpu"
) -> torch.optim.Optimizer:
    """Create a fused optimizer, except for RMSprop and for Adagrad on a GPU, which have no fused form.

    The learning rate is capped, because NaNs would slow down a diverged net.
    """
    options = {"lr": min(hyperparameters.learning_rate, 1e-3), "weight_decay": hyperparameters.weight_decay}
    if hyperparameters.optimizer == "Adam":
        return torch.optim.AdamW(parameters, betas=(0.9, hyperparameters.beta2), fused=True, **options)  # type: ignore[arg-type]
    if hyperparameters.optimizer == "Adagrad":
        return torch.optim.Adagrad(parameters, fused=device == "cpu", **options)  # type: ignore[arg-type]
    if hyperparameters.optimizer == "SGD":
        return torch.optim.SGD(parameters, momentum=hyperparameters.momentum, fused=True, **options)  # type: ignore[arg-type]
    return torch.optim.RMSprop(parameters, momentum=hyperparameters.momentum, foreach=True, **options)  # type: ignore[arg-type]


class TorchBaseline:
    """The net of `hyperparameters` as a plain stack of torch layers, on inputs that are expanded in advance."""

    def __init__(
        self, dataset: Dataset, hyperparameters: Hyperparameters, net_count: int = 1, device: str = "cpu"
    ) -> None:
        """Build `net_count` nets. If there are several, each layer runs as one `baddbmm`."""
        net, rows = build_architecture(dataset, hyperparameters), dataset.plan.get_splits(0)[0].training
        source, category_codes = torch.tensor(net.source), torch.tensor(net.category_codes)
        x = torch.tensor(dataset.x[0, rows], device=device)
        if net.embedding == "none" or x.numel() < 1e7:
            x = x[:, source.to(device)]
            x, self._source = (
                torch.where(category_codes.to(device) < 0, x, (x == category_codes.to(device)).float()),
                None,
            )
        else:  # too large to expand
            self._source = source.to(device)
        self.x, self.y = x, torch.tensor(dataset.labels.y[rows], device=device).long()
        self.net, self.hyperparameters, self.net_count = net, hyperparameters, net_count

        weight_batch_shape = (net_count,) if net_count > 1 else ()
        bias_batch_shape = (net_count, 1) if net_count > 1 else ()

        def create_parameter(*shape: int, scale: float = 1.0) -> Tensor:
            return ((torch.rand(shape, device=device) * 2 - 1) * scale).requires_grad_()

        self.layers = [
            (
                create_parameter(*weight_batch_shape, input_width, output_width, scale=input_width**-0.5),
                create_parameter(*bias_batch_shape, output_width, scale=input_width**-0.5),
            )
            for input_width, output_width in pairwise(net.sizes)
        ]
        embedded_count = net.sizes[0] - net.plain_input_count
        self.scale = [create_parameter(*bias_batch_shape, net.sizes[0])] * (net.embedding != "none")
        self.embedding = [create_parameter(*bias_batch_shape, embedded_count) for _ in range(2 * bool(embedded_count))]
        module = torch.nn.PReLU(device=device) if net.activation == "PReLU" else None
        self.activate = module or FCDNN(net)._apply_activation
        parameters = [*(tensor for layer in self.layers for tensor in layer), *self.scale, *self.embedding]
        self.optimizer = create_fused_optimizer(
            parameters + list(module.parameters() if module else []), hyperparameters, device
        )

    def compute_logits(self, x: Tensor, training: bool = True) -> Tensor:
        if self._source is not None:
            x = x[..., self._source]
        if self.embedding:
            z = torch.addcmul(self.embedding[1], x[..., self.net.plain_input_count :], self.embedding[0])
            x = torch.cat(
                [x[..., : self.net.plain_input_count], z.sin() if self.net.embedding == "waves" else z.clamp(-1, 1)], -1
            )
        if self.scale:
            x = x * self.scale[0]
        affine = torch.baddbmm if self.net_count > 1 else torch.addmm
        for weight, bias in self.layers[:-1]:
            x = self.activate(affine(bias, x, weight))
            if self.hyperparameters.dropout and training:
                x = functional.dropout(x, self.hyperparameters.dropout)
        x = affine(self.layers[-1][1], x, self.layers[-1][0])
        return self.activate(x) if self.net.output_activation else x

    def train_batch(self, rows: Tensor) -> None:
        self.optimizer.zero_grad()
        logits, y = self.compute_logits(self.x[rows]).flatten(0, -2), self.y[rows].flatten()
        if self.hyperparameters.loss == "squared-error":
            loss = functional.mse_loss(logits.softmax(-1), functional.one_hot(y, logits.shape[-1]).float())
        else:
            loss = functional.cross_entropy(logits, y)
        loss.backward()
        self.optimizer.step()

    def measure_throughput(self, seconds: float) -> float:
        """Train for `seconds` and return the epochs per second, summed over the nets and excluding shuffling."""
        batch_size = self.hyperparameters.batch_size
        batches = torch.randint(
            len(self.x), (64, *([self.net_count] if self.net_count > 1 else []), batch_size), device=self.x.device
        ).unbind()
        self.train_batch(batches[0])
        self.y[:1].cpu()  # synchronizes with the GPU
        steps, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            self.train_batch(batches[steps % len(batches)])
            steps += 1
        self.y[:1].cpu()
        return self.net_count * steps * batch_size / len(self.x) / (time.perf_counter() - start)
