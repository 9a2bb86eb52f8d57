"""Accuracy on real images after training on one template a class, beside two peers and the same run without renders.

    python benchmarks/objects.py DATA WORK [--only logos tiles] [--time] [--save]

DATA contains the directories in `DATASETS`. WORK stores the runs, SigLIP 2's features and each result, so an
interrupted benchmark resumes, and every method reads the same features. `--time` measures durations instead.
"""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from feature_cache import cache_features
from PIL import Image
from timing import load_or_compute, publish_results, time_command

import toughen
from toughen.evaluation.intervals import compute_auroc_components, estimate_auroc, estimate_rate
from toughen.imaging.decode import to_pillow
from toughen.models.backbones.siglip2 import SIGLIP2_NAME
from toughen.models.registry import create_backbone
from toughen.runtime.image_tensors import Preprocessing


class Dataset(NamedTuple):
    templates: str
    val: str
    test: str
    val_lookalikes: str | None = None
    lookalikes: str | None = None


DATASETS = {
    "products": Dataset(
        "products/train", "products/val", "products/test", "products/unknown-val", "products/unknown-test"
    ),
    "covers": Dataset("covers/train", "covers/val", "covers/test"),
    "groceries": Dataset("groceries/catalogue", "groceries/train", "groceries/test"),
    "logos": Dataset("logos/train", "logos/val", "logos/test"),
    "tiles": Dataset("tiles/train", "tiles/val", "tiles/test"),
    "signs": Dataset("signs/drawings", "signs/val", "signs/test"),
    "scans": Dataset("scans/meshes", "scans/val", "scans/test"),
}
VIEWS_PER_SCAN = 12
SIGLIP2_FEATURE_COUNT = 768
SIFT_IMAGE_SIZE, SIFT_KEYPOINT_COUNT, SIFT_CANDIDATE_COUNT = 384, 800, 10
SIFT_DISTANCE_RATIO, SIFT_REPROJECTION_ERROR = 0.85, 6.0
TIMED_CLASS_COUNT = 50


class Outputs(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    is_accepted: np.ndarray | None = None


def list_paths_and_labels(directory: Path) -> tuple[list[Path], np.ndarray]:
    paths = sorted(directory.glob("*/*"))
    return paths, np.array([path.parent.name for path in paths])


def summarize(estimate: tuple[float, ...], count: int) -> dict:
    value, *interval = (round(100 * fraction, 1) for fraction in estimate)
    return {"value": value, "interval": interval, "of": count}


def summarize_rate(is_success: np.ndarray) -> dict:
    """Return the percentage of true values in `is_success`, with its 95% Wilson interval."""
    return summarize(estimate_rate([is_success.mean()], len(is_success)), len(is_success))


def write_plain_templates(source: Path, directory: Path) -> Path:
    """Return a directory with the templates of the methods without synthesis. A scan becomes plain views on white."""
    paths, labels = list_paths_and_labels(source)
    if paths[0].suffix != ".ply":
        return source
    ranges = toughen.SceneRanges.none(
        yaw=(-180, 180), pitch=(-90, 90), roll=(-180, 180), lights=(1, 1), ambient=(0.7, 0.7)
    )
    for path, label in zip(paths, labels, strict=True):
        (directory / label).mkdir(parents=True, exist_ok=True)
        views = toughen.Mesh.from_file(path).render(
            ranges.sample(VIEWS_PER_SCAN, 0), 224, Image.new("RGB", (8, 8), "white")
        )
        for index, view in enumerate(views):
            to_pillow(view).save(directory / label / f"{index}.png")
    return directory


def create_nearest_template(template_directory: Path) -> Callable[[list[Path]], Outputs]:
    """Return the first peer: the template with the highest cosine of SigLIP 2's pooled features."""
    backbone = create_backbone(SIGLIP2_NAME, 224, pretrained=True, frozen=True)

    @torch.no_grad()
    def embed(paths: list[Path], full_decode: bool) -> torch.Tensor:
        preprocessing = Preprocessing(224, lanczos=True, full_decode=full_decode)
        features = [backbone.extract_features(preprocessing(path)[None] / 255) for path in paths]
        return torch.cat(features)[:, :SIGLIP2_FEATURE_COUNT]

    template_paths, template_labels = list_paths_and_labels(template_directory)
    template_features = embed(template_paths, full_decode=False)

    def predict(paths: list[Path]) -> Outputs:
        cosines, indices = (embed(paths, full_decode=True) @ template_features.T).max(dim=1)
        return Outputs(template_labels[indices.numpy()], -cosines.numpy())

    return predict


def detect_root_sift(path: Path) -> tuple[np.ndarray, np.ndarray]:
    image = to_pillow(toughen.read_image(path)).convert("L")
    scale = SIFT_IMAGE_SIZE / max(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    keypoints, descriptors = cv2.SIFT.create(SIFT_KEYPOINT_COUNT).detectAndCompute(np.asarray(image), None)
    if len(keypoints) < 2:
        return np.zeros((2, 2), np.float32), np.zeros((2, 128), np.float32)
    return cv2.KeyPoint.convert(keypoints), np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1))


