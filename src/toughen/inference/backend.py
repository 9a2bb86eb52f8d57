"""The interface between `PredictionPipeline` and a model, in NumPy arrays."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from toughen.inference.object_detector import ObjectDetector
from toughen.preprocessing import ArrayPreprocessing


class BackendOutput(NamedTuple):
    """A model's output for N regions.

    Attributes:
        probabilities: Floats (N, class count), whose rows sum to 1.
        scores: The out-of-distribution scores, floats (N,). Higher means more likely unknown.
        is_unknown: Booleans (N,): whether each score exceeds the model's threshold.
    """

    probabilities: np.ndarray
    scores: np.ndarray
    is_unknown: np.ndarray


class Backend(Protocol):
    """A model that classifies preprocessed regions.

    Attributes:
        classes: The class names in the order of the probabilities.
        object_detector: The detector of `train --detect`, or None.
    """

    classes: list[str]
    object_detector: ObjectDetector | None

    @property
    def preprocessing(self) -> ArrayPreprocessing:
        """The conversion of an image to the model's input."""
        ...

    def classify_batches(self, batches: Iterable[np.ndarray]) -> BackendOutput:
        """Return the concatenated output for `batches`, one or more uint8 RGB arrays (B, size, size, 3)."""
        ...
