"""float32 SIMD vectors for kernels whose loops LLVM does not vectorize automatically.

In compiled code a vector is held in registers and supports `+`, `-` and `*`. In interpreted code it is a NumPy array.
Offsets are element indices into a flattened C-contiguous array, and are not bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import lower_builtin, models, register_model, type_callable

NARROW_WIDTH, WIDE_WIDTH = 8, 32
SimdVector = np.ndarray


def make_narrow_zeros() -> SimdVector:
    """Return `NARROW_WIDTH` zeros, which fill one AVX register."""
    return np.zeros(NARROW_WIDTH, np.float32)


def make_wide_zeros() -> SimdVector:
    """Return `WIDE_WIDTH` zeros: sufficient independent accumulators to hide the latency of an addition."""
    return np.zeros(WIDE_WIDTH, np.float32)


def make_lane_indices() -> SimdVector:
    """Return the vector 0, 1, ..., `NARROW_WIDTH` - 1."""
    return np.arange(NARROW_WIDTH, dtype=np.float32)


def load_vector(like: SimdVector, source: np.ndarray, offset: int) -> SimdVector:
    """Return a vector of the same width as `like`, read from `source` at the flat index `offset`."""
    return source.reshape(-1)[offset : offset + len(like)].copy()


def store_vector(values: SimdVector, target: np.ndarray, offset: int) -> None:
    """Write `values` to `target` at the flat index `offset`."""
    target.reshape(-1)[offset : offset + len(values)] = values


def select_if_at_most(left: SimdVector, right: Any, if_true: Any, if_false: Any) -> SimdVector:
    """Return `if_true` in the lanes where `left` ≤ `right`, else `if_false`. The last three may be scalars."""
    return np.where(left <= right, if_true, if_false).astype(np.float32)


def transpose_block(
    source: np.ndarray, source_offset: int, target: np.ndarray, target_offset: int, stride: int
) -> None:
    """Copy a square of `NARROW_WIDTH` rows, transposed. In both arrays its rows start `stride` elements apart."""
    indices = stride * np.arange(NARROW_WIDTH)[:, None] + np.arange(NARROW_WIDTH)
    target.reshape(-1)[target_offset + indices] = source.reshape(-1)[source_offset + indices.T]


class _VectorType(numba.types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"SimdVector{width}")
        self.llvm_type = ir.VectorType(ir.FloatType(), width)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _define_constant(function: Callable[[], SimdVector]) -> None:
    vector_type = _VectorType(len(function()))
    type_callable(function)(lambda _context: lambda: vector_type)
    lower_builtin(function)(lambda *_: vector_type.llvm_type(function().tolist()))


def _broadcast_scalars(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    llvm_type = signature.return_type.llvm_type
    operands = []
    for value, value_type in zip(arguments, signature.args, strict=True):
        if not isinstance(value_type, _VectorType):
            # Insert the scalar at index 0, then shuffle with an all-zero mask.
            scalar = context.cast(builder, value, value_type, numba.float32)
            vector = builder.insert_element(llvm_type(ir.Undefined), scalar, ir.IntType(32)(0))
            value = builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), llvm_type.count)(None))
        operands.append(value)
    return operands


@lower_builtin(select_if_at_most, _VectorType, numba.types.Any, numba.types.Any, numba.types.Any)
def _generate_select(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    left, right, if_true, if_false = _broadcast_scalars(context, builder, signature, arguments)
    return builder.select(builder.fcmp_ordered("<=", left, right), if_true, if_false)


def _define_arithmetic(operation: Any, instruction: str) -> None:
    def infer_result_type(left: Any, right: Any) -> Any:
        return next((operand for operand in (left, right) if isinstance(operand, _VectorType)), None)

    def generate_instruction(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*_broadcast_scalars(context, builder, signature, arguments))

    type_callable(operation)(lambda _context: infer_result_type)
    scalar_type = numba.types.Number
    for operand_types in ((_VectorType, _VectorType), (_VectorType, scalar_type), (scalar_type, _VectorType)):
        lower_builtin(operation, *operand_types)(generate_instruction)


def _is_contiguous_float32(array_type: Any) -> bool:
    return array_type.dtype == numba.float32 and array_type.layout == "C"


def _generate_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[1])(context, builder, arguments[1]).data
    return builder.bitcast(builder.gep(data, [arguments[2]]), signature.args[0].llvm_type.as_pointer())


def _infer_load_type(like: Any, source: Any, offset: Any) -> Any:
    return like if _is_contiguous_float32(source) else None


def _infer_store_type(values: Any, target: Any, offset: Any) -> Any:
    return numba.void if _is_contiguous_float32(target) else None


@lower_builtin(load_vector, _VectorType, numba.types.Array, numba.intp)
def _generate_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = _generate_address(context, builder, signature, arguments)
    return builder.load(address, align=4, typ=signature.args[0].llvm_type)


@lower_builtin(store_vector, _VectorType, numba.types.Array, numba.intp)
def _generate_store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    builder.store(arguments[0], _generate_address(context, builder, signature, arguments), align=4)
    return context.get_dummy_value()


def _infer_transpose_type(source: Any, source_offset: Any, target: Any, target_offset: Any, stride: Any) -> Any:
    return numba.void if _is_contiguous_float32(source) and _is_contiguous_float32(target) else None


@lower_builtin(transpose_block, numba.types.Array, numba.intp, numba.types.Array, numba.intp, numba.types.Integer)
def _generate_transpose(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    vector_type, lanes = ir.VectorType(ir.FloatType(), NARROW_WIDTH), range(NARROW_WIDTH)

    def list_addresses(position: int) -> list[Any]:
        data = context.make_array(signature.args[position])(context, builder, arguments[position]).data
        offsets = (builder.add(arguments[position + 1], builder.mul(arguments[4], arguments[4].type(i))) for i in lanes)
        return [builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer()) for offset in offsets]

    rows = [builder.load(address, align=4, typ=vector_type) for address in list_addresses(0)]
    # Each round exchanges one bit of the row index with that bit of the column index.
    for bit in (1, 2, 4):
        masks = [[(lane & ~bit | row & bit) + NARROW_WIDTH * bool(lane & bit) for lane in lanes] for row in lanes]
        mask_type = ir.VectorType(ir.IntType(32), NARROW_WIDTH)
        rows = [builder.shuffle_vector(rows[row & ~bit], rows[row | bit], mask_type(masks[row])) for row in lanes]
    for row, address in zip(rows, list_addresses(2), strict=True):
        builder.store(row, address, align=4)
    return context.get_dummy_value()


type_callable(select_if_at_most)(lambda _context: lambda left, right, if_true, if_false: left)
type_callable(transpose_block)(lambda _context: _infer_transpose_type)
type_callable(load_vector)(lambda _context: _infer_load_type)
type_callable(store_vector)(lambda _context: _infer_store_type)
for _constant in (make_narrow_zeros, make_wide_zeros, make_lane_indices):
    _define_constant(_constant)
for _operation, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _define_arithmetic(_operation, _instruction)
