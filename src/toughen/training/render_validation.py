"""Cross-validation of a head on renders, which sets its temperature and threshold when there are no real images."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.core.threads import map_in_threads
from toughen.models.classifier import Classifier
from toughen.ood.calibration import compute_acceptance_threshold, fit_temperature
from toughen.synthesis.render_loader import OOD_INDEX, SceneRenderer
from toughen.training.context import HeadFit

FOLD_COUNT = 4
UNRELATED_RENDER_COUNT = 12
# The score of a lookalike is this quantile of the scores of the classes that were left out.
LOOKALIKE_QUANTILE = 0.03


@dataclass(frozen=True)
class ThresholdRule:
    """The constants of `estimate_threshold`. `benchmarks/object_constants.py` selects them.

    A weight places a threshold between the score of new renders, at 0, and that of the images to reject, at 1.

    Attributes:
        unrelated_weight: The position of the threshold that rejects unrelated images.
        lookalike_weight: The position of the threshold that rejects lookalikes, which a `card` gets. A card shows all
            of its object, so its real images score like its renders.
        boxy_strictness: How far a `boxy` class moves from the first threshold to the second. A box has sides that its
            template lacks. Real images of other shapes are further still from their renders, and get the first.
    """

    unrelated_weight: float = 1.0
    lookalike_weight: float = 0.55
    boxy_strictness: float = 0.2


class RenderValidation(NamedTuple):
    """A head's outputs on renders that it was not fitted to.

    Attributes:
        temperature: The temperature that calibrates its logits on them.
        known_scores: Their unknown scores (N,).
        lookalike_scores: Their unknown scores when their whole class is left out (N,). A class's nearest neighbors
            show what a near miss looks like.
    """

    temperature: float
    known_scores: Tensor
    lookalike_scores: Tensor


def validate_on_renders(head_fit: HeadFit, is_render: Tensor) -> RenderValidation:
    """Cross-validate a head over its renders, and over its classes.

    Args:
        head_fit: The head's features.
        is_render: A mask over the rows of `head_fit.table`, with at least two renders.

    Returns:
        The results.
    """
    table = head_fit.table

    def predict_held_out(folds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = []
        for fold in folds[is_render & (folds >= 0)].unique().tolist():
            head = head_fit.fit(table.select_rows(folds != fold))
            held_out = table.select_rows(is_render & (folds == fold))
            for chunk, features in held_out.iter_chunks():
                logits, scores = head.compute_logits_and_scores(features)
                outputs.append((logits, scores["combined"], held_out.labels[chunk]))
        logits, combined_scores, labels = map(torch.cat, zip(*outputs, strict=True))
        return logits, combined_scores, labels

    logits, known_scores, labels = predict_held_out(torch.where(is_render, is_render.cumsum(0) % FOLD_COUNT, -1))
    lookalike_scores = predict_held_out(table.labels % FOLD_COUNT)[1]
    return RenderValidation(fit_temperature(logits, labels), known_scores, lookalike_scores)


def compute_unrelated_score(classifier: Classifier, renderer: SceneRenderer) -> float:
    """Return the median unknown score that `classifier` gives to `renderer`'s scenes of no class."""
    size = classifier.preprocessing.size
    images = list(map_in_threads(lambda seed: renderer.render(OOD_INDEX, seed, size), range(UNRELATED_RENDER_COUNT)))
    return float(classifier.detector().score_batches([torch.stack(images)]).scores["combined"].median())


def estimate_threshold(
    validation: RenderValidation, unrelated_score: float, renderer: SceneRenderer, accept: float, rule: ThresholdRule
) -> tuple[float, Tensor]:
    """Estimate the unknown threshold of a classifier with a `PrototypeHead`, without real images.

    The threshold lies between the score that accepts new renders and that of an unrelated image. The offset of a class
    makes it stricter, down to a value between that score and the score of a lookalike.

    Args:
        validation: The classifier's scores on renders.
        unrelated_score: The output of `compute_unrelated_score`.
        renderer: The subjects, whose shapes determine the offsets.
        accept: The fraction of new renders that defines their score.
        rule: The constants.

    Returns:
        The threshold, and the head's `score_offsets` (class count,).
    """
    known_score = compute_acceptance_threshold(validation.known_scores, accept)
    # Classes that are far apart do not show how near a lookalike can be.
    lookalike_score = min(float(validation.lookalike_scores.quantile(LOOKALIKE_QUANTILE)), known_score)
    threshold = known_score + rule.unrelated_weight * max(unrelated_score - known_score, 0)
    strict_threshold = known_score + rule.lookalike_weight * (lookalike_score - known_score)
    strictness = renderer.average_by_class({"card": 1.0, "boxy": rule.boxy_strictness})
    return threshold, strictness * (threshold - strict_threshold)
