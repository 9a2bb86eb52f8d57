import numpy as np
import pytest
from PIL import ExifTags, Image
from samples import COLORS, read_files, write_images, write_video

import toughen
from toughen.imaging.video import iter_frames, read_video_header
from toughen.inference.drawing import KNOWN_COLOR, UNKNOWN_COLOR, AnnotationWriter, draw_predictions
from toughen.inference.prediction import Prediction


def make_prediction(path=None, label="cat", unknown=False, **fields):
    return Prediction(path and str(path), label, 0.9, unknown, 0.0, (), **fields)


def test_box_is_drawn_around_the_region_with_its_caption_above():
    image, box = Image.new("RGB", (400, 300)), (100, 120, 200, 220)
    pixels = draw_predictions(image, [make_prediction(box=box), make_prediction(unknown=True, box=(300, 0, 400, 90))])
    assert [tuple(pixels[y, x]) for x, y in ((100, 170), (200, 170), (150, 220), (101, 103))] == [KNOWN_COLOR] * 4
    assert tuple(pixels[90, 350]) == UNKNOWN_COLOR
    assert not pixels[125:215, 105:195].any()
    assert not np.asarray(image).any()


def test_different_class_names_give_different_captions():
    labels = ["cat", "dog", "кот", "пёс", "猫", "狗", "a\nb", "\udcff", "long" * 100, ""]
    captions = {
        draw_predictions(Image.new("RGB", (90, 40)), [make_prediction(label=name)]).tobytes() for name in labels
    }
    assert len(captions) == len(labels)
    assert draw_predictions(Image.new("RGB", (1, 1)), [make_prediction()]).shape == (1, 1, 3)


def test_video_keeps_every_frame_and_shows_the_last_sampled_prediction(tmp_path):
    path = write_video(tmp_path / "clip.avi", [np.zeros((96, 128, 3), np.uint8)] * 8, frame_rate=12)
    predictions = [make_prediction(path, frame=0), make_prediction(path, unknown=True, frame=5)]
    AnnotationWriter(tmp_path / "drawn").write_copies(predictions)
    assert read_video_header(tmp_path / "drawn" / "clip.mp4") == (12, 8)
    corner_colors = [frame.image.getpixel((1, 1)) for frame in iter_frames(tmp_path / "drawn" / "clip.mp4")]
    np.testing.assert_allclose(corner_colors, [KNOWN_COLOR] * 5 + [UNKNOWN_COLOR] * 3, atol=25)


def test_command_draws_upright_copies_once_and_overwrites_nothing(shell, archive, tmp_path):
    for name in ("red", "green"):
        write_images(tmp_path / name, COLORS[name], 1, image_size=64)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (80, 40)).save(tmp_path / "rotated.jpg", exif=exif)
    video = write_video(tmp_path / "clip.mp4", [np.full((32, 32, 3), COLORS["blue"], np.uint8)] * 10)
    (tmp_path / "drawn").mkdir()
    (tmp_path / "drawn" / "000.png").write_text("existing content")
    arguments = "predict", archive, tmp_path, video, "--draw", tmp_path / "drawn", "--sort-into", tmp_path / "sorted"
    result = shell(*arguments)
    assert (result.status, len(result.out.splitlines())) == (0, 5)
    copies = read_files(tmp_path / "drawn")
    assert sorted(copies) == ["000-2.png", "000-3.png", "000.png", "clip.mp4", "rotated.jpg"]
    assert copies["000.png"] == b"existing content"
    assert toughen.read_image(copies["rotated.jpg"]).shape == (3, 80, 40)
    assert shell(*arguments).out == result.out
    assert read_files(tmp_path / "drawn") == copies


def test_invalid_draw_arguments_are_rejected(archive, tmp_path):
    directory = write_images(tmp_path / "images", COLORS["red"], 1)
    for images, output_directory in (
        (directory, directory),
        (directory, directory / "000.png"),
        (np.zeros((9, 9, 3)), tmp_path / "drawn"),
    ):
        with pytest.raises(toughen.ToughenError, match="--draw"):
            toughen.predict(archive, images, draw=output_directory)
    assert list(read_files(tmp_path)) == ["images/000.png"]
