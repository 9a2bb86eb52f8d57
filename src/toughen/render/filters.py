"""Blurring, resizing and noise for planar uint8 images (3, H, W). Blurring and resizing follow Pillow."""

import math
from statistics import NormalDist

import numpy as np

from toughen.core.jit import compile_kernel
from toughen.core.simd import NARROW_WIDTH, WIDE_WIDTH, load_vector, make_wide_zeros, store_vector, transpose_block

_QUANTILE_BITS = 12
_NORMAL_QUANTILES = np.array(
    [NormalDist().inv_cdf((index + 0.5) / 2**_QUANTILE_BITS) for index in range(2**_QUANTILE_BITS)], np.float32
)

type _Filter = tuple[np.ndarray, np.ndarray]
"""For each output pixel along an axis, the index of its first input pixel, and the weights from there on."""


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return `image` after three box filters whose total standard deviation is `sigma` pixels.

    Gwosdek et al., "Theoretical Foundations of Gaussian Convolution by Extended Box Filtering".
    """
    variance = sigma**2 / 3
    radius = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    end_weight = (2 * radius + 1) * (radius * (radius + 1) - 3 * variance) / (6 * (variance - (radius + 1) ** 2))
    box = np.array([end_weight, *[1] * (2 * radius + 1), end_weight]) / (2 * (radius + end_weight) + 1)
    kernel = np.convolve(np.convolve(box, box), box).astype(np.float32)
    filters = ((np.arange(length) - len(kernel) // 2, kernel[None].repeat(length, 0)) for length in image.shape[1:])
    return _apply_filters(image, *filters)


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return `image` at `width` × `height` pixels, with an anti-aliasing bilinear filter."""
    return _apply_filters(image, _build_tent_filter(image.shape[1], height), _build_tent_filter(image.shape[2], width))


@compile_kernel
def blur_along_line(image: np.ndarray, length: float, angle: float) -> np.ndarray:
    """Return the mean of copies of `image` that are shifted along a line of `length` pixels at `angle` radians."""
    _, height, width = image.shape
    radius = math.ceil(length / 2)
    offsets = np.linspace(-length / 2, length / 2, 2 * radius + 1)
    padded, totals = np.empty((height, width + 2 * radius), np.uint8), np.empty(width, np.int32)
    result, scale = np.empty_like(image), np.float32(1 / len(offsets))
    for channel in range(3):
        for y in range(height):
            for x in range(radius):
                padded[y, x], padded[y, radius + width + x] = image[channel, y, 0], image[channel, y, width - 1]
            for x in range(width):
                padded[y, np.uintp(radius + x)] = image[channel, y, x]
        for y in range(height):
            totals[:] = 0
            for offset in offsets:
                row = min(max(y + round(offset * math.sin(angle)), 0), height - 1)
                left = radius + round(offset * math.cos(angle))
                for x in range(width):
                    totals[x] += padded[row, np.uintp(left + x)]
            for x in range(width):
                result[channel, y, x] = np.float32(totals[x]) * scale + np.float32(0.5)
    return result


@compile_kernel
def add_noise(levels: np.ndarray, deviation: float, seed: int) -> None:
    """Add Gaussian noise with a standard `deviation` in gray levels to the flat uint8 array `levels`, in place."""
    offsets = np.floor(_NORMAL_QUANTILES * np.float32(deviation) + np.float32(0.5)).astype(np.int32)
    noise, mask = np.empty(len(levels) + 3, np.int32), np.uint64(len(offsets) - 1)
    # SplitMix64, by Steele, Lea and Flood. Each of its outputs selects four quantiles.
    state = np.uint64(seed) * np.uint64(0xD1342543DE82EF95)
    for start in range(0, len(levels), 4):
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
        for part in range(4):
            noise[np.uintp(start + part)] = offsets[bits >> np.uint64(16 * part) & mask]
    for index in range(len(levels)):
        levels[index] = min(max(np.int32(levels[index] + noise[index]), np.int32(0)), np.int32(255))


@compile_kernel
def _build_tent_filter(input_length: int, output_length: int) -> _Filter:
    scale = input_length / output_length
    radius = max(scale, 1.0)
    starts, weights = np.empty(output_length, np.intp), np.zeros((output_length, math.ceil(2 * radius)), np.float32)
    for index in range(output_length):
        center, total = (index + 0.5) * scale - 0.5, 0.0
        starts[index] = max(math.floor(center - radius) + 1, 0)
        for tap in range(min(weights.shape[1], input_length - starts[index])):
            weights[index, tap] = max(1 - abs(starts[index] + tap - center) / radius, 0)
            total += weights[index, tap]
        for tap in range(weights.shape[1]):
            weights[index, tap] /= total
    return starts, weights


@compile_kernel
def _apply_filters(image: np.ndarray, vertical: _Filter, horizontal: _Filter) -> np.ndarray:
    _, height, width = image.shape
    result = np.empty((3, len(vertical[0]), len(horizontal[0])), np.uint8)
    # Rows are padded to whole vectors, and so is their count.
    stride = -(-max(width, result.shape[1], result.shape[2]) // WIDE_WIDTH) * WIDE_WIDTH
    plane, transposed = np.zeros((max(height, stride), stride), np.float32), np.zeros((stride, stride), np.float32)
    for channel in range(3):
        for y in range(height):
            for x in range(width):
                plane[y, x] = image[channel, y, x]
        _filter_and_transpose(plane, height, width, vertical, transposed)
        _filter_and_transpose(transposed, width, result.shape[1], horizontal, plane)
        for y in range(result.shape[1]):
            for x in range(result.shape[2]):
                result[channel, y, x] = np.int32(plane[y, x] + np.float32(0.5))
    return result


@compile_kernel
def _filter_and_transpose(source: np.ndarray, height: int, width: int, row_filter: _Filter, target: np.ndarray) -> None:
    """Filter the `height` × `width` corner of `source` vertically, repeating its edge rows. Write the transpose."""
    (starts, weights), stride, zeros = row_filter, source.shape[1], make_wide_zeros()
    rows = np.zeros((NARROW_WIDTH, stride), np.float32)
    for top in range(0, len(starts), NARROW_WIDTH):
        for index in range(top, min(top + NARROW_WIDTH, len(starts))):
            for x in range(0, width, WIDE_WIDTH):
                total = zeros
                for tap in range(weights.shape[1]):
                    row = min(max(starts[np.uintp(index)] + tap, 0), height - 1)
                    total = total + weights[np.uintp(index), tap] * load_vector(zeros, source, row * stride + x)
                store_vector(total, rows, (index - top) * stride + x)
        for x in range(0, width, NARROW_WIDTH):
            transpose_block(rows, x, target, x * stride + top, stride)
