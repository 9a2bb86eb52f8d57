"""`toughen calibrate`."""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from toughen.core.atomic_files import PathLike, write_files_atomically
from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.datasets.annotations.annotated_images import Annotations
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import find_annotated_split, list_splits, list_test_images
from toughen.datasets.scanning import Sample
from toughen.evaluation import intervals
from toughen.evaluation.evaluator import OodSources, list_ood_sources, read_ood_datasets, score_dataset
from toughen.models import serialization
from toughen.models.classifier import Classifier
from toughen.ood.calibration import MIN_THRESHOLD_SAMPLES, HeldOutPredictions
from toughen.ood.detector import DEFAULT_ACCEPT_RATE, Loader
from toughen.runs.file_names import HELD_OUT_FILE
from toughen.runs.output_directory import read_run_metadata
from toughen.runtime.output_lock import lock_output_directory
from toughen.training.annotated_splits import calibrate_detector, get_min_confidence, read_annotations
from toughen.training.run_records import (
    TrainingLog,
    find_training_duplicates,
    load_held_out,
    separate_lookalikes,
    serialize_held_out,
)
from toughen.training.thresholds import ThresholdPolicy, replace_val_predictions, report_outliers
from toughen.training.training_data import Split, find_ood_groups, report_duplicates
from toughen.training.user_calibration import UserCalibration

LOG_MESSAGE_PREFIX = "`toughen calibrate` set the threshold"
STALE_FILES_MESSAGE = (
    "The report and any exported model have the old threshold until you run evaluate and export again."
)
# A larger offset from the policy's bounds is reported to the user.
OFFSET_TOLERANCE = 1e-4


def calibrate(
    run: PathLike,
    accept: float | None = None,
    val: PathLike | None = None,
    ood: OodSources = (),
    *,
    device: str | None = None,
) -> dict[str, Any]:
    """Set the unknown threshold of a run without training. With neither `accept` nor `val`, it is only measured.

    If `val` has COCO or YOLO annotations, set the threshold on boxes of a run that was trained with `detect`.

    Args:
        run: The run directory.
        accept: The fraction of known images to accept, from 0.5 to 0.9999. The default is the run's current rate.
        val: Labeled images that the run was not trained on, or annotated images in any form that `evaluate` takes.
            The default is the images that the run held out.
        ood: Directories of unknown images. They are only counted, and do not affect the threshold.
        device: "cpu", "cuda" or "cuda:INDEX". The default is a GPU if there is one.

    Returns:
        `accept`, `threshold` and `previous_threshold`; for the known images `count`, `accepted`, `accepted_interval`
        and `accuracy_when_accepted`; and under `ood`, the first three of those for each set of unknown images.
        Annotated images give `min_confidence`, `previous_min_confidence`, and their metrics under `detection`.

    Raises:
        ToughenError: If `run` is not a finished run, there are fewer than 6 distinct known images, or `val` has
            boxes and the run no detector.
    """
    run_directory = serialization.to_run_directory(run)
    metadata = read_run_metadata(run_directory)
    sets_threshold = accept is not None or val is not None
    # Measuring takes no lock, so that it works on a read-only run.
    lock = lock_output_directory(run_directory, metadata.get("kind", ""), metadata["settings"])
    with lock if sets_threshold else nullcontext():
        classifier, held_out = serialization.load(run_directory, device), load_held_out(run_directory)
        val_samples, annotations = [], None
        if val is not None:
            annotated_split = find_annotated_split(val, classifier.classes, ("val", "test", "train"))
            val_samples = annotated_split.samples if annotated_split else _list_val_samples(val)
            if annotated_split:
                annotations = read_annotations(annotated_split, classifier, {"--accept": accept, "--ood": ood})
        if annotations and not val_samples:
            logger.info(STALE_FILES_MESSAGE)
            return _calibrate_boxes(run_directory, classifier, annotations)

        trained_accept = metadata["settings"].get("accept", DEFAULT_ACCEPT_RATE)
        calibration = UserCalibration.load(run_directory) or UserCalibration(trained_accept, trained_accept)
        policy = ThresholdPolicy.load(run_directory, classifier, calibration.accept)
        if accept is not None:
            calibration = replace(calibration, accept=accept)
        ood_sources, previous_threshold = list_ood_sources(ood), classifier.threshold
        val_splits = []
        if val is not None:
            calibration = replace(calibration, val=str(val))
            val_splits.append(_read_val(val, val_samples, run_directory, classifier))
            held_out = replace_val_predictions(held_out, classifier, val_splits[0])

        samples = policy.select_samples(held_out, val_only=calibration.val is not None)
        if previous_threshold is None and not sets_threshold:
            raise ToughenError(
                f"{run_directory} has no unknown threshold to measure. Give --val a directory of labeled images that "
                "it was not trained on."
            )
        if sets_threshold or not ood_sources:
            samples = _require_samples(samples, run_directory, calibration.accept)
        if sets_threshold and samples:
            policy.apply(classifier, samples, calibration.accept)
            report_outliers(classifier, samples, val_splits, TrainingLog())
            if policy.compute_offset(classifier, samples) > OFFSET_TOLERANCE:
                logger.warning(
                    "The held-out images are easier than real images, so the rate is an estimate. "
                    "Give --val to measure it."
                )
        ood_datasets = read_ood_datasets(ood_sources, classifier.preprocessing)
        metrics = {
            "accept": calibration.accept,
            "threshold": classifier.threshold,
            "previous_threshold": previous_threshold,
            **(_measure_known(classifier, samples) if samples else {}),
            "ood": {name: _measure_ood(classifier, images, name) for name, images in ood_datasets.items()},
        }
        if sets_threshold:
            _save_calibration(run_directory, classifier, held_out, calibration, metadata)
        if annotations:
            metrics |= _calibrate_boxes(run_directory, classifier, annotations)
    return metrics


