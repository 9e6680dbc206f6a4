"""SIMD vectors (`Lanes`) and raw addresses for Numba.

Numba vectorises a sum only if it may reorder it, and the order would then depend on the CPU.
Explicit lanes are as fast and bit-identical everywhere: LLVM maps them to the available
registers without changing the arithmetic.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

llvmlite.binding.initialize_native_asmparser()

# Six accumulators of this many floats fill the register file without spilling.
PANEL_SIZE = 64 if "+avx512f" in _FEATURES else 16

# The instruction that multiplies 16-bit pairs and adds them, and how many pairs it takes at once.
_PAIR_PRODUCT = (
    ("llvm.x86.avx512.pmaddw.d.512", 16)
    if "+avx512bw" in _FEATURES
    else ("llvm.x86.avx2.pmadd.wd", 8)
)
HAS_PAIR_PRODUCT = "+avx2" in _FEATURES

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, count: int) -> None:
        self.element, self.count = element, count
        super().__init__(f"Lanes({element}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _define_intrinsic(
    result: Callable[..., Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make an intrinsic from `result(*types)` and an `emit(builder, type, *values)`."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, context.get_value_type(signature.return_type), *values)

        def infer_type(*arguments: Any) -> Any:
            return result(*arguments)(*arguments), generate

        by_arity: dict[int, Any] = {
            1: lambda _, a: infer_type(a),
            2: lambda _, a, b: infer_type(a, b),
            3: lambda _, a, b, c: infer_type(a, b, c),
            4: lambda _, a, b, c, d: infer_type(a, b, c, d),
        }
        definition = by_arity[emit.__code__.co_argcount - 2]
        definition.__name__ = emit.__name__
        operation: Callable[..., Any] = intrinsic(prefer_literal=True)(definition)
        return operation

    return decorate


def _emit_shuffle(builder: Any, vector: Any, indexes: list[int], second: Any = None) -> Any:
    mask = ir.Constant(ir.VectorType(_I32, len(indexes)), indexes)
    return builder.shuffle_vector(vector, second or vector, mask)


def _emit_broadcast(builder: Any, value: Any, count: int) -> Any:
    single = ir.Constant(ir.VectorType(value.type, 1), None)
    return _emit_shuffle(builder, builder.insert_element(single, value, _I32(0)), [0] * count)


def _emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


@_define_intrinsic(lambda value, count: Lanes(value, count.literal_value))
def splat(builder: Any, result: Any, value: Any, count: Any) -> Any:
    return _emit_broadcast(builder, value, result.count)


@_define_intrinsic(lambda address: types.float32)
def load_scalar(builder: Any, result: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, result.as_pointer()))


@_define_intrinsic(lambda address, count: Lanes(types.float32, count.literal_value))
def load_lanes(builder: Any, result: Any, address: Any, count: Any) -> Any:
    return builder.load(builder.inttoptr(address, result.as_pointer()), align=4)


@_define_intrinsic(lambda address, count, available: Lanes(types.float32, count.literal_value))
def load_masked(builder: Any, result: Any, address: Any, count: Any, available: Any) -> Any:
    """Read only the first `available` floats, and zero the other lanes."""
    indexes = ir.Constant(ir.VectorType(_I32, result.count), list(range(result.count)))
    limit = _emit_broadcast(builder, builder.trunc(available, _I32), result.count)
    pointer = builder.inttoptr(address, result.as_pointer())
    mask = builder.icmp_signed("<", indexes, limit)
    name = f"llvm.masked.load.v{result.count}f32.p0"
    return _emit_call(builder, name, result, pointer, _I32(4), mask, result(None))


@_define_intrinsic(lambda address, lanes: lanes)
def store_lanes(builder: Any, result: Any, address: Any, lanes: Any) -> Any:
    builder.store(lanes, builder.inttoptr(address, result.as_pointer()), align=4)
    return lanes


@_define_intrinsic(lambda lanes: Lanes(types.float64, lanes.count))
def to_f64(builder: Any, result: Any, lanes: Any) -> Any:
    return builder.fpext(lanes, result)


@_define_intrinsic(lambda lanes: Lanes(types.float32, lanes.count))
def to_f32(builder: Any, result: Any, lanes: Any) -> Any:
    return builder.fptrunc(lanes, result)


@_define_intrinsic(lambda a, b, c: a)
def multiply_add(builder: Any, result: Any, a: Any, b: Any, c: Any) -> Any:
    """Fused if the CPU supports it, so rounding varies: use only for float32 bounds."""
    return _emit_call(builder, f"llvm.fmuladd.v{result.count}f32", result, a, b, c)


@_define_intrinsic(lambda lanes: Lanes(types.float32, lanes.count // 2))
def round_to_pairs(builder: Any, result: Any, lanes: Any) -> Any:
    """Round to 16-bit integers, and pack two into the bits of each float."""
    count = lanes.type.count
    rounded = _emit_call(builder, f"llvm.rint.v{count}f32", lanes.type, lanes)
    return builder.bitcast(builder.fptosi(rounded, ir.VectorType(_I16, count)), result)


@_define_intrinsic(lambda a, b, c: a)
def multiply_add_pairs(builder: Any, result: Any, a: Any, b: Any, c: Any) -> Any:
    """Multiply the packed 16-bit pairs of `a` and `b`, and add them to the int32 sums in `c`."""
    if not HAS_PAIR_PRODUCT:
        return c  # compiled, but never reached
    (name, width), sums = _PAIR_PRODUCT, []
    words, halves = ir.VectorType(_I32, width), ir.VectorType(_I16, 2 * width)
    for start in range(0, result.count, width):
        part = list(range(start, start + width))
        x, y, z = (_emit_shuffle(builder, lanes, part) for lanes in (a, b, c))
        x, y, z = builder.bitcast(x, halves), builder.bitcast(y, halves), builder.bitcast(z, words)
        if "+avx512vnni" in _FEATURES:
            # LLVM would split this fused instruction, so use inline assembly.
            fused = ir.FunctionType(words, [words, halves, halves])
            sums.append(builder.asm(fused, "vpdpwssd $3, $2, $0", "=v,0,v,v", [z, x, y], False))
        else:
            sums.append(builder.add(z, _emit_call(builder, name, words, x, y)))
    while len(sums) > 1:
        mask = list(range(2 * sums[0].type.count))
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [_emit_shuffle(builder, x, mask, y) for x, y in pairs]
    return builder.bitcast(sums[0], result)


@_define_intrinsic(lambda lanes: lanes)
def sums_to_floats(builder: Any, result: Any, lanes: Any) -> Any:
    return builder.sitofp(builder.bitcast(lanes, ir.VectorType(_I32, result.count)), result)


@_define_intrinsic(lambda a, b, then, otherwise: then)
def where_less(builder: Any, result: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_define_intrinsic(lambda a, b: types.int64)
def mask_less(builder: Any, result: Any, a: Any, b: Any) -> Any:
    """Bit i is set where a[i] < b[i]."""
    bits = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(a.type.count))
    return builder.zext(bits, result)


@_define_intrinsic(lambda bits: types.int64)
def find_lowest_bit(builder: Any, result: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(0))


@_define_intrinsic(lambda lanes: lanes.element)
def sum_lanes(builder: Any, result: Any, lanes: Any) -> Any:
    """Sum in a fixed order, by repeatedly adding the upper half to the lower."""
    while (half := lanes.type.count // 2) > 0:
        lower = _emit_shuffle(builder, lanes, list(range(half)))
        lanes = builder.fadd(lower, _emit_shuffle(builder, lanes, list(range(half, 2 * half))))
    return builder.extract_element(lanes, _I32(0))


@_define_intrinsic(lambda address: types.int64)
def prefetch(builder: Any, result: Any, address: Any) -> Any:
    """Hint that a cache line will be read into L2. An invalid address never faults."""
    line = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))
    return address


@_define_intrinsic(lambda address: types.int64)
def fetch_increment(builder: Any, result: Any, address: Any) -> Any:
    """Atomically increment the int64 at `address`, and return its previous value."""
    counter = builder.inttoptr(address, _I64.as_pointer())
    return builder.atomic_rmw("add", counter, _I64(1), "monotonic")


@intrinsic  # type: ignore[untyped-decorator]
def get_address(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _I64)

    return types.int64(array), generate


@intrinsic  # type: ignore[untyped-decorator]
def view_memory(_: Any, address: Any, length: Any, dtype: Any) -> Any:
    """Return an array over `address` that does not own its memory."""
    result = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(result)(context, builder)
        size = _I64(context.get_abi_sizeof(context.get_data_type(result.dtype)))
        data = builder.inttoptr(values[0], array.data.type)
        populate_array(array, data, [values[1]], [size], size, meminfo=None)
        return array._getvalue()

    return result(types.int64, types.int64, dtype), generate


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: a if isinstance(a, Lanes) and a == b else None)
    lower_builtin(function, Lanes, Lanes)(
        lambda context, builder, signature, values: getattr(builder, instruction)(*values)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
