"""An 8-bit linear layer for x86 processors that have AVX2 but no VNNI. It equals that of `quantized_vit` bit for bit.

Without VNNI, onnxruntime widens every pair of products to 32 bits, which takes half of the multiplier's cycles. This
kernel adds the products of a block of 32 inputs in 16 bits, and widens once per block. The additions wrap around, so a
sum is exact whenever its final value fits. The Cauchy-Schwarz inequality proves that for nearly every block, and the
other blocks are widened after every step.

Khudia et al., "FBGEMM: Enabling High-Performance Low-Precision Deep Learning Inference", describe 16-bit accumulation.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from toughen.core.jit import compile_exact_kernel

# A tile's 12 accumulators, with its operands, fill the 16 AVX registers.
_TILE_ROWS, _TILE_VECTORS, _VECTOR_COLUMNS = 6, 2, 8
_TILE_COLUMNS = _TILE_VECTORS * _VECTOR_COLUMNS
# A step multiplies four inputs. The first two go to one 16-bit lane of a column, and the last two to its other lane.
_STEP_LENGTH, _BLOCK_STEPS = 4, 8
_BLOCK_LENGTH = _STEP_LENGTH * _BLOCK_STEPS
_MAX_SQUARED_LANE_SUM = (2**15 - 1) ** 2
# The quantized rows of one pass over the weights stay in the L2 cache.
_PASS_BYTES = 320 * 1024
_CACHE_LINE_BYTES = 64

_INT32 = ir.IntType(32)
_BYTES, _WORDS, _DOUBLE_WORDS = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))


def can_compile_kernel() -> bool:
    """Return whether numba is enabled and generates AVX2 instructions."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return not numba.config.DISABLE_JIT and "+avx2" in features.split(",")


class Int8Linear:
    """A linear layer whose weights are packed for the kernel. It can be called from several threads at once.

    Args:
        weights: A `QuantizedLinearWeights`, whose input length is a multiple of 32, and output length of 16.
        input_range: A `QuantizationRange`.
    """

    def __init__(
        self, weights: tuple[np.ndarray, np.ndarray, np.ndarray], input_range: tuple[int, float, bool]
    ) -> None:
        integers, scales, bias = weights
        self._output_dim, self._input_dim = integers.shape
        self._input_range = input_range
        shape = self._output_dim // _TILE_COLUMNS, _TILE_COLUMNS, self._input_dim // _BLOCK_LENGTH, _BLOCK_STEPS
        steps = integers.view(np.int32).reshape(shape).transpose(0, 2, 3, 1)
        panels = _allocate_aligned(steps.shape, np.int32).view(np.int8)
        panels.view(np.int32)[...] = steps
        self._weights = panels, *_summarize_lanes(panels, input_range[0]), scales, bias

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """Return the output (..., output_dim) for float32 `tokens` (..., input_dim)."""
        rows = np.ascontiguousarray(tokens, np.float32).reshape(math.prod(tokens.shape[:-1]), self._input_dim)
        zero_point, min_peak, is_signed = self._input_range
        inputs = _quantize_rows(rows, zero_point, np.float32(min_peak), is_signed)
        output = _allocate_aligned((len(rows), self._output_dim), np.float32)
        _multiply_tiles(inputs, self._weights, zero_point, output)
        return output.reshape(*tokens.shape[:-1], self._output_dim)


