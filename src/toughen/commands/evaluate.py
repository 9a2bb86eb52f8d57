"""The `toughen evaluate` command."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.datasets.annotations.annotated_images import Annotations
from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import find_annotated_split, get_training_samples, list_splits, list_test_images
from toughen.evaluation.evaluator import (
    OodSources,
    build_detector,
    collect_file_warnings,
    evaluate_dataset,
    list_ood_sources,
    read_ood_datasets,
    require_preprocessing,
    to_loader,
)
from toughen.evaluation.input_adapter import Transform, adapt_model_input, warn_if_normalization_missing
from toughen.evaluation.results import Variant
from toughen.evaluation.robustness.auditor_factory import build_auditor
from toughen.evaluation.robustness.cifar10c import Cifar10C
from toughen.models import serialization
from toughen.models.classifier import Classifier
from toughen.ood.detector import Detector, Loader
from toughen.ood.model_adapter import Model
from toughen.report.detection_details import DetectionDetails
from toughen.report.page import Report
from toughen.report.warning_capture import capture_warnings, get_captured_warnings
from toughen.runs.output_directory import read_run_metadata, require_usable_output_directory
from toughen.runtime.image_tensors import Preprocessing
from toughen.runtime.output_lock import lock_output_directory
from toughen.training.annotated_splits import evaluate_detector, read_annotations
from toughen.training.network_training import select_reference_images
from toughen.training.run_records import TrainingLog, find_training_duplicates
from toughen.training.thresholds import can_recalibrate
from toughen.training.training_data import Split, find_ood_groups, report_duplicates
from toughen.training.user_calibration import with_calibrated_rate


@capture_warnings()
def evaluate(
    model: PathLike | Model,
    test: PathLike | Loader,
    ood: OodSources = (),
    *,
    score: str | None = None,
    audit: bool = False,
    faces: bool | None = None,
    cifar10_c: PathLike | None = None,
    out: PathLike | None = None,
    size: int | None = None,
    classes: Sequence[str] | None = None,
    train: PathLike | Loader | None = None,
    transform: Transform | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Measure the accuracy on `test`, and the AUROC and FPR95 against each set of OOD images.

    On images with COCO or YOLO annotations, measure the boxes of a run that was trained with `detect`.

    Args:
        model: A run directory, a `Classifier`, or any callable from floats (B, 3, H, W) in 0..1 to logits (B, C).
        test: Labeled images in any form that `train` takes, or a loader of (images, labels) batches. Or
            annotated images: their directory, its zip, or their COCO or YAML file.
        ood: Images of no known class: a directory, several, or a dict from names to directories or loaders.
        score: The OOD score: "softmax", "max-logit", "energy", "knn", "mahalanobis" or "combined". By default a
            run's own, and "softmax" for your own model.
        audit: Whether to also measure robustness to corruptions, attacks and frequency filters.
        faces: Whether the audit also renders the test faces with other poses, lighting and occlusion. By default it
            does for a face run. True implies `audit`.
        cifar10_c: A directory of the CIFAR-10-C files to audit on. It implies `audit`.
        out: The directory for the report. By default the run directory. Without either, no report is written.
        size: Your own model's input width and height in pixels, which reading a directory requires.
        classes: Your own model's class names in the order of its logits. By default those of `test`, sorted.
        train: Training images, as a path or a loader, for the scores that compare with them.
        transform: Maps one image to your own model's input. It takes floats (3, H, W) in 0..1, or a PIL image if
            `test` is a path.
        device: The device for a run directory: "cpu", "cuda" or "cuda:INDEX". By default a GPU if there is one.

    Returns:
        What `--json` prints: `accuracy`, and under `ood` the `auroc` and `fpr95` of each set, as fractions with their
        confidence intervals. Annotated images give `detection`, with `ap`, `ap50`, `precision` and `recall`.

    Raises:
        ToughenError: If an argument is invalid, the run is damaged, the model's logits do not match the classes,
            `test` has boxes and the model no detector, or `out` cannot be written to.
    """
    run_directory = None
    if isinstance(model, str | os.PathLike):
        run_directory = Path(model)
        model = serialization.load(model, device)
    report_directory, directory_kind = _resolve_report_directory(out, run_directory)
    test_samples, annotations = [], None
    if isinstance(test, str | os.PathLike):
        annotated_split = find_annotated_split(test, model.classes if isinstance(model, Classifier) else classes)
        test_samples = annotated_split.samples if annotated_split else list_test_images(test)
        if annotated_split:
            class_options: dict[str, object] = {"--ood": ood, "--score": score, "--audit": audit, "--faces": faces}
            class_options |= {"--cifar10-c": cifar10_c, "train": train, "transform": transform, "size": size}
            annotations = read_annotations(annotated_split, model, class_options)

    settings, training_log, image_grids = {}, TrainingLog(), []
    if run_directory:
        settings = with_calibrated_rate(read_run_metadata(run_directory)["settings"], run_directory)
        training_log = TrainingLog.load(run_directory)
        image_grids = ImageGrid.load(run_directory)
    report = Report([], "test", settings, image_grids, [], training_log=training_log)
    if annotations and not test_samples:
        report = replace(report, detection=_evaluate_boxes(run_directory, model, annotations))
        return _finish_report(report, report_directory, directory_kind)

    model, preprocessing = adapt_model_input(model, transform, size, test_samples)
    if isinstance(model, Classifier):
        classes = model.classes
    class_names = list(classes) if classes else None

    # Paths and options are checked before the test images are decoded.
    ood_sources = list_ood_sources(ood)
    corrupted_dataset = None if cifar10_c is None else Cifar10C(cifar10_c, class_names)
    detector = build_detector(model, score)
    _fit_detector(detector, train, preprocessing)
    test_data: ImageSet | Loader
    if isinstance(test, str | os.PathLike):
        test_data = ImageSet.read(
            test_samples, require_preprocessing(preprocessing), "Reading test images", class_names
        )
    else:
        test_data = test
    ood_datasets = read_ood_datasets(ood_sources, preprocessing)

    variant_name = settings.get("augment", "model")
    auditor = None
    if audit or faces or corrupted_dataset:
        if faces is None:
            faces = _is_face_dataset(test_data, variant_name)
        auditor = build_auditor(test_data, faces, corrupted_dataset)

    file_warnings = collect_file_warnings(test_data, *ood_datasets.values())
    groups = None
    if isinstance(test_data, ImageSet):
        class_names = test_data.classes
        split = Split.from_images(test_data)
        groups = split.groups
        if run_directory:
            is_duplicate = find_training_duplicates(run_directory, split)
            file_warnings += report_duplicates(split.images, is_duplicate, "test")
    if auditor:
        test_data = auditor.test_data

    result = evaluate_dataset(detector, test_data, ood_datasets, groups=groups)
    result = replace(result, ood_groups=find_ood_groups(ood_datasets))
    is_custom_model = not isinstance(model, Classifier)
    if is_custom_model and transform is None:
        warn_if_normalization_missing(model, test_data, result)
    audits = {variant_name: auditor.audit_model(model, result.groups)} if auditor else {}
    report = replace(
        report,
        variants=[Variant(variant_name, [result])],
        file_warnings=file_warnings,
        audits=audits,
        classes=class_names,
        is_custom_model=is_custom_model,
        can_recalibrate=can_recalibrate(run_directory, model)
        if run_directory and isinstance(model, Classifier)
        else False,
        detection=_evaluate_boxes(run_directory, model, annotations) if annotations else None,
    )
    return _finish_report(report, report_directory, directory_kind)


