import numpy as np
import pytest
import torch
from PIL import Image

from toughen.models.resampling import resize_like_pillow, upscale_lanczos
from toughen.runtime.image_tensors import Preprocessing


@pytest.mark.parametrize(
    ("lanczos", "interpolation"), [(False, None), (True, None), (True, "bilinear"), (True, "bicubic")]
)
@pytest.mark.parametrize(
    ("height", "width", "size"), [(1, 1, 16), (9, 40, 16), (97, 200, 224), (517, 1333, 224), (3000, 700, 17)]
)
def test_resize_like_pillow_equals_preprocessing(height, width, size, lanczos, interpolation):
    image = torch.randint(256, (3, height, width), dtype=torch.uint8)
    preprocessing = Preprocessing(size, full_decode=True, lanczos=lanczos, interpolation=interpolation)
    assert torch.equal(resize_like_pillow(image[None], size, lanczos, interpolation)[0], preprocessing(image).float())


def test_upscale_lanczos_matches_pillow():
    image = torch.rand(3, 9, 9) / 2 + 0.25
    planes = [np.asarray(Image.fromarray(plane.numpy()).resize((47, 47), Image.Resampling.LANCZOS)) for plane in image]
    torch.testing.assert_close(upscale_lanczos(image[None], 47)[0], torch.from_numpy(np.stack(planes)))
