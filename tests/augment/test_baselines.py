import pytest
import torch

from toughen.augment.baselines import BASE_TRANSFORMS, apply_standard


@pytest.mark.parametrize("name", ["flip", "standard", "strong2d"])
def test_parameters_are_drawn_per_image(name):
    images = torch.randint(256, (1, 3, 24, 24), dtype=torch.uint8).repeat(32, 1, 1, 1)
    outputs, _ = BASE_TRANSFORMS[name](images)
    assert (images == images[0]).all()
    assert len(outputs.unique(dim=0)) >= (2 if name == "flip" else 20)


def test_standard_returns_parameters_that_reproduce_its_output():
    images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8)
    for image, output, parameters in zip(images, *apply_standard(images), strict=True):
        expected = (image.flip(-1) if parameters["flip"] else image).roll(parameters["shift"], dims=(2, 1))
        assert torch.equal(output[:, 4:-4, 4:-4], expected[:, 4:-4, 4:-4])