def _evaluate_boxes(run_directory: Path | None, classifier: Model, annotations: Annotations) -> DetectionDetails:
    assert isinstance(classifier, Classifier)
    return DetectionDetails.from_classifier(evaluate_detector(run_directory, classifier, annotations), classifier)


def _finish_report(report: Report, report_directory: Path | None, directory_kind: str) -> dict[str, Any]:
    """Add the logged warnings to `report`, write it if there is a `report_directory`, and return its results."""
    report = replace(report, logged_warnings=get_captured_warnings())
    if report_directory is not None:
        with lock_output_directory(report_directory, directory_kind, report.settings):
            report.write(report_directory)
    return report.as_dict()


def _resolve_report_directory(out: PathLike | None, run_directory: Path | None) -> tuple[Path | None, str]:
    """Return a writable directory for the report, or None, and the command that owns that directory.

    A read-only run is still evaluated, without a report. An unwritable `out` is an error.
    """
    directory = run_directory if out is None else Path(out)
    if directory is None:
        return None, "evaluate"
    if run_directory is not None and directory.resolve() == run_directory.resolve():
        kind = "train"
    else:
        kind = "evaluate"
        require_usable_output_directory(directory, kind)
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        if out is not None:
            raise ToughenError(f"Cannot write to {directory} ({error.strerror}). Choose another --out.") from error
        logger.warning(f"Cannot write to {directory} ({error.strerror}), so no report is written. Pass --out for one.")
        return None, kind
    return directory, kind


def _fit_detector(detector: Detector, train: PathLike | Loader | None, preprocessing: Preprocessing | None) -> None:
    """Fit `detector` to `train` if that is given, and check that its score has the statistics that it needs."""
    if isinstance(train, str | os.PathLike):
        samples = get_training_samples(list_splits(train), train)
        images = ImageSet.read(samples, require_preprocessing(preprocessing), "Reading training images")
        detector.fit(to_loader(select_reference_images(images), "Fitting the unknown scores"))
    elif train is not None:
        detector.fit(train)
    detector.require_fitted()


def _is_face_dataset(test_data: ImageSet | Loader, augmentation_name: str) -> bool:
    if not isinstance(test_data, ImageSet):
        return False
    return test_data.preprocessing.crop != "none" or augmentation_name.startswith("faces")
