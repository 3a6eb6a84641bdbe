"""A net's layout in the kernel's two flat arrays: the parameters, and the workspace of one batch.

Rows are zero-padded to a multiple of `LANES`. A padded weight has no gradient, so it stays zero. The kernel reorders
the inputs into slots: first the dense inputs, then the categories that are looked up.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.base import Parameters
from tune_titanic.learners.mlp.kernel.simd import LANES
from tune_titanic.learners.mlp.spec import Activation, Architecture, Embedding
from tune_titanic.utils.arrays import Floats

Record: TypeAlias = Any
Records: TypeAlias = Any

NO_EMBEDDING, SCALE, RAMPS, WAVES = range(len(get_args(Embedding)))
_CACHE_LINE_FLOATS = 16
_MIN_LOOKUP_CATEGORIES = 4
"""With fewer categories in a column, dense multiplication is as fast as a lookup."""


def _make_int64_record_dtype(*prefixes: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in prefixes])


# Layer 0 is the inputs. `width` counts units, `padded` rounds it up to `LANES`, and `stride` is the row stride.
# `weight` ([inputs, stride]) and `bias` are offsets into the parameters; the rest are into the workspace:
# the layer's `outputs`, the `deltas` of the loss, and the activation's `derivatives` (for layer 0, the raw inputs).
LAYER = _make_int64_record_dtype(
    "width", "padded", "stride", "weight", "bias", "outputs", "deltas", "derivatives", "negatives", "mask"
)
NET = _make_int64_record_dtype(
    "activation",
    "output_activation",
    "softmax",
    "embedding",
    "plain_input_count",
    "input_scale",
    "slope",
    "zeros",
    "transposed",
)
CATEGORY = _make_int64_record_dtype("column", "first", "category_count")


def pad_width(width: int) -> int:
    return -(-width // LANES) * LANES


def _compute_stride(width: int) -> int:
    """Return the row stride for `width`, avoiding multiples of 512 bytes, which conflict in the L1 cache."""
    return pad_width(width) + (_CACHE_LINE_FLOATS if pad_width(width) % 128 == 0 else 0)


def allocate_aligned_zeros(*shape: int) -> Floats:
    size = int(np.prod(shape))
    memory = np.zeros(size + _CACHE_LINE_FLOATS, np.float32)
    offset = -memory.ctypes.data // 4 % _CACHE_LINE_FLOATS
    return memory[offset : offset + size].reshape(shape)


def _find_lookup_inputs(net: Architecture) -> dict[int, list[int]]:
    """Return, for each column that is looked up, the indices of the inputs for its category codes 0, 1, ..."""
    inputs_by_column = defaultdict(list)
    for index, (column, code) in enumerate(zip(net.source[: net.plain_input_count], net.category_codes, strict=False)):
        if code >= 0:
            inputs_by_column[column].append(index)
    return {
        column: inputs
        for column, inputs in inputs_by_column.items()
        if len(inputs) >= _MIN_LOOKUP_CATEGORIES
        and all(net.category_codes[index] == code for code, index in enumerate(inputs))
    }


class Layout:
    """The tables that describe one architecture to the kernel, for batches of up to `capacity` rows."""

    def __init__(self, net: Architecture, capacity: int) -> None:
        self.capacity = capacity
        self.parameter_count = self.workspace_size = 0
        self.spans: dict[str, slice] = {}
        lookup_inputs = _find_lookup_inputs(net)
        lookup_indices = [index for inputs in lookup_inputs.values() for index in inputs]
        dense_indices = np.delete(np.arange(len(net.source)), lookup_indices)
        padding = (0, pad_width(len(dense_indices)) - len(dense_indices))  # padded inputs match no category code
        self.source = np.pad(np.array(net.source, np.int32)[dense_indices], padding)
        self.category_codes = np.pad(
            np.array(net.category_codes, np.float32)[dense_indices], padding, constant_values=np.inf
        )
        self._slots = np.empty(len(net.source), int)
        self._slots[dense_indices], self._slots[lookup_indices] = (
            np.arange(len(dense_indices)),
            len(self.source) + np.arange(len(lookup_indices)),
        )
        self.categories = np.array(
            [(column, self._slots[inputs[0]], len(inputs)) for column, inputs in lookup_inputs.items()], CATEGORY
        )
        self._shapes = {
            name: (*shape[:-1], int(self._slots.max()) + 1) if _has_input_axis(name) else shape
            for name, shape in net.get_parameter_shapes().items()
        }

        for name, shape in self._shapes.items():
            size = _compute_stride(shape[0]) * (pad_width(shape[1]) if len(shape) == 2 else 1)
            self.spans[name] = slice(self.parameter_count, self.parameter_count + size)
            self.parameter_count += size
        self.parameter_count += -self.parameter_count % _CACHE_LINE_FLOATS

        prefixes = ["input_", *(f"layers.{index}." for index in range(len(net.sizes) - 1))]
        mask_offsets, sizes = np.cumsum([0, 0, *net.hidden]), (len(dense_indices), *net.sizes[1:])
        layers = [
            (
                *(
                    width,
                    pad_width(width),
                    _compute_stride(width),
                    self._get_offset(name + "weight"),
                    self._get_offset(name + "bias"),
                ),
                *(self._reserve_workspace(capacity * _compute_stride(width)) for _ in range(4)),
                mask_offset,
            )
            for name, width, mask_offset in zip(prefixes, sizes, mask_offsets, strict=True)
        ]
        self.layers = np.array(layers, LAYER)
        fields = (
            get_args(Activation).index(net.activation),
            net.output_activation,
            net.ends_in_softmax,
            get_args(Embedding).index(net.embedding),
            net.plain_input_count - len(lookup_indices),
            self._get_offset("input_scale"),
            self._get_offset("slope"),
            self._reserve_workspace(4 * LANES),
            self._reserve_workspace(
                max(
                    _compute_stride(input_width) * pad_width(output_width)
                    for input_width, output_width in pairwise(sizes)
                )
            ),
        )
        self.net = np.array([fields], NET)

    def _get_offset(self, name: str) -> int:
        return int(self.spans[name].start) if name in self.spans else 0

    def _reserve_workspace(self, size: int) -> int:
        start = self.workspace_size
        self.workspace_size += size + -size % _CACHE_LINE_FLOATS
        return start

    def get_end_offset(self, name: str) -> int:
        """Return the end offset of the parameter `name`, excluding the rows that pad it for transposition."""
        width, *inputs = self._shapes[name]
        return self._get_offset(name) + _compute_stride(width) * (inputs[0] if inputs else 1)

    @property
    def tables(self) -> tuple[NDArray[Any], ...]:
        return self.net, self.layers, self.source, self.category_codes, self.categories

    def _get_parameter_views(self, parameters: Floats) -> Parameters:
        """Return views of the packed `parameters`, [nets, parameter_count], by parameter name."""
        views = {}
        for name, shape in self._shapes.items():
            part = parameters[:, self.spans[name]].reshape(len(parameters), -1, _compute_stride(shape[0]))[
                ..., : shape[0]
            ]
            views[name] = part[:, : shape[1]].swapaxes(1, 2) if len(shape) == 2 else part[:, 0]
        return views

    def pack_parameters(self, parameters: Parameters) -> Floats:
        packed = allocate_aligned_zeros(len(parameters["layers.0.bias"]), self.parameter_count)
        for name, view in self._get_parameter_views(packed).items():
            view[..., self._slots if _has_input_axis(name) else slice(None)] = parameters[name]
        return packed

    def unpack_parameters(self, packed: Floats) -> Parameters:
        return {
            name: view.take(self._slots, axis=-1) if _has_input_axis(name) else view.copy()
            for name, view in self._get_parameter_views(packed).items()
        }


def _has_input_axis(name: str) -> bool:
    """Return whether the last axis of the parameter `name` indexes the inputs."""
    return name == "layers.0.weight" or name.startswith("input_")
