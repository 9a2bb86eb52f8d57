"""Select the constants that combine evidence and set the threshold for objects, leaving one data set out at a time.

    python benchmarks/object_constants.py DATA WORK [--save]

WORK holds the runs and features of `objects.py`. Only validation photos are used. For each data set, the output has the
constants that the other sets select and its figures with them. `selected` has the constants that all sets select, which
are toughen's defaults. Keypoints are matched on every image here, where `predict` skips those that leave no doubt.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from feature_cache import cache_features
from objects import DATASETS, list_paths_and_labels, summarize_rate
from timing import load_or_compute, publish_results
from torch import Tensor
from torch.nn.functional import cross_entropy

import toughen
from toughen.inference.keypoints import KeypointVerifier, Match, VerificationRule
from toughen.models.heads.prototype_head import HeadOutput, PrototypeHead
from toughen.ood.calibration import fit_temperature
from toughen.runs.file_names import HELD_OUT_FILE
from toughen.training import ensemble
from toughen.training.context import HeadFit
from toughen.training.presets import RenderNetworkConfig
from toughen.training.render_validation import FOLD_COUNT, ThresholdRule, estimate_threshold

LOGIT_GRID = {"network_logit_weight": (0, 0.5, 0.75, 1, 1.5, 2, 3), "keypoint_logit_weight": (0, 0.25, 0.5, 1)}
SCORE_GRID = {"score_weight": (0, 0.1, 0.2), "color_weight": (0, 0.5, 1, 1.5)}
THRESHOLD_GRID = {
    "unrelated_weight": (0.25, 0.5, 0.75, 1),
    "lookalike_weight": (0.25, 0.4, 0.55, 0.7, 0.85),
    "boxy_strictness": (0, 0.2, 0.4, 0.6),
}
MAX_PHOTO_COUNT, UNRELATED_COUNT_PER_DATASET = 250, 6
# The loss of a threshold is the sum of its three error rates, plus a multiple of the amount by which it misses a limit.
MIN_KNOWN_ACCEPTED, MAX_LOOKALIKES_ACCEPTED, LIMIT_WEIGHT = 0.88, 0.17, 5
# Withheld classes stand in where a data set has no lookalikes. They have this weight and no limit.
WITHHELD_WEIGHT = 0.25


class Images(NamedTuple):
    """Images with their features, and the head that scores them without `withheld_labels`."""

    paths: list[Path]
    features: Tensor
    head: PrototypeHead
    withheld_labels: frozenset[int] = frozenset()

    def compute_outputs(self, network_factor: float) -> HeadOutput:
        self.head.logit_weights = torch.tensor([1.0, network_factor])
        return self.head.compute_logits_and_scores(self.features)


class CachingVerifier(KeypointVerifier):
    """Takes paths in place of pixels, and matches each with a class only once."""

    def __init__(self, classifier: toughen.Classifier) -> None:
        keypoints = classifier.keypoints
        views, labels = (keypoints.views, keypoints.view_labels) if keypoints else ([], np.zeros(0))
        super().__init__(views, labels, VerificationRule())
        self.preprocessing = replace(classifier.preprocessing, full_decode=True)
        self.withheld_labels: frozenset[int] = frozenset()
        self._matches: dict[tuple[Path, int], Match] = {}

    def match_classes(self, path: Path, labels: np.ndarray) -> list[Match]:
        missing = [label for label in labels if (path, label) not in self._matches and label in self.view_labels]
        if missing:
            matches = super().match_classes(self.preprocessing(path).permute(1, 2, 0).numpy(), np.array(missing))
            self._matches.update(zip(((path, label) for label in missing), matches, strict=True))
        return [
            Match() if label in self.withheld_labels else self._matches.get((path, label), Match()) for label in labels
        ]

    def predict(self, images: Images, network_factor: float = 1, **constants: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and unknown scores, with `constants` in the `VerificationRule` and no score offsets."""
        logits, scores = images.compute_outputs(network_factor)
        self.rule = VerificationRule(confident_score=-math.inf, **constants)
        self.withheld_labels = images.withheld_labels
        return self.verify(np.array(images.paths), logits.numpy(), scores["combined"].numpy(), 1)


def iter_grid(grid: dict[str, tuple[float, ...]]) -> Iterator[dict[str, float]]:
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def list_val_photos(data_directory: Path, name: str) -> tuple[list[Path], np.ndarray]:
    paths, labels = list_paths_and_labels(data_directory / DATASETS[name].val)
    step = math.ceil(len(paths) / MAX_PHOTO_COUNT)
    return paths[::step], labels[::step]


def list_unrelated_photos(data_directory: Path, name: str) -> list[Path]:
    samples = [list_val_photos(data_directory, other)[0] for other in DATASETS if other != name]
    return [path for paths in samples for path in paths[:: math.ceil(len(paths) / UNRELATED_COUNT_PER_DATASET)]]


def withhold_classes(known: Images, labels: Tensor, head_fit: HeadFit) -> Iterator[Images]:
    """Yield the photos of each fold of classes, with a head that lacks those classes, so that they are lookalikes."""
    for fold in range(FOLD_COUNT):
        refitted = head_fit.fit(head_fit.table.select_rows(head_fit.table.labels % FOLD_COUNT != fold))
        head = type(known.head)(known.head.state_dict() | refitted.state_dict())
        rows = (labels % FOLD_COUNT == fold).nonzero()[:, 0]
        features = known.features[rows]
        network_logits = features[:, len(head.centre) :]
        network_logits[:, fold::FOLD_COUNT] = features.min()
        withheld_labels = frozenset(range(fold, len(head.means), FOLD_COUNT))
        yield Images([known.paths[row] for row in rows], features, head, withheld_labels)


