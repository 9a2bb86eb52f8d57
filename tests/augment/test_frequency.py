import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import formulas
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2
from workers import collate_with_rfc

from toughen import APR, RFC, Hybrid, ToughenError
from toughen.augment import frequency

for_each_transform = pytest.mark.parametrize("transform_type", [RFC, APR, Hybrid])
TOLERANCES = {torch.uint8: 0.51 / 255, torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 5e-3}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def to_unit_range(images):
    return images.cpu().double().numpy() / (255 if images.dtype == torch.uint8 else 1)


@for_each_transform
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(7, 3, 17, 11), (7, 1, 32, 32)])
def test_each_output_is_the_clamped_formula_with_another_image(transform_type, device, dtype, shape, monkeypatch):
    monkeypatch.setattr(frequency, "CPU_CHUNK_ELEMENTS", 2100)
    images = (torch.rand(shape) * (255 if dtype == torch.uint8 else 1)).to(device, dtype)
    labels, original_images = torch.tensor([0, 1, 0, 1, 0, 2, 2], device=device), images.clone()
    mixed, returned_labels = transform_type(p=1)(images, labels)

    assert torch.equal(images, original_images)
    assert returned_labels is labels
    assert (mixed.dtype, mixed.device, mixed.shape) == (dtype, images.device, images.shape)
    inputs, radius = to_unit_range(images), min(shape[2:]) / 8
    formula = {
        RFC: lambda x, y: formulas.swap_bands(x, y, radius)[0],
        APR: formulas.recombine,
        Hybrid: formulas.hybrid,
    }[transform_type]
    for index, result in enumerate(to_unit_range(mixed)):
        source_indices = [other for other in range(7) if other != index]
        if transform_type is RFC:
            source_indices = [other for other in source_indices if labels[other] == labels[index]]
        candidates = [formula(inputs[index], inputs[other]).clip(0, 1) for other in source_indices]
        assert min(np.abs(result - candidate).max() for candidate in candidates) < TOLERANCES[dtype]


@for_each_transform
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("count", "p"), [(0, 1), (1, 1), (4, 0), (4, 1e-9)])
def test_copy_is_returned_if_nothing_is_mixed(transform_type, dtype, count, p):
    images = torch.rand(count, 3, 8, 8).to(dtype)
    mixed, _ = transform_type(p=p)(images, torch.zeros(count))
    assert torch.equal(mixed, images)
    assert mixed is not images


@pytest.mark.parametrize("transform_type", [APR, Hybrid])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_single_variant_uses_no_other_image(transform_type, dtype):
    images = (torch.rand(60, 3, 17, 11) * (255 if dtype == torch.uint8 else 1)).to(dtype)
    results = []
    for batch in (images, torch.cat([images[:30], images[30:].flip(2)])):
        torch.manual_seed(0)
        results.append(transform_type(p=1, single=True)(batch, torch.zeros(60))[0])
    assert results[0].dtype == dtype
    assert torch.equal(results[0][:30], results[1][:30])
    assert (results[0] != images).flatten(1).any(dim=1).float().mean() > 0.9


@given(st.integers(1, 40), st.integers(1, 70), st.floats(0, 12))
def test_rfc_matches_the_formula_at_any_size(height, width, radius):
    images = torch.rand(2, 1, height, width)
    expected = formulas.swap_bands(images[0].numpy(), images[1].numpy(), radius)
    assert np.abs(RFC(radius, p=1)(images, [0, 0])[0].numpy() - np.clip(expected, 0, 1)).max() < 1e-4


@pytest.mark.parametrize("transform_type", [APR, Hybrid])
@pytest.mark.parametrize("p", [0, 1])
def test_apr_and_hybrid_accept_no_labels(transform_type, p):
    images = torch.rand(2, 3, 8, 8)
    torch.manual_seed(0)
    unlabeled_output = v2.Compose([transform_type(p)])(images)
    torch.manual_seed(0)
    assert torch.equal(unlabeled_output, transform_type(p)(images, [0, 1])[0])


def test_rfc_requires_labels():
    with pytest.raises(ToughenError, match=r"None.*labels"):
        RFC()(torch.rand(2, 3, 8, 8))


