"""Evaluate a model on test images and out-of-distribution (OOD) images, from directories or from loaders."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError
from toughen.core.progress import track_progress
from toughen.datasets.image_reader import FileWarning
from toughen.datasets.image_set import ImageSet
from toughen.datasets.scanning import Sample, list_images
from toughen.evaluation.image_source import IndexedImages
from toughen.evaluation.results import EvaluationResult, Threshold
from toughen.models.backbones.backbone import EnsembleBackbone
from toughen.models.backbones.frozen_backbone import FrozenBackbone
from toughen.models.classifier import Classifier
from toughen.ood.activations import Activations
from toughen.ood.detector import Detector, Loader, concatenate_labels, iter_image_batches
from toughen.ood.model_adapter import Model
from toughen.ood.scores import ScoredLogits
from toughen.runtime.image_tensors import Preprocessing

OodSources = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Loader]
"""One directory, several directories, or a directory or loader for each name."""

# Bounds the memory of the head's intermediate matrices.
FEATURE_ROWS_PER_CHUNK = 4096


class FeatureProvider(Protocol):
    """A source of a frozen backbone's features, such as a run's feature cache."""

    def embed_images(self, images: ImageSet, title: str, /) -> Tensor:
        """Return the features (N, width) of `images`, and show `title` in the progress bar."""
        ...


class _SampleList(list[Sample]):
    """Files that are still to be read. The type distinguishes them from a user's list of batches."""


def list_ood_sources(ood: OodSources) -> dict[str, list[Sample] | Loader]:
    """List the files of each OOD directory, so that a wrong path fails before any long computation.

    Args:
        ood: The directories and loaders. An unnamed directory gets its base name, or a relative path if two collide.

    Returns:
        The samples of each directory, or the unchanged loader, by name.

    Raises:
        ToughenError: If a loader has no name, or a directory is missing or has no images.
    """
    if isinstance(ood, str | os.PathLike):
        ood = [ood]
    if not isinstance(ood, Mapping):
        ood = _name_directories(ood)
    sources: dict[str, list[Sample] | Loader] = {}
    for name, source in ood.items():
        if isinstance(source, str | os.PathLike):
            sources[name] = _SampleList(Sample(path, name) for path in list_images(Path(source)))
        else:
            sources[name] = source
    return sources


def read_ood_datasets(
    sources: Mapping[str, list[Sample] | Loader], preprocessing: Preprocessing | None
) -> dict[str, ImageSet | Loader]:
    """Decode the files that `list_ood_sources` listed.

    Args:
        sources: The result of `list_ood_sources`.
        preprocessing: How to prepare each image. It may be None if every source is a loader.

    Returns:
        The images of each directory, or the unchanged loader, by name.

    Raises:
        ToughenError: If there is a directory and `preprocessing` is None.
    """
    datasets: dict[str, ImageSet | Loader] = {}
    for name, source in sources.items():
        if isinstance(source, _SampleList):
            datasets[name] = ImageSet.read(source, require_preprocessing(preprocessing), f"Reading {name!r}")
        else:
            datasets[name] = source
    return datasets


def require_preprocessing(preprocessing: Preprocessing | None) -> Preprocessing:
    """Return `preprocessing`, or raise `ToughenError` if it is None: a directory cannot be read without it."""
    if preprocessing is None:
        raise ToughenError(
            "Cannot read a directory for your own model without its input size. Pass size=, the width in pixels."
        )
    return preprocessing


def build_detector(model: Model, score: str | None) -> Detector:
    """Return a detector for `model` with the OOD score `score`: by default a classifier's own, otherwise softmax."""
    if isinstance(model, Classifier):
        return model.detector(score)
    return Detector(model, score or "softmax")


def evaluate_dataset(
    detector: Detector,
    test: ImageSet | Loader,
    ood_datasets: Mapping[str, ImageSet | Loader] | None = None,
    cache: FeatureProvider | None = None,
    groups: np.ndarray | None = None,
) -> EvaluationResult:
    """Run the detector's model on labeled test images and on OOD images.

    Args:
        detector: The model and its OOD score.
        test: The labeled images.
        ood_datasets: Images of no known class, by name.
        cache: Features from the model's own frozen backbone, if it has one.
        groups: The near-duplicate group of each test image, (N,).

    Returns:
        The logits and scores of every image.

    Raises:
        ToughenError: If the number of logits differs from the number of classes in `test`.
    """
    scored, labels = score_dataset(detector, test, "test images", cache, require_labels=True)
    logit_count = scored.logits.shape[1]
    class_count = len(test.classes) if isinstance(test, ImageSet) else max(int(labels.max()) + 1, logit_count)
    if logit_count != class_count:
        raise ToughenError(
            f"The model returns {logit_count} logits, but the test images have {class_count} classes. "
            "Pass classes=[...], the model's class names in the order of its logits."
        )
    scored_ood = score_ood_datasets(detector, ood_datasets, cache)
    images = test if isinstance(test, IndexedImages) else None
    return build_evaluation_result(detector, labels, scored, scored_ood, groups, images)


def score_dataset(
    detector: Detector,
    images: ImageSet | Loader,
    title: str,
    cache: FeatureProvider | None = None,
    require_labels: bool = False,
) -> tuple[ScoredLogits, Tensor]:
    """Run the detector's model on a dataset, and mark the images that `predict` rejects for lack of a face.

    Args:
        detector: The model and its OOD score.
        images: The images.
        title: Their name in the progress bar.
        cache: Features from the model's own frozen backbone, if it has one.
        require_labels: Whether a loader must yield labels.

    Returns:
        The outputs, and the labels, which may be empty unless `require_labels` is set.
    """
    scored, labels = _compute_outputs(detector, images, title, cache, require_labels)
    if isinstance(images, ImageSet) and isinstance(detector.model, Classifier):
        scored = scored._replace(is_rejected=detector.model.find_rejected(scored.logits, images.entries["lacks_face"]))
    return scored, labels


