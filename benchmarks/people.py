"""Face identification with default options, against `--augment none`, plain distances and `face_recognition`.

    python benchmarks/people.py DATA [--save]

Each data set is trained on once. A head without renders, or for fewer people, is refitted to that run's features.
It requires dlib-bin, face_recognition_models and face_recognition.
"""

import csv
import functools
import importlib.util
import math
import os
import sys
import tempfile
import types
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import skimage.data
import torch
from PIL import Image
from subsets import link_classes
from timing import publish_results

import toughen
from toughen.evaluation import intervals
from toughen.faces.search import find_face
from toughen.models.heads.person_head import DEFAULT_THRESHOLD, compute_distances
from toughen.preprocessing import NO_FACE
from toughen.runtime.image_tensors import stack_images
from toughen.training import person_fitting
from toughen.training.head_fitting import FeatureTable

MODEL_DIRECTORY = Path(importlib.util.find_spec("face_recognition_models").origin).parent / "models"
PEER, PEER_THRESHOLD = "face_recognition", 0.6
DISTANCE, WITHOUT_RENDERS, DEFAULT = "distance alone", "toughen without renders", "toughen"
CELEBRITY_STRANGERS = range(4, 100, 5)
# Settings were selected on the masked images of every third person, so those images are not scored.
MASK_DEVELOPMENT_STRIDE, MASK_FOLD_COUNT = 3, 5
# Datasets without faces, and the stride at which their images are sampled.
STRIDE_BY_NEGATIVE_DATASET = {
    "cifar10/test": 20,
    "groceries/test": 1,
    "steel/test": 1,
    "signs/test": 4,
    "scans/test": 2,
}
SKIMAGE_NEGATIVES = (
    "brick", "cell", "chelsea", "clock", "coffee", "coins", "colorwheel", "grass", "gravel", "hubble_deep_field",
    "moon", "page", "retina", "rocket", "text",
)  # fmt: skip


class Predictions(NamedTuple):
    """One row per query. A score above 0 is unknown."""

    names: np.ndarray
    is_known: np.ndarray
    is_correct: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class EmbeddedRun:
    """The features of a run's training images, of its renders and of the queries."""

    classes: np.ndarray
    threshold: float
    table: FeatureTable
    fit_head: Any
    train_paths: list[Path]
    query_paths: list[Path]
    query_features: torch.Tensor
    lacks_face: np.ndarray


def list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def get_class_names(image_paths: list[Path]) -> np.ndarray:
    return np.array([path.parent.name for path in image_paths])


@functools.cache
def import_peer_package() -> Any:
    """Import `face_recognition` with a stub of `face_recognition_models`.

    The real package imports pkg_resources, which setuptools no longer provides, only to compute these paths.
    """
    file_by_model = {
        "pose_predictor": "shape_predictor_68_face_landmarks.dat",
        "pose_predictor_five_point": "shape_predictor_5_face_landmarks.dat",
        "face_recognition": "dlib_face_recognition_resnet_model_v1.dat",
        "cnn_face_detector": "mmod_human_face_detector.dat",
    }
    path_getters = {
        f"{model}_model_location": functools.partial(str, MODEL_DIRECTORY / file_name)
        for model, file_name in file_by_model.items()
    }
    sys.modules["face_recognition_models"] = types.SimpleNamespace(**path_getters)
    return importlib.import_module(PEER)


@functools.cache
def compute_peer_embedding(image_path: Path) -> np.ndarray:
    """Embed the largest face, or the full image if the peer detects no face."""
    package = import_peer_package()
    image = package.load_image_file(image_path)
    boxes = package.face_locations(image) or [(0, image.shape[1], image.shape[0], 0)]
    return package.face_encodings(image, [max(boxes, key=lambda box: box[2] - box[0])])[0]