def refit_run(source: Path, run_directory: Path) -> toughen.Classifier:
    """Refit the head of a run. `train` does that if the held-out predictions are missing, and keeps the network."""
    (run_directory / HELD_OUT_FILE).unlink(missing_ok=True)
    return toughen.train(source, run_directory)


def measure_grids(name: str, data_directory: Path, work_directory: Path) -> dict:
    """Return the number of photos of each kind, and their figures at each point of the grids."""
    dataset = DATASETS[name]
    # Refitting shows what the run's threshold is estimated from.
    with (
        mock.patch.object(ensemble, "validate_on_renders", wraps=ensemble.validate_on_renders) as validate,
        mock.patch.object(ensemble, "estimate_threshold", wraps=estimate_threshold) as estimate,
    ):
        classifier = refit_run(data_directory / dataset.templates, work_directory / name)
    del classifier.head.score_offsets
    verifier = CachingVerifier(classifier)

    def embed(paths: list[Path]) -> Images:
        features = [classifier.backbone.extract_features(verifier.preprocessing(path)[None] / 255) for path in paths]
        return Images(paths, torch.cat(features), classifier.head)

    paths, class_names = list_val_photos(data_directory, name)
    labels, known = torch.tensor(list(map(classifier.classes.index, class_names))), embed(paths)
    if dataset.val_lookalikes:
        lookalikes = [embed(list_paths_and_labels(data_directory / dataset.val_lookalikes)[0])]
    else:
        lookalikes = list(withhold_classes(known, labels, validate.call_args.args[0]))
    groups = [[known], lookalikes, [embed(list_unrelated_photos(data_directory, name))]]

    logit_rows = []
    for constants in iter_grid(LOGIT_GRID):
        network_factor = constants["network_logit_weight"] / RenderNetworkConfig().logit_weight
        logits = torch.tensor(
            verifier.predict(known, network_factor, logit_weight=constants["keypoint_logit_weight"])[0]
        )
        loss = cross_entropy(logits / fit_temperature(logits, labels), labels)
        logit_rows.append([float(loss), float((logits.argmax(dim=1) == labels).float().mean())])
    estimates = [
        estimate_threshold(*estimate.call_args.args[:-1], ThresholdRule(**row)) for row in iter_grid(THRESHOLD_GRID)
    ]
    accepted = np.stack([measure_acceptance(verifier, group, estimates) for group in groups], axis=1)
    counts = [sum(len(images.paths) for images in group) for group in groups]
    has_lookalikes = bool(dataset.val_lookalikes)
    return {"counts": counts, "has_lookalikes": has_lookalikes, "logits": logit_rows, "accepted": accepted.tolist()}


def measure_acceptance(
    verifier: CachingVerifier, group: list[Images], estimates: list[tuple[float, Tensor]]
) -> np.ndarray:
    """Return the accepted fraction of `group` for each pair of a point of `SCORE_GRID` and one of `estimates`."""
    # The offsets follow the class that the head alone predicts.
    logits = torch.cat([images.compute_outputs(network_factor=0).logits for images in group])
    thresholds = [
        threshold - PrototypeHead.average_class_values(logits, offsets)[:, 0] for threshold, offsets in estimates
    ]
    scores = [np.concatenate([verifier.predict(images, **row)[1] for images in group]) for row in iter_grid(SCORE_GRID)]
    return (np.array(scores)[:, None] <= torch.stack(thresholds).numpy()).mean(axis=2).ravel()


def compute_threshold_losses(grids: dict) -> np.ndarray:
    known, lookalikes, unrelated = np.array(grids["accepted"]).T
    losses = 1 - known + LIMIT_WEIGHT * (MIN_KNOWN_ACCEPTED - known).clip(0) + unrelated
    if grids["has_lookalikes"]:
        return losses + lookalikes + LIMIT_WEIGHT * (lookalikes - MAX_LOOKALIKES_ACCEPTED).clip(0)
    return losses + WITHHELD_WEIGHT * lookalikes


def select_constants(grids_by_dataset: list[dict]) -> tuple[int, int, dict[str, float]]:
    """Return the index of the least mean loss in the logit grid and in the other two, and the constants there."""

    def select_index(compute_losses: Callable[[dict], np.ndarray]) -> int:
        return int(np.mean(list(map(compute_losses, grids_by_dataset)), axis=0).argmin())

    logit_index = select_index(lambda grids: np.array(grids["logits"])[:, 0])
    threshold_index = select_index(compute_threshold_losses)
    constants = list(iter_grid(LOGIT_GRID))[logit_index] | list(iter_grid(SCORE_GRID | THRESHOLD_GRID))[threshold_index]
    return logit_index, threshold_index, constants


def evaluate_left_out(name: str, grids_by_name: dict[str, dict]) -> dict:
    logit_index, threshold_index, constants = select_constants([v for key, v in grids_by_name.items() if key != name])
    grids = grids_by_name[name]
    rates = [grids["logits"][logit_index][1], *grids["accepted"][threshold_index]]
    keys, counts = (
        ("accuracy", "accepted", "lookalikes_accepted", "unrelated_accepted"),
        [grids["counts"][0], *grids["counts"]],
    )
    return {"constants": constants} | {
        key: summarize_rate(np.arange(count) < round(rate * count))
        for key, rate, count in zip(keys, rates, counts, strict=True)
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    with cache_features(arguments.work / "features"), torch.no_grad():
        grids_by_name = {
            name: load_or_compute(
                arguments.work / f"{name}-grids.json",
                lambda name=name: measure_grids(name, arguments.data, arguments.work),
            )
            for name in DATASETS
        }
    left_out = {name: evaluate_left_out(name, grids_by_name) for name in DATASETS}
    publish_results("object-constants", left_out | {"selected": select_constants(list(grids_by_name.values()))[2]})
