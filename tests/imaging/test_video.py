import struct

import numpy as np
import pytest
from samples import write_video

from toughen import UnreadableImageError
from toughen.imaging.decode import open_image
from toughen.imaging.video import iter_frames, list_frame_paths, parse_frame_path

# The red channel of a frame is 8 times its index.
FRAMES = [np.full((32, 48, 3), (8 * index, 128, 30), np.uint8) for index in range(30)]


def decode_frame_index(image):
    red, green, blue = np.asarray(image).mean(axis=(0, 1))
    assert (green, blue) == pytest.approx((128, 30), abs=8)
    return round((red + 2) / 8)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *(("a.mp4", "mp4v"), ("a.MOV", "mp4v"), ("a.avi", "MJPG"), ("a.mkv", "mp4v"), ("a.webm", "VP80")),
        *(("a.mpg", "mpg2"), ("a.m2ts", "mpg2"), ("a.wmv", "WMV2"), ("a.flv", "FLV1")),
    ],
)
def test_sequential_and_random_access_give_the_same_frames(tmp_path, name, codec):
    path = write_video(tmp_path / name, FRAMES, 25, codec)
    frames = list(iter_frames(path))
    assert [frame.frame_index for frame in frames] == [decode_frame_index(frame.image) for frame in frames]
    assert [frame.time for frame in frames] == pytest.approx([index / 25 for index in range(30)], abs=0.041)
    frame_paths = list_frame_paths(path, 3)
    assert len(frame_paths) == 3
    for frame_path in frame_paths:
        assert decode_frame_index(open_image(frame_path)) == parse_frame_path(frame_path)[1]


def test_interval_skips_frames(tmp_path):
    frames = iter_frames(write_video(tmp_path / "a.mp4", FRAMES), interval=1)
    assert [(frame.frame_index, frame.time) for frame in frames] == [(0, 0), (10, 1), (20, 2)]


def test_short_video_gives_every_frame_once(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES[:3]).rename(tmp_path / "猫 %d #frame=1.mp4")
    assert list(map(parse_frame_path, list_frame_paths(path, 32))) == [(str(path), index) for index in range(3)]
    with pytest.raises(UnreadableImageError, match="frame 3"):
        open_image(f"{path}#frame=3")


def test_rotation_metadata_is_applied(tmp_path):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:, :16] = 255
    content = write_video(tmp_path / "a.mp4", [frame]).read_bytes()
    identity = struct.pack(">9i", 2**16, 0, 0, 0, 2**16, 0, 0, 0, 2**30)
    clockwise = struct.pack(">9i", 0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30)
    start = content.index(b"tkhd")
    (tmp_path / "a.mp4").write_bytes(content[:start] + content[start:].replace(identity, clockwise, 1))
    pixels = np.asarray(next(iter_frames(tmp_path / "a.mp4")).image)
    assert pixels.shape == (48, 32, 3)
    assert pixels[:12].min() > 200 > pixels[20:].max()


def test_truncated_video_lists_only_decodable_frames(tmp_path):
    rng = np.random.default_rng(0)
    path = write_video(tmp_path / "a.avi", list(rng.integers(0, 256, (30, 64, 64, 3), np.uint8)), codec="MJPG")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert [open_image(frame_path).size for frame_path in list_frame_paths(path, 5)] == [(64, 64)] * 5


@pytest.mark.parametrize("content", [b"", b"\0\0\0\x18ftypisom", b"ffconcat version 1.0\nfile other.mp4\n"])
def test_invalid_video_and_playlist_are_unreadable(tmp_path, monkeypatch, content):
    monkeypatch.chdir(write_video(tmp_path / "other.mp4", FRAMES).parent)
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=r"a\.mp4"):
        list(iter_frames(tmp_path / "a.mp4"))
    with pytest.raises(UnreadableImageError, match=r"a\.mp4"):
        list_frame_paths(tmp_path / "a.mp4", 4)