def embed_run(train_directory: Path, query_paths: list[Path], images_per_person: int = 1) -> EmbeddedRun:
    """Train with default options, and record the arguments with which the head was fitted."""
    fit_head = person_fitting.fit_person_head
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(person_fitting, "fit_person_head", wraps=fit_head) as spy,
    ):
        data_directory = link_classes(train_directory, Path(directory, "data"), images=slice(images_per_person))
        train_paths = [train_directory / path.relative_to(data_directory) for path in list_files(data_directory)]
        classifier = toughen.train(data_directory, Path(directory, "run"))
    call = max(spy.call_args_list, key=lambda call: len(call.args[0]))
    table, _, block_widths, config = call.args
    features, lacks_face = [], []
    for start in range(0, len(query_paths), 16):
        prepared = [classifier.preprocessing.prepare(path) for path in query_paths[start : start + 16]]
        lacks_face += [image.warning == NO_FACE for image in prepared]
        with torch.no_grad():
            features.append(
                classifier.backbone.extract_features(stack_images([each.pixels for each in prepared]) / 255)
            )
    return EmbeddedRun(
        np.array(classifier.classes),
        classifier.threshold,
        table,
        functools.partial(fit_head, block_widths=block_widths, config=config, **call.kwargs),
        train_paths,
        query_paths,
        torch.cat(features),
        np.array(lacks_face),
    )


def compute_distance_threshold(people: torch.Tensor, allowances: torch.Tensor) -> float:
    """Return toughen 0.2's threshold on dlib's distance, whose constants were measured on the celebrities."""
    threshold = 0.643 - 0.0257 * math.log(len(people))
    distances = (compute_distances(people, people, allowances) ** 2 + allowances[:, None]).sqrt()
    return threshold - 0.35 * max(0, threshold + 0.08 - float(distances.fill_diagonal_(math.inf).amin(dim=1).mean()))


def predict(run: EmbeddedRun, variant: str, withheld: Iterable[int] = ()) -> Predictions:
    """Score every query after enrolling all people but the class indices `withheld`."""
    enrolled = np.setdiff1d(np.arange(len(run.classes)), list(withheld))
    if variant == PEER:
        paths = [path for path in run.train_paths if path.parent.name in run.classes[enrolled]]
        embeddings = [np.array([compute_peer_embedding(path) for path in each]) for each in (run.query_paths, paths)]
        distances, indices = torch.cdist(*map(torch.from_numpy, embeddings)).min(dim=1)
        labels, scores = get_class_names(paths)[indices], distances.numpy() - PEER_THRESHOLD
    else:
        is_used = torch.isin(run.table.labels, torch.from_numpy(enrolled))
        table = run.table.select_rows(is_used if variant == DEFAULT else is_used & ~run.table.is_view)
        table = replace(table, labels=torch.searchsorted(torch.from_numpy(enrolled), table.labels))
        head = run.fit_head(table, len(enrolled))
        logits, scores_by_name = head.compute_logits_and_scores(run.query_features)
        if variant == DISTANCE:
            scores = scores_by_name["knn"].numpy() - compute_distance_threshold(head.people, head.allowances)
        else:
            scores = scores_by_name["combined"].numpy() - max(run.threshold, DEFAULT_THRESHOLD)
        labels, scores = run.classes[enrolled][logits.argmax(dim=1)], np.where(run.lacks_face, 9.0, scores)
    names = get_class_names(run.query_paths)
    return Predictions(names, np.isin(names, run.classes[enrolled]), labels == names, scores)


def pool_predictions(predictions: Iterable[Predictions], names: np.ndarray) -> Predictions:
    """Concatenate the rows of `predictions` whose person is in `names`."""
    pooled = Predictions(*map(np.concatenate, zip(*predictions, strict=True)))
    return Predictions(*(column[np.isin(pooled.names, names)] for column in pooled))


def estimate_rate(name: str, predictions: Predictions, is_success: np.ndarray, mask: np.ndarray) -> dict[str, Any]:
    _, person_ids = np.unique(predictions.names[mask], return_inverse=True)
    return intervals.estimate_grouped_rate(is_success[mask], person_ids).as_fields(name)


