"""The optimizers' update rules, as in `torch.optim`. Adam's weight decay is decoupled (AdamW)."""

from typing import get_args

import numpy as np

from tune_titanic.learners.mlp.backend import ADAGRAD_EPSILON, BETA1, EPSILON, RMSPROP_ALPHA
from tune_titanic.learners.mlp.kernel.layout import Record, Records
from tune_titanic.learners.mlp.kernel.simd import LANES, Pointer, load_lanes, splat, sqrt, store_lanes
from tune_titanic.learners.mlp.spec import Optimizer
from tune_titanic.utils.jit import jit_helper

SGD, ADAM, ADAGRAD, RMSPROP = range(len(get_args(Optimizer)))

# One net's loss and optimizer. The last two fields are the betas raised to the number of steps taken.
OPTIMIZER = np.dtype(
    [("kind", "i8"), ("loss", "i8")]
    + [(name, "f8") for name in ("outlier", "momentum", "beta2", "beta1_power", "beta2_power")]
)
# A contiguous range of parameters with one learning rate factor and weight decay.
GROUP = np.dtype([("start", "i8"), ("stop", "i8"), ("rate", "f8"), ("weight_decay", "f8")])


@jit_helper
def update_parameters(
    optimizer: Record,
    groups: Records,
    learning_rate: float,
    parameters: Pointer,
    gradients: Pointer,
    first_moments: Pointer,
    second_moments: Pointer,
) -> None:
    kind, momentum = optimizer.kind, splat(optimizer.momentum)
    beta2, one_minus_beta2 = splat(optimizer.beta2), splat(1 - optimizer.beta2)
    correction = bias_correction = 1.0
    if kind == ADAM:
        optimizer.beta1_power *= BETA1
        optimizer.beta2_power *= optimizer.beta2
        correction = np.sqrt(1 - optimizer.beta2_power)
        bias_correction = correction / (1 - optimizer.beta1_power)
    adam_epsilon = splat(EPSILON * correction)

    for index in range(len(groups)):
        group = groups[index]
        step_size, weight_decay = splat(learning_rate * group.rate * bias_correction), splat(group.weight_decay)
        decay_factor = splat(1 - learning_rate * group.rate * group.weight_decay)
        offsets = range(group.start, group.stop, LANES)
        if kind == ADAM:
            for j in offsets:
                gradient = load_lanes(gradients + j)
                first_moment = BETA1 * load_lanes(first_moments + j) + (1 - BETA1) * gradient
                second_moment = beta2 * load_lanes(second_moments + j) + one_minus_beta2 * gradient * gradient
                store_lanes(first_moments + j, first_moment)
                store_lanes(second_moments + j, second_moment)
                store_lanes(
                    parameters + j,
                    decay_factor * load_lanes(parameters + j)
                    - step_size * first_moment / (sqrt(second_moment) + adam_epsilon),
                )
        elif kind == ADAGRAD:
            for j in offsets:
                gradient = load_lanes(gradients + j) + weight_decay * load_lanes(parameters + j)
                second_moment = load_lanes(second_moments + j) + gradient * gradient
                store_lanes(second_moments + j, second_moment)
                store_lanes(
                    parameters + j,
                    load_lanes(parameters + j) - step_size * gradient / (sqrt(second_moment) + ADAGRAD_EPSILON),
                )
        else:
            for j in offsets:
                gradient = load_lanes(gradients + j) + weight_decay * load_lanes(parameters + j)
                if kind == RMSPROP:
                    second_moment = (
                        RMSPROP_ALPHA * load_lanes(second_moments + j) + (1 - RMSPROP_ALPHA) * gradient * gradient
                    )
                    store_lanes(second_moments + j, second_moment)
                    gradient /= sqrt(second_moment) + EPSILON
                velocity = momentum * load_lanes(first_moments + j) + gradient
                store_lanes(first_moments + j, velocity)
                store_lanes(parameters + j, load_lanes(parameters + j) - step_size * velocity)
