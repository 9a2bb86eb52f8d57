from collections import Counter

import pytest
import skimage.data
import torch
from PIL import Image

from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import DatasetIndex
from toughen.runtime import seeds
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import Augmentation
from toughen.synthesis.loaders import BalancedBatchSampler, BatchLoader, prefetch_batches

DEVICE_AUGMENTS = ["none+rfc", "standard", "flip+hybrid", "rfc+apr", "mixup+cutmix", "apr+unknowns+mine"]
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Three classes of 60 crops of a photo each, which is more than one batch of `ImageSet.iter_batches`."""
    directory, photo = tmp_path_factory.mktemp("crops"), Image.fromarray(skimage.data.astronaut())
    for index in range(180):
        class_directory = directory / str(index % 3)
        class_directory.mkdir(exist_ok=True)
        photo.crop((index, 2 * index, index + 100, 2 * index + 100)).save(class_directory / f"{index}.bmp")
    return ImageSet.read(DatasetIndex.from_source(directory, directory / "run", False).train, Preprocessing(16), "")


def create_loader(images, augment, adds_mixes=False):
    loader = BatchLoader(images, Augmentation.parse(augment, adds_mixes=adds_mixes), 16, 8, seed=5)
    # These few images cannot show that they have a canonical orientation.
    loader._pipeline.generates_ood = "unknowns" in augment
    return loader


def get_seeded_batch(loader, step):
    with seeds.seed_torch(step):
        return loader.get_batch(step)


def test_an_epoch_contains_every_image_and_repeats_rare_classes():
    sampler = BalancedBatchSampler(torch.tensor([0] * 16 + [1]), batch_size=4, seed=0)
    first_epoch = torch.cat([sampler(step) for step in range(5)]).tolist()
    second_epoch = torch.cat([sampler(step) for step in range(5, 10)]).tolist()
    assert Counter(first_epoch) == Counter(second_epoch) == Counter([*range(16), 16, 16, 16, 16])
    assert first_epoch != second_epoch
    assert sampler(0).tolist() == first_epoch[:4]


def test_prefetched_batches_equal_those_of_the_main_process(images):
    loader = BatchLoader(images, Augmentation.parse("rfc+apr", adds_mixes=True), 8, 12, seed=5)
    rng_state = torch.get_rng_state()
    batches = list(prefetch_batches(loader, range(3, 12), worker_count=2))
    assert torch.equal(torch.get_rng_state(), rng_state)
    for step, batch in zip(range(3, 12), batches, strict=True):
        with seeds.seed_torch(5, step, 0):
            assert all(map(torch.equal, batch, loader.get_batch(step), strict=True))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("adds_mixes", [False, True])
@pytest.mark.parametrize("augment", DEVICE_AUGMENTS)
def test_batches_from_device_memory_equal_those_from_disk(images, augment, adds_mixes, device, monkeypatch):
    disk_loader, device_loader = (create_loader(images, augment, adds_mixes) for _ in range(2))
    expected_batches = [get_seeded_batch(disk_loader, step % 8) for step in range(16)]
    assert device_loader.try_move_to_device(torch.device(device), max_bytes=180 * 3 * 16**2)
    monkeypatch.delattr(ImageSet, "load_batch")
    for step, (expected_images, expected_targets) in enumerate(expected_batches):
        actual_images, actual_targets = get_seeded_batch(device_loader, step % 8)
        assert actual_images.device.type == device
        assert torch.equal(actual_targets, expected_targets)
        errors = (actual_images.cpu().float() - expected_images).abs()
        # APR amplifies the rounding errors of a frequency that has almost no amplitude.
        assert errors.mean() <= (0 if device == "cpu" else 0.1)


@pytest.mark.parametrize("adds_mixes", [False, True])
@pytest.mark.parametrize("augment", DEVICE_AUGMENTS)
def test_augmentation_on_a_device_reads_nothing_back(images, augment, adds_mixes, monkeypatch):
    # A meta tensor has no values, so any read from the device raises an error. Autocast does not know that device.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    loader = create_loader(images, augment, adds_mixes)
    assert loader.try_move_to_device(torch.device("meta"), max_bytes=10**6)
    for step in range(4):
        batch_images, targets = get_seeded_batch(loader, step)
        assert batch_images.is_meta
        assert (batch_images.shape, batch_images.dtype) == ((len(targets), 3, 16, 16), torch.uint8)


@pytest.mark.parametrize(
    ("augment", "max_bytes"),
    [("standard", 180 * 3 * 16**2 - 1), ("strong2d", 10**6), ("camera", 10**6), ("apr-single", 10**6)],
)
def test_large_data_sets_and_per_image_stages_stay_on_the_host(images, augment, max_bytes):
    loader = create_loader(images, augment)
    assert not loader.try_move_to_device(torch.device("meta"), max_bytes)
    assert loader.get_batch(0)[0].is_cpu
