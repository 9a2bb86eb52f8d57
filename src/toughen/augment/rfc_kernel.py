"""RFC on a CPU as one numba kernel, whose FFT takes less than half the time of torch's, SciPy's or OpenCV's.

Two real planes form one complex plane, which a real and symmetric filter keeps apart. Eight adjacent columns, a strip,
are transformed at once in SIMD vectors. Rows of the spectrum that lie outside the band are skipped.

Van Loan, "Computational Frameworks for the Fast Fourier Transform", describes the Stockham algorithm.
"""

import functools
import math

import numpy as np

from toughen.core.jit import compile_inlined_kernel, compile_kernel
from toughen.core.simd import NARROW_WIDTH, SimdVector, load_vector, make_narrow_zeros, store_vector, transpose_block

# A strip has the shape (length, 2, NARROW_WIDTH): for each row, the real and then the imaginary parts.
_ROW_SIZE = 2 * NARROW_WIDTH
# Planes are converted to and from strips in chunks of about this many pixels, which stay in the L1 cache.
_CHUNK_PIXELS = 2048


def swap_low_bands(images: np.ndarray, pairs: np.ndarray, radius: float) -> np.ndarray:
    """Apply RFC. With d = low(target − source), the mixes of a pair are source + d and target − d.

    Args:
        images: (B, C, H, W), uint8 or float32 in 0..1.
        pairs: The result of `sample_class_pairs`.
        radius: The cutoff frequency in cycles per image.

    Returns:
        A new batch, in which each mixed image is clamped.
    """
    images, output = np.ascontiguousarray(images), np.empty(images.shape, images.dtype)
    max_value = 255.0 if images.dtype == np.uint8 else 1.0
    _swap_planes(images, pairs, _build_filter(*images.shape[2:], radius), max_value, output)
    return output


@functools.lru_cache(maxsize=16)
def _build_filter(height: int, width: int, radius: float) -> tuple[np.ndarray, ...]:
    """Return the gains of each strip of the transposed spectrum, whether it has any, and both axes' twiddle factors."""
    rows, columns = (np.minimum(np.arange(length), length - np.arange(length)) for length in (height, width))
    mask = np.pad(np.sqrt(rows[:, None] ** 2 + columns**2) < radius, ((0, -height % NARROW_WIDTH), (0, 0)))
    gains = (mask.reshape(-1, NARROW_WIDTH, width).transpose(0, 2, 1) / (height * width)).astype(np.float32, order="C")
    twiddles = (np.exp(-2j * math.pi / length * np.arange(length)).astype(np.complex64) for length in (height, width))
    return gains, gains.any(axis=(1, 2)), *(factors.view(np.float32).reshape(-1, 2) for factors in twiddles)


@compile_inlined_kernel
def _load_row(strip: np.ndarray, row: int) -> tuple[SimdVector, SimdVector]:
    like = make_narrow_zeros()
    return load_vector(like, strip, row * _ROW_SIZE), load_vector(like, strip, row * _ROW_SIZE + NARROW_WIDTH)


@compile_inlined_kernel
def _store_row(parts: tuple[SimdVector, SimdVector], strip: np.ndarray, row: int) -> None:
    store_vector(parts[0], strip, row * _ROW_SIZE)
    store_vector(parts[1], strip, row * _ROW_SIZE + NARROW_WIDTH)


@compile_inlined_kernel
def _rotate(real: SimdVector, imaginary: SimdVector, twiddles: np.ndarray, index: int) -> tuple[SimdVector, SimdVector]:
    cosine, sine = twiddles[np.uintp(index), 0], twiddles[np.uintp(index), 1]
    return real * cosine - imaginary * sine, real * sine + imaginary * cosine


@compile_kernel
def _apply_radix_2(source: np.ndarray, target: np.ndarray, stride: int, twiddles: np.ndarray) -> None:
    distance = len(twiddles) // 2
    for start in range(0, distance, stride):
        for row in range(start, start + stride):
            (a_real, a_imag), (b_real, b_imag) = _load_row(source, row), _load_row(source, row + distance)
            _store_row((a_real + b_real, a_imag + b_imag), target, row + start)
            _store_row(_rotate(a_real - b_real, a_imag - b_imag, twiddles, start), target, row + start + stride)


@compile_kernel
def _apply_radix_4(source: np.ndarray, target: np.ndarray, stride: int, twiddles: np.ndarray) -> None:
    distance = len(twiddles) // 4
    for start in range(0, distance, stride):
        for row in range(start, start + stride):
            (a_real, a_imag), (c_real, c_imag) = _load_row(source, row), _load_row(source, row + 2 * distance)
            (b_real, b_imag), (d_real, d_imag) = (
                _load_row(source, row + distance),
                _load_row(source, row + 3 * distance),
            )
            a_real, a_imag, c_real, c_imag = a_real + c_real, a_imag + c_imag, a_real - c_real, a_imag - c_imag
            b_real, b_imag, d_real, d_imag = b_real + d_real, b_imag + d_imag, b_real - d_real, b_imag - d_imag
            first = row + 3 * start
            _store_row((a_real + b_real, a_imag + b_imag), target, first)
            _store_row(_rotate(c_real + d_imag, c_imag - d_real, twiddles, start), target, first + stride)
            _store_row(_rotate(a_real - b_real, a_imag - b_imag, twiddles, 2 * start), target, first + 2 * stride)
            _store_row(_rotate(c_real - d_imag, c_imag + d_real, twiddles, 3 * start), target, first + 3 * stride)


