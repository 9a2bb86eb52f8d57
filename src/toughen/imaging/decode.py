"""Decoding an image as a viewer displays it: upright, in sRGB, with 8 bits per channel and no transparency."""

import contextlib
import errno
import functools
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol, TypeIs

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, UnreadableImageError
from toughen.core.installation import FORMATS_INSTALL_COMMAND
from toughen.imaging.color_profiles import convert_to_srgb, read_color_profile
from toughen.imaging.formats import CAMERA_RAW, find_unsupported_format
from toughen.imaging.high_bit_depth import (
    HEADER_BYTES,
    MAX_PIXELS,
    HighBitDepthImage,
    Levels,
    convert_to_8_bit,
    decode_high_bit_depth,
    is_high_bit_depth,
    require_pixel_limit,
    requires_tifffile,
)
from toughen.imaging.vector import is_vector_image, rasterize_vector_image
from toughen.imaging.video import parse_frame_path, read_frame


class TensorLike(Protocol):
    """The static type of a `torch.Tensor`, which this package accepts without importing torch."""

    def detach(self) -> Any:
        """Return the tensor without its gradient history."""


ImageSource = PathLike | Image.Image | TensorLike | np.ndarray | bytes | IO[bytes]

# The limit on reading a file that Pillow cannot identify, which may be a large video.
MAX_REPAIR_BYTES = 2**27
BACKGROUND_COLOR = "white"
# An image is a white logo if a quarter of it is transparent, and this fraction of the rest is above this gray level.
MIN_WHITE_LOGO_FRACTION, MIN_WHITE_LOGO_LEVEL = 0.7, 225
WHITE_LOGO_BACKGROUND_COLOR = "#404040"
# The file's content selects among these, regardless of its extension. Pillow's EPS decoder would run Ghostscript.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".pgm", ".ppm", ".pbm", ".pnm", ".jp2", ".svg", ".pdf"),
)
_HEIF_PATTERN = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
# The operation that makes an image upright, for each value of the EXIF orientation tag.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class OutOfMemoryError(ToughenError, MemoryError):
    """Decoding ran out of memory. The file may be valid, so it is not skipped as unreadable."""


class _StoredImage(NamedTuple):
    """An 8-bit image before its transparency, ICC `profile` and EXIF `orientation` are applied."""

    image: Image.Image
    profile: bytes | None = None
    orientation: int = 1


def open_image(source: ImageSource, min_size: int | None = None, levels: Levels | None = None) -> Image.Image:
    """Decode an image, apply its orientation and color profile, and composite it on white.

    A white logo on transparency, which would vanish, is composited on dark gray.

    Args:
        source: A path, encoded bytes, a binary file object, a PIL image, an array of shape (H, W) or (H, W, C) with
            up to 4 channels, or a tensor of shape (3, H, W) or (1, H, W) that is uint8 or floating point in 0..1.
        min_size: If set, a large image may be downscaled, but its shorter side stays at least this many pixels.
        levels: The stored values (black, white) that map to 0 and 255 in an image of more than 8 bits per channel.
            By default they are estimated from the image.

    Returns:
        A PIL image in RGB mode.

    Raises:
        UnreadableImageError: If the file is missing, damaged, not an image or larger than `MAX_PIXELS`.
        OutOfMemoryError: If decoding runs out of memory.
        ToughenError: If `source` has an unsupported type, shape or range, or `levels` are not finite and increasing.
    """
    if levels is not None and not -np.inf < levels[0] < levels[1] < np.inf:
        raise ToughenError(f"Expected levels (black, white) with black below white, got {levels}.")
    if _is_tensor(source):
        return _convert_tensor(source)
    if isinstance(source, np.ndarray):
        return _normalize_image(_StoredImage(_convert_array(source, levels)), min_size)
    if isinstance(source, Image.Image):
        return _normalize_image(_load_pillow_image(source, levels), min_size)
    if frame := parse_frame_path(source):
        return _normalize_image(_StoredImage(read_frame(*frame)), min_size)
    is_binary_file = hasattr(source, "read") and not isinstance(source, io.TextIOBase)
    if not (is_binary_file or isinstance(source, str | os.PathLike | bytes)):
        raise ToughenError(
            "Expected a path, a PIL image, a tensor, an array, bytes or a file opened with 'rb', "
            f"got {type(source).__name__}."
        )
    with _open_encoded_image(source) as (file, header):
        return _normalize_image(_decode_file(file, header, min_size, levels), min_size)