def _allocate_aligned(shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    """Return an uninitialized array that starts at a cache line, so that no vector spans two lines."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)


@compile_exact_kernel
def _summarize_lanes(panels: np.ndarray, zero_point: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the initial lanes of each block, which cancel `zero_point`, and its largest squared lane norm."""
    panel_count, block_count = panels.shape[:2]
    initial_lanes = np.empty((panel_count, block_count, 2 * _TILE_COLUMNS), np.int16)
    squared_norms = np.zeros((panel_count, block_count), np.int32)
    for panel in range(panel_count):
        for block in range(block_count):
            for lane in range(2 * _TILE_COLUMNS):
                total = squared_norm = 0
                for step in range(_BLOCK_STEPS):
                    first, second = panels[panel, block, step, 2 * lane], panels[panel, block, step, 2 * lane + 1]
                    total += first + second
                    squared_norm += first * first + second * second
                initial_lanes[panel, block, lane] = np.int16(-zero_point * total)
                squared_norms[panel, block] = max(squared_norms[panel, block], squared_norm)
    return initial_lanes, squared_norms


@compile_exact_kernel
def _quantize_rows(
    rows: np.ndarray, zero_point: int, min_peak: np.float32, is_signed: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the levels (tile, block, row, 32), each block's largest squared lane norm, and each row's peak."""
    row_count, length = rows.shape
    tile_count, block_count = -(-row_count // _TILE_ROWS), length // _BLOCK_LENGTH
    levels = np.empty((tile_count, block_count, _TILE_ROWS, _BLOCK_LENGTH), np.uint8)
    squared_norms = np.zeros((tile_count, block_count), np.int32)
    peaks = np.empty(row_count, np.float32)
    # Positive floats are ordered like their bits, and an integer maximum vectorizes without fastmath.
    row_bits, peak_bits, sign_mask = rows.view(np.int32), peaks.view(np.int32), np.int32(2**31 - 1 if is_signed else -1)
    level_scale = np.float32(1 / (255 - zero_point))
    for row in range(row_count):
        max_bits = np.int32(0)
        for index in range(length):
            max_bits = max(max_bits, np.int32(row_bits[row, index] & sign_mask))
        peak_bits[row] = max_bits
        if peaks[row] < min_peak:
            peaks[row] = min_peak
        peak, (tile, tile_row) = peaks[row], divmod(row, _TILE_ROWS)
        for block in range(block_count):
            source, target = row * block_count + block, (tile * block_count + block) * _TILE_ROWS + tile_row
            squared_norm = _quantize_block(rows, source, peak, level_scale, zero_point, levels, target)
            squared_norms[tile, block] = max(squared_norms[tile, block], squared_norm)
    return levels, squared_norms, peaks


@compile_exact_kernel
def _multiply_tiles(inputs: tuple[Any, ...], weights: tuple[Any, ...], zero_point: int, output: np.ndarray) -> None:
    levels, input_norms, peaks = inputs
    panels, initial_lanes, weight_norms, scales, bias = weights
    tile_count, block_count = input_norms.shape
    pass_count = -(-levels.size // _PASS_BYTES)
    sums = np.empty((_TILE_ROWS, _TILE_COLUMNS), np.int32)
    for pass_index in range(pass_count):
        for panel in range(len(panels)):
            prefetch_offset, column = (panel + 1) * panels.strides[0], panel * _TILE_COLUMNS
            for tile in range(tile_count * pass_index // pass_count, tile_count * (pass_index + 1) // pass_count):
                first_row = tile * _TILE_ROWS
                for row in range(_TILE_ROWS):
                    _prefetch(output, (first_row + row) * output.shape[1] + column)
                    for index in range(_TILE_COLUMNS):
                        sums[row, index] = 0
                for block in range(block_count):
                    _prefetch(panels, prefetch_offset)
                    prefetch_offset += _CACHE_LINE_BYTES // 2
                    input_block, weight_block = tile * block_count + block, panel * block_count + block
                    if input_norms[tile, block] * weight_norms[panel, block] <= _MAX_SQUARED_LANE_SUM:
                        _add_narrow_block(levels, input_block, panels, weight_block, initial_lanes, sums)
                    else:
                        _add_wide_block(levels, input_block, panels, weight_block, zero_point, sums)
                for row in range(min(_TILE_ROWS, len(output) - first_row)):
                    offset = (first_row + row) * output.shape[1]
                    _store_row(sums, row, scales, peaks[first_row + row], bias, column, output, offset)


class _Emitter:
    """Emits the vector instructions of an intrinsic. Offsets count elements of a flattened array, and are unchecked."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def advance(self, pointer: Any, index: Any, stride: int = 1) -> Any:
        index = cgutils.intp_t(index) if isinstance(index, int) else index
        return self.builder.gep(pointer, [self.builder.mul(index, index.type(stride))])

    def load(self, pointer: Any, value_type: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, value_type.as_pointer()), align=1, typ=value_type)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def broadcast(self, scalar: Any, width: int) -> Any:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, _INT32(0))
        return self.select_elements(vector, [0] * width)

    def select_elements(self, vector: Any, indices: list[int]) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(indices))(indices))

    def call(self, name: str, result_type: Any, *operands: Any) -> Any:
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, function_type, name), operands)

    def pin(self, vector: Any) -> Any:
        """Return `vector` through an empty assembly statement, which keeps LLVM from reordering and spilling."""
        return self.builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=x,0,~{memory}", [vector], True)

    def multiply_words(self, left: Any, right: Any) -> Any:
        """Return the 32-bit sums of adjacent products of two 16-bit vectors."""
        return self.call("llvm.x86.avx2.pmadd.wd", _DOUBLE_WORDS, left, right)

    def multiply_bytes(self, levels: Any, weights: Any) -> Any:
        """Return the 16-bit sums of adjacent products of unsigned `levels` and signed `weights`."""
        return self.call("llvm.x86.avx2.pmadd.ub.sw", _WORDS, levels, weights)

    def iter_operands(self, levels: Any, input_block: Any, panels: Any, weight_block: Any, step: Any) -> Iterator[Any]:
        """Yield the levels and the weights of `step` for each accumulator of a tile, in the order of its sums."""
        levels = self.advance(self.advance(levels, input_block, _TILE_ROWS * _BLOCK_LENGTH), step, _STEP_LENGTH)
        panels = self.advance(panels, weight_block, _TILE_COLUMNS * _BLOCK_LENGTH)
        panels = self.advance(panels, step, _TILE_COLUMNS * _STEP_LENGTH)
        vectors = [self.load(self.advance(panels, index, _BYTES.count), _BYTES) for index in range(_TILE_VECTORS)]
        for row in range(_TILE_ROWS):
            inputs = self.broadcast(self.load(self.advance(levels, row, _BLOCK_LENGTH), _INT32), _VECTOR_COLUMNS)
            yield from ((self.builder.bitcast(inputs, _BYTES), weights) for weights in vectors)

    def add_to_sums(self, sums: Any, index: int, lanes: Any) -> None:
        """Add both lanes of each column to the vector at `index` of `sums`."""
        pointer = self.advance(sums, index, _VECTOR_COLUMNS)
        widened = self.multiply_words(lanes, _WORDS([1] * _WORDS.count))
        self.store(self.builder.add(self.load(pointer, _DOUBLE_WORDS), widened), pointer)


