"""Writing copies of images and videos with their predictions drawn on them."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageFont

from toughen.core.atomic_files import create_scratch_directory
from toughen.core.errors import ToughenError, escape_control_characters
from toughen.core.progress import logger, track_progress
from toughen.imaging.decode import open_image
from toughen.imaging.high_bit_depth import Levels
from toughen.imaging.video import iter_frames, read_video_header
from toughen.inference.file_copies import FileCopier
from toughen.inference.prediction import Prediction

KNOWN_COLOR, UNKNOWN_COLOR, _TEXT_COLOR = (20, 99, 199), (168, 80, 10), (255, 255, 255)
# The font size as a fraction of the image's longer side, and its minimum in pixels.
_FONT_FRACTION, _MIN_FONT_SIZE = 1 / 40, 12
# OpenCV's own font covers the Latin, Cyrillic and Hebrew scripts. The others are common on Linux, macOS and Windows.
_BUILT_IN_FONT = "sans"
_SYSTEM_FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf", "Arial Unicode.ttf"),
    *("arial.ttf", "msyh.ttc", "malgun.ttf"),
)
_JPEG_QUALITY = 92
_LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm")
# MPEG-4 Part 2. OpenCV's wheels have no H.264 encoder.
_VIDEO_CODEC = "mp4v"


class AnnotationWriter:
    """Writes annotated copies into one directory. It never overwrites a file, and a rerun adds only missing copies.

    Args:
        output_directory: The value of `--draw`.
        levels: The model's intensity levels, with which images of more than 8 bits are displayed.

    Raises:
        ToughenError: If `output_directory` is a file.
    """

    def __init__(self, output_directory: Path, levels: Levels | None = None) -> None:
        self.copier = FileCopier("--draw", output_directory)
        self._levels = levels

    def write_copies(self, predictions: Sequence[Prediction]) -> None:
        """Write a copy of each file of `predictions`: a video as MP4, and an image as PNG or JPEG."""
        predictions_by_path: dict[str, dict[Prediction, None]] = {}
        for prediction in predictions:
            # A path that was passed twice has each of its predictions twice.
            predictions_by_path.setdefault(str(prediction.path), {})[prediction] = None
        self.copier.delete_partial_copies()
        with tempfile.TemporaryDirectory(dir=create_scratch_directory()) as scratch_directory:
            for path in track_progress(predictions_by_path, "Drawing", len(predictions_by_path)):
                scratch_path = self._write_copy(path, list(predictions_by_path[path]), Path(scratch_directory))
                self.copier.copy_file(str(scratch_path), Path(Path(path).stem + scratch_path.suffix))
        logger.info(f"Wrote the annotated copies ({len(predictions_by_path):,}) to {self.copier.output_directory}.")

    def _write_copy(self, path: str, predictions: list[Prediction], scratch_directory: Path) -> Path:
        if predictions[0].frame is not None:
            scratch_path = scratch_directory / "copy.mp4"
            _write_video(path, predictions, scratch_path)
        else:
            scratch_path = scratch_directory / ("copy.png" if path.lower().endswith(_LOSSLESS_SUFFIXES) else "copy.jpg")
            pixels = draw_predictions(open_image(path, levels=self._levels), predictions)
            Image.fromarray(pixels).save(scratch_path, quality=_JPEG_QUALITY)
        return scratch_path


def draw_predictions(image: Image.Image, predictions: Sequence[Prediction]) -> np.ndarray:
    """Draw each prediction's box and caption. A prediction without a box has its caption in the top left corner.

    Args:
        image: The upright RGB image.
        predictions: Its predictions.

    Returns:
        A new uint8 array (H, W, 3).
    """
    pixels = np.array(image)
    font_size = max(_MIN_FONT_SIZE, round(_FONT_FRACTION * max(image.size)))
    colors = [UNKNOWN_COLOR if prediction.unknown else KNOWN_COLOR for prediction in predictions]
    for prediction, color in zip(predictions, colors, strict=True):
        if prediction.box:
            cv2.rectangle(pixels, prediction.box[:2], prediction.box[2:], color, max(2, font_size // 8))
    for prediction, color in zip(predictions, colors, strict=True):
        caption = "unknown" if prediction.unknown else f"{prediction.label} {prediction.confidence:.0%}"
        left, top, right, _ = prediction.box or (0, 0, image.width, 0)
        # A caption may be wider than its box, but a much wider one would cover those of the neighbors.
        max_width = min(image.width, 1.5 * (right - left))
        _draw_caption(pixels, escape_control_characters(caption), (left, top), color, font_size, max_width)
    return pixels


def _draw_caption(
    pixels: np.ndarray, text: str, corner: tuple[int, int], color: tuple[int, ...], font_size: int, max_width: float
) -> None:
    """Draw `text` above `corner`, shifted into the image, and at a smaller size if it is wider than `max_width`."""
    font, text = _select_font(text)

    def measure_width(size: int) -> int:
        return cv2.getTextSize((0, 0), text, (0, 0), font, size)[2] + size // 2

    font_size = max(_MIN_FONT_SIZE, min(font_size, int(font_size * max_width / measure_width(font_size))))
    width, height = measure_width(font_size), round(1.5 * font_size)
    left, top = max(0, min(corner[0], pixels.shape[1] - width)), max(0, corner[1] - height)
    pixels[top : top + height, left : left + width] = color
    cv2.putText(pixels, text, (left + font_size // 4, top + round(1.1 * font_size)), _TEXT_COLOR, font, font_size)


def _select_font(text: str) -> tuple[cv2.FontFace, str]:
    """Return the first font that has every character of `text`, and `text`. If none has, escape the missing ones."""
    font_names = _find_font_names() if not text.isascii() else [_BUILT_IN_FONT]
    for name in font_names:
        if all(_has_glyph(name, character) for character in text):
            return _load_font(name), text
    characters = (character if _has_glyph(_BUILT_IN_FONT, character) else ascii(character)[1:-1] for character in text)
    return _load_font(_BUILT_IN_FONT), "".join(characters)


@functools.cache
def _find_font_names() -> list[str]:
    names = [_BUILT_IN_FONT]
    for file_name in _SYSTEM_FONT_FILES:
        with contextlib.suppress(OSError):
            # Pillow searches the system's font directories.
            names.append(str(ImageFont.truetype(file_name).path))
    return names


@functools.cache
def _load_font(name: str) -> cv2.FontFace:
    return cv2.FontFace(name)


@functools.cache
def _has_glyph(font_name: str, character: str) -> bool:
    """Return whether the font draws `character`. OpenCV draws a question mark for one that it lacks."""
    glyph, fallback_glyph = (
        cv2.putText(np.zeros((48, 48), np.uint8), text, (8, 32), (255,), _load_font(font_name), 24)[1]
        for text in (character, "?")
    )
    return character == "?" or not np.array_equal(glyph, fallback_glyph)


def _write_video(path: str, predictions: list[Prediction], output_path: Path) -> None:
    frames = _iter_annotated_frames(path, predictions)
    first_frame = next(frames)
    frame_size, frame_rate = first_frame.shape[1::-1], read_video_header(path).frame_rate
    writer = cv2.VideoWriter(
        str(output_path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*_VIDEO_CODEC), round(frame_rate, 2), frame_size
    )
    frame_count = 0
    try:
        for pixels in itertools.chain([first_frame], frames):
            writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
            frame_count += 1
        is_opened = writer.isOpened()
    finally:
        writer.release()
    # OpenCV's writer raises no error.
    if not is_opened or read_video_header(output_path).frame_count != frame_count:
        raise ToughenError(
            f"Cannot encode the annotated copy of {path}, of {frame_size[0]}×{frame_size[1]} pixels, in "
            f"{output_path.parent}. Free disk space there, or downscale the video."
        )


def _iter_annotated_frames(path: str, predictions: list[Prediction]) -> Iterator[np.ndarray]:
    """Yield every frame, with the predictions of the last sampled frame."""
    groups = itertools.groupby(predictions, key=lambda prediction: prediction.frame)
    predictions_by_frame = {frame_index: list(group) for frame_index, group in groups}
    current_predictions: list[Prediction] = []
    for frame in iter_frames(path):
        current_predictions = predictions_by_frame.get(frame.frame_index, current_predictions)
        yield draw_predictions(frame.image, current_predictions)
