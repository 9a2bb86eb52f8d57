"""Selection of the threshold on boxes from a few annotated images."""

from collections.abc import Iterable

import numpy as np
from scipy.special import logit, softmax

from toughen.datasets.annotations.annotated_images import Annotations
from toughen.evaluation.detection import BoxPrediction, match_detections

CANDIDATE_THRESHOLDS = np.arange(1, 1000) / 1000
# The standard deviation of the prior around the default threshold, in logits.
PRIOR_WIDTH = 1.0
# The natural logarithm of the factor by which one more miss or false box makes a threshold less likely.
ERROR_COST = 1.0


def select_min_confidence(predictions: Iterable[BoxPrediction], annotations: Annotations, default: float) -> float:
    """Select a threshold with a high F1 at IoU 0.5, which stays near `default` unless the images contradict that.

    On few objects, the maximum of F1 lies at the edge of a plateau and moves with each box. So each threshold is
    weighted by a prior around `default` and by exp(-errors), and the result is the weighted median. With many
    objects, that converges to the maximum.

    Args:
        predictions: All candidate boxes on the images of `annotations`, with confidences in 0..1.
        annotations: The annotated images, with the class names of `predictions`.
        default: The threshold without annotations, in 0..1.

    Returns:
        A multiple of 0.001 between 0 and 1.

    Raises:
        ToughenError: As for `match_detections`.
    """
    matches, thresholds = match_detections(predictions, annotations), CANDIDATE_THRESHOLDS
    object_count = len(matches.objects)
    correct_counts, false_counts = matches.count_outcomes(thresholds)
    f1_scores = 2 * correct_counts / (correct_counts + false_counts + object_count)
    # Near F1 = 1, this is the number of misses and false boxes.
    error_counts = 2 * object_count * (1 - f1_scores)
    distances = (logit(thresholds) - logit(np.clip(default, thresholds[0], thresholds[-1]))) / PRIOR_WIDTH
    # The density of the logit-normal distribution.
    log_priors = -(distances**2) / 2 - np.log(thresholds * (1 - thresholds))
    weights = softmax(log_priors - ERROR_COST * error_counts)
    return float(thresholds[np.searchsorted(weights.cumsum(), 0.5)])
