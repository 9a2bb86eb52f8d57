import io
import random

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageFilter
from scipy import ndimage, stats

from toughen import Scene
from toughen.render.camera import apply_camera_effects
from toughen.render.composition.backgrounds import build_background, pack_background
from toughen.render.filters import add_noise, blur_along_line, blur_image, resize_image
from toughen.render.surface import unpack_texture

IMAGE = Image.fromarray(skimage.data.coffee()[100:171, 200:293])


def to_planes(image):
    return np.array(image.convert("RGB").split())


@pytest.mark.parametrize("sigma", [0.05, 0.4, 1.3, 5])
def test_blur_matches_pillow(sigma):
    errors = blur_image(to_planes(IMAGE), sigma).astype(int) - to_planes(IMAGE.filter(ImageFilter.GaussianBlur(sigma)))
    assert np.abs(errors[:, 15:-15, 15:-15]).max() <= 2
    assert np.abs(errors).mean() < 0.6


@pytest.mark.parametrize("size", [(1, 1), (30, 22), (92, 70), (93, 200), (150, 9)])
def test_resize_matches_pillow(size):
    expected = to_planes(IMAGE.resize(size, Image.Resampling.BILINEAR))
    np.testing.assert_allclose(resize_image(to_planes(IMAGE), *size), expected, atol=1)


@pytest.mark.parametrize(("angle", "axis"), [(0, 2), (np.pi / 2, 1)])
def test_motion_blur_along_an_axis_is_a_box_filter(angle, axis):
    expected = ndimage.uniform_filter1d(to_planes(IMAGE).astype(float), 7, axis, mode="nearest")
    np.testing.assert_allclose(blur_along_line(to_planes(IMAGE), 6.0, angle), expected, atol=0.51)


def test_noise_is_gaussian_and_independent_across_pixels_and_seeds():
    levels = np.full((2, 50_001), 128, np.uint8)
    for seed, row in enumerate(levels):
        add_noise(row, 20.0, seed)
    assert (levels.mean(), levels.std(), stats.kurtosis(levels[0])) == pytest.approx((128, 20, 0), abs=0.2)
    shifted_rows = [np.roll(row, shift) for row in levels for shift in (0, 1, 4)]
    np.testing.assert_allclose(np.corrcoef(shifted_rows), np.eye(6), atol=0.02)


@pytest.mark.parametrize("quality", [1, 40, 99])
def test_jpeg_effect_matches_pillow(quality):
    buffer, planes = io.BytesIO(), to_planes(IMAGE)
    IMAGE.save(buffer, "JPEG", quality=quality)
    apply_camera_effects(planes, Scene(jpeg=quality))
    np.testing.assert_allclose(planes, to_planes(Image.open(buffer)), atol=1)


@pytest.mark.parametrize("factor", [1, 2, 5, 16])
def test_background_is_reduced_as_by_pillow(factor):
    image = IMAGE.resize((80, 80))
    texture = build_background(80 // factor, pack_background(image), False, 1, random.Random(0), False).texture
    np.testing.assert_allclose(unpack_texture(texture), image.reduce(factor).convert("RGBA"), atol=1)
