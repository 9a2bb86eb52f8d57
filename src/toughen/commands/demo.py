"""The `toughen demo` command: `train` with no options on one drawing per digit, tested on real handwriting."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from toughen.commands.train import train
from toughen.core.atomic_files import PathLike, write_json
from toughen.core.progress import logger
from toughen.datasets.demo_digits import write_digit_dataset
from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.image_set import ImageSet
from toughen.evaluation.results import EvaluationResult, Variant
from toughen.models.backbones.frozen_backbone import MAIN_BLOCK
from toughen.ood.scores import ScoredLogits
from toughen.report.page import Report
from toughen.report.summary import format_gain, format_percent
from toughen.runtime import distributed
from toughen.runtime.output_lock import lock_output_directory
from toughen.training.feature_extraction import FeatureCache
from toughen.training.options import TrainOptions
from toughen.training.run_evaluation import evaluate_run
from toughen.training.runner import Run, restore_feature_cache
from toughen.training.training_data import TrainingData
from toughen.training.update import resolve_update_config

BASELINES_FILE = "baselines.json"
# The ways to find the nearest template, by their keys in BASELINES_FILE.
BASELINE_DESCRIPTIONS = {
    "features": "by the features of the same pretrained backbone",
    "pixels": "by pixel correlation, which suits these centered scans on white,",
}
EXAMPLE_PREDICTIONS_PER_CLASS = 3
TASK_DESCRIPTION = (
    "The task is to read handwritten digits after training on one drawing of each digit, with no options. "
    "The test images are real: Alpaydin and Kaynak's scans at 8 × 8 pixels, which come with scikit-learn. "
    "The drawings were chosen on other digits from the same source. "
    "The data set is in data/ beside this report, and the trained run in run/."
)


def demo(out: PathLike = "toughen-demo", device: str | None = None) -> Path:
    """Run `train` with no options on one drawing of each digit, and test it on handwritten digits.

    The data set is written to `out/data` and the run to `out/run`. The report compares the run with the nearest
    template. The first call downloads SigLIP 2.

    Args:
        out: The output directory: new, empty, or that of an earlier call, which is then resumed.
        device: "cpu", "cuda" or "cuda:INDEX". By default a GPU if there is one.

    Returns:
        The path of the HTML report.

    Raises:
        ToughenError: If `out` holds other files, another command is using it, or the download fails.
    """
    output_directory = Path(out)
    data_directory, run_directory = output_directory / "data", output_directory / "run"
    with distributed.join_process_group(device), lock_output_directory(output_directory, "demo", {}):
        write_digit_dataset(data_directory)
        logger.info(f"Running: toughen train {data_directory} --out {run_directory}")
        train(data_directory, run_directory, device=device)
        logger.info("Comparing the run with the nearest template.")
        return _write_report(data_directory, run_directory, output_directory)


def _write_report(data_directory: Path, run_directory: Path, output_directory: Path) -> Path:
    """Compare the finished run with the baselines. The run stores the features of all images, so none is embedded."""
    dataset_index, config = resolve_update_config(run_directory, data_directory, TrainOptions(), [], False, None)
    data = TrainingData.read(dataset_index, config, [config.augmentation])
    cache = restore_feature_cache(config, run_directory)
    assert cache
    assert data.test
    cache.open(run_directory)
    run = Run.load(run_directory)
    result, test_source = evaluate_run(run, data, cache)
    assert result
    variant = Variant(config.augmentation.name, [result])

    templates, test_images = data.train.images, data.test.images
    vectors_by_baseline = {
        "features": (_get_pooled_features(cache, templates), _get_pooled_features(cache, test_images)),
        "pixels": (_get_centered_pixels(templates), _get_centered_pixels(test_images)),
    }
    accuracy = variant.estimate_accuracy().value
    sentences = [f"From one drawing of each digit, it reads {format_percent(accuracy)}% of the handwritten ones."]
    baseline_metrics = {}
    for name, (template_vectors, test_vectors) in vectors_by_baseline.items():
        cosines = functional.normalize(test_vectors) @ functional.normalize(template_vectors).T
        scored = ScoredLogits.from_logits(cosines[:, templates.labels.argsort()], {})
        baseline = Variant(name, [EvaluationResult(result.labels, scored, {}, "max-logit", groups=result.groups)])
        baseline_accuracy, gain = baseline.estimate_accuracy(), variant.estimate_accuracy_gain(baseline)
        baseline_metrics[name] = baseline_accuracy.as_fields("accuracy") | gain.as_fields("gain")
        sentences.append(
            f"The nearest template {BASELINE_DESCRIPTIONS[name]} reads {format_percent(baseline_accuracy.value)}%, "
            f"so toughen's gain is {format_gain(gain)}."
        )
    write_json(output_directory / BASELINES_FILE, baseline_metrics)

    render_grid, *other_grids = ImageGrid.load(run_directory)
    template_grid = ImageGrid.from_images("Input: one drawing of each digit", torch.cat(list(templates.iter_batches())))
    report = Report(
        variants=[variant],
        test_source=test_source,
        settings=config.to_settings(templates, None),
        image_grids=other_grids,
        file_warnings=data.file_warnings,
        training_log=run.training_log,
        classes=templates.classes,
        custom_task_description=TASK_DESCRIPTION,
        summary_prefix=sentences,
        header_grids=[template_grid, render_grid, _build_prediction_grid(run, result, test_images)],
    )
    return report.write(output_directory)


def _get_pooled_features(cache: FeatureCache, images: ImageSet) -> Tensor:
    return cache.embed_images(images)[:, : cache.backbone.feature_blocks[MAIN_BLOCK]].float()


def _get_centered_pixels(images: ImageSet) -> Tensor:
    """Return each of `images` as a vector of gray levels with a mean of zero."""
    pixels = torch.cat([batch.float().mean(dim=1).flatten(1) for batch in images.iter_batches()])
    return pixels - pixels.mean(dim=1, keepdim=True)


def _build_prediction_grid(run: Run, result: EvaluationResult, test_images: ImageSet) -> ImageGrid:
    """Show the first test images of each class, without selection, so that errors appear at their true rate."""
    classes = test_images.classes
    indices_by_class = [(result.labels == label).nonzero()[:, 0] for label in range(len(classes))]
    indices = torch.stack([row[:EXAMPLE_PREDICTIONS_PER_CLASS] for row in indices_by_class], dim=1).flatten()
    predicted_labels, is_unknown = result.known.logits.argmax(dim=1), run.classifier.is_unknown(result.known)
    captions = [
        "?" if is_unknown[index] else f"{classes[predicted_labels[index]]} {'✓' if result.correct[index] else '✗'}"
        for index in indices.tolist()
    ]
    title = "Output: predictions for the first handwritten digits of each class (? is unknown)"
    return ImageGrid.from_images(title, test_images.load_batch(indices), captions)
