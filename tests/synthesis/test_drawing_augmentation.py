from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageDraw

from toughen import Cutout
from toughen.render.cutouts.cutout import SceneConstraints
from toughen.runtime import seeds
from toughen.runtime.image_tensors import read_image
from toughen.synthesis.drawing_augmentation import augment_drawings
from toughen.synthesis.render_loader import RenderBatchLoader

IMAGE_COUNT, IMAGE_SIZE = 128, 32


@pytest.fixture(scope="module")
def image():
    """A red square in the upper half of a white image."""
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
    ImageDraw.Draw(image).rectangle((11, 3, 20, 12), (160, 0, 0))
    return read_image(image)


def measure_changed_fractions(images):
    """Return the fractions of `images` in which the square is not at the top, and in which it is not red."""
    darkness = torch.nn.functional.avg_pool2d(255 - images.float(), 4)
    positions = (darkness.sum(dim=1)).flatten(1).argmax(dim=1)
    colors = 255 - darkness.flatten(2)[torch.arange(len(images)), :, positions]
    is_turned = (positions // 8 > 3) | ~torch.isin(positions % 8, torch.arange(2, 6))
    return float(is_turned.float().mean()), float((colors.argmax(dim=1) != 0).float().mean())


@pytest.mark.parametrize("can_turn", [False, True])
@pytest.mark.parametrize("can_recolor", [False, True])
def test_turns_and_colors_change_only_where_permitted(image, can_turn, can_recolor):
    images = image.repeat(IMAGE_COUNT, 1, 1, 1)
    augmented = augment_drawings(images, torch.full((IMAGE_COUNT,), can_turn), torch.full((IMAGE_COUNT,), can_recolor))
    turned_fraction, recolored_fraction = measure_changed_fractions(augmented)
    assert 0.1 < turned_fraction < 0.4 if can_turn else turned_fraction < 0.02
    assert 0.1 < recolored_fraction < 0.5 if can_recolor else recolored_fraction == 0
    assert torch.equal(images[0], image)


@pytest.mark.parametrize(
    ("shape", "is_logo", "is_augmented"), [("flat", False, True), ("flat", True, False), ("card", False, False)]
)
def test_loader_augments_drawings_reproducibly(image, shape, is_logo, is_augmented):
    subject = Cutout(Image.new("RGBA", (9, 9), "red"), shape, constraints=SceneConstraints(True, True, is_logo))
    renderer = SimpleNamespace(subjects=[subject], classes=["a"], labels=torch.tensor([0]), render=lambda *_: image)
    loader = RenderBatchLoader(renderer, [1.0], IMAGE_SIZE, 16, step_count=3, seed=0, repeat_count=3, ood_fraction=0)
    batches = []
    for _ in range(2):
        with seeds.seed_torch(0):
            batches.append(loader.get_batch(0)[0])
    assert torch.equal(*batches)
    assert len(batches[0].unique(dim=0)) == (16 if is_augmented else 1)
