"""Elementary functions and activations on vectors, to float32 precision."""

from typing import get_args

from tune_titanic.learners.mlp.kernel.simd import (
    Vector,
    absolute,
    compute_power_of_two,
    maximum,
    minimum,
    round_to_integer,
    select_if_less,
    splat,
)
from tune_titanic.learners.mlp.spec import Activation
from tune_titanic.utils.jit import jit_inline

SIGMOID, TANH, RELU, SOFTPLUS, LEAKY_RELU, LOGSIGMOID, PRELU, RELU6, SOFTSIGN, SELU, SILU = range(
    len(get_args(Activation))
)
LEAKY_SLOPE = 0.01
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@jit_inline
def compute_exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """Return a power of two p and a small q with exp(x) = p * (1 + q), for `x` <= 0.

    The separate parts also give exp(x) - 1 without cancellation.
    """
    x = maximum(x, -87.0)
    exponent = round_to_integer(x * 1.4426950408889634)
    r = x - exponent * 0.693359375 + exponent * 2.12194440e-4  # ln 2, in two parts
    r2 = r * r
    series = (0.5 + r * (1 / 6)) + r2 * ((1 / 24 + r * (1 / 120)) + r2 * (1 / 720 + r * (1 / 5040)))
    return compute_power_of_two(exponent), r + r2 * series


@jit_inline
def compute_log1p(x: Vector) -> Vector:
    """Return log(1 + x) for 0 <= `x` <= 1, from the series of 2 atanh(x / (2 + x))."""
    s = x / (2.0 + x)
    t = s * s
    t2 = t * t
    return s * ((2.0 + t * (2 / 3)) + t2 * ((2 / 5 + t * (2 / 7)) + t2 * ((2 / 9 + t * (2 / 11)) + t2 * (2 / 13))))


@jit_inline
def compute_sin_cos(x: Vector) -> tuple[Vector, Vector]:
    half_turns = round_to_integer(x * 0.3183098861837907)
    r = x - half_turns * 3.140625 - half_turns * 9.67653589793e-4  # pi, in two parts
    sign = 1.0 - 2.0 * absolute(half_turns - 2.0 * round_to_integer(half_turns * 0.5))
    t = r * r
    sine = r * (1.0 + t * (-1 / 6 + t * (1 / 120 + t * (-1 / 5040 + t * (1 / 362880 - t * (1 / 39916800))))))
    cosine = 1.0 + t * (
        -0.5 + t * (1 / 24 + t * (-1 / 720 + t * (1 / 40320 + t * (-1 / 3628800 + t * (1 / 479001600)))))
    )
    return sign * sine, sign * cosine


@jit_inline
def apply_activation(activation: int, z: Vector, slope: Vector) -> tuple[Vector, Vector]:
    """Return the value and derivative of `activation` at `z`. `slope` applies to leaky units for z < 0."""
    if activation == RELU:
        return maximum(z, 0.0), select_if_less(0.0, z, 1.0, 0.0)
    if activation in (LEAKY_RELU, PRELU):
        derivative = select_if_less(0.0, z, 1.0, slope)
        return z * derivative, derivative
    if activation == RELU6:
        return minimum(maximum(z, 0.0), 6.0), select_if_less(0.0, z, select_if_less(z, 6.0, 1.0, 0.0), 0.0)
    if activation == SOFTSIGN:
        inverse = 1.0 / (1.0 + absolute(z))
        return z * inverse, inverse * inverse

    power_of_two, remainder = compute_exp_parts(absolute(z) * splat(-2.0 if activation == TANH else -1.0))
    exp_value, exp_minus_one = power_of_two + power_of_two * remainder, (power_of_two - 1.0) + power_of_two * remainder
    if activation == SELU:
        negative_scale = _SELU_SCALE * _SELU_ALPHA
        return select_if_less(0.0, z, z * _SELU_SCALE, exp_minus_one * negative_scale), select_if_less(
            0.0, z, _SELU_SCALE, exp_value * negative_scale
        )
    inverse = 1.0 / (1.0 + exp_value)
    sigmoid_derivative = exp_value * inverse * inverse
    if activation == TANH:
        return exp_minus_one * inverse * select_if_less(z, 0.0, 1.0, -1.0), 4.0 * sigmoid_derivative
    sigmoid = inverse * select_if_less(z, 0.0, exp_value, 1.0)
    if activation == SIGMOID:
        return sigmoid, sigmoid_derivative
    if activation == SILU:
        return z * sigmoid, sigmoid + z * sigmoid_derivative
    log_term = compute_log1p(exp_value)
    if activation == SOFTPLUS:
        return maximum(z, 0.0) + log_term, sigmoid
    return minimum(z, 0.0) - log_term, inverse * select_if_less(z, 0.0, 1.0, exp_value)
