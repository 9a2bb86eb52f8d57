import copy
import multiprocessing
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader

import toughen
from toughen import SynthDataset, ToughenError
from toughen.synthesis.config import AUGMENT_NAMES, MINE, RENDERERS

CAN_FORK = "fork" in multiprocessing.get_all_start_methods()


@pytest.fixture(scope="module")
def subjects(portrait, tmp_path_factory):
    root = tmp_path_factory.mktemp("subjects")
    for name, color in {"a": "red", "b": "blue"}.items():
        for renderer in ("faces", "mesh", "cutouts"):
            (root / renderer / name).mkdir(parents=True)
        shutil.copy(portrait, root / "faces" / name)
        trimesh.creation.box((1, 2, 3)).export(root / "mesh" / name / "box.ply")
        template = Image.new("RGB", (96, 96), "white")
        ImageDraw.Draw(template).rectangle((30, 15, 65, 80), color)
        template.save(root / "cutouts" / name / "front.png")
    Image.new("RGB", (40, 40), "green").save(root / "faces" / "b" / "no_face.png")
    return root


def collect_images(loader):
    return torch.cat([images for images, _ in loader])


@pytest.mark.parametrize("augment", [name for name in AUGMENT_NAMES if name != MINE])
def test_every_augmentation_yields_distinct_items_of_the_requested_size(augment, data, subjects):
    dataset = SynthDataset(subjects / augment.removesuffix("-paper") if augment in RENDERERS else data, augment, 37)
    items = [dataset[0] for _ in range(12)]
    for image, target in items:
        assert (image.shape, image.dtype, target.shape) == ((3, 37, 37), torch.uint8, (len(dataset.classes),))
        assert float(target.sum()) == pytest.approx(1)
    assert (len({image.numpy().tobytes() for image, _ in items}) > 1) == (augment != "none")
    assert all(target[dataset.targets[0]] > 0 for _, target in items)


def test_items_follow_the_training_split_and_the_seed(data):
    dataset = SynthDataset(data, "rfc+apr")
    assert (len(dataset), len(list(dataset)), dataset.classes) == (36, 36, ["blue", "green", "red"])
    assert [int(target.argmax()) for _, target in dataset] == dataset.targets
    torch.manual_seed(1)
    first = dataset[-1][0]
    torch.manual_seed(1)
    assert torch.equal(dataset[np.int64(35)][0], first)


def test_probabilities_fallbacks_and_final_phase_match_training(data, subjects):
    def measure_real_fraction(dataset, index, path, count=100):
        return np.mean([torch.equal(dataset[index][0], dataset.preprocessing(path)) for _ in range(count)])

    faces = SynthDataset(subjects / "faces", "faces+none", 32)
    real_fraction = measure_real_fraction(faces, 0, subjects / "faces" / "a" / "astronaut.png")
    assert real_fraction == pytest.approx(1 - RENDERERS["faces"].probability, abs=0.12)
    assert measure_real_fraction(faces, 2, subjects / "faces" / "b" / "no_face.png", 5) == 1
    first_path = data / "train" / "blue" / "000.png"
    assert measure_real_fraction(SynthDataset(data, "none+rfc", always=True), 0, first_path) == 0
    mixed_dataset = SynthDataset(data, "none+rfc")
    assert measure_real_fraction(mixed_dataset, 0, first_path) == pytest.approx(0.5, abs=0.15)
    mixed_dataset.set_progress(0.8)
    assert measure_real_fraction(mixed_dataset, 0, first_path) == 1
    assert measure_real_fraction(SynthDataset(data, "flip", mirror=False), 0, first_path) == 1


def test_ood_items_have_uniform_targets_and_mixes_have_two_classes(data, tmp_path):
    for path in (data / "val").glob("*/*"):
        pixels = np.array(Image.open(path))
        pixels[:5] //= 4
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / path.parent.name / path.name)
    is_uniform = [bool(torch.allclose(target, torch.tensor(1 / 3))) for _, target in SynthDataset(tmp_path, "unknowns")]
    assert np.mean(is_uniform) == pytest.approx(3 / 16, abs=0.08)
    assert sum(int((target > 0).sum()) == 2 for _, target in SynthDataset(data, "mixup")) > 12


@pytest.mark.skipif(not CAN_FORK, reason="this system cannot fork")
def test_concurrent_forked_workers_read_the_correct_images(data):
    dataset = SynthDataset(data / "val", "none", 64)
    expected = collect_images(DataLoader(dataset, 30)).repeat(5, 1, 1, 1)
    loader = DataLoader(dataset, 30, sampler=[*range(180)] * 5, num_workers=2, multiprocessing_context="fork")
    assert torch.equal(collect_images(loader), expected)


@pytest.mark.parametrize("method", ["fork", "spawn"] if CAN_FORK else ["spawn"])
def test_workers_render_new_scenes_each_epoch_and_leave_no_files(method, subjects, tmp_path, monkeypatch):
    SynthDataset(subjects / "faces", "faces", 32)  # The face models load before TOUGHEN_CACHE changes.
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path))
    dataset = SynthDataset(subjects / "faces", "faces+none", 32, always=True)
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context=method, persistent_workers=method == "spawn")
    first, second = collect_images(loader), collect_images(loader)
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [False, False, True]
    assert torch.equal(first[2], dataset[2][0])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("renderer", ["mesh", "cutouts"])
def test_a_pickled_copy_gives_the_same_items(renderer, subjects):
    dataset = SynthDataset(subjects / renderer, renderer, 24, backgrounds=subjects / "faces")
    items = []
    for dataset_copy in (dataset, pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset)):
        torch.manual_seed(0)
        items.append(dataset_copy[1][0])
    assert all(torch.equal(item, items[0]) for item in items)


def test_mining_raises_an_error_that_names_the_miners(data):
    with pytest.raises(ToughenError, match="ImageMiner"):
        SynthDataset(data, "rfc+mine")


@pytest.mark.parametrize(
    "call",
    [
        lambda module, data, output_directory: toughen.train(data, output_directory, model=module),
        lambda module, data, output_directory: toughen.train(data, output_directory, toughen.RFC()),
        lambda module, data, output_directory: toughen.compare(data, output_directory, ["none", toughen.RFC()]),
        lambda module, data, output_directory: toughen.compare(data, output_directory, ["none", "rfc"], model=module),
        lambda module, data, output_directory: toughen.compare(data, output_directory, toughen.RFC()),
        lambda module, data, output_directory: toughen.synth(data, output_directory, toughen.APR()),
        lambda module, data, output_directory: SynthDataset(data, toughen.RFC()),
        lambda module, data, output_directory: SynthDataset(module),
        lambda module, data, output_directory: toughen.load(module),
        lambda module, data, output_directory: toughen.export(module, output_directory),
        lambda module, data, output_directory: toughen.calibrate(module),
        lambda module, data, output_directory: toughen.predict(module, data),
        lambda module, data, output_directory: toughen.Detector(module, module),
        lambda module, data, output_directory: toughen.evaluate(module, data, size=16, score=module),
    ],
)
def test_a_module_passed_as_a_name_or_path_raises_an_error_that_names_its_type(call, data, tmp_path):
    with pytest.raises(ToughenError, match=r"Expected .*(name|path|directory).*\b(Linear|RFC|APR)\b"):
        call(torch.nn.Linear(2, 2), data, tmp_path / "output")
    assert not os.listdir(tmp_path)