def _define_intrinsic(result_type: Any = numba.void) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes a function callable from kernels, without its first parameter.

    The function receives an `_Emitter`, then each array as a pointer to its data, and each integer as an `intp`.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed_arguments: Any) -> Any:
            arguments = []
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed_arguments[0]), strict=True):
                if isinstance(kind, numba.types.Array):
                    value = context.make_array(kind)(context, builder, value).data
                elif isinstance(kind, numba.types.Integer):
                    value = context.cast(builder, value, kind, numba.intp)
                arguments.append(value)
            return emit(_Emitter(builder), *arguments)

        @intrinsic
        def infer_types(_typing_context: Any, *kinds: Any) -> Any:
            return result_type(numba.types.StarArgTuple.from_types(kinds)), generate

        return infer_types

    return decorate


@_define_intrinsic()
def _prefetch(emitter: _Emitter, array: Any, offset: Any) -> None:
    """Start to load the cache line of `array` at `offset`, which may be past its end."""
    pointer = emitter.builder.bitcast(emitter.advance(array, offset), cgutils.voidptr_t)
    # The flags select a read into the L2 data cache.
    emitter.call("llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))


@_define_intrinsic(numba.int32)
def _quantize_block(
    emitter: _Emitter, rows: Any, source: Any, peak: Any, scale: Any, zero_point: Any, levels: Any, target: Any
) -> Any:
    """Quantize block `source` of `rows` into block `target` of `levels`. Return its larger squared lane norm."""
    builder, floats = emitter.builder, ir.VectorType(ir.FloatType(), _VECTOR_COLUMNS)
    peak, scale = (emitter.broadcast(value, floats.count) for value in (peak, scale))
    parts = []
    for offset in range(0, _BLOCK_LENGTH, floats.count):
        values = emitter.load(emitter.advance(emitter.advance(rows, source, _BLOCK_LENGTH), offset), floats)
        values = builder.fdiv(builder.fdiv(values, peak), scale)
        parts.append(emitter.call("llvm.x86.avx.cvt.ps2dq.256", _DOUBLE_WORDS, values))
    zero_point = emitter.broadcast(builder.trunc(zero_point, _WORDS.element), _WORDS.count)
    halves = [emitter.call("llvm.x86.avx2.packssdw", _WORDS, *pair) for pair in (parts[:2], parts[2:])]
    packed = emitter.call("llvm.x86.avx2.packuswb", _BYTES, *(builder.add(half, zero_point) for half in halves))
    # The pack instructions interleave the two halves of a register.
    ordered = emitter.select_elements(builder.bitcast(packed, _DOUBLE_WORDS), [0, 4, 1, 5, 2, 6, 3, 7])
    emitter.store(ordered, emitter.advance(levels, target, _BLOCK_LENGTH))
    # Even elements belong to one lane, and odd elements to the other.
    squares = builder.add(*(emitter.multiply_words(half, half) for half in halves))
    for distance in (4, 2):
        squares = builder.add(squares, emitter.select_elements(squares, [index ^ distance for index in range(8)]))
    return emitter.call("llvm.umax.i32", _INT32, *(builder.extract_element(squares, _INT32(lane)) for lane in (0, 1)))


@_define_intrinsic()
def _add_narrow_block(
    emitter: _Emitter, levels: Any, input_block: Any, panels: Any, weight_block: Any, initial_lanes: Any, sums: Any
) -> None:
    """Add the products of one block, whose lane sums fit in 16 bits, to the tile `sums`."""
    pointer = emitter.advance(initial_lanes, weight_block, 2 * _TILE_COLUMNS)
    vectors = [emitter.load(emitter.advance(pointer, index, _WORDS.count), _WORDS) for index in range(_TILE_VECTORS)]
    accumulators = vectors * _TILE_ROWS
    for step in range(_BLOCK_STEPS):
        for index, operands in enumerate(emitter.iter_operands(levels, input_block, panels, weight_block, step)):
            products = emitter.multiply_bytes(*operands)
            accumulators[index] = emitter.pin(emitter.builder.add(accumulators[index], products))
    for index, lanes in enumerate(accumulators):
        emitter.add_to_sums(sums, index, lanes)


@_define_intrinsic()
def _add_wide_block(
    emitter: _Emitter, levels: Any, input_block: Any, panels: Any, weight_block: Any, zero_point: Any, sums: Any
) -> None:
    """Add the products of one block to the tile `sums`, widening after every step."""
    builder = emitter.builder
    zero_levels = emitter.broadcast(builder.trunc(zero_point, _BYTES.element), _BYTES.count)
    with cgutils.for_range(builder, cgutils.intp_t(_BLOCK_STEPS)) as loop:
        operands = emitter.iter_operands(levels, input_block, panels, weight_block, loop.index)
        for index, (inputs, weights) in enumerate(operands):
            lanes = builder.sub(emitter.multiply_bytes(inputs, weights), emitter.multiply_bytes(zero_levels, weights))
            emitter.add_to_sums(sums, index, emitter.pin(lanes))


@_define_intrinsic()
def _store_row(
    emitter: _Emitter, sums: Any, row: Any, scales: Any, peak: Any, bias: Any, column: Any, output: Any, offset: Any
) -> None:
    """Write `sums[row]` × `scales` × `peak` + `bias`, from `column` on, to the row of `output` at `offset`."""
    builder, floats = emitter.builder, ir.VectorType(ir.FloatType(), _TILE_COLUMNS)
    integers = emitter.load(emitter.advance(sums, row, _TILE_COLUMNS), ir.VectorType(_INT32, _TILE_COLUMNS))
    values = builder.fmul(builder.sitofp(integers, floats), emitter.load(emitter.advance(scales, column), floats))
    values = builder.fmul(values, emitter.broadcast(peak, _TILE_COLUMNS))
    values = builder.fadd(values, emitter.load(emitter.advance(bias, column), floats))
    emitter.store(values, emitter.advance(output, builder.add(offset, column)))
