"""The `toughen compare` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toughen.core.atomic_files import PathLike
from toughen.core.errors import require_choice, require_range
from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.index import DatasetIndex
from toughen.evaluation.evaluator import OodSources, collect_file_warnings, list_ood_sources, read_ood_datasets
from toughen.evaluation.results import EvaluationResult, Variant
from toughen.evaluation.robustness.auditor_factory import build_auditor
from toughen.ood.scores import SCORE_NAMES
from toughen.report.page import Report
from toughen.report.warning_capture import capture_warnings, get_captured_warnings
from toughen.runs.output_directory import require_usable_output_directory
from toughen.runtime import distributed
from toughen.runtime.output_lock import lock_output_directory
from toughen.synthesis.config import Augmentation
from toughen.synthesis.parameters import format_variant_name
from toughen.training.comparison import parse_variants, resolve_shared_config, validate_variants
from toughen.training.options import TrainOptions
from toughen.training.run_evaluation import evaluate_run
from toughen.training.run_records import TrainingLog
from toughen.training.runner import complete_run, create_feature_cache
from toughen.training.thresholds import can_recalibrate
from toughen.training.training_data import TrainingData, find_ood_groups

MAX_SEED_COUNT = 100


def compare(
    data: PathLike,
    out: PathLike,
    augment: Sequence[str | Augmentation],
    ood: OodSources = (),
    *,
    seeds: int = 1,
    score: str | None = None,
    audit: bool = False,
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
) -> dict[str, Any]:
    """Train once per augmentation and seed, with the same backbone and step count, and report each one's gain.

    The runs are written to `out/NAME/seed-N`. A second call resumes, and trains only new augmentations and seeds.
    An option that is None is chosen from the data.

    Args:
        data: Labeled images, in any form that `train` takes.
        out: The output directory: new, empty, or that of an earlier call.
        augment: At least two different augmentations, each as `--augment` names joined with "+" or already parsed.
        ood: Images of no known class: a directory, several, or a dict from names to directories or loaders.
        seeds: The number of runs per augmentation, from 1 to 100.
        score: The OOD score: "softmax", "max-logit", "energy", "knn", "mahalanobis" or, by default, "combined".
        audit: Whether to also measure the robustness of each augmentation's first run.
        task: "photos", "people" or "objects".
        model: A timm name, "hf-hub:OWNER/NAME", a directory that timm saved, or one of toughen's networks.
        pretrained: Whether a timm model starts from pretrained weights. By default it does.
        freeze: Whether to fit only a head to a frozen backbone, instead of training the whole network.
        size: The width and height of the images in pixels.
        crop: "face" crops each image to its largest face, and "none" keeps its framing.
        epochs: The number of passes over the training images.
        steps: The number of training steps, instead of `epochs`.
        batch_size: The number of images per step, over all processes.
        lr: The network's learning rate.
        holdout: The fraction of each class to hold out when there is no val split.
        accept: The fraction of known images that the OOD threshold accepts. By default 0.95.
        backgrounds: A directory of images to put behind meshes and cut-outs.
        device: "cpu", "cuda" or "cuda:INDEX". By default a GPU if there is one.

    Returns:
        The content of `results.json`. `arms` holds the metrics of each augmentation, as fractions.

    Raises:
        ToughenError: If an argument is invalid, there are too few images to evaluate on, or `out` holds other files.
    """
    arguments = locals()
    with distributed.join_process_group(device):
        options = TrainOptions.from_arguments(arguments)
        report = run_comparison(data, Path(out), augment, ood, seeds, score, options, audit)
    return report.as_dict()


@capture_warnings()
def run_comparison(
    data: PathLike,
    output_directory: Path,
    augment: Sequence[str | Augmentation],
    ood: OodSources,
    seed_count: int,
    score: str | None,
    options: TrainOptions,
    audit: bool = False,
) -> Report:
    """Train and evaluate every variant, and write the report.

    Args:
        data: Labeled images, in any form that `train` takes.
        output_directory: Where the runs and the report are written.
        augment: The augmentation of each variant.
        ood: Images of no known class.
        seed_count: The number of runs per variant.
        score: The name of the OOD score, or None for each classifier's own.
        options: The training options that all variants share.
        audit: Whether to audit each variant's first run.

    Returns:
        The report.

    Raises:
        ToughenError: As for `compare`.
    """
    augmentations = parse_variants(augment)
    require_range("seeds", seed_count, 1, MAX_SEED_COUNT)
    require_choice("score", score or "softmax", SCORE_NAMES)
    require_usable_output_directory(output_directory, "compare")
    ood_sources = list_ood_sources(ood)
    reads_meshes = any(augmentation.reads_meshes for augmentation in augmentations)
    dataset_index = DatasetIndex.from_source(data, output_directory, reads_meshes)
    dataset_index.warn_about_unused_annotations()
    config = resolve_shared_config(options, dataset_index, augmentations, audit)
    cache = create_feature_cache(config)
    training_data = TrainingData.read(dataset_index, config, augmentations)
    validate_variants(training_data, config, augmentations, score, audit)
    ood_datasets = read_ood_datasets(ood_sources, config.preprocessing)
    ood_groups = find_ood_groups(ood_datasets)
    train_images = training_data.train.images
    shared_settings = config.to_settings(train_images, training_data.backgrounds)
    for name in ("augment", "augment_parameters", "chose_augment", "seed"):
        del shared_settings[name]

    test_split = training_data.test or training_data.val
    auditor = None
    if audit and distributed.is_main_process():
        renders_faces = any(augmentation.renders_faces for augmentation in augmentations)
        auditor = build_auditor(test_split.images, config.preprocessing.crop != "none" or renders_faces)
    variants, image_grids, audits = [], [], {}
    training_log = TrainingLog(list(config.choices))
    with lock_output_directory(output_directory, "compare", shared_settings):
        for augmentation in augmentations:
            is_name_shared = sum(other.name == augmentation.name for other in augmentations) > 1
            variant_name = format_variant_name(augmentation) if is_name_shared else augmentation.name
            results: list[EvaluationResult] = []
            for seed in range(seed_count):
                run_config = config.with_variant(augmentation, seed)
                run_directory = output_directory / variant_name / f"seed-{seed}"
                settings = run_config.to_settings(train_images, training_data.backgrounds)
                with lock_output_directory(run_directory, "train", settings):
                    run = complete_run(training_data, run_config, run_directory, cache)
                result, test_source = evaluate_run(run, training_data, cache, score, ood_datasets)
                assert result, "validate_variants ensures that there are images to evaluate on."
                results.append(replace(result, ood_groups=ood_groups))
                for warning in run.training_log.warnings:
                    training_log.warnings.append(f"{variant_name}, seed {seed}: {warning}")
                if auditor and seed == 0:
                    audits[variant_name] = auditor.audit_model(run.classifier, test_split.groups)
            variants.append(Variant(variant_name, results, augmentation.is_synthetic))
            image_grids += ImageGrid.load(run_directory)
        report = Report(
            variants=variants,
            test_source=test_source,
            settings=shared_settings,
            image_grids=image_grids,
            file_warnings=training_data.file_warnings + collect_file_warnings(*ood_datasets.values()),
            audits=audits,
            training_log=training_log,
            classes=train_images.classes,
            logged_warnings=get_captured_warnings(),
            can_recalibrate=can_recalibrate(run_directory, run.classifier),
        )
        if distributed.is_main_process():
            report.write(output_directory)
    return report
