"""Evaluation of a run's object detector on annotated images, and calibration of its threshold on boxes."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from toughen.core.atomic_files import encode_json, write_files_atomically
from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.datasets.annotations.annotated_images import Annotations
from toughen.datasets.index import AnnotatedSplit, DatasetIndex
from toughen.evaluation.detection import DetectionResult, evaluate_detections
from toughen.evaluation.detection_threshold import select_min_confidence
from toughen.inference.pipeline import PredictionPipeline
from toughen.inference.prediction import Prediction
from toughen.models import serialization
from toughen.models.classifier import Classifier
from toughen.runs.file_names import BOX_CALIBRATION_FILE
from toughen.training.run_records import DELETE_HINT, TrainingLog

LOG_MESSAGE_PREFIX = "The threshold on boxes is"


@dataclass(frozen=True)
class BoxCalibration:
    """The content of `box-calibration.json`, which a run has once annotated images set its threshold on boxes.

    Attributes:
        trained_min_confidence: The threshold before any calibration. Each one starts from it, so none accumulate.
        content_hash: The hash of the annotated images.
        file_hashes: The hash of each of their files.
        is_from_command: Whether `toughen calibrate` set the threshold, which `train` then leaves unchanged.
    """

    trained_min_confidence: float
    content_hash: str
    file_hashes: list[str]
    is_from_command: bool

    @classmethod
    def load(cls, run_directory: Path) -> BoxCalibration | None:
        """Return the calibration in `run_directory`, or None. Raise a ToughenError if its file is damaged."""
        path = run_directory / BOX_CALIBRATION_FILE
        try:
            return cls(**json.loads(path.read_bytes())) if path.exists() else None
        except (ValueError, TypeError) as error:
            raise ToughenError(f"{path} is damaged ({error}). {DELETE_HINT}.") from error


def read_annotations(split: AnnotatedSplit, model: object, class_options: dict[str, object]) -> Annotations | None:
    """Read the annotations that `evaluate` or `calibrate` was given.

    Args:
        split: The annotated images, and any class directories beside them.
        model: The command's model.
        class_options: The command's options that apply only to class directories, by name. Unset ones are falsy.

    Returns:
        The annotations with the model's class names, or None if the model can use only the class directories.

    Raises:
        ToughenError: The annotations are invalid. Or there are no class directories, and the model has no detector or
            one of `class_options` is set.
    """
    path = split.annotation_sources[0].path
    if not isinstance(model, Classifier) or model.object_detector is None:
        cause = f"{path} has boxes, which need a run from `toughen train --detect`"
        if not split.samples:
            raise ToughenError(f"{cause}. For this model, pass images in class directories.")
        logger.warning(f"{cause}. Only the class directories are used.")
        return None
    if not split.samples and (names := [name for name, value in class_options.items() if value]):
        raise ToughenError(
            f"Omit {' and '.join(names)}, which only images in class directories take: {path} has boxes. To count the "
            "false boxes on images of no class, add them to the annotations without boxes."
        )
    return split.read_annotations().match_classes(model.classes)


def get_min_confidence(classifier: Classifier) -> float:
    """Return the threshold on boxes of `classifier`, which must have a detector."""
    assert classifier.object_detector is not None
    return classifier.object_detector.min_confidence


def evaluate_detector(run_directory: Path | None, classifier: Classifier, annotations: Annotations) -> DetectionResult:
    """Measure a detector at its threshold, and warn about the images that have set that threshold.

    Args:
        run_directory: The run of `classifier`, if it has one.
        classifier: A classifier with a detector.
        annotations: Annotated images with the classifier's class names.

    Returns:
        The metrics.
    """
    stored = BoxCalibration.load(run_directory) if run_directory else None
    if stored and (count := len(set(stored.file_hashes).intersection(annotations.compute_file_hashes()))):
        logger.warning(
            f"The threshold on boxes was set on {count:,} of the images of {annotations.source}, so precision and "
            "recall may be too high. Evaluate on other images."
        )
    min_confidence = get_min_confidence(classifier)
    return evaluate_detections(_predict_candidates(classifier, annotations), annotations, min_confidence)


def calibrate_detector(
    run_directory: Path, classifier: Classifier, annotations: Annotations, log: TrainingLog, is_from_command: bool
) -> DetectionResult:
    """Set the threshold on boxes, and store it in the run.

    Args:
        run_directory: The run of `classifier`, which the caller has locked.
        classifier: A classifier with a detector. It is modified.
        annotations: Annotated images with the classifier's class names.
        log: The run's log, which is modified and stored.
        is_from_command: Whether the caller is `toughen calibrate`.

    Returns:
        The metrics on `annotations` at the new threshold.
    """
    stored = BoxCalibration.load(run_directory)
    default = stored.trained_min_confidence if stored else get_min_confidence(classifier)
    predictions = _predict_candidates(classifier, annotations)
    result = evaluate_detections(predictions, annotations, select_min_confidence(predictions, annotations, default))
    assert classifier.object_detector is not None
    classifier.object_detector = replace(classifier.object_detector, min_confidence=result.min_confidence)
    _remove_calibration_message(log)
    log.record_choice(
        f"{LOG_MESSAGE_PREFIX} {result.min_confidence:g}, set on {len(annotations.images):,} annotated images. On "
        f"those, precision is {result.precision.value:.1%} and recall {result.recall.value:.1%}."
    )
    calibration = BoxCalibration(
        default, annotations.compute_content_hash(), annotations.compute_file_hashes(), is_from_command
    )
    files = log.serialize_files() | {BOX_CALIBRATION_FILE: encode_json(asdict(calibration))}
    write_files_atomically(run_directory, files | serialization.serialize_calibration(classifier))
    return result


def read_annotated_splits(index: DatasetIndex) -> dict[str, Annotations]:
    """Return the annotated splits of `index` with its class names. Raise a ToughenError if one is invalid."""
    classes = sorted({sample.class_name for sample in (*index.train, *index.meshes)})
    return {split: annotations.match_classes(classes) for split, annotations in index.annotated_splits.items()}


def discard_box_calibration(run_directory: Path, log: TrainingLog) -> None:
    """Delete the calibration in `run_directory` before a new detector is trained, and say so in the run's `log`."""
    stored = BoxCalibration.load(run_directory)
    if stored and stored.is_from_command:
        log.record_warning("The detector is new, so `toughen calibrate` no longer sets its threshold. Run that again.")
    _remove_calibration_message(log)
    (run_directory / BOX_CALIBRATION_FILE).unlink(missing_ok=True)


