"""`toughen train`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from toughen.core.atomic_files import PathLike
from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.index import DatasetIndex
from toughen.evaluation.detection import DetectionResult
from toughen.evaluation.results import Variant
from toughen.models.backbones.dinov2 import Dinov2Backbone
from toughen.models.classifier import Classifier
from toughen.report.detection_details import DetectionDetails
from toughen.report.page import Report
from toughen.report.warning_capture import capture_warnings, get_captured_warnings
from toughen.runs.file_names import METADATA_FILE
from toughen.runs.output_directory import read_run_metadata, require_usable_output_directory
from toughen.runtime import distributed
from toughen.runtime.output_lock import lock_output_directory
from toughen.runtime.seeds import check_seed
from toughen.synthesis.config import Augmentation
from toughen.training.annotated_splits import apply_annotated_splits, discard_box_calibration, read_annotated_splits
from toughen.training.config import RunConfig
from toughen.training.config_resolution import resolve_config
from toughen.training.feature_extraction import FeatureCache
from toughen.training.options import TrainOptions
from toughen.training.run_evaluation import evaluate_run
from toughen.training.runner import DATA_HASH_SETTINGS, Run, complete_run, has_same_data, restore_feature_cache
from toughen.training.thresholds import can_recalibrate
from toughen.training.training_data import TrainingData
from toughen.training.update import report_changes, resolve_update_config
from toughen.training.user_calibration import with_calibrated_rate

# The settings that an update may change.
DATA_DEPENDENT_SETTINGS = (*DATA_HASH_SETTINGS, "training_images", "steps")


@capture_warnings()
def train(
    data: PathLike,
    out: PathLike,
    augment: str | Augmentation | None = None,
    *,
    seed: int | None = None,
    mine: bool = False,
    update: bool = False,
    detect: bool = False,
    task: str | None = None,
    model: str | None = None,
    pretrained: bool | None = None,
    freeze: bool | None = None,
    size: int | None = None,
    crop: str | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    holdout: float | None = None,
    accept: float | None = None,
    backgrounds: PathLike | None = None,
    device: str | None = None,
) -> Classifier:
    """Train a classifier, and write the run with its report.

    An argument that is None is selected from the data. A second call with the same arguments resumes the run.

    Args:
        data: A directory of classes, a label table, or the name of a data set such as "cifar10".
        out: A new or empty directory, or that of the run to resume or update.
        augment: Augmentation names joined with "+", such as "rfc+apr".
        seed: The random seed. The default is 0.
        mine: Whether to train a network with hard example mining.
        update: Whether to update the finished run in `out` for changed `data`, with its stored options.
        detect: Whether to also train a detector for `predict(every_object=True)`, from the templates or meshes. It
            selects the objects task. A finished run keeps its classifier. Images with COCO or YOLO annotations in
            `val` set the threshold on boxes, and those in `test` are evaluated.
        task: "photos", "people" or "objects".
        model: A timm name, "hf-hub:OWNER/NAME", a directory that timm saved, one of toughen's networks, or the path
            of an ONNX face recognition network.
        pretrained: Whether a timm model starts from its pretrained weights.
        freeze: True to fit only a head, or False to train the whole network.
        size: The side of the square input in pixels, from 16 to 2,048.
        crop: "none" for the whole image, "face" for the largest face, or "aligned" or "five-point" for a face
            network's crop.
        epochs: The number of passes over the training images.
        steps: The number of optimizer steps, instead of `epochs`.
        batch_size: The number of images in a step, summed over all processes.
        lr: The learning rate of the network.
        holdout: The fraction of each class to hold out if `data` has no val split, from 0 to 0.5.
        accept: The fraction of known images that the unknown threshold accepts, from 0.5 to 0.9999. The default is
            0.95.
        backgrounds: A directory of images to render behind cut-outs and meshes.
        device: "cpu", "cuda" or "cuda:INDEX". The default is a GPU if there is one.

    Returns:
        The classifier, on the CPU and in eval mode.

    Raises:
        ToughenError: If an argument is invalid, `data` cannot be read, `out` holds other files or another run, or
            `update` is set and `data` has none of the run's classes.
    """
    # An update keeps the stored value of an option that is None.
    arguments, run_directory = locals() | {"detect": detect or None}, Path(out)
    augmentations = [] if augment is None else [Augmentation.parse(augment)]
    check_seed(seed or 0)
    with distributed.join_process_group(device):
        options = TrainOptions.from_arguments(arguments)
        require_usable_output_directory(run_directory, "train")
        is_update = update and (run_directory / METADATA_FILE).exists()
        if is_update:
            index, config = resolve_update_config(run_directory, data, options, augmentations, mine, seed)
        else:
            with_meshes = augmentations[0].reads_meshes if augmentations else None
            index = DatasetIndex.from_source(data, run_directory, with_meshes)
            config = replace(resolve_config(options, index, augmentations, mine), seed=seed or 0)
        annotated_splits = read_annotated_splits(index) if config.options.detect else {}
        if not config.options.detect:
            index.warn_about_unused_annotations()
        cache = restore_feature_cache(config, run_directory)
        # A failed download is reported before the long steps.
        detector_backbone = _load_detector_backbone() if config.options.detect else None
        training_data = TrainingData.read(index, config, [config.augmentation])
        settings = config.to_settings(training_data.train.images, training_data.backgrounds)
        expected_settings = _with_stored_data_settings(settings, run_directory) if is_update else settings
        with lock_output_directory(run_directory, "train", expected_settings):
            if is_update:
                report_changes(run_directory, training_data.train)
            run = complete_run(training_data, config, run_directory, cache)
            if distributed.is_main_process():
                detection = None
                if detector_backbone:
                    from toughen.training.detection.detection_stage import add_detector

                    if run.classifier.object_detector is None:
                        discard_box_calibration(run_directory, run.training_log)
                        add_detector(run, detector_backbone, data, config, run_directory)
                    detection = apply_annotated_splits(
                        run_directory, run.classifier, annotated_splits, run.training_log
                    )
                _write_report(run, training_data, config, cache, settings, run_directory, detection)
        distributed.wait_at_barrier()
    return run.classifier.cpu()


def _load_detector_backbone() -> Dinov2Backbone:
    from toughen.training.detection.detector_training import create_detector_backbone  # Imports numba.

    return create_detector_backbone()


def _with_stored_data_settings(settings: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return `settings` with the stored values of those that an update for changed data may change."""
    stored_settings = read_run_metadata(run_directory)["settings"]
    if has_same_data(stored_settings, settings):
        return settings
    return settings | {name: stored_settings[name] for name in DATA_DEPENDENT_SETTINGS if name in stored_settings}


def _write_report(
    run: Run,
    data: TrainingData,
    config: RunConfig,
    cache: FeatureCache | None,
    settings: dict[str, Any],
    run_directory: Path,
    detection: DetectionResult | None,
) -> None:
    result, source = evaluate_run(run, data, cache)
    report = Report(
        [Variant(config.augmentation.name, [result])] if result else [],
        source,
        with_calibrated_rate(settings, run_directory),
        ImageGrid.load(run_directory),
        data.file_warnings + run.training_log.remarks,
        {},
        run.training_log,
        run.classifier.classes,
        logged_warnings=get_captured_warnings(),
        training_sets=[data.train.images, data.val.images],
        can_recalibrate=can_recalibrate(run_directory, run.classifier),
        detection=DetectionDetails.from_classifier(detection, run.classifier) if detection else None,
    )
    report.write(run_directory)