def find_identified(predictions: Predictions, stranger_rate: float) -> np.ndarray:
    """Return which queries are correct and accepted at the highest threshold that admits `stranger_rate` at most."""
    stranger_scores = np.sort(predictions.scores[~predictions.is_known])
    return predictions.is_correct & (predictions.scores < stranger_scores[int(stranger_rate * len(stranger_scores))])


def measure_variants(predictions_by_variant: dict[str, Predictions], stranger_rate: float = 0.05) -> dict[str, Any]:
    """Return each variant's rates, and the default's paired gains over the others."""
    metrics, outcomes_by_variant = {}, {}
    for variant, predictions in predictions_by_variant.items():
        _, is_known, is_correct, scores = predictions
        outcomes = outcomes_by_variant[variant] = {
            "accuracy": is_correct,
            "known_accepted": scores <= 0,
            "identified": is_correct & (scores <= 0),
        }
        metrics[variant] = estimate_rate("correct_accepted", predictions, scores <= 0, is_correct)
        if not is_known.all():
            outcomes["identified_at_rate"] = find_identified(predictions, stranger_rate)
            metrics[variant] |= estimate_rate(
                "correct_at_rate", predictions, outcomes["identified_at_rate"], is_correct
            )
            metrics[variant] |= estimate_rate("strangers_accepted", predictions, scores <= 0, ~is_known)
            components = intervals.compute_auroc_components([scores[is_known]], [[scores[~is_known]]])
            metrics[variant] |= intervals.estimate_auroc(*components).as_fields("auroc")
        for name, outcome in outcomes.items():
            metrics[variant] |= estimate_rate(name, predictions, outcome, is_known)
    default = predictions_by_variant[DEFAULT]
    _, person_ids = np.unique(default.names[default.is_known], return_inverse=True)
    for baseline in [variant for variant in predictions_by_variant if variant not in (PEER, DEFAULT)]:
        gains = metrics[f"gain over {baseline}"] = {}
        for name, outcome in outcomes_by_variant[DEFAULT].items():
            differences = (outcome.astype(float) - outcomes_by_variant[baseline][name])[default.is_known]
            gains |= intervals.estimate_gain(differences[None], groups=[person_ids]).as_fields(name)
    return metrics


def measure_relatives(data_directory: Path, variants: list[str]) -> dict[str, Any]:
    directory = data_directory / "relatives"
    run = embed_run(directory / "train", list_files(directory / "test") + list_files(directory / "unknown-test"))
    return {"relatives": measure_variants({variant: predict(run, variant) for variant in variants}, stranger_rate=0.1)}


def measure_masks(data_directory: Path, variants: list[str]) -> dict[str, Any]:
    run = embed_run(data_directory / "masks/train", list_files(data_directory / "masks/test"))
    names = np.delete(run.classes, np.s_[::MASK_DEVELOPMENT_STRIDE])
    folds = [range(fold, 10 * MASK_FOLD_COUNT, MASK_FOLD_COUNT) for fold in range(MASK_FOLD_COUNT)]
    closed_set = {variant: pool_predictions([predict(run, variant)], names) for variant in variants}
    open_set = {
        variant: pool_predictions([predict(run, variant, fold) for fold in folds], names) for variant in variants
    }
    return {"masks": measure_variants(closed_set), "masks, ten withheld": measure_variants(open_set)}


def measure_studio_dataset(directory: Path, variants: list[str]) -> dict[str, Any]:
    run = embed_run(directory / "train", list_files(directory / "test"))
    folds = [range(fold, len(run.classes), 3) for fold in range(3)]
    open_set = {
        variant: pool_predictions([predict(run, variant, fold) for fold in folds], run.classes) for variant in variants
    }
    return {
        directory.name: measure_variants({variant: predict(run, variant) for variant in variants}),
        f"{directory.name}, a third withheld": measure_variants(open_set),
    }