def open_alpha_channel(source: PathLike | bytes) -> Image.Image | None:
    """Decode the transparency that `open_image` composites on white.

    Args:
        source: A path or encoded bytes.

    Returns:
        The upright opacity in mode L at full size, or None if the image has no transparency.

    Raises:
        UnreadableImageError: As for `open_image`.
    """
    if parse_frame_path(source):
        return None
    with _open_encoded_image(source) as (file, header):
        if header.startswith((b"\xff\xd8", b"%PDF")):
            return None
        image, _, orientation = _decode_file(file, header, None, None)
        if not image.has_transparency_data:
            return None
        return _apply_orientation(image.convert("RGBA").getchannel("A"), orientation)


def read_orientation(path: PathLike) -> int:
    """Return the EXIF orientation, from 1 to 8, that `open_image` applies to the image at `path`."""
    with _open_encoded_image(path) as (file, header):
        return _decode_file(file, header, 1, None).orientation


def to_pillow(image: TensorLike) -> Image.Image:
    """Return `image`, a uint8 CPU tensor (3, H, W), as a PIL image in RGB mode."""
    return Image.fromarray(image.detach().permute(1, 2, 0).numpy())


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as PNG bytes, at the fastest compression level."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


@functools.cache
def _configure_pillow() -> None:
    Image.register_open("HEIF", _open_heif, lambda header: bool(_HEIF_PATTERN.match(header)))
    # Pillow's default limit, which is global, would reject the 200-megapixel images of a phone camera.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def _open_heif(file: IO[bytes], filename: str | bytes) -> Any:
    """Open a HEIF file for Pillow. The decoder is imported on first use, because the light install may lack it."""
    import pillow_heif

    pillow_heif.options.THUMBNAILS = False
    return pillow_heif.HeifImageFile(file, filename)


def _open_binary(source: PathLike | bytes | IO[bytes]) -> IO[bytes]:
    if isinstance(source, str | os.PathLike):
        return open(source, "rb")
    if isinstance(source, bytes):
        return io.BytesIO(source)
    # Copy the content so that the caller's file stays open. Its position may be at the end after a write or a read.
    with contextlib.suppress(AttributeError, OSError):
        source.seek(0)
    return io.BytesIO(source.read())


