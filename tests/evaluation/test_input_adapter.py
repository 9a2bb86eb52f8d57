"""`toughen.evaluate` with a user's own model and transform."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import toughen
from toughen import ToughenError

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALIZATION_HINT = "transform=torchvision.transforms.Normalize("


@pytest.fixture
def model():
    """Predicts blue, green or red from the normalized channel means. On floats in 0..1 it always predicts blue."""
    head = nn.Linear(3, 3)
    head.weight.data, head.bias.data = torch.eye(3).flip(0), torch.tensor([1.0, 0, 0])
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def make_loader(directory):
    return DataLoader(ImageFolder(directory, transforms.ToTensor()), 7)


@pytest.mark.parametrize("as_loader", [False, True])
def test_missing_normalization_logs_a_hint_and_transform_fixes_it(model, data, caplog, as_loader):
    test = make_loader(data / "val") if as_loader else data / "val"
    assert toughen.evaluate(model, test, size=16)["accuracy"] == pytest.approx(1 / 3)
    assert NORMALIZATION_HINT in caplog.text
    assert f"Normalize({MEAN}, {STD})" in caplog.text
    caplog.clear()
    assert toughen.evaluate(model, test, size=16, transform=v2.Normalize(MEAN, STD))["accuracy"] == 1
    assert NORMALIZATION_HINT not in caplog.text


def test_inaccurate_model_gets_no_normalization_hint(data, caplog):
    assert toughen.evaluate(lambda images: torch.randn(len(images), 3), data / "val", size=16)["accuracy"] < 0.5
    assert NORMALIZATION_HINT not in caplog.text


@pytest.mark.parametrize("color_transforms", [[], [transforms.Grayscale()]])
def test_pil_transform_gives_the_same_inputs_as_a_torchvision_dataset(portrait, tmp_path, color_transforms):
    for name, box in {"a": (0, 0, 300, 200), "b": (100, 0, 250, 400)}.items():
        (tmp_path / name).mkdir()
        transforms.ToPILImage()(toughen.read_image(portrait)).crop(box).save(tmp_path / name / "0.png")
    normalization = transforms.Normalize(*(((0.4,), (0.2,)) if color_transforms else (MEAN, STD)))
    steps = [*color_transforms, transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor(), normalization]
    transform, model_inputs = transforms.Compose(steps), []

    def model(images):
        model_inputs.append(images)
        return torch.eye(2)

    assert toughen.evaluate(model, tmp_path, transform=transform)["accuracy"] == 1
    torch.testing.assert_close(model_inputs[0], torch.stack([image for image, _ in ImageFolder(tmp_path, transform)]))


def test_feature_scores_work_with_a_transform(model, data, unknown):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    metrics = toughen.evaluate(model, data / "test", unknown, score="knn", train=data / "val", transform=transform)
    assert (metrics["accuracy"], metrics["ood"]["grey"]["auroc"]) == (1, 1)


def test_unsupported_transform_is_rejected(model, run, data):
    for transform, test, expected_pattern in [
        (transforms.ToTensor(), make_loader(data / "test"), "PIL"),
        (transforms.Compose([transforms.Resize((20, 30)), transforms.ToTensor()]), data, "30×20"),
        (transforms.Compose([transforms.ToTensor(), torch.sqrt]), data, "nonlinear"),
        (transforms.PILToTensor(), data, r"torch\.uint8 \(3, 16, 16\)"),
        ("imagenet", data, r"\bstr\b"),
    ]:
        with pytest.raises(ToughenError, match=expected_pattern):
            toughen.evaluate(model, test, transform=transform)
    with pytest.raises(ToughenError, match="transform="):
        toughen.evaluate(run, data, transform=v2.Normalize(MEAN, STD))
