"""Completes one run: trains it, updates it, or only recalibrates it, depending on what its directory contains."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toughen.core.atomic_files import encode_json, write_files_atomically, write_json
from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.datasets.image_grid import IMAGE_GRID_LENGTH, ImageGrid
from toughen.models import serialization
from toughen.models.backbones.frozen_backbone import FrozenBackbone
from toughen.models.classifier import Classifier
from toughen.models.registry import get_backbone_spec
from toughen.ood.calibration import HeldOutPredictions
from toughen.runs import file_names
from toughen.runs.output_directory import build_run_metadata, read_run_metadata
from toughen.runtime import distributed, seeds
from toughen.synthesis.pipeline import SynthesisPipeline
from toughen.training.config import RunConfig
from toughen.training.context import TrainingContext
from toughen.training.faceless_classes import adapt_backbone
from toughen.training.feature_extraction import FeatureCache
from toughen.training.network_training import get_network_threshold_policy, train_network
from toughen.training.run_records import TrainingLog, load_held_out, serialize_fingerprints, serialize_held_out
from toughen.training.tasks.registry import get_task_class
from toughen.training.thresholds import ThresholdPolicy, replace_val_predictions, report_outliers
from toughen.training.training_data import TrainingData
from toughen.training.user_calibration import UserCalibration

# The settings that are content hashes of the input images.
DATA_HASH_SETTINGS = ("data", "backgrounds")
# An update deletes those of these files that it does not write, because they describe the previous images.
REPLACED_FILES = (
    file_names.REPORT_FILE,
    file_names.RESULTS_FILE,
    file_names.FEATURES_FILE,
    file_names.KEYPOINTS_FILE,
    file_names.DETECTOR_FILE,
    file_names.REFERENCES_FILE,
    file_names.FILE_WARNINGS_FILE,
    file_names.LEGACY_DIGESTS_FILE,
)


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        classifier: The calibrated classifier.
        held_out: Its predictions on images that it was not fitted to.
        training_log: The messages for the report.
    """

    classifier: Classifier
    held_out: HeldOutPredictions | None
    training_log: TrainingLog

    @classmethod
    def load(cls, run_directory: Path) -> Run:
        """Return the run stored in `run_directory`, on the default device."""
        # Training uses this memory format, so a resumed comparison rounds as an uninterrupted one does.
        classifier = serialization.load(run_directory, device=None).to(memory_format=torch.channels_last)
        return cls(classifier, load_held_out(run_directory), TrainingLog.load(run_directory))


def create_feature_cache(config: RunConfig) -> FeatureCache | None:
    """Download any pretrained weights. Call it before the long steps, so that a failure is reported early.

    Args:
        config: The run's config.

    Returns:
        An empty cache with the frozen backbone, or None if the backbone is trained.
    """
    if not config.pretrained:
        return None
    with seeds.seed_torch(0):
        backbone = config.create_backbone()
    if restriction := get_backbone_spec(config.model).describe_license_restriction():
        logger.warning(restriction)
    if not isinstance(backbone, FrozenBackbone):
        return None
    return FeatureCache(adapt_backbone(backbone, config).to(distributed.get_device()))


def restore_feature_cache(config: RunConfig, run_directory: Path) -> FeatureCache | None:
    """Like `create_feature_cache`, but take a frozen backbone from a finished run, so that nothing is downloaded.

    Args:
        config: The run's config. Locking `run_directory` fails if it names another backbone than the run has.
        run_directory: The output directory, which need not exist.

    Returns:
        An empty cache with the frozen backbone, or None if the backbone is trained.
    """
    if config.freeze and serialization.is_finished(run_directory):
        with suppress(ToughenError):  # An update replaces damaged weights.
            for module in serialization.load(run_directory, device=None).modules():
                if isinstance(module, FrozenBackbone):
                    return FeatureCache(adapt_backbone(module, config))
    return create_feature_cache(config)


