import subprocess
import sys

import numpy as np
import pytest
from backends import ChannelBackend
from PIL import Image
from samples import COLORS, write_video

from toughen import ToughenError, UnreadableImageError
from toughen.inference.backend import BackendOutput
from toughen.inference.pipeline import PredictionPipeline
from toughen.inference.regions import FullImageProposer, Proposal, Region, select_region_proposer
from toughen.preprocessing import ArrayPreprocessing

PREPROCESSING = ArrayPreprocessing(16)
BLANK_IMAGE = np.zeros((20, 30, 3), np.uint8)


class ConstantBackend:
    def __init__(self, classes, probabilities):
        self.classes = list(classes)
        self.probabilities = probabilities

    def classify_batches(self, batches):
        pixels = np.concatenate(list(batches))
        assert (pixels.dtype, pixels.shape[1:]) == (np.uint8, (16, 16, 3))
        count = len(pixels)
        return BackendOutput(np.tile(self.probabilities, (count, 1)), np.full(count, 0.5), np.zeros(count, bool))


class TwoRegionProposer:
    preprocessing = PREPROCESSING
    optional_row_keys = ("reason", "box")

    def propose(self, source):
        pixels = self.preprocessing.prepare(source).pixels
        return Proposal([Region(pixels, (1, 2, 3, 4), "blurred"), Region(pixels, None, "empty", lacks_face=True)])


def test_top_lists_five_classes_in_descending_order():
    backend = ConstantBackend("abcdefg", np.arange(7) / 21)
    (prediction,) = PredictionPipeline(FullImageProposer(PREPROCESSING), backend).predict(BLANK_IMAGE)
    assert [entry.label for entry in prediction.top] == list("gfedc")
    assert (prediction.label, prediction.confidence) == ("g", 6 / 21)


def test_row_has_the_documented_keys_and_the_first_class_wins_a_tie():
    pipeline = PredictionPipeline(FullImageProposer(PREPROCESSING), ConstantBackend("ab", [0.5, 0.5]))
    top = [{"label": "a", "confidence": 0.5}, {"label": "b", "confidence": 0.5}]
    expected = {"path": None, "label": "a", "confidence": 0.5, "unknown": False, "score": 0.5, "top": top}
    assert pipeline.to_rows(pipeline.predict(BLANK_IMAGE)) == [expected]
    assert pipeline.predict([]) == []


def test_custom_proposer_gives_a_row_per_region():
    pipeline = PredictionPipeline(TwoRegionProposer(), ConstantBackend("ab", [0.25, 0.75]))
    rows = pipeline.to_rows(pipeline.predict([BLANK_IMAGE] * 70))
    expected = [([1, 2, 3, 4], False, None), (None, True, "empty")] * 70
    assert [(row["box"], row["unknown"], row["reason"]) for row in rows] == expected


def test_every_face_requires_a_face_crop():
    with pytest.raises(ToughenError, match=r"--every-face.*--crop face"):
        select_region_proposer(ChannelBackend(), every_face=True)


def test_inference_imports_no_torch():
    program = (
        "import sys, toughen.inference.pipeline, toughen.inference.class_sorter, toughen.inference.csv_writer;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def video(tmp_path):
    """Three seconds at 10 frames per second: red, green and blue for one second each."""
    frames = [np.full((32, 48, 3), COLORS[name], np.uint8) for name in ("red", "green", "blue") for _ in range(10)]
    return write_video(tmp_path / "clip.mp4", frames)


def test_video_gives_a_row_per_sampled_frame_in_the_order_of_the_sources(video):
    pipeline = PredictionPipeline.from_backend(ChannelBackend())
    rows = pipeline.to_rows(pipeline.predict([video, BLANK_IMAGE]))
    labels = ["red", "red", "green", "green", "blue", "blue"]
    expected = [(str(video), 5 * index, index / 2, label) for index, label in enumerate(labels)]
    assert [(row["path"], row["frame"], row["time"], row["label"]) for row in rows[:-1]] == expected
    assert (rows[-1]["path"], "frame" in rows[-1]) == (None, False)
    for fps, step in ((1, 10), (10, 1), (1000, 1), (float("inf"), 1), (1e-9, 30)):
        assert [prediction.frame for prediction in pipeline.predict(video, fps)] == list(range(0, 30, step))
    assert len(pipeline.predict(video, 8)) == 24
    for fps in (0, -1, float("nan")):
        with pytest.raises(ToughenError, match="--fps"):
            pipeline.predict(video, fps)


def test_directory_stands_for_its_videos_only_if_it_has_no_image(video, tmp_path):
    pipeline = PredictionPipeline.from_backend(ChannelBackend())
    assert {prediction.path for prediction in pipeline.predict(tmp_path)} == {str(video)}
    Image.new("RGB", (9, 9)).save(tmp_path / "photo.png")
    assert [prediction.path for prediction in pipeline.predict(tmp_path)] == [str(tmp_path / "photo.png")]


@pytest.mark.parametrize("has_image", [False, True])
def test_skipped_raw_file_of_a_directory_is_named(video, tmp_path, caplog, has_image):
    (tmp_path / "shot.CR2").write_bytes(b"raw")
    if has_image:
        Image.new("RGB", (9, 9)).save(tmp_path / "photo.png")
    assert PredictionPipeline.from_backend(ChannelBackend()).predict(tmp_path)
    (message,) = caplog.messages
    assert all(text in message for text in ("RAW", "shot.CR2", "JPEG"))


def test_unreadable_file_is_skipped_only_if_another_is_readable(video, tmp_path):
    pipeline = PredictionPipeline.from_backend(ChannelBackend())
    for name in ("damaged.mp4", "damaged.png"):
        (tmp_path / name).write_text("text")
        assert len(pipeline.predict([tmp_path / name, video])) == 6
        with pytest.raises(UnreadableImageError, match=name):
            pipeline.predict(tmp_path / name)
    with pytest.raises(UnreadableImageError, match=r"image 1\b"):
        pipeline.predict([video, b"text"])
