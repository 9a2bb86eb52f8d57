import subprocess
import sys

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageFilter

from toughen.imaging.crop import Frame, crop_frame, sample_frame

IMAGE = Image.fromarray(skimage.data.coffee())


@pytest.mark.parametrize("frame", [Frame(300, 200, 90, 60), Frame(250.3, 180.6, 40, 70, 0.7), Frame(45, 30, 90, 60)])
def test_crop_inside_image_matches_pillow_affine_transform(frame):
    matrix = frame.compute_crop_to_image(90, 60).ravel().tolist()
    expected = IMAGE.transform((90, 60), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    assert np.abs(crop_frame(IMAGE, frame, 90, 60).astype(int) - expected).max() <= 2


@pytest.mark.parametrize(
    "frame", [Frame(300, 200, 30, 20), Frame(250.3, 180.6, 140, 99, 0.7), Frame(300, 200, 555, 370)]
)
def test_sample_frame_is_aligned_with_crop_frame(frame):
    image = IMAGE.filter(ImageFilter.GaussianBlur(4))
    assert np.abs(sample_frame(image, frame, 90, 60).astype(int) - crop_frame(image, frame, 90, 60)).mean() < 1.5


@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
def test_sample_frame_leaves_no_thread():
    program = (
        "import os, cv2; from PIL import Image; from toughen.imaging.crop import Frame, sample_frame;"
        "threads = os.listdir('/proc/self/task');"
        "sample_frame(Image.new('RGB', (300, 300)), Frame(150, 150, 250, 250, 0.2), 192, 192);"
        "assert os.listdir('/proc/self/task') == threads"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_downscaling_is_antialiased():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (400, 200))).convert("RGB")
    assert np.abs(crop_frame(stripes, Frame(200, 200, 310, 310, 0.2), 50, 50) - 127.5).max() < 10


@pytest.mark.parametrize("image_size", [1, 40])
@pytest.mark.parametrize("frame", [Frame(20, 20, 90, 90, 1), Frame(-500, 900, 30, 30)])
@pytest.mark.parametrize("crop", [crop_frame, sample_frame])
def test_area_outside_image_is_padded_with_edge_color(image_size, frame, crop):
    color = 200, 90, 10
    assert (crop(Image.new("RGB", (image_size, image_size), color), frame, 32, 32) == color).all()