@compile_kernel
def _apply_odd_radix(source: np.ndarray, target: np.ndarray, stride: int, twiddles: np.ndarray, radix: int) -> None:
    length, distance = len(twiddles), len(twiddles) // radix
    for start in range(0, distance, stride):
        for row in range(start, start + stride):
            # Inputs j and radix − j are replaced with their sum and their difference.
            total_real, total_imag = _load_row(source, row)
            for j in range(1, radix // 2 + 1):
                front, back = row + j * distance, row + length - j * distance
                (a_real, a_imag), (b_real, b_imag) = _load_row(source, front), _load_row(source, back)
                _store_row((a_real + b_real, a_imag + b_imag), source, front)
                _store_row((a_real - b_real, a_imag - b_imag), source, back)
                total_real, total_imag = total_real + (a_real + b_real), total_imag + (a_imag + b_imag)
            first = row + (radix - 1) * start
            _store_row((total_real, total_imag), target, first)
            for k in range(1, radix // 2 + 1):
                a_real, a_imag = _load_row(source, row)
                b_real, b_imag, angle = make_narrow_zeros(), make_narrow_zeros(), 0
                for j in range(1, radix // 2 + 1):
                    angle += k * distance - (length if angle + k * distance >= length else 0)
                    cosine, sine = twiddles[np.uintp(angle), 0], twiddles[np.uintp(angle), 1]
                    sum_real, sum_imag = _load_row(source, row + j * distance)
                    difference_real, difference_imag = _load_row(source, row + length - j * distance)
                    a_real, a_imag = a_real + sum_real * cosine, a_imag + sum_imag * cosine
                    b_real, b_imag = b_real + difference_imag * sine, b_imag + difference_real * sine
                _store_row(_rotate(a_real - b_real, a_imag + b_imag, twiddles, k * start), target, first + k * stride)
                rotated = _rotate(a_real + b_real, a_imag - b_imag, twiddles, (radix - k) * start)
                _store_row(rotated, target, first + (radix - k) * stride)


@compile_kernel
def _transform_strip(result: np.ndarray, spare: np.ndarray, twiddles: np.ndarray) -> None:
    """Fourier-transform the first `len(twiddles)` rows of the strip `result` in place."""
    source, target, is_in_spare = result, spare, False
    stride, remaining_length, radix = 1, len(twiddles), 4
    while remaining_length > 1:
        while remaining_length % radix:
            radix = 2 if radix == 4 else (radix + 1) | 1
        is_in_spare = not is_in_spare
        # The last pass writes the rows that it reads, so an even radix can run in place.
        if remaining_length == radix and radix % 2 == 0:
            target, is_in_spare = result, False
        if radix == 4:
            _apply_radix_4(source, target, stride, twiddles)
        elif radix == 2:
            _apply_radix_2(source, target, stride, twiddles)
        else:
            _apply_odd_radix(source, target, stride, twiddles, radix)
        source, target, stride, remaining_length = target, source, stride * radix, remaining_length // radix
    for row in range(len(twiddles) if is_in_spare else 0):
        _store_row(_load_row(source, row), result, row)


@compile_kernel
def _filter_plane(plane: np.ndarray, buffers: np.ndarray, low_pass: tuple[np.ndarray, ...]) -> None:
    """Filter the strips of `plane` in place. The result has its real and imaginary parts exchanged.

    A forward transform between two such exchanges is the inverse transform.
    """
    gains, is_in_band, vertical_twiddles, horizontal_twiddles = low_pass
    transposed, spare, zeros = buffers[0], buffers[1], make_narrow_zeros()
    strip_count, strip_length = plane.shape[:2]
    for index in range(strip_count):
        _transform_strip(plane[index], spare, vertical_twiddles)
    for group in range(len(gains)):
        first_row = group * NARROW_WIDTH
        if not is_in_band[group]:
            for index in range(strip_count):
                for row in range(first_row, first_row + NARROW_WIDTH):
                    _store_row((zeros, zeros), plane, index * strip_length + row)
            continue
        for index in range(strip_count):
            for part in (0, NARROW_WIDTH):
                offset = (index * strip_length + first_row) * _ROW_SIZE + part
                transpose_block(plane, offset, transposed, index * NARROW_WIDTH * _ROW_SIZE + part, _ROW_SIZE)
        _transform_strip(transposed, spare, horizontal_twiddles)
        for row in range(len(horizontal_twiddles)):
            real, imaginary = _load_row(transposed, row)
            gain = load_vector(zeros, gains, (group * len(horizontal_twiddles) + row) * NARROW_WIDTH)
            _store_row((imaginary * gain, real * gain), transposed, row)
        _transform_strip(transposed, spare, horizontal_twiddles)
        for index in range(strip_count):
            for part in (0, NARROW_WIDTH):
                offset = (index * strip_length + first_row) * _ROW_SIZE + part
                transpose_block(transposed, index * NARROW_WIDTH * _ROW_SIZE + part, plane, offset, _ROW_SIZE)
    for index in range(strip_count):
        _transform_strip(plane[index], spare, vertical_twiddles)


@compile_kernel
def _copy_unmixed_images(images: np.ndarray, pairs: np.ndarray, output: np.ndarray) -> None:
    is_mixed = np.zeros(len(images), np.bool_)
    for target, source, is_mutual in pairs:
        is_mixed[target] = is_mixed[source if is_mutual else target] = True
    for index in range(len(images)):
        values, copies = images[index].reshape(-1), output[index].reshape(-1)
        for offset in range(0 if is_mixed[index] else len(values)):
            copies[offset] = values[offset]


@compile_kernel
def _load_difference(x: np.ndarray, y: np.ndarray, values: np.ndarray, plane: np.ndarray, part: int) -> None:
    """Write the planes `x` − `y` to the real or imaginary `part` of `plane`, through the buffer `values`."""
    (height, width), like = x.shape, make_narrow_zeros()
    x_values, y_values, chunk_height = x.reshape(-1), y.reshape(-1), (len(values) - NARROW_WIDTH) // width
    for top in range(0, height, chunk_height):
        row_count, start = min(chunk_height, height - top), np.uintp(top * width)
        for index in range(np.uintp(row_count * width)):
            values[index] = np.float32(x_values[start + index]) - np.float32(y_values[start + index])
        # The last strip may extend into the next row. Its extra columns never affect the others.
        for strip in range(len(plane)):
            for row in range(row_count):
                offset = (strip * plane.shape[1] + top + row) * _ROW_SIZE + part * NARROW_WIDTH
                store_vector(load_vector(like, values, row * width + strip * NARROW_WIDTH), plane, offset)


@compile_kernel
def _store_mixes(
    planes: tuple[np.ndarray, ...], is_mutual: bool, values: np.ndarray, plane: np.ndarray, part: int, max_value: float
) -> None:
    """With `planes` = (x, y, x's mix, y's mix), and d in `part` of `plane`, write y + d and, if `is_mutual`, x − d."""
    (height, width), like = planes[0].shape, make_narrow_zeros()
    x, y, mixed_x, mixed_y = planes[0].reshape(-1), planes[1].reshape(-1), planes[2].reshape(-1), planes[3].reshape(-1)
    lower, upper, rounding = np.float32(0), np.float32(max_value), np.float32(0.5 if max_value > 1 else 0)
    chunk_height = (len(values) - NARROW_WIDTH) // width
    for top in range(0, height, chunk_height):
        row_count, start = min(chunk_height, height - top), np.uintp(top * width)
        # In this order, the first strips overwrite the extra columns of the last.
        for strip in range(len(plane) - 1, -1, -1):
            for row in range(row_count):
                offset = (strip * plane.shape[1] + top + row) * _ROW_SIZE + part * NARROW_WIDTH
                store_vector(load_vector(like, plane, offset), values, row * width + strip * NARROW_WIDTH)
        for index in range(np.uintp(row_count * width)):
            mixed_x[start + index] = min(max(np.float32(y[start + index]) + values[index], lower), upper) + rounding
        for index in range(np.uintp(row_count * width if is_mutual else 0)):
            mixed_y[start + index] = min(max(np.float32(x[start + index]) - values[index], lower), upper) + rounding


@compile_kernel
def _swap_planes(
    images: np.ndarray, pairs: np.ndarray, low_pass: tuple[np.ndarray, ...], max_value: float, output: np.ndarray
) -> None:
    _copy_unmixed_images(images, pairs, output)
    _, channel_count, height, width = images.shape
    strip_count, plane_count = -(-width // NARROW_WIDTH), len(pairs) * channel_count
    # The extra row keeps the strips of a power-of-two height from competing for the same cache sets.
    plane = np.zeros((strip_count, len(low_pass[0]) * NARROW_WIDTH + 1, 2, NARROW_WIDTH), np.float32)
    buffers = np.zeros((2, max(height, strip_count * NARROW_WIDTH), 2, NARROW_WIDTH), np.float32)
    values = np.zeros(max(width, min(height * width, _CHUNK_PIXELS)) + NARROW_WIDTH, np.float32)
    for first in range(0, plane_count, 2):
        for part in range(min(2, plane_count - first)):
            pair, channel = divmod(first + part, channel_count)
            _load_difference(images[pairs[pair, 0], channel], images[pairs[pair, 1], channel], values, plane, part)
        _filter_plane(plane, buffers, low_pass)
        for part in range(min(2, plane_count - first)):
            pair, channel = divmod(first + part, channel_count)
            target, source = pairs[pair, 0], pairs[pair, 1]
            planes = images[target, channel], images[source, channel], output[target, channel], output[source, channel]
            _store_mixes(planes, pairs[pair, 2] != 0, values, plane, 1 - part, max_value)
