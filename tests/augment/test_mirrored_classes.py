import torch

from toughen.augment.orientation import compute_coarse_layouts, find_mirrored_classes


def test_only_classes_that_mirror_each_other_are_reported():
    shapes = torch.rand(3, 3, 16, 16)
    labels = torch.arange(30) % 3

    def find_mirrored_pair(prototypes):
        images = prototypes[labels] + 0.05 * torch.randn(30, 3, 16, 16)
        return find_mirrored_classes(compute_coarse_layouts(images), labels)

    assert set(find_mirrored_pair(torch.stack([shapes[0], shapes[1], shapes[1].flip(2)]))) == {1, 2}
    assert find_mirrored_pair(shapes) is None
    assert find_mirrored_pair(shapes + shapes.flip(3)) is None
