"""Conversion from the color space that a file declares to sRGB."""

import functools
import io
import itertools
import re
import struct

import numpy as np
from PIL import Image, ImageCms

# The color primaries codes of ITU-T H.273.
SRGB, BT2020, DISPLAY_P3 = 1, 9, 12
# The chromaticities (x, y) of red, green and blue. All three color spaces have the white point D65.
PRIMARIES = {
    SRGB: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DISPLAY_P3: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}
D65 = (0.3127, 0.3290)
# Pillow does not expose the primaries code of these formats, so it is read from the file header.
_PRIMARIES_PATTERN_BY_FORMAT = {"PNG": rb"\0\0\0\x04cICP(.)", "AVIF": rb"colrnclx\0(.)"}


def read_color_profile(image: Image.Image, header: bytes = b"") -> bytes | None:
    """Read the color space that an image declares.

    Args:
        image: An image as Pillow opened it.
        header: The first bytes of its file.

    Returns:
        The embedded ICC profile, an equivalent profile for a BT.2020 or Display P3 primaries code, or None.
    """
    if profile := image.info.get("icc_profile"):
        return profile
    primaries_code = image.info.get("nclx_profile", {}).get("color_primaries")
    if image.format in _PRIMARIES_PATTERN_BY_FORMAT:
        match = re.search(_PRIMARIES_PATTERN_BY_FORMAT[image.format], header, re.DOTALL)
        if match:
            primaries_code = ord(match[1])
    return _build_profile(primaries_code) if primaries_code in (BT2020, DISPLAY_P3) else None


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return a new sRGB image from `image`, in mode RGB, CMYK or L, and its ICC `profile`, if it has one."""
    transform = _build_transform(profile, image.mode) if isinstance(profile, bytes) else None
    return transform.apply(image) if transform else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if it is the identity or `profile` is invalid, which viewers ignore too."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # The transform is shared between threads, and its one-pixel cache is not thread-safe.
        transform = ImageCms.buildTransform(
            source_profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except OSError, ImageCms.PyCMSError:
        return None
    # Test a grid of colors, since a profile's name is unreliable: "sRGB linear" is not sRGB, and "c2" is.
    colors = list(itertools.product(range(0, 256, 17), repeat=3))
    probe = Image.fromarray(np.array([colors], np.uint8)).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


@functools.cache
def _build_profile(primaries_code: int) -> bytes:
    """Return the sRGB profile with its colorants replaced by those of `primaries_code`."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    offsets = [struct.unpack_from(">I", profile, profile.index(tag) + 4)[0] + 8 for tag in (b"rXYZ", b"gXYZ", b"bXYZ")]
    colorants = np.array([struct.unpack_from(">3i", profile, offset) for offset in offsets]).T
    colorants = colorants @ np.linalg.solve(_compute_rgb_to_xyz(SRGB), _compute_rgb_to_xyz(primaries_code))
    for offset, colorant in zip(offsets, colorants.T, strict=True):
        struct.pack_into(">3i", profile, offset, *colorant.round().astype(int))
    return bytes(profile)


def _compute_rgb_to_xyz(primaries_code: int) -> np.ndarray:
    *columns, white = ((x / y, 1, (1 - x - y) / y) for x, y in (*PRIMARIES[primaries_code], D65))
    matrix = np.array(columns).T
    return matrix * np.linalg.solve(matrix, white)