@for_each_transform
def test_gradients_match_finite_differences(transform_type):
    images = (torch.rand(3, 1, 9, 9, dtype=torch.float64) / 5 + 0.4).requires_grad_()

    def mix_batch(batch):
        torch.manual_seed(0)
        return transform_type(p=1)(batch, [0, 0, 0])[0]

    assert torch.autograd.gradcheck(mix_batch, images, fast_mode=True)


@pytest.mark.parametrize("shape", [(224, 224), (50, 98), (2100, 2), (3, 2100), (87, 62)])
@pytest.mark.parametrize("radius", [0, 6.5, 100, np.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_rfc_matches_the_formula_on_large_images(shape, radius, dtype):
    images = (torch.rand(4, 3, *shape) * (255 if dtype == torch.uint8 else 1)).to(dtype)
    inputs, mixed = to_unit_range(images), to_unit_range(RFC(radius, p=1)(images, [0, 1, 0, 0])[0])
    np.testing.assert_array_equal(mixed[1], inputs[1])
    for index in (0, 2, 3):
        candidates = (formulas.swap_bands(inputs[index], inputs[other], radius)[0] for other in {0, 2, 3} - {index})
        assert min(np.abs(mixed[index] - candidate.clip(0, 1)).max() for candidate in candidates) < TOLERANCES[dtype]


def test_transforms_do_not_import_numba():
    program = (
        "import sys, torch, toughen;"
        "[mix(p=1)(torch.rand(4, 3, 8, 8), [0] * 4) for mix in (toughen.RFC, toughen.APR, toughen.Hybrid)];"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_blank_image_takes_the_amplitude_of_its_mix_source():
    images = torch.stack([torch.zeros(3, 6, 5), torch.rand(3, 6, 5) / 9])
    assert torch.allclose(APR(p=1)(images, [0, 1])[0], APR().mix(images, images.flip(0)), atol=1e-5)


@for_each_transform
def test_p_is_the_fraction_of_images_mixed(transform_type):
    images = torch.rand(2000, 1, 16, 16)
    mixed, _ = transform_type(p=0.3)(images, torch.arange(2000) % 10)
    assert (mixed != images).flatten(1).any(dim=1).float().mean() == pytest.approx(0.3, abs=0.05)


@for_each_transform
def test_pickled_transform_works_in_compose_on_channels_last(transform_type):
    images = torch.randint(256, (6, 3, 16, 16), dtype=torch.uint8).to(memory_format=torch.channels_last)
    pipeline = v2.Compose(
        [v2.ToImage(), pickle.loads(pickle.dumps(transform_type(p=1))), v2.ToDtype(torch.float32, scale=True)]
    )
    mixed, labels = pipeline(images, torch.arange(6) % 2)
    assert isinstance(mixed, tv_tensors.Image)
    assert 0.01 < (mixed - images / 255).abs().mean() < 0.5
    assert labels.tolist() == [0, 1] * 3


@pytest.mark.parametrize("labels", [["a", "b", "a"], torch.eye(2)[[0, 1, 0]], np.array([7, 3, 7])])
def test_labels_can_be_names_or_one_hot_rows(labels):
    images = torch.rand(3, 3, 16, 16)
    assert (RFC(p=1)(images, labels)[0] != images).flatten(1).any(dim=1).tolist() == [True, False, True]


def test_random_streams_differ_across_workers_and_epochs():
    images = torch.rand(16, 1, 16, 16)
    loader = DataLoader([(image, 0) for image in images] * 2, 16, num_workers=2, collate_fn=collate_with_rfc)
    assert len({batch.numpy().tobytes() for _ in range(2) for batch in loader}) == 4


@for_each_transform
@pytest.mark.parametrize(
    ("images", "labels", "pattern"),
    [
        (torch.rand(4, 3, 8, 8), [0, 1, 0], r"4\D+3"),
        (torch.rand(3, 8, 8), [0], r"\(3, 8, 8\).*collate_fn"),
        (torch.rand(2, 3, 8, 8), 3, "3.*labels"),
        (torch.rand(2, 8, 8, 3), [0, 0], "permute"),
        (torch.randn(2, 3, 8, 8), [0, 0], "Normalize"),
        (torch.ones(2, 3, 8, 8, dtype=torch.int64), [0, 0], "torch.int64"),
    ],
)
def test_invalid_batch_error_names_the_value(transform_type, images, labels, pattern):
    with pytest.raises(ToughenError, match=pattern):
        transform_type()(images, labels)
