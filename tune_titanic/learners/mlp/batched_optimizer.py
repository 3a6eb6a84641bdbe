"""The `torch.optim` update rules on one tensor [nets, parameters], with per-step scalars that stay on the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune_titanic.learners.mlp.backend import ADAGRAD_EPSILON, BETA1, EPSILON, RMSPROP_ALPHA, TrainingSetup
from tune_titanic.learners.mlp.spec import build_parameter_groups

SCALAR_COUNT = 3
"""The width of the result of `BatchedOptimizer.schedule_steps`."""


class BatchedOptimizer:
    """Updates `parameters` in place."""

    def __init__(self, setup: TrainingSetup, parameters: Tensor) -> None:
        self._hyperparameters, self._parameters = setup.hyperparameters, parameters
        groups = build_parameter_groups(setup.net, setup.hyperparameters).values()
        sizes = [int(np.prod(shape)) for shape in setup.net.get_parameter_shapes().values()]
        self._rate_factors = parameters.new_tensor(np.repeat([group.learning_rate_factor for group in groups], sizes))
        self._weight_decay = parameters.new_tensor(np.repeat([group.weight_decay for group in groups], sizes))
        self._decay_factors = self._rate_factors * self._weight_decay
        self._first_moments, self._second_moments = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self._step_count = 0

    def reset_moments(self) -> None:
        self._first_moments.zero_()
        self._second_moments.zero_()

    def schedule_steps(self, learning_rates: NDArray[np.float64]) -> NDArray[np.float64]:
        """Advance the step count, and return each step's learning rate, step size and epsilon, [steps, SCALAR_COUNT].

        Adam's bias corrections are folded into the step size and epsilon. The other optimizers read only the rate.
        """
        step_numbers = self._step_count + 1 + np.arange(len(learning_rates))
        self._step_count += len(learning_rates)
        correction = np.sqrt(1 - self._hyperparameters.beta2**step_numbers)
        step_sizes = learning_rates * correction / (1 - BETA1**step_numbers)
        return np.stack([learning_rates, step_sizes, EPSILON * correction], axis=1)

    def apply_gradient(self, gradient: Tensor, scalars: Tensor) -> None:
        """Take one step. `scalars` is one row of the result of `schedule_steps`."""
        learning_rate, step_size, epsilon = scalars
        if self._hyperparameters.optimizer == "Adam":
            beta2 = self._hyperparameters.beta2
            self._parameters.mul_(1 - learning_rate * self._decay_factors)
            self._first_moments.lerp_(gradient, 1 - BETA1)
            self._second_moments.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
            direction = self._first_moments / self._second_moments.sqrt().add_(epsilon)
        else:
            step_size, direction = learning_rate, self._compute_direction(gradient)
        self._parameters.addcmul_(step_size * self._rate_factors, direction, value=-1)

    def _compute_direction(self, gradient: Tensor) -> Tensor:
        """Return the update direction of SGD, Adagrad or RMSprop, whose weight decay is added to the gradient."""
        direction = gradient.addcmul(self._weight_decay, self._parameters)
        if self._hyperparameters.optimizer == "Adagrad":
            direction /= self._second_moments.addcmul_(direction, direction).sqrt().add_(ADAGRAD_EPSILON)
        else:
            if self._hyperparameters.optimizer == "RMSprop":
                self._second_moments.mul_(RMSPROP_ALPHA).addcmul_(direction, direction, value=1 - RMSPROP_ALPHA)
                direction /= self._second_moments.sqrt().add_(EPSILON)
            direction = torch.add(
                direction, self._first_moments, alpha=self._hyperparameters.momentum, out=self._first_moments
            )
        return direction