@contextlib.contextmanager
def _open_encoded_image(source: PathLike | bytes | IO[bytes]) -> Iterator[tuple[IO[bytes], bytes]]:
    """Yield a seekable file and its header, and convert decoding errors to toughen's own."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    path = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    name = repr(path) if path else "the image"
    _configure_pillow()
    try:
        with _open_binary(source) as file:
            header = file.read(HEADER_BYTES)
            if not header:
                raise UnidentifiedImageError("the file is empty")
            if header.startswith((b"II", b"MM")) and find_unsupported_format(path) == CAMERA_RAW:
                raise UnidentifiedImageError("a TIFF decoder would return its thumbnail or sensor data")
            yield file, header
    except Exception as error:  # Decoders raise many different exception types on damaged data.
        if _is_out_of_memory(error):
            raise OutOfMemoryError(
                f"Ran out of memory while reading {name}. Free memory, downscale the image, or set OMP_NUM_THREADS=1 "
                "to read one image at a time."
            ) from error
        raise UnreadableImageError(f"Cannot read {name}: {_describe_error(error, path)}.") from error


def _decode_file(file: IO[bytes], header: bytes, min_size: int | None, levels: Levels | None) -> _StoredImage:
    if is_vector_image(header):
        return _StoredImage(rasterize_vector_image(file, header))
    is_8_bit_tiff = requires_tifffile(file, header)
    raw_image = decode_high_bit_depth(file, header) if is_8_bit_tiff or is_high_bit_depth(file, header) else None
    if raw_image is not None and header.startswith((b"II", b"MM")):
        converted = convert_to_8_bit(raw_image, (0, 255) if is_8_bit_tiff else levels)
        return _StoredImage(converted, raw_image.profile, raw_image.orientation)
    with _open_with_pillow(file) as image:
        require_pixel_limit(*image.size)
        if raw_image is not None:
            converted = convert_to_8_bit(raw_image, levels)
            return _StoredImage(converted, read_color_profile(image, header), _read_orientation(image))
        if min_size:
            image.draft(None, (min_size, min_size))
        return _load_pillow_image(image, levels, header)


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    with contextlib.suppress(UnidentifiedImageError, ValueError):
        return Image.open(file, formats=IMAGE_FORMATS)
    # Pillow parses EXIF while it opens a file, and rejects the file on some EXIF errors. Retry without the EXIF.
    file.seek(0)
    content, exif = _split_exif(file.read(MAX_REPAIR_BYTES))
    try:
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
    except UnidentifiedImageError:
        raise UnidentifiedImageError("it is not an image in a known format") from None
    image.info["exif"] = exif
    return image


def _split_exif(content: bytes) -> tuple[bytes, bytes]:
    """Return a JPEG, PNG or AVIF file with its EXIF hidden from Pillow, and that EXIF (empty for AVIF)."""
    if content.startswith(b"\x89PNG") and (offset := content.find(b"eXIf")) > 0:
        # A PNG chunk is a 4-byte length, a 4-byte type, the data and a 4-byte checksum.
        data_end = offset + 4 + int.from_bytes(content[offset - 4 : offset])
        return content[: offset - 4] + content[data_end + 4 :], content[offset + 4 : data_end]
    if content.startswith(b"\xff\xd8") and (offset := content.find(b"Exif\0")) > 0:
        # The 2-byte length of a JPEG segment includes itself.
        data_end = offset + int.from_bytes(content[offset - 2 : offset]) - 2
        return content.replace(b"Exif\0", b"Skip\0", 1), content[offset:data_end]
    if content[4:8] == b"ftyp":
        return content.replace(b"Exif", b"Skip", 1), b""
    return content, b""


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers display an image with invalid EXIF as it is stored.
        return 1


def _apply_orientation(image: Image.Image, orientation: object) -> Image.Image:
    if isinstance(orientation, int) and orientation in _TRANSPOSE_BY_ORIENTATION:
        return image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    return image


def _load_pillow_image(image: Image.Image, levels: Levels | None, header: bytes = b"") -> _StoredImage:
    # Loading applies and removes a TIFF's orientation tag, so it must precede `_read_orientation`.
    image.load()
    profile, orientation = read_color_profile(image, header), _read_orientation(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = convert_to_8_bit(HighBitDepthImage.from_channels(np.asarray(image)), levels)
    return _StoredImage(image, profile, orientation)


def _normalize_image(stored_image: _StoredImage, min_size: int | None) -> Image.Image:
    """Return the image without transparency, upright, downscaled towards `min_size`, and in sRGB."""
    image, profile, orientation = stored_image
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.new("L" if image.mode in ("L", "LA") else "RGB", image.size, _select_background_color(foreground))
        image.paste(foreground, mask=foreground)
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    image = _apply_orientation(image, orientation)
    reduction_factor = min(image.size) // (2 * min_size) if min_size else 1
    if reduction_factor > 1:
        image = image.reduce(reduction_factor)
    image = convert_to_srgb(image, profile)
    # Without metadata, a second `open_image` on the result does not apply the orientation or profile again.
    image.info = {}
    return image


def _select_background_color(image: Image.Image) -> str:
    """Return a color on which the content of the RGBA `image` is visible."""
    pixels = np.asarray(image.resize((min(image.width, 512), min(image.height, 512)), Image.Resampling.NEAREST))
    is_visible = pixels[..., 3] > 127
    if not 0 < is_visible.mean() <= 0.75:
        return BACKGROUND_COLOR
    white_fraction = (pixels[is_visible, :3].min(axis=1) > MIN_WHITE_LOGO_LEVEL).mean()
    # A white plate with dark print is legible on white. It has at most one run of pixels in each row.
    outline = is_visible[:, 1:] != is_visible[:, :-1]
    is_plate = white_fraction < 0.99 and outline.sum(axis=1).max() <= 2
    return (
        WHITE_LOGO_BACKGROUND_COLOR if white_fraction > MIN_WHITE_LOGO_FRACTION and not is_plate else BACKGROUND_COLOR
    )


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return bool(
        re.search("out of memory|insufficient memory|bad_alloc|^memory allocation(?!.*limit)", str(error).lower())
    )


def _describe_error(error: Exception, path: str) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has over {MAX_PIXELS // 10**6} megapixels. Downscale it"
    if isinstance(error, OSError) and error.errno:
        return f"{error.strerror}. Check the path"
    if isinstance(error, ModuleNotFoundError):
        return f"its format requires the module {error.name}. Run `{FORMATS_INSTALL_COMMAND}`, or convert it to JPEG"
    if unsupported_format := find_unsupported_format(path):
        return f"the {unsupported_format.name} format is not supported. {unsupported_format.fix}"
    if isinstance(error, UnidentifiedImageError):
        return f"{error}. Replace or remove it"
    return f"it is truncated or damaged ({error}). Replace or remove it"


def _convert_array(array: np.ndarray, levels: Levels | None) -> Image.Image:
    if (
        array.ndim not in (2, 3)
        or array.size == 0
        or np.atleast_3d(array).shape[2] > 4
        or array.dtype.kind not in "buif"
    ):
        raise ToughenError(
            f"Expected a numeric array of shape (H, W), (H, W, 3) or (H, W, 4), got {array.dtype} {array.shape}. "
            "If the channels come first, use .transpose(1, 2, 0)."
        )
    image = HighBitDepthImage.from_channels(array)
    # Arithmetic on an 8-bit image gives floats in 0..1, or wider integers in 0..255.
    default_white = 1 if array.dtype.kind in "bf" else 255
    if array.dtype in (np.uint8, bool) or (
        not levels and 0 <= image.values.min() <= image.values.max() <= default_white
    ):
        levels = 0, default_white
    if array.dtype == np.uint8 and image.alpha is not None:
        image = image._replace(alpha=array[..., -1] / np.float32(255))
    return convert_to_8_bit(image, levels)


def _is_tensor(source: object) -> TypeIs[TensorLike]:
    # No tensor can exist unless the caller has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.Tensor)


def _convert_tensor(source: TensorLike) -> Image.Image:
    tensor = source.detach()
    if tensor.ndim != 3 or tensor.shape[0] not in (1, 3) or tensor.numel() == 0:
        raise ToughenError(
            f"Expected an image of shape (3, H, W) or (1, H, W), got {tuple(tensor.shape)}. "
            "If the channels come last, use .permute(2, 0, 1)."
        )
    tensor = tensor.cpu()
    if str(tensor.dtype) != "torch.uint8":
        if not tensor.is_floating_point() or not -0.01 <= tensor.min() <= tensor.max() <= 1.01:
            raise ToughenError(
                f"Expected uint8, or floats in 0..1, got {tensor.dtype} from {tensor.min():g} to "
                f"{tensor.max():g}. Pass the image before it is normalized."
            )
        tensor = (tensor.float() * 255).round().clamp(0, 255).byte()
    return to_pillow(tensor.expand(3, -1, -1))