def measure_celebrities(data_directory: Path, variants: list[str], images_per_person: int) -> dict[str, Any]:
    directory, suffix = data_directory / "celebrities", "one photo" if images_per_person == 1 else "ten photos"
    run = embed_run(directory / "train", list_files(directory / "test"), images_per_person)
    return {
        f"{name}, {suffix}": measure_variants({variant: predict(run, variant, withheld) for variant in variants})
        for name, withheld in (("celebrities", ()), ("strangers", CELEBRITY_STRANGERS))
    }


def measure_origins(data_directory: Path, variants: list[str]) -> dict[str, Any]:
    """Measure how often each origin's strangers get a name, when five other people of every origin are enrolled."""
    with (data_directory / "london/people.csv").open() as file:
        origin_by_id = {row["id"]: row["ethnicity"] for row in csv.DictReader(file)}
    with tempfile.TemporaryDirectory() as directory:
        for path in list_files(data_directory / "london"):
            if path.parent.name in ("neutral", "smiling"):
                link = Path(directory, path.parent.name, path.stem[:3], path.name)
                link.parent.mkdir(parents=True)
                link.symlink_to(path.resolve())
        run = embed_run(Path(directory, "neutral"), list_files(Path(directory)))
        origins = np.array([origin_by_id[name] for name in run.classes])
        folds = np.stack([np.flatnonzero(origins == origin) for origin in np.unique(origins)], axis=1)
        predictions_by_variant = {variant: [predict(run, variant, fold) for fold in folds] for variant in variants}
    is_smiling = np.tile([path.parent.parent.name == "smiling" for path in run.query_paths], len(folds))
    metrics: dict[str, Any] = {}
    for variant, fold_predictions in predictions_by_variant.items():
        pooled = pool_predictions(fold_predictions, run.classes)
        is_accepted, metrics[variant] = pooled.scores <= 0, {}
        for origin in np.unique(origins).tolist():
            has_origin = np.isin(pooled.names, run.classes[origins == origin])
            rates = estimate_rate("strangers_accepted", pooled, is_accepted, has_origin & ~pooled.is_known)
            is_query = has_origin & pooled.is_known & is_smiling
            metrics[variant][origin] = rates | estimate_rate(
                "identified", pooled, is_accepted & pooled.is_correct, is_query
            )
    return {"london": metrics}


def measure_face_detection(data_directory: Path) -> dict[str, Any]:
    """Measure the detection rate on masked faces, and the false positive rate on images without a face."""
    images_by_dataset: dict[str, list[Any]] = {"masks/test": list_files(data_directory / "masks/test")}
    for dataset, stride in STRIDE_BY_NEGATIVE_DATASET.items():
        images_by_dataset[dataset] = list_files(data_directory / dataset)[::stride]
    images_by_dataset["scikit-image"] = [Image.fromarray(getattr(skimage.data, name)()) for name in SKIMAGE_NEGATIVES]
    metrics = {}
    for dataset, images in images_by_dataset.items():
        detection_count = sum(find_face(image, 150) is not None for image in images)
        detection_rate = intervals.estimate_rate([detection_count / len(images)], len(images))
        metrics[dataset] = {"found": detection_count, "pictures": len(images)} | detection_rate.as_fields("share")
    return metrics


def main() -> None:
    data_directory = Path(sys.argv[1])
    os.environ["TOUGHEN_MODELS"] = str(MODEL_DIRECTORY)
    variants = [PEER, DISTANCE, WITHOUT_RENDERS, DEFAULT]
    results = measure_relatives(data_directory, variants) | measure_masks(data_directory, variants)
    results |= measure_origins(data_directory, variants)
    for dataset in ("yaleb", "pointing04"):
        results |= measure_studio_dataset(data_directory / dataset, variants)
    for images_per_person in (1, 10):
        results |= measure_celebrities(data_directory, variants, images_per_person)
    publish_results("people", results | {"faces found": measure_face_detection(data_directory)})


if __name__ == "__main__":
    main()