def apply_annotated_splits(
    run_directory: Path, classifier: Classifier, annotated_splits: dict[str, Annotations], log: TrainingLog
) -> DetectionResult | None:
    """Calibrate a run's detector on "val", unless that is done or `toughen calibrate` did it, and evaluate on "test".

    Args:
        run_directory: The run of `classifier`, which the caller has locked.
        classifier: A classifier with a detector. It is modified.
        annotated_splits: The result of `read_annotated_splits`.
        log: The run's log, which is modified.

    Returns:
        The metrics on "test", or None without that split.
    """
    if val := annotated_splits.get("val"):
        stored = BoxCalibration.load(run_directory)
        if stored and stored.is_from_command:
            logger.info("The threshold on boxes stays as `toughen calibrate` set it.")
        elif not stored or stored.content_hash != val.compute_content_hash():
            calibrate_detector(run_directory, classifier, val, log, is_from_command=False)
    test = annotated_splits.get("test")
    return evaluate_detector(run_directory, classifier, test) if test else None


def _remove_calibration_message(log: TrainingLog) -> None:
    log.choices = [choice for choice in log.choices if not choice.startswith(LOG_MESSAGE_PREFIX)]


def _predict_candidates(classifier: Classifier, annotations: Annotations) -> list[Prediction]:
    return PredictionPipeline.from_backend(classifier, every_object=True, min_confidence=0.0).predict(annotations.paths)
