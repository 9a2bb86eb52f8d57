import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageDraw, ImageOps
from samples import write_classes
from similar_images import GENERATORS, add_sensor_noise, draw_defect
from sklearn.datasets import load_digits

import toughen
from toughen.datasets.image_set import ImageSet
from toughen.datasets.near_duplicates import pair_search
from toughen.datasets.near_duplicates.grouping import find_duplicates
from toughen.datasets.scanning import Sample
from toughen.runtime.image_tensors import Preprocessing
from toughen.training.training_data import Split


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def to_image(values):
    return Image.fromarray(np.clip(values, 0, 255).round().astype(np.uint8)).convert("RGB")


def make_blobs(rng):
    return to_image(rng.integers(0, 256, (5, 5, 3))).resize((64, 64), Image.Resampling.BICUBIC)


def make_stripes(rng, is_vertical):
    wave = 128 + 77 * np.sin(np.arange(64) * rng.uniform(0.3, 0.5) + rng.uniform(0, 6)) + rng.normal(0, 10, (64, 64))
    return to_image(wave if is_vertical else wave.T)


def load_real_crops():
    """Return 24 non-overlapping crops of textures and scenes."""
    images = [to_image(getattr(skimage.data, name)()) for name in ("gravel", "grass", "astronaut", "coffee")]
    return [image.crop((x, y, x + 160, y + 160)) for image in images for x in (0, 170, 340) for y in (40, 220)]


def compress_jpeg(image, quality=75):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def make_burst_frame(image, rng):
    """Shift `image` by up to 5% per axis, with a small rotation, zoom and exposure change."""
    left, top, size = np.array([*rng.uniform(0, 0.1, 2), rng.uniform(0.86, 0.9)]) * image.width
    moved = image.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR).crop((left, top, left + size, top + size))
    return compress_jpeg(to_image(rng.normal(np.asarray(moved) * rng.uniform(0.9, 1.1), 3)), 85)


def write_dataset(directory, images, labels=None):
    for index, image in enumerate(images):
        path = directory / str(index % 2 if labels is None else labels[index]) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, compress_level=0)
    return directory


def read_dataset(directory, size=64):
    paths = sorted(Path(directory).rglob("*.png"), key=lambda path: path.name)
    return ImageSet.read([Sample(str(path), path.parent.name) for path in paths], Preprocessing(size), "Reading")


def build_image_set(directory, images, labels=None, size=64):
    return read_dataset(write_dataset(directory, images, labels), size)


def compute_groups(images):
    return Split.from_images(images).groups


def match_images(queries, references):
    return find_duplicates(*(Split.from_images(images).fingerprint_set for images in (queries, references))).tolist()


def count_groups(images):
    return len(set(compute_groups(images)))


def to_partition(keys):
    return {frozenset(np.flatnonzero(np.asarray(keys) == key).tolist()) for key in set(keys)}


@pytest.mark.parametrize("kind", ["real", "blobs"])
@pytest.mark.parametrize("size", [32, 128])
def test_each_burst_is_one_group(tmp_path, rng, kind, size):
    scenes = load_real_crops() if kind == "real" else [make_blobs(rng) for _ in range(24)]
    expected = np.arange(24).repeat(5)
    frames = [make_burst_frame(scenes[index], rng) for index in expected]
    groups = compute_groups(build_image_set(tmp_path, frames, expected % 2, size))
    assert to_partition(groups) == to_partition(expected)
    assert groups.dtype == np.int64
    assert set(groups) == set(range(24))