def create_sift(template_directory: Path) -> Callable[[list[Path]], Outputs]:
    """Return the second peer: the template with the most RootSIFT matches that agree with a homography."""
    template_paths, template_labels = list_paths_and_labels(template_directory)
    templates = list(map(detect_root_sift, template_paths))

    def count_inliers(path: Path) -> np.ndarray:
        points, descriptors = detect_root_sift(path)
        point_pairs, rows = [], np.arange(len(points))
        for template_points, template_descriptors in templates:
            similarities = descriptors @ template_descriptors.T
            columns = similarities.argmax(axis=1)
            best = similarities[rows, columns]
            is_mutual = best >= similarities.max(axis=0)[columns]
            similarities[rows, columns] = -1
            is_match = is_mutual & (1 - best < SIFT_DISTANCE_RATIO**2 * (1 - similarities.max(axis=1)))
            point_pairs.append((template_points[columns[is_match]], points[is_match]))
        inlier_counts = np.zeros(len(templates))
        for index in np.argsort([-len(pair[0]) for pair in point_pairs], kind="stable")[:SIFT_CANDIDATE_COUNT]:
            if len(point_pairs[index][0]) >= 4:
                mask = cv2.findHomography(*point_pairs[index], cv2.USAC_FAST, SIFT_REPROJECTION_ERROR)[1]
                inlier_counts[index] = 0 if mask is None else mask.sum()
        return inlier_counts

    def predict(paths: list[Path]) -> Outputs:
        inlier_counts = np.stack(list(map(count_inliers, paths)))
        return Outputs(template_labels[inlier_counts.argmax(axis=1)], -inlier_counts.max(axis=1))

    return predict


def wrap_classifier(classifier: toughen.Classifier) -> Callable[[list[Path]], Outputs]:
    def predict(paths: list[Path]) -> Outputs:
        rows = classifier.predict(paths)
        labels, scores, is_unknown = (np.array([row[key] for row in rows]) for key in ("label", "score", "unknown"))
        return Outputs(labels, scores, ~is_unknown)

    return predict


def evaluate(predict: Callable[[list[Path]], Outputs], dataset: Dataset, data_directory: Path) -> dict:
    paths, labels = list_paths_and_labels(data_directory / dataset.test)
    known = predict(paths)
    results = {"accuracy": summarize_rate(known.labels == labels)}
    if known.is_accepted is not None:
        results["accepted"] = summarize_rate(known.is_accepted)
    if dataset.lookalikes:
        lookalikes = predict(list_paths_and_labels(data_directory / dataset.lookalikes)[0])
        components = compute_auroc_components([known.scores], [[lookalikes.scores]])
        results["lookalike_auroc"] = summarize(estimate_auroc(*components), len(lookalikes.scores))
        if lookalikes.is_accepted is not None:
            results["lookalikes_accepted"] = summarize_rate(lookalikes.is_accepted)
    return results


def benchmark_accuracy(name: str, data_directory: Path, work_directory: Path) -> dict:
    dataset = DATASETS[name]
    source = data_directory / dataset.templates
    plain_templates = write_plain_templates(source, work_directory / f"{name}-views")

    def train_without_renders() -> toughen.Classifier:
        """Return the same head on the templates alone, with the same keypoints."""
        classifier = toughen.train(plain_templates, work_directory / f"{name}-no-renders", "none", task="objects")
        classifier.keypoints = toughen.load(work_directory / name).keypoints
        return classifier

    methods = {
        "toughen": lambda: wrap_classifier(toughen.train(source, work_directory / name)),
        "no renders": lambda: wrap_classifier(train_without_renders()),
        "nearest template": lambda: create_nearest_template(plain_templates),
        "sift": lambda: create_sift(plain_templates),
    }
    with cache_features(work_directory / "features"):
        return {
            method: load_or_compute(
                work_directory / f"{name}-{method}.json",
                lambda create=create: evaluate(create(), dataset, data_directory),
            )
            for method, create in methods.items()
        }


def benchmark_training_time(name: str, data_directory: Path, work_directory: Path) -> dict:
    """Time training on up to `TIMED_CLASS_COUNT` classes, and an update with one more."""
    classes = sorted((data_directory / DATASETS[name].templates).iterdir())[: TIMED_CLASS_COUNT + 1]
    source, run_directory = work_directory / f"{name}-timed-data", work_directory / f"{name}-timed"
    for directory in (source, run_directory):
        shutil.rmtree(directory, ignore_errors=True)
    for directory in classes[:-1]:
        shutil.copytree(directory, source / directory.name)
    training = time_command("train", source, "--out", run_directory)
    shutil.copytree(classes[-1], source / classes[-1].name)
    update = time_command("train", source, "--out", run_directory, "--update")
    paths, labels = list_paths_and_labels(data_directory / DATASETS[name].test)
    new_paths = [path for path, label in zip(paths, labels, strict=True) if label == classes[-1].name]
    is_correct = np.array([row["label"] == classes[-1].name for row in toughen.predict(run_directory, new_paths)])
    accuracy = summarize_rate(is_correct)
    return {"classes": len(classes) - 1, "training": training, "update": update, "new class": accuracy}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    benchmark = benchmark_training_time if arguments.time else benchmark_accuracy
    results = {name: benchmark(name, arguments.data, arguments.work) for name in arguments.only}
    publish_results("objects-training" if arguments.time else "objects", results)
