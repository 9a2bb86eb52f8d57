"""The typed result of a prediction, and its conversion to the documented row."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

type Box = tuple[int, int, int, int]
"""(left, top, right, bottom) in the pixels of the upright image."""
type Row = dict[str, Any]
"""A prediction as `toughen.predict` returns it and `predict --json` prints it."""

# The number of frames that are classified per second of video.
DEFAULT_FPS = 2.0


class ClassConfidence(NamedTuple):
    """A class name, and its probability in 0..1."""

    label: str
    confidence: float


@dataclass(frozen=True)
class Prediction:
    """The result for one region of one image.

    Attributes:
        path: The image's path, or None if the image did not come from a path.
        label: The most probable class, even if `unknown` is set.
        confidence: The probability of `label`, in 0..1.
        unknown: Whether the region belongs to none of the classes.
        score: The out-of-distribution score. Higher means more likely unknown.
        top: The most probable classes in descending order, starting with `label`.
        box: The region's position, or None if the proposer does not locate it.
        reason: Why the region is unknown, if the proposer knows a cause.
        frame: The zero-based index of a video's frame, or None for an image.
        time: The time of that frame in seconds, or None for an image.
    """

    path: str | None
    label: str
    confidence: float
    unknown: bool
    score: float
    top: tuple[ClassConfidence, ...]
    box: Box | None = None
    reason: str | None = None
    frame: int | None = None
    time: float | None = None

    def to_row(self, optional_keys: Collection[str] = ()) -> Row:
        """Convert the prediction to a dictionary of JSON types.

        Args:
            optional_keys: Which of "reason" and "box" to include.

        Returns:
            A row with `path`, `label`, `confidence`, `unknown`, `score`, `top` and the `optional_keys`. That of a
            video also has `frame` and `time`.
        """
        row: Row = {
            "path": self.path,
            "label": self.label,
            "confidence": self.confidence,
            "unknown": self.unknown,
            "score": self.score,
            "top": [entry._asdict() for entry in self.top],
        }
        if "reason" in optional_keys:
            row["reason"] = self.reason
        if "box" in optional_keys:
            row["box"] = None if self.box is None else list(self.box)
        if self.frame is not None:
            row |= {"frame": self.frame, "time": self.time}
        return row