def test_long_bursts_are_found_across_leaves_and_in_any_order(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(pair_search, "LEAF_SIZE", 32)
    scenes, expected = [make_blobs(rng) for _ in range(110)], np.append(np.arange(10).repeat(20), np.arange(10, 110))
    images = build_image_set(tmp_path, [make_burst_frame(scenes[index], rng) for index in expected], expected % 2)
    permutation = rng.permutation(len(expected))
    assert to_partition(compute_groups(images)) == to_partition(expected)
    assert to_partition(compute_groups(images.select(permutation))) == to_partition(expected[permutation])


def test_panning_video_is_one_group_even_if_it_is_an_entire_class(tmp_path):
    scenes = to_image(skimage.data.coffee()), to_image(skimage.data.astronaut())
    frames = [scene.crop((x, 100, x + 200, 300)) for x in range(0, 300, 10) for scene in scenes]
    assert to_partition(compute_groups(build_image_set(tmp_path, frames))) == to_partition(np.arange(60) % 2)


def test_copies_form_a_group_across_classes(tmp_path):
    originals = load_real_crops()
    transforms = [Image.Image.copy, compress_jpeg, lambda image: image.resize((97, 80))]
    copies = [transforms[index % 3](image) for index, image in enumerate(originals)]
    groups = compute_groups(build_image_set(tmp_path, originals + copies, [0] * 24 + [1] * 24))
    assert to_partition(groups) == to_partition(np.arange(48) % 24)


@pytest.mark.parametrize(("labels", "expected_count"), [([0] * 48, 24), ([0] * 24 + [1] * 24, 48)])
def test_mirror_image_is_a_duplicate_only_within_its_class(tmp_path, labels, expected_count):
    originals = load_real_crops()
    images = build_image_set(tmp_path, [*originals, *map(ImageOps.mirror, originals)], labels)
    assert count_groups(images) == expected_count


def test_stripes_and_noisy_colors_are_not_grouped(tmp_path, rng):
    stripes = [make_stripes(rng, index % 2) for index in range(200)]
    assert count_groups(build_image_set(tmp_path / "a", stripes)) == 200
    assert count_groups(read_dataset(write_classes(tmp_path / "b", 40), 16)) == 120


def test_color_variants_of_one_design_are_not_grouped(tmp_path):
    design = to_image(skimage.data.camera()).convert("L")
    variants = [ImageOps.colorize(design, color, "white") for color in ("red", "green", "blue", "black")]
    assert count_groups(build_image_set(tmp_path, variants, [0] * 4)) == 4


def test_handwritten_digits_do_not_chain(tmp_path):
    digits = load_digits()
    images, labels = [to_image(image * 16) for image in digits.images[:600]], digits.target[:600]
    groups = compute_groups(build_image_set(tmp_path, images, labels, 32))
    assert len(set(groups)) > 500
    assert np.bincount(groups).max() < 15
    assert len(set(zip(groups, labels, strict=True))) == len(set(groups))


def test_shapes_on_a_uniform_background_do_not_chain(tmp_path, rng):
    images = [Image.new("RGB", (64, 64), "white") for _ in range(120)]
    for index, image in enumerate(images):
        (x, y), radius, canvas = rng.uniform(22, 42, 2), rng.uniform(10, 18), ImageDraw.Draw(image)
        draw_shape = canvas.ellipse if index % 2 else canvas.rectangle
        draw_shape((x - radius, y - radius, x + radius, y + radius), "red")
    assert np.bincount(compute_groups(build_image_set(tmp_path, images))).max() < 15


def test_fixed_view_with_small_defects_is_not_one_group(tmp_path, rng):
    frames = rng.normal(skimage.data.camera()[::4, ::4], 4, (60, 128, 128))
    for frame, (x, y) in zip(frames[::2], rng.integers(120, size=(30, 2)), strict=True):
        frame[y : y + 2, x : x + 2] += 40
    assert count_groups(build_image_set(tmp_path, list(map(to_image, frames)))) > 40


def test_renders_of_one_file_are_one_group(tmp_path, rng):
    renders = [(Sample(f"{index % 2}.obj", "0"), None, torch.randint(256, (3, 64, 64)).byte()) for index in range(6)]
    images = build_image_set(tmp_path, [make_blobs(rng)]).with_renders(renders)
    assert to_partition(compute_groups(images)) == to_partition([2, 0, 1, 0, 1, 0, 1])


@pytest.mark.parametrize("count", [0, 1, 2])
def test_zero_to_two_blank_images_are_supported(tmp_path, count):
    blanks = [Image.new("RGB", (16, 16), color) for color in ("black", "white")]
    images = build_image_set(tmp_path, blanks, size=16).select(np.arange(count))
    fingerprints = Split.from_images(images).fingerprints
    assert (fingerprints.dtype, len(fingerprints)) == (np.uint8, count)
    assert fingerprints.shape[1] <= 1024
    assert compute_groups(images).tolist() == list(range(count))
    assert match_images(images, images.select(np.arange(count) == 0)) == [0, -1][:count]


@pytest.mark.parametrize("augment", ["standard", "strong2d", "rfc", "apr"])
def test_synthesized_images_are_grouped_with_their_source(tmp_path, rng, monkeypatch, augment):
    monkeypatch.chdir(tmp_path)
    write_dataset(Path("data"), [make_blobs(rng) for _ in range(10)])
    manifest_path = toughen.synth("data", "all/made", augment, count=30)
    shutil.copytree("data", "all/real")
    records = map(json.loads, manifest_path.read_text().splitlines())
    source_by_path = {f"all/made/{record['file']}": record["source"] for record in records}
    images = read_dataset("all")
    paths = [Path(images.get_path(index)).as_posix() for index in range(len(images))]
    source_names = [Path(source_by_path.get(path, path)).name for path in paths]
    assert to_partition(compute_groups(images)) == to_partition(source_names)


@pytest.mark.parametrize(("kind", "expected_count"), [("synth", 2), ("other", 4)])
def test_only_valid_lines_of_synth_manifests_are_used(tmp_path, rng, kind, expected_count):
    write_dataset(tmp_path, [make_blobs(rng) for _ in range(4)], [0] * 4)
    records = [{"file": f"0/{index:04}.png", "source": "gone.png"} for index in range(2)]
    records.append({"file": "0/0002.png", "source": "other.png", "mixup": {"partner": "gone.png", "own_share": 0.1}})
    (tmp_path / "manifest.jsonl").write_text("\n".join([*map(json.dumps, records), "[]", '{"file": "0/00']))
    (tmp_path / "toughen.json").write_text(json.dumps({"format_version": 1, "kind": kind, "settings": {}}))
    assert count_groups(read_dataset(tmp_path)) == expected_count


def test_find_duplicates_matches_recompressed_and_resized_copies_only(tmp_path, rng):
    def make_new_images():
        return [make_blobs(rng) for _ in range(15)] + [make_stripes(rng, index % 2) for index in range(10)]

    originals = load_real_crops() + make_new_images()
    copies = [
        compress_jpeg(image, 85) if index % 2 else image.resize((96, 96)) for index, image in enumerate(originals)
    ]
    train = build_image_set(tmp_path / "a", originals)
    test = build_image_set(tmp_path / "b", copies + make_new_images())
    assert match_images(test, train) == [*range(49), *[-1] * 25]


def move_with_black_border(image, rng):
    return image.rotate(rng.uniform(-4, 4), Image.Resampling.BILINEAR, translate=rng.uniform(-4, 4, 2).tolist())


def move_far(image, rng):
    left, top = rng.uniform(0, 0.2, 2) * image.width
    box = left, top, left + 0.8 * image.width, top + 0.8 * image.width
    return compress_jpeg(image.rotate(rng.uniform(-5, 5), Image.Resampling.BILINEAR).crop(box), 85)


@pytest.mark.parametrize("move", [make_burst_frame, move_with_black_border, move_far])
@pytest.mark.parametrize("source", ["scikit-image", "steel"])
def test_no_burst_of_a_texture_is_divided(request, tmp_path, rng, source, move):
    if source == "steel":
        directories = sorted((request.getfixturevalue("real_data") / "steel" / "train").iterdir())
        textures = [Image.open(path).convert("RGB") for entry in directories for path in sorted(entry.iterdir())[:5]]
    else:
        images = [to_image(getattr(skimage.data, name)()) for name in ("brick", "grass", "gravel")]
        corners = [(0, 0), (170, 0), (340, 0), (0, 170), (170, 170)]
        textures = [image.crop((x, y, x + 160, y + 160)) for image in images for x, y in corners]
    expected = np.arange(len(textures)).repeat(3)
    frames = [move(textures[index], rng) for index in expected]
    groups = compute_groups(build_image_set(tmp_path, frames, expected // 5)).reshape(-1, 3)
    assert (groups == groups[:, :1]).all()
    # Two crops of a periodic texture can be equal enough to form one group.
    assert len(np.unique(groups)) >= len(textures) - 1


@pytest.mark.parametrize("draw", GENERATORS)
def test_similar_images_that_the_labels_separate_are_not_duplicates(tmp_path, rng, draw):
    originals = [draw(index % 2, rng) for index in range(20)]
    train = build_image_set(tmp_path / "train", originals, size=128)
    groups = compute_groups(train)
    assert len(set(groups)) >= 0.8 * len(train)
    assert len(set(zip(groups, train.entries["label"], strict=True))) == len(set(groups))
    new_images = [draw(index % 2, rng) for index in range(20)]
    test = build_image_set(tmp_path / "test", new_images + originals[:2], size=128)
    assert match_images(test, train) == [-1] * 20 + [0, 1]
    assert match_images(test.select(np.arange(0, 20, 2)), train) == [-1] * 10


@pytest.mark.parametrize("draw", GENERATORS)
def test_one_image_of_each_similar_class_is_two_groups(tmp_path, rng, draw):
    assert count_groups(build_image_set(tmp_path, [draw(0, rng), draw(1, rng)], size=128)) == 2


def test_bursts_of_a_fixed_camera_are_grouped_where_the_defect_identifies_them(tmp_path, rng):
    defects = [draw_defect(1, rng) for _ in range(6)]
    frames = [add_sensor_noise(image, rng) for image in defects for _ in range(3)]
    frames += [draw_defect(0, rng) for _ in range(10)]
    groups = compute_groups(build_image_set(tmp_path, frames, [1] * 18 + [0] * 10, size=128))
    assert to_partition(groups) == to_partition([*np.arange(6).repeat(3), *range(6, 16)])


def test_road_sign_drawings_are_not_duplicates_of_each_other(real_data):
    paths = sorted((real_data / "signs" / "drawings").glob("*/*"))
    images = ImageSet.read([Sample(str(path), path.parent.name) for path in paths], Preprocessing(128), "Reading")
    assert count_groups(images.select(np.arange(3))) == 3
    assert count_groups(images) == 43
    assert match_images(images.select(np.arange(1, 43)), images.select(np.arange(1))) == [-1] * 42


def test_one_burst_of_each_person_is_one_group(real_data, tmp_path, rng):
    directories = sorted((real_data / "yaleb" / "train").iterdir())[:20]
    portraits = [Image.open(min(entry.iterdir())).convert("RGB").resize((128, 128)) for entry in directories]
    expected = np.arange(len(portraits)).repeat(5)
    images = build_image_set(tmp_path, [make_burst_frame(portraits[index], rng) for index in expected], expected)
    assert to_partition(compute_groups(images)) == to_partition(expected)
