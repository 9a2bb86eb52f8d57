"""The rule that decides whether an image is unknown. `predict`, `evaluate`, the report and the export all call it."""

import math
from typing import Any


def decide_unknown(scores: Any, threshold: float | None, is_rejected: Any = None) -> Any:
    """Decide which images belong to no class.

    Args:
        scores: The OOD scores (N,), as a NumPy array or a tensor.
        threshold: The highest score that is accepted. With None, every score is.
        is_rejected: Booleans (N,) of the same array type: the images that are unknown whatever their score, as
            `ArrayPreprocessing.find_rejected` returns them.

    Returns:
        Booleans (N,), of the same array type as `scores`.
    """
    exceeds_threshold = scores > (math.inf if threshold is None else threshold)
    return exceeds_threshold if is_rejected is None else exceeds_threshold | is_rejected
