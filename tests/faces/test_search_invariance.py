import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageOps

from toughen import read_image
from toughen.datasets.scanning import list_images
from toughen.faces.search import find_face


def paste_into_large_image(image):
    large_image = Image.fromarray(skimage.data.coffee()).resize((4000, 3000))
    large_image.paste(image, (2900, 700))
    return large_image


@pytest.mark.parametrize(
    ("transform", "angle", "offset"),
    [
        (ImageOps.grayscale, 0, 0),
        (lambda image: image.rotate(90), 90, 0),
        (lambda image: image.rotate(180), 180, 0),
        (lambda image: image.rotate(35), 35, 0),
        (lambda image: image.crop((187, 85, 263, 165)), 0, (-187, -85)),
        (paste_into_large_image, 0, (2900, 700)),
        (read_image, 0, 0),
        (lambda image: read_image(image) / 255, 0, 0),
    ],
    ids=["gray", "sideways", "upside down", "tilted", "tight", "small", "uint8", "float"],
)
def test_landmarks_are_consistent_across_image_transforms(portrait, transform, angle, offset):
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    expected = (find_face(portrait, 512).points[:, :2] - 256) @ [[cos, -sin], [sin, cos]] + 256 + offset
    actual = find_face(transform(Image.open(portrait)), 512).points[:, :2]
    assert np.linalg.norm(actual - expected, axis=1).mean() < 4  # The face is 94 pixels wide.


@pytest.mark.parametrize("directory", ["london", "yaleb/train", "pointing04/train"])
def test_face_is_detected_in_every_real_training_image(real_data, directory):
    assert all(find_face(path, 120) for path in list_images(real_data / directory))
