"""Unoptimized float64 reference implementations of the formulas in the papers."""

import numpy as np
from scipy.ndimage import gaussian_filter


def split_bands(image, radius):
    height, width = image.shape[-2:]
    spectrum = np.fft.fftshift(np.fft.fft2(np.asarray(image, np.float64)), axes=(-2, -1))
    rows, columns = np.ogrid[:height, :width]
    is_low = np.sqrt((rows - height // 2) ** 2 + (columns - width // 2) ** 2) < radius
    return [np.fft.ifft2(np.fft.ifftshift(spectrum * mask, axes=(-2, -1))).real for mask in (is_low, ~is_low)]


def swap_bands(x, y, radius):
    (x_low, x_high), (y_low, y_high) = split_bands(x, radius), split_bands(y, radius)
    return x_low + y_high, y_low + x_high


def recombine(x, y):
    axes = (-3, -2, -1)
    phase = np.angle(np.fft.fftn(np.asarray(x, np.float64), axes=axes))
    amplitude = np.abs(np.fft.fftn(np.asarray(y, np.float64), axes=axes))
    return np.fft.ifftn(amplitude * np.exp(1j * phase), axes=axes).real


def hybrid(x, y):
    low_x, low_y = (gaussian_filter(image, 0.5, mode="mirror", radius=1, axes=(-2, -1)) for image in (x, y))
    return recombine(low_x, low_y) + y - low_y
