"""`train --detect` on one template a class, scored on real whole photos beside SIFT with a homography.

    python benchmarks/detection.py DATA WORK [--only road table shelf] [--ablation] [--save]

DATA contains the directories in `DATASETS`. WORK stores the runs and each result, so an interrupted benchmark resumes.
`--ablation` trains small detectors that each lack one part of the scenes, and scores them on the val photos.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import sift_detector
import torch
from objects import write_plain_templates
from scipy.special import softmax
from scipy.stats import chi2
from timing import load_or_compute, publish_results

import toughen
from toughen.datasets.annotations.annotated_images import Annotations
from toughen.datasets.index import find_annotated_split
from toughen.evaluation import detection
from toughen.evaluation.detection import Detection, evaluate_detections
from toughen.imaging.decode import open_image
from toughen.synthesis.detection_objects import read_objects
from toughen.training.detection import detector_training
from toughen.training.detection.samples import SCENE_SIZE

# The templates for the photos in scenes/NAME.
DATASETS = {"road": "signs/drawings", "table": "scans/meshes", "shelf": "scenes/shelf/train"}
TIMED_PHOTO_COUNT = 4
SMALL_RECIPE = detector_training.DetectorRecipe(scene_count=100, step_count=110, bootstrapping_scene_count=20)
SCENE_CHANGES = {
    "photo backgrounds": {"has_photo_backgrounds": False},
    "distractors": {"distractor_fraction": 0},
    "resting poses": {"resting_probability": 0},
    "shadows": {"casts_shadows": False},
    "light and camera": {"camera": toughen.SceneRanges.none(lights=(1, 1), ambient=(0.7, 0.7))},
    "shelves and tables": {"setting_weights": (0, 0, 1)},
}
ABLATIONS = {
    "nothing": SMALL_RECIPE,
    "bootstrapping": replace(SMALL_RECIPE, bootstrapping_scene_count=0),
    **{
        name: replace(SMALL_RECIPE, scenes=replace(SMALL_RECIPE.scenes, **SCENE_CHANGES[name]))
        for name in SCENE_CHANGES
    },
}


def read_annotations(directory: Path, classes: list[str]) -> Annotations:
    return find_annotated_split(directory, classes).read_annotations().match_classes(classes)


def list_photos(data_directory: Path, name: str) -> list[Path]:
    return sorted((data_directory / "scenes" / name / "test" / "images").iterdir())


def summarize(result: detection.DetectionResult, *names: str) -> dict:
    """Return each of the metrics `names` as a percentage and its 95% interval."""
    return {name: [round(100 * fraction, 1) for fraction in getattr(result, name)] for name in names}


def measure_seconds(predict: Callable[[Path], object], paths: list[Path]) -> dict:
    """Return the mean wall and processor time of `predict` on one photo, after a first call."""
    predict(paths[-1])
    start_times = np.array([time.monotonic(), time.process_time()])
    for path in paths[:TIMED_PHOTO_COUNT]:
        predict(path)
    seconds, processor_seconds = ((time.monotonic(), time.process_time()) - start_times) / TIMED_PHOTO_COUNT
    return {
        "seconds": seconds.round(2),
        "processor_seconds": processor_seconds.round(2),
        "threads": torch.get_num_threads(),
    }


def count_foreign_boxes(classifier: toughen.Classifier, name: str, data_directory: Path) -> dict:
    """Return the boxes per ten photos of the other data sets, with a 95% Poisson interval."""
    paths = [path for other_name in DATASETS if other_name != name for path in list_photos(data_directory, other_name)]
    box_count = sum(row["box"] is not None for row in classifier.predict(paths, every_object=True))
    bounds = np.nan_to_num([chi2.ppf(0.025, 2 * box_count) / 2, chi2.ppf(0.975, 2 * box_count + 2) / 2])
    return {"per_ten_photos": (10 * np.array([box_count, *bounds]) / len(paths)).round(2).tolist(), "of": len(paths)}


def benchmark_accuracy(name: str, data_directory: Path, work_directory: Path) -> dict:
    source, run_directory = data_directory / DATASETS[name], work_directory / name
    classifier = toughen.train(source, run_directory, detect=True)
    annotations = read_annotations(data_directory / "scenes" / name / "test", classifier.classes)

    def evaluate_toughen() -> dict:
        predictions = toughen.Predictor(run_directory).predict(annotations.paths, every_object=True, min_confidence=0)
        result = evaluate_detections(predictions, annotations, classifier.object_detector.min_confidence)
        return summarize(result, "ap50", "ap", "precision", "recall")

    def evaluate_sift() -> dict:
        template_paths = sorted(write_plain_templates(source, work_directory / f"{name}-views").glob("*/*"))
        templates = list(map(sift_detector.read_template, template_paths))
        detections = [entry for path in annotations.paths for entry in sift_detector.detect_objects(templates, path)]
        seconds = measure_seconds(lambda path: sift_detector.detect_objects(templates, path), annotations.paths)
        return summarize(evaluate_detections(detections, annotations, 0), "ap50", "ap") | seconds

    measurements = {
        "toughen": evaluate_toughen,
        "sift": evaluate_sift,
        "foreign boxes": lambda: count_foreign_boxes(classifier, name, data_directory),
        "prediction": lambda: measure_seconds(
            lambda path: classifier.predict(path, every_object=True), annotations.paths
        ),
    }
    return {key: load_or_compute(work_directory / f"{name}-{key}.json", measurements[key]) for key in measurements}


def benchmark_ablations(name: str, data_directory: Path, work_directory: Path) -> dict:
    """Return the AP50 of the detection head alone, with its own classes, and its paired change by each ablation."""
    labeled = read_objects(data_directory / DATASETS[name], SCENE_SIZE, work_directory)
    annotations = read_annotations(data_directory / "scenes" / name / "val", labeled.classes)
    backbone, image_count = detector_training.create_detector_backbone(), len(annotations.paths)

    def train_and_detect(recipe: detector_training.DetectorRecipe) -> list:
        network = detector_training.train_detector_network(
            backbone, labeled.objects, labeled.labels, len(labeled.classes), None, recipe, seed=0
        )
        detections = []
        for path in annotations.paths:
            for candidate in network.find_candidates(open_image(path)):
                confidences = candidate.quality * softmax(candidate.class_logits)
                label = labeled.classes[confidences.argmax()]
                detections.append((path, label, float(confidences.max()), candidate.box.tolist()))
        return detections

    weights = np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), 1000)
    results, baseline_aps = {}, None
    for part, recipe in ABLATIONS.items():
        rows = load_or_compute(
            work_directory / f"{name}-without-{part}.json", lambda recipe=recipe: train_and_detect(recipe)
        )
        result = evaluate_detections([Detection(*row) for row in rows], annotations, 0)
        resampled_aps = detection.compute_weighted_aps(result.matches, weights)[:, 0]
        baseline_aps = resampled_aps if baseline_aps is None else baseline_aps
        gain_interval = np.nanpercentile(100 * (baseline_aps - resampled_aps), (2.5, 97.5)).round(1).tolist()
        results[f"without {part}"] = summarize(result, "ap50") | {"gain_interval": gain_interval}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--ablation", action="store_true")
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    benchmark = benchmark_ablations if arguments.ablation else benchmark_accuracy
    results = {name: benchmark(name, arguments.data, arguments.work) for name in arguments.only}
    publish_results("detection-ablation" if arguments.ablation else "detection", results)