def score_ood_datasets(
    detector: Detector, ood_datasets: Mapping[str, ImageSet | Loader] | None, cache: FeatureProvider | None
) -> dict[str, ScoredLogits]:
    """Return the logits and scores of `detector` for each of `ood_datasets`, using the features in `cache` if given."""
    return {
        name: score_dataset(detector, images, repr(name), cache)[0] for name, images in (ood_datasets or {}).items()
    }


def build_evaluation_result(
    detector: Detector,
    labels: Tensor,
    scored: ScoredLogits,
    scored_ood: dict[str, ScoredLogits],
    groups: np.ndarray | None,
    images: IndexedImages | None,
) -> EvaluationResult:
    """Combine the outputs on known and OOD images.

    Args:
        detector: The detector that computed the scores.
        labels: The class index of each known image, (N,).
        scored: The logits and scores of the known images.
        scored_ood: The logits and scores of each OOD dataset, by name.
        groups: The near-duplicate group of each known image, (N,).
        images: The known images, for the thumbnails in the report.

    Returns:
        The result. It has acceptance rates only if the model's stored threshold applies to the detector's scores.
    """
    result = EvaluationResult(labels, scored, scored_ood, detector.score, None, groups, {}, images)
    model = detector.model
    if not isinstance(model, Classifier) or model.threshold is None or detector.references is not model.scorer:
        return result
    return replace(
        result,
        threshold=Threshold(model.score, model.threshold),
        acceptance_rate=_compute_acceptance_rate(model, scored),
        ood_acceptance_rates={name: _compute_acceptance_rate(model, outputs) for name, outputs in scored_ood.items()},
    )


def to_loader(images: ImageSet | Loader, title: str) -> Loader:
    """Return the (images, labels) batches of `images` with the progress bar `title`. A loader is returned unchanged."""
    if not isinstance(images, ImageSet):
        return images
    label_batches = images.get_label_batches()
    return track_progress(zip(images.iter_batches(), label_batches, strict=True), title, len(label_batches))


def collect_file_warnings(*datasets: ImageSet | Loader) -> list[FileWarning]:
    """Return the warnings from reading the files of `datasets`. A loader has none."""
    return [warning for images in datasets if isinstance(images, ImageSet) for warning in images.file_warnings]


def _name_directories(paths: Sequence[PathLike]) -> dict[str, Path]:
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ToughenError('Expected directory paths as ood. Give each loader a name in a dict: ood={"noise": loader}.')
    return _assign_unique_names(list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths)))


def _assign_unique_names[P: PurePath](directories: list[P]) -> dict[str, P]:
    # This compares tuples of components. `commonpath` would refuse directories on different Windows drives.
    common_part_count = len(os.path.commonprefix([directory.parts for directory in directories]))  # noqa: RUF071
    name_counts = Counter(directory.name for directory in directories)
    directory_by_name = {}
    for directory in directories:
        name = directory.name
        if name_counts[name] > 1:
            name = directory.with_segments(*directory.parts[common_part_count:]).as_posix()
        directory_by_name[name] = directory
    return directory_by_name


def _compute_outputs(
    detector: Detector, images: ImageSet | Loader, title: str, cache: FeatureProvider | None, require_labels: bool
) -> tuple[ScoredLogits, Tensor]:
    model = detector.model
    if (
        cache
        and isinstance(images, ImageSet)
        and isinstance(model, Classifier)
        and isinstance(model.backbone, FrozenBackbone | EnsembleBackbone)
    ):
        features = cache.embed_images(images, f"Embedding {title}")
        scored = detector.score_activations(_iter_head_activations(model, _add_network_logits(model, features, images)))
        return model.verify_keypoints(scored, images.iter_batches()), images.labels
    label_batches: list[Tensor] = []
    scored = detector.score_batches(iter_image_batches(to_loader(images, f"Scoring {title}"), label_batches))
    labels = concatenate_labels(label_batches, len(scored.logits)) if require_labels else torch.zeros(0)
    return scored, labels


@torch.no_grad()
def _add_network_logits(classifier: Classifier, frozen_features: Tensor, images: ImageSet) -> Tensor:
    """Return the input of the head of `classifier`: `frozen_features`, and an ensemble's network logits on `images`."""
    backbone, device = classifier.backbone, classifier.device
    if not isinstance(backbone, EnsembleBackbone):
        return frozen_features
    feature_batches = frozen_features.split([len(labels) for labels in images.get_label_batches()])
    return torch.cat(
        [
            backbone.append_network_logits(features.to(device).float(), batch.to(device) / 255).cpu()
            for features, batch in zip(feature_batches, images.iter_batches(), strict=True)
        ]
    )


def _iter_head_activations(classifier: Classifier, features: Tensor) -> Iterator[Activations]:
    for chunk in features.split(FEATURE_ROWS_PER_CHUNK):
        activations = classifier.classify_features(chunk.to(classifier.device).float())
        yield Activations(*(values.cpu() for values in activations))


def _compute_acceptance_rate(classifier: Classifier, scored: ScoredLogits) -> float:
    return 1 - classifier.is_unknown(scored).double().mean().item()
