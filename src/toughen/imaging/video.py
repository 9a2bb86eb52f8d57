"""Decoding the frames of a video file with OpenCV's FFmpeg backend.

A frame is addressed by a frame path such as "clip.mp4#frame=12", which `open_image` accepts like any other path.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image

from toughen.core.atomic_files import PathLike
from toughen.core.errors import UnreadableImageError

VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv"),
)
# FFmpeg selects the demuxer by content, and its playlist demuxers open other files and URLs, so only these are passed
# to it: QuickTime and MP4, AVI, Matroska, MPEG program and transport streams, ASF and FLV.
_CONTAINER_PATTERN = re.compile(
    rb"[\0-\x08\x80-\xff]...(mdat|free|skip|wide|moov|ftyp)|RIFF....AVI |\x1aE\xdf\xa3|\0\0\x01[\xba\xb3]"
    rb"|(....)?G[\0-\x5f].{186}(....)?G|0&\xb2u|FLV\x01",
    re.DOTALL,
)
# FFmpeg's own assumption for a stream that states no frame rate.
_DEFAULT_FRAME_RATE = 25.0
_FRAME_PATH_PATTERN = re.compile(r"(.+)#frame=([0-9]{1,9})", re.DOTALL)


class VideoFrame(NamedTuple):
    """A decoded frame.

    Attributes:
        frame_index: The zero-based index of the frame in the video.
        time: Its presentation time, in seconds.
        image: The upright frame in RGB mode.
    """

    frame_index: int
    time: float
    image: Image.Image


class VideoHeader(NamedTuple):
    """A video's mean `frame_rate` per second, and its `frame_count`, which is an estimate and may be 0."""

    frame_rate: float
    frame_count: int


def read_video_header(path: PathLike) -> VideoHeader:
    """Return the header of the video at `path`. Raise `UnreadableImageError` if it is missing or is not a video."""
    import cv2

    with _open_capture(path) as capture:
        frame_rate, frame_count = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
    return VideoHeader(frame_rate if frame_rate > 0 else _DEFAULT_FRAME_RATE, max(0, int(frame_count)))


def is_video_path(source: object) -> bool:
    """Return whether `source` is a path with one of `VIDEO_EXTENSIONS`, in any case."""
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(VIDEO_EXTENSIONS)


def make_frame_path(path: PathLike, frame_index: int) -> str:
    """Return the frame path of the frame at the zero-based `frame_index` of the video at `path`."""
    return f"{os.fspath(path)}#frame={frame_index}"


def parse_frame_path(source: object) -> tuple[str, int] | None:
    """Return the video path and the frame index of a frame path, or None for any other `source`."""
    match = _FRAME_PATH_PATTERN.fullmatch(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
    return (match[1], int(match[2])) if match and is_video_path(match[1]) else None


def iter_frames(path: PathLike, interval: float = 0) -> Iterator[VideoFrame]:
    """Decode a video sequentially.

    Args:
        path: The video file.
        interval: The first frame of each interval of this many seconds is yielded. With 0, every frame is.

    Yields:
        The frames in order, starting with the first. A truncated video ends at its last decodable frame.

    Raises:
        UnreadableImageError: If the file is missing, is not a video, or has no decodable frame.
    """
    import cv2

    time, previous_interval_index = 0.0, None
    with _open_capture(path) as capture:
        for frame_index in itertools.count():
            if not capture.grab():
                break
            timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if timestamp > time:
                time = timestamp
            elif frame_index:  # OpenCV gives 0 for a frame without a timestamp.
                time += 1 / max(capture.get(cv2.CAP_PROP_FPS), 1)
            # The margin absorbs the rounding of timestamps.
            interval_index = (time + 1e-3) // interval if interval else frame_index
            if interval_index != previous_interval_index:
                previous_interval_index = interval_index
                yield VideoFrame(frame_index, round(time, 6), _retrieve_image(capture, path))
    if frame_index == 0:
        raise _make_undecodable_error(path)


def list_frame_paths(path: PathLike, max_count: int) -> list[str]:
    """Select evenly spaced frames of a video.

    Args:
        path: The video file.
        max_count: The maximum number of frames.

    Returns:
        At least one frame path, in order.

    Raises:
        UnreadableImageError: If the file is missing, is not a video, or has no decodable frame.
    """
    import cv2

    # The header's count is an estimate: a browser recording has none, and a truncated file overstates it. Frames are
    # therefore counted, from near the stated end if that frame exists.
    for start_fraction in (0.98, 0):
        with _open_capture(path) as capture:
            start_index = int(start_fraction * max(0, capture.get(cv2.CAP_PROP_FRAME_COUNT) - 1))
            if _grab_frame(capture, start_index):
                frame_count = start_index + 1 + sum(1 for _ in iter(capture.grab, False))
                break
    else:
        raise _make_undecodable_error(path)
    count = min(frame_count, max_count)
    frame_indices = [(2 * index + 1) * frame_count // (2 * count) for index in range(count)]
    return [make_frame_path(path, frame_index) for frame_index in frame_indices]


def read_frame(path: PathLike, frame_index: int) -> Image.Image:
    """Decode one frame.

    Args:
        path: The video file.
        frame_index: The zero-based index of the frame.

    Returns:
        The upright frame in RGB mode.

    Raises:
        UnreadableImageError: If the file is missing, is not a video, or has no such frame.
    """
    with _open_capture(path) as capture:
        if not _grab_frame(capture, frame_index):
            raise UnreadableImageError(
                f"Cannot read frame {frame_index} of {os.fspath(path)!r}: the video is shorter, or it is damaged. "
                "Export it again as H.264 in MP4."
            )
        return _retrieve_image(capture, path)


@contextlib.contextmanager
def _open_capture(path: PathLike) -> Iterator[Any]:
    # FFmpeg would print its own diagnostics for a damaged file. -8 is AV_LOG_QUIET.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    import cv2

    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
            header = file.read(256)
            file.seek(0)
        except OSError as error:
            raise UnreadableImageError(f"Cannot read {os.fspath(path)!r}: {error.strerror}. Check the path.") from error
        if not _CONTAINER_PATTERN.match(header):
            raise _make_undecodable_error(path)
        # With a stream, FFmpeg cannot take the path for a URL or a pattern. Callers parallelize over files.
        capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])  # type: ignore[call-overload]
        stack.callback(capture.release)
        if not capture.isOpened():
            raise _make_undecodable_error(path)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        yield capture


def _grab_frame(capture: Any, frame_index: int) -> bool:
    """Advance a newly opened `capture` to `frame_index`, and return whether that frame exists."""
    import cv2

    # OpenCV clamps a seek to the header's frame count, and the frames after it can only be reached sequentially.
    position = max(0, min(frame_index, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)) - 1))
    if position:
        capture.set(cv2.CAP_PROP_POS_FRAMES, position)
    return all(capture.grab() for _ in range(position, frame_index + 1))


def _retrieve_image(capture: Any, path: PathLike) -> Image.Image:
    is_decoded, pixels = capture.retrieve()
    if not is_decoded:
        raise _make_undecodable_error(path)
    return Image.frombytes("RGB", pixels.shape[1::-1], pixels.tobytes(), "raw", "BGR")


def _make_undecodable_error(path: PathLike) -> UnreadableImageError:
    return UnreadableImageError(
        f"Cannot read {os.fspath(path)!r}: it is not a video, is damaged, or has an unsupported codec. "
        "Export it as H.264 in MP4."
    )
