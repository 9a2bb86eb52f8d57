"""Evaluate a trained run on its test split, or on the images that it held out."""

from collections.abc import Mapping

from toughen.datasets.image_set import ImageSet
from toughen.evaluation.evaluator import build_evaluation_result, evaluate_dataset, score_ood_datasets
from toughen.evaluation.image_source import PooledImages
from toughen.evaluation.results import EvaluationResult
from toughen.ood.detector import Loader
from toughen.training.feature_extraction import FeatureCache
from toughen.training.runner import Run
from toughen.training.training_data import TrainingData


def evaluate_run(
    run: Run,
    data: TrainingData,
    cache: FeatureCache | None,
    score: str | None = None,
    ood_datasets: Mapping[str, ImageSet | Loader] | None = None,
) -> tuple[EvaluationResult | None, str]:
    """Evaluate a run on the test split if there is one, and otherwise on its held-out predictions.

    Args:
        run: The trained run.
        data: The splits that it was trained and validated on.
        cache: The features of its frozen backbone, or None for a trained network.
        score: The name of the OOD score. By default the classifier's own.
        ood_datasets: Images of no known class, by name.

    Returns:
        The result, or None if there are no images to evaluate on, and the source of those images: "test", "held-out"
        or "cross-validated".
    """
    detector = run.classifier.detector(score)
    if data.test:
        return evaluate_dataset(detector, data.test.images, ood_datasets, cache, data.test.groups), "test"
    if not run.held_out:
        if not len(data.val):
            return None, "held-out"
        return evaluate_dataset(detector, data.val.images, ood_datasets, cache), "held-out"

    held_out = run.held_out.select_calibration_samples()
    scored = held_out.apply_temperature(run.classifier.temperature)
    scored_ood = score_ood_datasets(detector, ood_datasets, cache)
    val_images = PooledImages.from_digests([data.val.images], held_out.digests, held_out.labels)
    test_source = "cross-validated" if cache and val_images is None else "held-out"
    images = val_images or PooledImages.from_digests(
        [data.train.images, data.val.images], held_out.digests, held_out.labels
    )
    result = build_evaluation_result(detector, held_out.labels, scored, scored_ood, held_out.groups.numpy(), images)
    return result, test_source
