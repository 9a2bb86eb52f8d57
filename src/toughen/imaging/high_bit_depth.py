"""Images of more than 8 bits per channel: decoding them, and selecting the values that map to black and white.

Pillow either truncates such images to their high byte or cannot read them.
"""

import random
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

Levels = tuple[float, float]
"""The stored values (black, white) that map to 0 and 255."""

MAX_PIXELS = 300_000_000
HEADER_BYTES = 4096
HIGH_BIT_DEPTH_EXTENSIONS = (".png", ".apng", ".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".jp2")

# Sample sizes for estimating levels: headers per extension, decoded files, and values per image.
MAX_SAMPLED_HEADERS, MAX_SAMPLED_FILES, MAX_SAMPLED_VALUES = 2000, 256, 2**18
# Geospatial rasters mark missing data with these values, or with the lowest float.
NO_DATA_VALUES, MAX_ABSOLUTE_VALUE = (-9999, -32768), 1e30

# A maximum below the first is on the scale 0..1, which resampling may overshoot. One above the second is in counts.
_MAX_FRACTION, _MIN_COUNT = 1.5, 100
_STANDARD_WHITES = (1, 255, 65535)
# A maximum from W/2 up to a standard white level W maps to W. A maximum below W/4 is itself the white level.
_LOG_MAXIMA = np.log([white * fraction for white in _STANDARD_WHITES for fraction in (1 / 4, 1 / 2, 1)])
_LOG_WHITES = np.log([white * fraction for white in _STANDARD_WHITES for fraction in (1 / 4, 1, 1)])

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000_SIGNATURE = b"\0\0\0\x0cjP  "
# Values of the TIFF tags PhotometricInterpretation and ExtraSamples.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = 0, 1, 2, 3
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_ORIENTATION_TAG = 274
# Values of the TIFF tag Compression that Pillow's libtiff decodes: none, LZW, both JPEGs, both Deflates and PackBits.
_PILLOW_COMPRESSIONS = (1, 5, 6, 7, 8, 32946, 32773)


class HighBitDepthImage(NamedTuple):
    """An image before its conversion to 8 bits.

    Attributes:
        values: The stored values, (H, W, 1) or (H, W, 3). Larger is brighter.
        alpha: The opacity (H, W) in 0..1, if the image has one.
        orientation: The EXIF orientation of a TIFF.
        profile: The ICC profile of a TIFF.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    orientation: int = 1
    profile: bytes | None = None

    @classmethod
    def from_channels(cls, array: np.ndarray) -> HighBitDepthImage:
        """Return the image in `array`, (H, W) or (H, W, C), which is gray or RGB with optional alpha last."""
        array = np.atleast_3d(array)
        if array.shape[2] not in (2, 4):
            return cls(array)
        alpha = array[..., -1].astype(np.float32)
        opaque_value = next((value for value in (1, 255) if alpha.max() <= value), 65535)
        return cls(array[..., :-1], alpha / opaque_value)


def is_high_bit_depth(file: IO[bytes], header: bytes) -> bool:
    """Return whether `decode_high_bit_depth` applies to the seekable `file`, which starts with `header`."""
    if header.startswith(b"\x89PNG"):
        return header[24:25] == b"\x10"
    if header.startswith(_JPEG_2000_SIGNATURE):
        # The low 7 bits of this byte are the bit depth minus 1.
        depth_byte = header.partition(b"ihdr")[2][10:11]
        return bool(depth_byte) and ord(depth_byte) & 127 >= 8
    if header.startswith((b"P5", b"P6")):
        with Image.open(file, formats=["PPM"]) as image:
            return _get_netpbm_max_value(image) > 255
    if header.startswith(_TIFF_SIGNATURES):
        import tifffile

        file.seek(0)
        with tifffile.TiffFile(file, name="image.tif") as tiff:
            page = tiff.pages.first
            is_gray_or_rgb = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
            return is_gray_or_rgb and page.dtype is not None and page.dtype not in (np.uint8, bool)
    return False


def requires_tifffile(file: IO[bytes], header: bytes) -> bool:
    """Return whether `file`, which starts with `header`, is an 8-bit TIFF with bands or a codec that Pillow lacks."""
    if not header.startswith(_TIFF_SIGNATURES):
        return False
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image.tif") as tiff:
        page = tiff.pages.first
    if page.dtype != np.uint8 or page.bitspersample != 8 or page.photometric > _PALETTE:
        return False
    has_straight_alpha = page.extrasamples == (_STRAIGHT_ALPHA,)
    has_extra_bands = page.samplesperpixel > (4 if page.photometric == _RGB else 1 + has_straight_alpha)
    return has_extra_bands or page.compression not in _PILLOW_COMPRESSIONS


def decode_high_bit_depth(file: IO[bytes], header: bytes) -> HighBitDepthImage:
    """Decode a TIFF, PNG, Netpbm or JPEG 2000 file at its full bit depth.

    Args:
        file: A seekable file for which `is_high_bit_depth` or `requires_tifffile` is true.
        header: Its first `HEADER_BYTES` bytes.

    Returns:
        The first image in the file.

    Raises:
        Exception: Whichever type the decoder raises for a damaged or oversized file.
    """
    import imagecodecs

    if header.startswith(_TIFF_SIGNATURES):
        return _decode_tiff(file)
    with Image.open(file, formats=["PNG", "PPM", "JPEG2000"]) as image:
        require_pixel_limit(*image.size)
        if image.format == "PPM":
            shape = image.height, image.width, len(image.getbands())
            file.seek(image.tile[0].offset)
            return HighBitDepthImage(np.frombuffer(file.read(), ">u2", np.prod(shape)).reshape(shape))
    file.seek(0)
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
    return HighBitDepthImage.from_channels(decode(file.read()))


def require_pixel_limit(width: int, height: int) -> None:
    """Raise Pillow's `DecompressionBombError` if `width` times `height` exceeds `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def estimate_intensity_levels(paths: Sequence[str]) -> Levels | None:
    """Estimate one intensity scale for a data set, from a deterministic sample of its files.

    Args:
        paths: The image files. Unreadable ones are ignored.

    Returns:
        The levels (black, white), or None if every sampled file has 8 bits per channel.
    """
    paths_by_extension: dict[str, list[str]] = {extension: [] for extension in HIGH_BIT_DEPTH_EXTENSIONS}
    for path in paths:
        extension = path[path.rfind(".") :].lower()
        if extension in paths_by_extension:
            paths_by_extension[extension].append(path)
    high_bit_depth_paths: list[str] = []
    for extension_paths in paths_by_extension.values():
        high_bit_depth_paths += filter(_is_high_bit_depth_file, _sample_paths(extension_paths, MAX_SAMPLED_HEADERS))
    value_ranges = list(filter(None, map(_read_value_range, _sample_paths(high_bit_depth_paths, MAX_SAMPLED_FILES))))
    if not value_ranges:
        return None
    # Exclude outliers, so that one overexposed image does not reduce the contrast of all the others.
    low, high = _compute_robust_range(np.array(value_ranges).ravel(), 0.03)
    return _select_levels(low, high)


def convert_to_8_bit(image: HighBitDepthImage, levels: Levels | None) -> Image.Image:
    """Scale an image linearly to 0..255.

    Args:
        image: The stored values.
        levels: The values that map to 0 and 255, or None to estimate them from `image`. They are also estimated if
            one of `image` and `levels` is on the scale 0..1 and the other is in counts.

    Returns:
        A PIL image in mode L, LA, RGB or RGBA. Values outside `levels` are clipped, and NaN becomes 0.
    """
    if not levels or _has_other_unit(image, levels):
        low, high = _estimate_value_range(image) or (0, 1)
        levels = _select_levels(low, high)
    black, white = levels
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = image.values.astype(np.result_type(image.values.dtype, np.float32))
        scaled -= black
        scaled *= 255 / (white - black)
    if image.alpha is not None:
        scaled = np.dstack([scaled, 255 * image.alpha])
    pixels = np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _has_other_unit(image: HighBitDepthImage, levels: Levels) -> bool:
    """Return whether `levels` would make `image` blank, because one is on the scale 0..1 and the other in counts."""
    white, is_float = levels[1], image.values.dtype.kind == "f"
    has_fractional_levels = 0 < white < _MAX_FRACTION
    if not (has_fractional_levels or is_float):
        return False
    low, high = _estimate_value_range(image) or (0, 0)
    if has_fractional_levels:
        return high > _MIN_COUNT
    return white > _MIN_COUNT and -_MAX_FRACTION < low < high < _MAX_FRACTION


def _get_netpbm_max_value(image: Image.Image) -> int:
    codec, _, _, arguments = image.tile[0]  # type: ignore[attr-defined]
    if codec == "ppm":
        return arguments[-1]
    return 65535 if image.mode == "I" else 255


def _decode_tiff(file: IO[bytes]) -> HighBitDepthImage:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image.tif") as tiff:
        page = tiff.pages.first
        require_pixel_limit(page.imagewidth, page.imagelength)
        # tifffile would pad a truncated compressed strip with black.
        strip_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if page.compression != tifffile.COMPRESSION.NONE and max(strip_ends) > tiff.filehandle.size:
            raise EOFError("the pixel data extends past the end of the file")
        # Channels are either planar or interleaved, and the other axis has length 1.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        max_value = 2**page.bitspersample - 1 if samples.dtype.kind == "u" else 1
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
        values = samples[..., : 3 if samples.shape[2] - has_alpha >= 3 else 1]
        if page.photometric == _PALETTE and page.colormap is not None:
            values = page.colormap.T[samples[..., 0]] >> 8
        alpha = None
        if has_alpha:
            alpha = samples[..., -1].astype(np.float32) / max_value
            if page.extrasamples[-1] == _PREMULTIPLIED_ALPHA:
                values = values / np.maximum(alpha, 1e-6)[..., None]
        # Without the tag, tifffile assumes white-is-zero, as in a fax. Cameras that omit it use black-is-zero.
        if page.photometric == _WHITE_IS_ZERO and "PhotometricInterpretation" in page.tags:
            values = max_value - values
        return HighBitDepthImage(values, alpha, page.tags.valueof(_ORIENTATION_TAG, 1), page.iccprofile)


def _select_levels(low: float, high: float) -> Levels:
    """Return a standard scale if the range from `low` to `high` covers much of it, and otherwise that range.

    The result is continuous in `low` and `high`, so that similar images get similar levels.
    """
    if low == high:
        is_fractional = high % 1 != 0
        if is_fractional and high <= 255:
            return 0.0, 1.0 if high <= 1 else 255.0
        return 0.0, float(max(high, 65535))
    black, white = min(low, 0), high
    if _LOG_MAXIMA[0] < np.log(max(high, 1e-9)) < _LOG_MAXIMA[-1]:
        white = round(float(np.exp(np.interp(np.log(high), _LOG_MAXIMA, _LOG_WHITES))), 6)
    # Signed data has no standard white level. Slight noise below zero does not count as signed.
    white += float(np.interp(black / (high - low), (-0.2, 0), (1, 0))) * (high - white)
    stretch_weight = float(np.interp((high - low) / (white - black), (1 / 8, 1 / 4), (1, 0)))
    return black + stretch_weight * (low - black), white + stretch_weight * (high - white)


def _estimate_value_range(image: HighBitDepthImage) -> tuple[float, float] | None:
    """Return the robust range of the visible, valid values of `image`, or None if it has none."""
    values = (image.values if image.alpha is None else image.values[image.alpha > 0]).ravel()
    if values.size > MAX_SAMPLED_VALUES:
        values = values[np.random.default_rng(0).integers(values.size, size=MAX_SAMPLED_VALUES)]
    values = values.astype(np.float64)
    values = values[(np.abs(values) < MAX_ABSOLUTE_VALUE) & ~np.isin(values, NO_DATA_VALUES)]
    return _compute_robust_range(values, 0.002) if values.size else None


def _compute_robust_range(values: np.ndarray, max_outlier_fraction: float) -> tuple[float, float]:
    """Return the minimum and maximum without distant outliers, such as hot pixels, at either end."""
    sorted_values = np.sort(values)
    trim_count = int(max_outlier_fraction * len(values))
    if trim_count == 0 and len(values) >= 16:
        trim_count = 1
    low, high = sorted_values[trim_count], sorted_values[-1 - trim_count]
    margin = 3 * (high - low)
    if margin:
        sorted_values = sorted_values[(low - margin <= sorted_values) & (sorted_values <= high + margin)]
    return float(sorted_values[0]), float(sorted_values[-1])


def _sample_paths(paths: list[str], max_count: int) -> list[str]:
    return paths if len(paths) <= max_count else random.Random(0).sample(paths, max_count)


def _is_high_bit_depth_file(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return is_high_bit_depth(file, file.read(HEADER_BYTES))
    except Exception:  # An unreadable file is reported later, when the data set is decoded.
        return False


def _read_value_range(path: str) -> tuple[float, float] | None:
    try:
        with open(path, "rb") as file:
            return _estimate_value_range(decode_high_bit_depth(file, file.read(HEADER_BYTES)))
    except Exception:  # An unreadable file is reported later, when the data set is decoded.
        return None