def _calibrate_boxes(run_directory: Path, classifier: Classifier, annotations: Annotations) -> dict[str, Any]:
    previous_min_confidence, log = get_min_confidence(classifier), TrainingLog.load(run_directory)
    result = calibrate_detector(run_directory, classifier, annotations, log, is_from_command=True)
    return {
        "min_confidence": result.min_confidence,
        "previous_min_confidence": previous_min_confidence,
        "detection": result.as_dict(),
    }


def _read_val(val: PathLike, samples: list[Sample], run_directory: Path, classifier: Classifier) -> Split:
    images = ImageSet.read(samples, classifier.preprocessing, "Reading val images", classifier.classes)
    split = separate_lookalikes(run_directory, Split.from_images(images))
    is_duplicate = find_training_duplicates(run_directory, split)
    if report_duplicates(images, is_duplicate, "val"):
        logger.warning("Those images are excluded.")
    split = split.select(~is_duplicate)
    group_count = len(np.unique(split.groups))
    if group_count < MIN_THRESHOLD_SAMPLES:
        raise ToughenError(
            f"Too few images: a threshold needs {MIN_THRESHOLD_SAMPLES}, and {val} has {group_count}, not counting "
            "near-duplicates and copies of training images. Give --val more images that the run was not trained on."
        )
    return split


def _list_val_samples(val: PathLike) -> list[Sample]:
    """Return the val split if there is one, so that the test split remains unused."""
    with suppress(ToughenError):  # A directory of one class has no splits, and is valid here.
        splits = list_splits(val)
        return splits.get("val") or splits.get("test") or splits["train"]
    return list_test_images(val)


def _require_samples(samples: HeldOutPredictions | None, run_directory: Path, accept: float) -> HeldOutPredictions:
    group_count = samples.group_count if samples else 0
    if not samples or group_count < MIN_THRESHOLD_SAMPLES:
        raise ToughenError(
            f"Too few images: a threshold needs {MIN_THRESHOLD_SAMPLES}, and {run_directory} has predictions for "
            f"{group_count} held-out images. Give --val a directory of labeled images that it was not trained on."
        )
    required_count = math.ceil(round(accept / (1 - accept), 6))
    if group_count < required_count:
        logger.warning(
            f"{group_count:,} distinct images are too few to measure a rate of {accept:g}, which takes "
            f"{required_count:,}. The threshold is estimated from the spread of their scores."
        )
    return samples


def _measure_known(classifier: Classifier, samples: HeldOutPredictions) -> dict[str, Any]:
    is_accepted = ~classifier.is_unknown(samples.apply_temperature(classifier.temperature))
    is_correct = (samples.logits.argmax(dim=1) == samples.labels)[is_accepted]
    return {
        "count": len(samples),
        **intervals.estimate_grouped_rate(is_accepted.numpy(), samples.groups.numpy()).as_fields("accepted"),
        "accuracy_when_accepted": is_correct.double().mean().item() if len(is_correct) else None,
    }


def _measure_ood(classifier: Classifier, images: ImageSet | Loader, name: str) -> dict[str, Any]:
    scored, _ = score_dataset(classifier.detector(), images, repr(name))
    is_accepted = ~classifier.is_unknown(scored)
    groups = find_ood_groups({name: images}).get(name, np.arange(len(is_accepted)))
    rate = intervals.estimate_grouped_rate(is_accepted.numpy(), groups)
    return {"count": len(is_accepted), **rate.as_fields("accepted")}


def _save_calibration(
    run_directory: Path,
    classifier: Classifier,
    held_out: HeldOutPredictions | None,
    calibration: UserCalibration,
    metadata: dict[str, Any],
) -> None:
    log = TrainingLog.load(run_directory)
    source = f"the images of {calibration.val}" if calibration.val else "the held-out images"
    log.choices = [choice for choice in log.choices if not choice.startswith(LOG_MESSAGE_PREFIX)]
    log.choices.append(f"{LOG_MESSAGE_PREFIX} to accept {100 * calibration.accept:g}% of known images, from {source}.")
    files = {HELD_OUT_FILE: serialize_held_out(held_out)} | log.serialize_files()
    files |= serialization.serialize_calibration(classifier) | calibration.serialize_files(metadata)
    write_files_atomically(run_directory, files)
    logger.info(STALE_FILES_MESSAGE)