def has_same_data(stored_settings: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Return whether `settings` has the same input images as `stored_settings`, as far as those record them."""
    return all(stored_settings.get(name, settings[name]) == settings[name] for name in DATA_HASH_SETTINGS)


def complete_run(data: TrainingData, config: RunConfig, run_directory: Path, cache: FeatureCache | None) -> Run:
    """Bring a run up to date with its data. All processes call it together.

    Args:
        data: The decoded images.
        config: The resolved config.
        run_directory: A directory that the caller has locked. A finished run of other images in it is replaced.
        cache: The output of `create_feature_cache`.

    Returns:
        The finished run.
    """
    settings = config.to_settings(data.train.images, data.backgrounds)
    is_same_data = has_same_data(read_run_metadata(run_directory)["settings"], settings)
    is_finished = serialization.is_finished(run_directory)
    # Refitting a head takes seconds, and restores its held-out predictions if they were deleted.
    needs_refit = cache is not None and not (run_directory / file_names.HELD_OUT_FILE).exists()
    is_up_to_date = is_same_data and is_finished and not needs_refit
    calibration = UserCalibration.load(run_directory)
    if calibration:
        calibration = calibration.with_training_rate(config.options.accept, run_directory, is_up_to_date)
    if is_up_to_date and distributed.is_main_process():
        # These are from an interrupted update, whose images have since been removed.
        for path in _list_resume_files(run_directory):
            path.unlink()
    distributed.wait_at_barrier()
    if cache:
        cache.open(run_directory)

    run = None
    if not is_up_to_date:
        if not is_finished and distributed.is_main_process():
            write_json(run_directory / file_names.CONFIG_FILE, config.to_dict())
        checkpoint_name = file_names.CHECKPOINT_FILE
        if not is_same_data:
            # The checkpoint of an interrupted update is valid only for the images of that update.
            data_hashes = "".join(f"-{settings[name]}" for name in DATA_HASH_SETTINGS if settings[name])
            checkpoint_name = file_names.CHECKPOINT_PATTERN.replace("*", data_hashes)
        context = TrainingContext(data, config, cache, run_directory / checkpoint_name, TrainingLog())
        run = _train_and_save(context, run_directory, settings, calibration)
    else:
        logger.info(f"{run_directory} is trained already.")
        if calibration and calibration.val:
            logger.info(f"The threshold stays as it was set on {calibration.val}.")
        elif distributed.is_main_process():
            run = _recalibrate(run_directory, data, calibration.accept if calibration else config.accept)
    if cache:
        cache.close()
    distributed.wait_at_barrier()
    return run or Run.load(run_directory)


def _train_and_save(
    context: TrainingContext, run_directory: Path, settings: dict[str, Any], calibration: UserCalibration | None
) -> Run | None:
    """Return the new run in the main process, and None in the others."""
    data, config, cache, log = context.data, context.config, context.cache, context.log
    task_class = get_task_class(config.task)
    for choice in config.choices:
        log.record_choice(choice)
    result = task_class.fit(context) if config.freeze else train_network(context)
    if cache and data.test:
        cache.embed_images(data.test.images, "Embedding test images")
    if not distributed.is_main_process():
        return None

    get_policy = task_class.get_threshold_policy if config.freeze else get_network_threshold_policy
    policy, classifier = get_policy(context, result), result.classifier
    classifier.preprocessing = replace(classifier.preprocessing, full_decode=True)
    accept = calibration.accept if calibration else config.accept
    samples = policy.select_samples(result.held_out)
    if not policy.apply(classifier, samples, accept):
        log.record_choice("Too few images can be held out to measure the unknown threshold, so it is an estimate.")
    report_outliers(classifier, samples, [data.train, data.val], log)

    metadata = build_run_metadata("train", settings)
    if calibration:
        files = calibration.discard_val(log).serialize_files(metadata)
    else:
        files = {file_names.METADATA_FILE: encode_json(metadata)}
    task_grids = task_class.create_report_grids(data.train.images)
    files |= log.serialize_files() | {
        file_names.CONFIG_FILE: encode_json(config.to_dict()),
        file_names.THRESHOLD_POLICY_FILE: policy.to_bytes(),
        file_names.HELD_OUT_FILE: serialize_held_out(result.held_out),
        file_names.FINGERPRINTS_FILE: serialize_fingerprints(data.train),
        file_names.IMAGE_GRID_FILE: _create_sample_grid(data, config).to_bytes(*task_grids),
    }
    if cache:
        files[file_names.FEATURES_FILE] = cache.to_bytes()
    files |= serialization.serialize_classifier(classifier)
    stale_names = [name for name in REPLACED_FILES if name not in files]
    write_files_atomically(
        run_directory, files, stale_names + [path.name for path in _list_resume_files(run_directory)]
    )
    return Run(classifier, result.held_out, log)


def _list_resume_files(run_directory: Path) -> list[Path]:
    """Return the checkpoints and feature shards, from which interrupted training continues."""
    return [*run_directory.glob(file_names.CHECKPOINT_PATTERN), *run_directory.glob(file_names.FEATURE_SHARD_PATTERN)]


def _recalibrate(run_directory: Path, data: TrainingData, accept: float) -> Run:
    """Calibrate a finished run on the val images of `data`, unless it is calibrated on them already."""
    run = Run.load(run_directory)
    if not data.has_user_val or _is_calibrated_on_val(run, data):
        return run
    policy = ThresholdPolicy.load(run_directory, run.classifier, accept)
    held_out = replace_val_predictions(run.held_out, run.classifier, data.val)
    samples = policy.select_samples(held_out)
    if policy.apply(run.classifier, samples, accept):
        report_outliers(run.classifier, samples, [data.val], run.training_log)
        run.training_log.record_choice(f"Calibrated again, with the {len(data.val):,} val images.")
    files = run.training_log.serialize_files() | {file_names.HELD_OUT_FILE: serialize_held_out(held_out)}
    write_files_atomically(run_directory, files | serialization.serialize_calibration(run.classifier))
    return replace(run, held_out=held_out)


def _is_calibrated_on_val(run: Run, data: TrainingData) -> bool:
    stored_samples = []
    if run.held_out:
        stored = run.held_out.select_rows(run.held_out.is_val)
        stored_samples = sorted(zip(stored.digests.tolist(), stored.labels.tolist(), strict=True))
    entries = data.val.images.entries
    digests = entries["digest"].view(np.int64).tolist()
    return stored_samples == sorted(zip(digests, entries["label"].tolist(), strict=True))


def _create_sample_grid(data: TrainingData, config: RunConfig) -> ImageGrid:
    """Return a grid of augmented training images for the report."""
    images = data.train.images
    pipeline = SynthesisPipeline(images, config.augmentation, always=True, backgrounds=data.backgrounds)
    with seeds.seed_torch(0):
        batch = pipeline(torch.randperm(max(IMAGE_GRID_LENGTH, len(images)))[:IMAGE_GRID_LENGTH] % len(images))
    captions = [
        "no class" if "turned" in origin else images.classes[label]
        for label, origin in zip(batch.targets.argmax(dim=1).tolist(), batch.origins, strict=True)
    ]
    return ImageGrid.from_images(f"Training images from {config.augmentation.name}", batch.images, captions)
