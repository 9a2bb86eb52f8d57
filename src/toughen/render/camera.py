"""Simulation of a low-quality camera: haze, blur, automatic gain, noise, tone curve and JPEG compression."""

import math

import imagecodecs
import numpy as np

from toughen.core.jit import compile_kernel
from toughen.render.filters import add_noise, blur_along_line, blur_image, resize_image
from toughen.render.scene import Scene

MID_GRAY = 0.46
# Applies to encoded values, which are square roots of linear light, so this is six stops in either direction.
MAX_GAIN = 8.0
HAZE_LEVEL = 0.8
_GRADING_CHUNK_LENGTH = 1024
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)


def apply_camera_effects(image: np.ndarray, scene: Scene, target_brightness: float = MID_GRAY) -> None:
    """Apply the scene's camera effects in place, in the order of a real camera: lens, sensor, processing, encoding.

    Args:
        image: uint8 (3, H, W), overwritten with the result.
        scene: The parameters of the effects.
        target_brightness: The value of `measure_brightness`, from 0 to 1, that automatic gain aims at in the result.
    """
    _, height, width = image.shape
    result = image
    if scene.haze:
        result = _apply_curve(result, np.sqrt((1 - scene.haze) * _LEVELS**2 + scene.haze * HAZE_LEVEL**2))
    if scene.motion_blur:
        angle = np.random.default_rng(scene.seed).uniform(0, math.pi)
        result = blur_along_line(result, scene.motion_blur * width, angle)
    if scene.blur:
        result = blur_image(result, scene.blur * width)
    if scene.resolution < 1:
        sensor_width = max(1, round(width * scene.resolution))
        sensor_height = max(1, round(height * scene.resolution))
        result = resize_image(result, sensor_width, sensor_height)
    if scene.auto_gain:
        result = _apply_curve(result, _LEVELS * _find_gain(result, scene, target_brightness) ** scene.auto_gain)
    if scene.noise:
        add_noise(result.reshape(-1), 255.0 * scene.noise, scene.seed % 2**63)
    if (scene.tint, scene.contrast, scene.gamma, scene.saturation) != ((1, 1, 1), 1, 1, 1):
        curves = 255 * _apply_tone_curve(_LEVELS * np.sqrt(np.array(scene.tint, np.float32))[:, None], scene)
        _apply_color_grading(result.reshape(3, -1), curves.astype(np.float32), np.float32(scene.saturation))
    if scene.jpeg < 100:
        result = _compress_as_jpeg(result, scene.jpeg)
    if result is not image:
        image[:] = resize_image(result, width, height) if scene.resolution < 1 else result


def measure_brightness(image: np.ndarray) -> float:
    """Measure the brightness of the central half of the image's width and height.

    Args:
        image: uint8 (3, H, W).

    Returns:
        The square root of the mean linear light, from 0 to 1.
    """
    return math.sqrt(_compute_center_histogram(image) @ _LEVELS**2)


def _compute_center_histogram(image: np.ndarray) -> np.ndarray:
    _, height, width = image.shape
    center = image[:, height // 4 : height - height // 4 : 2, width // 4 : width - width // 4 : 2]
    return np.bincount(center.ravel(), minlength=256) / center.size


def _find_gain(image: np.ndarray, scene: Scene, target_brightness: float) -> float:
    """Interpolate the gain over a grid of candidates, since clipping and the tone curve make brightness nonlinear."""
    gains = np.geomspace(1 / MAX_GAIN, MAX_GAIN, 13, dtype=np.float32)
    brightnesses = np.sqrt(_apply_tone_curve(gains[:, None] * _LEVELS, scene) ** 2 @ _compute_center_histogram(image))
    return float(np.interp(target_brightness, brightnesses, gains))


def _apply_tone_curve(levels: np.ndarray, scene: Scene) -> np.ndarray:
    """Apply an S-curve whose slope at 0.5 is `scene.contrast`, then `scene.gamma`. A gamma of 2 gives linear values."""
    levels = np.minimum(levels, 1)
    powers = levels**scene.contrast
    return (powers / (powers + (1 - levels) ** scene.contrast)) ** scene.gamma


def _apply_curve(image: np.ndarray, curve: np.ndarray) -> np.ndarray:
    """Map uint8 `image` through `curve`, a lookup table of 256 values from 0 to 1."""
    return (255 * curve + 0.5).clip(0, 255).astype(np.uint8).take(image)


@compile_kernel
def _apply_color_grading(pixels: np.ndarray, curves: np.ndarray, saturation: np.float32) -> None:
    """Map uint8 `pixels` (3, N) in place through `curves` (3, 256), then scale their chroma by `saturation`."""
    colors = np.empty((3, _GRADING_CHUNK_LENGTH), np.float32)
    for start in range(0, pixels.shape[1], _GRADING_CHUNK_LENGTH):
        count = min(_GRADING_CHUNK_LENGTH, pixels.shape[1] - start)
        # The table lookups have their own loop, so that the arithmetic vectorizes.
        for channel in range(3):
            for i in range(count):
                colors[channel, i] = curves[channel, pixels[channel, np.uintp(start + i)]]
        for channel in range(3):
            for i in range(count):
                luma = (
                    np.float32(0.299) * colors[0, i]
                    + np.float32(0.587) * colors[1, i]
                    + np.float32(0.114) * colors[2, i]
                )
                level = luma + saturation * (colors[channel, i] - luma) + np.float32(0.5)
                pixels[channel, np.uintp(start + i)] = np.int32(min(max(level, np.float32(0)), np.float32(255)))


def _compress_as_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Return `image` after JPEG encoding and decoding. Pillow gives the same pixels, with far more overhead."""
    content = imagecodecs.jpeg8_encode(np.stack(list(image), axis=2), level=quality, subsampling="420")
    return np.ascontiguousarray(imagecodecs.jpeg8_decode(content).transpose(2, 0, 1))
