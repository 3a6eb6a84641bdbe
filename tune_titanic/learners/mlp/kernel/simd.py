"""A float32 SIMD vector type for Numba, with arithmetic operators, and a raw pointer type to load it from.

LLVM's auto-vectorizer fails on rows of 2 to 64 floats and on `exp`, so the kernel uses explicit vectors. Wherever a
vector is expected, a scalar is broadcast to every lane.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tune_titanic.utils.jit import get_cpu_features

Vector: TypeAlias = Any
Pointer: TypeAlias = Any

HAS_AVX512 = "+avx512f" in get_cpu_features()
LANES = 16 if HAS_AVX512 else 8
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
_FLUSH_DENORMALS = 0x8040
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


class PointerType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32_pointer")


vector, pointer = VectorType(), PointerType()
register_model(VectorType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOATS))
register_model(PointerType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOAT.as_pointer()))


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(INTS, lanes))


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(FLOATS, None), scalar, INT(0))
    return emit_shuffle(builder, first, first, [0] * LANES)


def load_vector(builder: Any, address: Any) -> Any:
    return builder.load(builder.bitcast(address, FLOATS.as_pointer()), align=4)


def store_vector(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, FLOATS.as_pointer()), align=4)


def call_llvm(builder: Any, name: str, *arguments: Any) -> Any:
    function_type = ir.FunctionType(FLOATS, [FLOATS] * len(arguments))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANES}f32"), arguments
    )


def _make_lanewise_lowering(emit: Callable[..., Any]) -> Any:
    """Return a Numba lowering function that calls `emit` with the builder and every argument as a vector."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value
            if value_type == vector
            else emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return emit_code


def _define_operator(operation: Any, instruction: str) -> None:
    def infer_result_type(a: Any, b: Any) -> Any:
        return vector if vector in (a, b) else None

    type_callable(operation)(lambda context: infer_result_type)
    emit_code = _make_lanewise_lowering(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(operation, *operands)(emit_code)


for _name in ("add", "sub", "mul", "truediv"):
    for _prefix in ("", "i"):
        _define_operator(getattr(operator, _prefix + _name), "f" + _name.removeprefix("true"))


@type_callable(operator.add)
def _infer_pointer_add_type(context: Any) -> Any:
    return lambda a, b: pointer if a == pointer and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _emit_pointer_add(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@intrinsic
def get_address(typing: Any, array: Any) -> Any:
    return pointer(array), lambda context, builder, _, values: context.make_array(array)(context, builder, *values).data


@intrinsic
def load_lanes(typing: Any, address: Any) -> Any:
    return vector(pointer), lambda context, builder, _, values: load_vector(builder, *values)


@intrinsic
def store_lanes(typing: Any, address: Any, value: Any) -> Any:
    return types.void(pointer, vector), lambda context, builder, _, values: store_vector(builder, *values)


@intrinsic
def load_scalar(typing: Any, address: Any) -> Any:
    """Load one float from `address`."""
    return types.float32(pointer), lambda context, builder, _, values: builder.load(*values)


@intrinsic
def store_scalar(typing: Any, address: Any, value: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], values[0])

    return types.void(pointer, types.float32), emit_code


@intrinsic
def load_lane_offsets(typing: Any, offsets: Any, start: Any) -> Any:
    """Load `LANES` integers of `offsets` from index `start` on, as a tuple that can stay in registers."""
    result = types.UniTuple(types.int64, LANES)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.gep(context.make_array(offsets)(context, builder, values[0]).data, [values[1]])
        lanes = [builder.sext(builder.load(builder.gep(first, [INT(lane)])), ir.IntType(64)) for lane in range(LANES)]
        return context.make_tuple(builder, result, lanes)

    return result(offsets, types.int64), emit_code


@intrinsic
def gather_lanes(typing: Any, address: Any, offsets: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = ir.Constant(FLOATS, None)
        for lane, offset in enumerate(cgutils.unpack_tuple(builder, values[1])):
            result = builder.insert_element(result, builder.load(builder.gep(values[0], [offset])), INT(lane))
        return result

    return vector(pointer, offsets), emit_code


def _define_unary_intrinsic(emit: Callable[[Any, Any], Any], result: Any = vector) -> Any:
    return intrinsic(lambda typing, a: (result(a), _make_lanewise_lowering(emit)))


def _define_binary_intrinsic(emit: Callable[[Any, Any, Any], Any]) -> Any:
    return intrinsic(lambda typing, a, b: (vector(a, b), _make_lanewise_lowering(emit)))


def _define_select_intrinsic(comparison: str) -> Any:
    def emit_select(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, a, b), then, otherwise)

    return intrinsic(
        lambda typing, a, b, then, otherwise: (vector(a, b, then, otherwise), _make_lanewise_lowering(emit_select))
    )


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _define_lane_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit_reduction(builder: Any, a: Any) -> Any:
        for bit in range(LANES.bit_length() - 1):
            a = combine(builder, a, emit_shuffle(builder, a, a, [lane ^ (1 << bit) for lane in range(LANES)]))
        return a

    return _define_unary_intrinsic(emit_reduction)


def _emit_power_of_two(builder: Any, power_exponent: Any) -> Any:
    exponent = builder.add(builder.fptosi(power_exponent, INTS), ir.Constant(INTS, [127] * LANES))
    return builder.bitcast(builder.shl(exponent, ir.Constant(INTS, [23] * LANES)), FLOATS)


splat = _define_unary_intrinsic(lambda builder, a: a)
get_first_lane = _define_unary_intrinsic(lambda builder, a: builder.extract_element(a, INT(0)), types.float32)
make_lane_indices = _define_unary_intrinsic(
    lambda builder, a: builder.fadd(a, ir.Constant(FLOATS, [float(lane) for lane in range(LANES)]))
)
sqrt = _define_unary_intrinsic(lambda builder, a: call_llvm(builder, "sqrt", a))
absolute = _define_unary_intrinsic(lambda builder, a: call_llvm(builder, "fabs", a))
round_to_integer = _define_unary_intrinsic(lambda builder, a: call_llvm(builder, "rint", a))
compute_power_of_two = _define_unary_intrinsic(_emit_power_of_two)
# Both propagate a NaN in their first argument, so that divergence reaches the outputs.
maximum = _define_binary_intrinsic(_emit_maximum)
minimum = _define_binary_intrinsic(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
# `select_if_less(a, b, then, otherwise)` selects per lane.
select_if_less = _define_select_intrinsic("<")
select_if_equal = _define_select_intrinsic("==")
# The result is broadcast to every lane.
reduce_sum = _define_lane_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _define_lane_reduction(_emit_maximum)


def _swap_float_mode(builder: Any, transform_mode: Callable[[Any], Any]) -> Any:
    if not _IS_X86:
        return INT(0)
    slot = cgutils.alloca_once(builder, INT)
    address = builder.bitcast(slot, cgutils.voidptr_t)
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.stmxcsr"), [address])
    previous_mode = builder.load(slot)
    builder.store(transform_mode(previous_mode), slot)
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.ldmxcsr"), [address])
    return previous_mode


@intrinsic
def flush_denormals(typing: Any) -> Any:
    """Flush denormals to zero, because x86 is many times slower on them. Return the previous float mode."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _swap_float_mode(builder, lambda mode: builder.or_(mode, INT(_FLUSH_DENORMALS)))

    return types.int32(), emit_code


@intrinsic
def restore_float_mode(typing: Any, mode: Any) -> Any:
    return types.int32(mode), lambda context, builder, _, values: _swap_float_mode(builder, lambda _: values[0])
