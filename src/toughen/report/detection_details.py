"""The report's text, curve and images for an object detector."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from toughen.core.errors import format_truncated_list
from toughen.datasets.annotations.annotated_images import AnnotatedBox, FloatBox
from toughen.datasets.image_grid import IMAGE_GRID_LENGTH, MAX_THUMBNAIL_SIZE, ImageGrid
from toughen.evaluation.detection import AnnotatedObject, Detection, DetectionResult
from toughen.imaging.decode import open_image
from toughen.imaging.high_bit_depth import Levels
from toughen.inference.boxes import compute_ious
from toughen.models.classifier import Classifier
from toughen.report import charts
from toughen.report.recommendations import Priority, Recommendation
from toughen.report.summary import MIN_GROUPS_FOR_ESTIMATE, format_count, format_interval, format_percent

# The style sheet's classes c2 and c4 have the same colors.
ANNOTATION_COLOR, DETECTION_COLOR = "#009e73", "#e6a400"
LINE_WIDTH = 3
# Boxes with at least MATCH_IOU are on the same object, and those below MIN_RELATED_IOU are unrelated.
MATCH_IOU, MIN_RELATED_IOU = 0.5, 0.25
# A thumbnail's side, as a multiple of its boxes' longer side and at least in pixels of the image.
CONTEXT_FACTOR, MIN_CROP_SIZE = 1.6, 64
# Calibration is recommended if another threshold raises F1 by this much.
MIN_F1_GAIN = 0.05
MAX_WEAK_CLASS_AP50 = 0.5

LOW_CONFIDENCE, WRONG_CLASS, INEXACT_BOX = "below the threshold", "with another class", "with an inexact box"
NO_BOX, NO_OBJECT, DUPLICATE_BOX = "without any box", "on no annotated object", "on an object that has a box already"


class DetectionMistake(NamedTuple):
    """A miss or a false box.

    Attributes:
        path: The path of the image.
        title: The annotated class of a miss, or the class and confidence of a false box.
        kind: The cause, as one of the module's constants.
        description: The cause, with the values of this case.
        annotated_box: The box of the object that is involved, if any.
        detected_box: The detector's box that is involved, if any.
    """

    path: str
    title: str
    kind: str
    description: str
    annotated_box: FloatBox | None
    detected_box: FloatBox | None

    @property
    def file_name(self) -> str:
        """The last component of `path`."""
        return os.path.basename(self.path)


class MistakeGrid(NamedTuple):
    """All `mistakes` of one type, and an `image_grid` with a thumbnail for each of the first ones."""

    mistakes: list[DetectionMistake]
    image_grid: ImageGrid

    def describe_kinds(self) -> str:
        """Return the number of mistakes of each kind, such as "7 with another class, 2 without any box"."""
        counts = Counter(mistake.kind for mistake in self.mistakes)
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())


@dataclass(frozen=True)
class DetectionDetails:
    """The diagnostics of a detector.

    Attributes:
        result: Its metrics and matches.
        classes: The run's class names.
        levels: The run's intensity levels, with which images of more than 8 bits are displayed.
    """

    result: DetectionResult
    classes: list[str]
    levels: Levels | None = None

    @classmethod
    def from_classifier(cls, result: DetectionResult, classifier: Classifier) -> DetectionDetails:
        """Return the diagnostics of `result`, which is that of the detector of `classifier`."""
        return cls(result, classifier.classes, classifier.preprocessing.levels)

    @property
    def task_description(self) -> str:
        """The sentences that describe the task."""
        return (
            f"The task is to find the objects of {len(self.classes):,} classes in whole images: "
            f"{format_truncated_list(self.classes, 3)}. A box is right if it has the class of an annotated object and "
            "overlaps it with an IoU of at least 0.5."
        )

    @property
    def summary(self) -> list[str]:
        """The headline, followed by the other sentences of the summary."""
        result = self.result
        images = format_count(len(result.matches.annotations.images), "annotated image", "annotated images")
        object_count = len(result.matches.objects)
        sentences = [
            f"AP50 of {format_percent(result.ap50.value)} on {images}.",
            f"95% interval: {format_interval(result.ap50)}.",
            f"At its threshold of {result.min_confidence:.3g}, it finds {object_count - len(result.missed_objects):,} "
            f"of {format_count(object_count, 'object', 'objects')}, with "
            f"{format_count(len(result.false_boxes), 'false box', 'false boxes')}.",
        ]
        if len(result.classes) < len(self.classes):
            sentences.append(
                f"AP covers the {len(result.classes):,} of {len(self.classes):,} classes that have an annotated object."
            )
        return sentences

    @cached_property
    def chart(self) -> charts.Chart:
        """The precision-recall curve of all classes together, with a marker at the run's threshold."""
        correct_counts, false_counts = self._outcome_counts
        is_defined = correct_counts + false_counts > 0
        recalls = correct_counts[is_defined] / len(self.result.matches.objects)
        precisions = correct_counts[is_defined] / (correct_counts + false_counts)[is_defined]
        return charts.build_precision_recall_chart(
            recalls, precisions, self.result.recall.value, self.result.precision.value
        )

    @cached_property
    def misses(self) -> MistakeGrid:
        """The missed objects."""
        detections_by_path: dict[str, list[Detection]] = {}
        for detection in self.result.matches.detections:
            if detection.confidence >= self.result.min_confidence:
                detections_by_path.setdefault(detection.path, []).append(detection)
        mistakes = [_explain_miss(item, detections_by_path.get(item.path, [])) for item in self.result.missed_objects]
        return self._build_grid("Misses", mistakes)

    @cached_property
    def false_boxes(self) -> MistakeGrid:
        """The false boxes."""
        boxes_by_path = dict(self.result.matches.annotations.images)
        mistakes = [_explain_false_box(item, boxes_by_path[item.path]) for item in self.result.false_boxes]
        return self._build_grid("False boxes", mistakes)

    def recommend_steps(self) -> list[Recommendation]:
        """Return recommendations on the number of objects, the threshold, the weakest classes and the false boxes."""
        result, object_count = self.result, len(self.result.matches.objects)
        action = "`toughen predict RUN PHOTOS --every-object --draw DIR` draws its boxes."
        steps = [Recommendation(Priority.ROUTINE, 0.03, "Try it on new photos.", action)]
        if object_count < MIN_GROUPS_FOR_ESTIMATE:
            finding = f"With {format_count(object_count, 'object', 'objects')}, there is no real estimate."
            action = "Annotate more photos, and run `toughen evaluate RUN --test DIR`."
            return [*steps, Recommendation(Priority.NO_ESTIMATE, 1, finding, action)]
        correct_counts, false_counts = self._outcome_counts
        f1_scores = 2 * correct_counts / (correct_counts + false_counts + object_count)
        found_count = object_count - len(result.missed_objects)
        f1_score = 2 * found_count / (found_count + len(result.false_boxes) + object_count)
        if (gain := f1_scores.max(initial=0) - f1_score) >= MIN_F1_GAIN:
            finding = (
                f"On these images, a threshold of {self._thresholds[f1_scores.argmax()]:.3g} would raise F1 from "
                f"{format_percent(f1_score)} to {format_percent(f1_scores.max())}."
            )
            action = "Annotate a few other photos, and run `toughen calibrate RUN --val DIR`."
            steps.append(Recommendation(Priority.MEASURED, gain, finding, action))
        if weak_classes := [item for item in result.classes if item.ap50 < MAX_WEAK_CLASS_AP50]:
            finding = f"AP50 is below 50 for {format_truncated_list([item.name for item in weak_classes], 3)}."
            action = "Check that their templates show the objects as the photos do, and add the views that are missing."
            impact = sum(item.object_count for item in weak_classes) / object_count
            steps.append(Recommendation(Priority.MEASURED, impact, finding, action))
        background_count = sum(mistake.kind == NO_OBJECT for mistake in self.false_boxes.mistakes)
        if (impact := background_count / object_count) >= MIN_F1_GAIN:
            finding = f"It draws {format_count(background_count, 'box', 'boxes')} {NO_OBJECT}."
            action = (
                "If those are objects of a class, annotate them. If not, train with `--backgrounds DIR`, on photos of "
                "that place without any class."
            )
            steps.append(Recommendation(Priority.MEASURED, impact, finding, action))
        return steps

    @cached_property
    def _thresholds(self) -> np.ndarray:
        return np.unique(self.result.matches.confidences)[::-1]

    @cached_property
    def _outcome_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return self.result.matches.count_outcomes(self._thresholds)

    def _build_grid(self, title: str, mistakes: list[DetectionMistake]) -> MistakeGrid:
        """Draw the first mistake of each image, then the second, and so on, so that no image fills the grid."""
        rank_counters = {mistake.path: itertools.count() for mistake in mistakes}
        mistakes = sorted(mistakes, key=lambda mistake: next(rank_counters[mistake.path]))
        shown_mistakes = mistakes[:IMAGE_GRID_LENGTH]
        thumbnails = np.zeros((len(shown_mistakes), MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE, 3), np.uint8)
        for path in {mistake.path for mistake in shown_mistakes}:
            image = open_image(path, levels=self.levels)
            for index, mistake in enumerate(shown_mistakes):
                if mistake.path == path:
                    thumbnails[index] = np.asarray(draw_mistake(image, mistake))
        return MistakeGrid(mistakes, ImageGrid.from_images(title, torch.from_numpy(thumbnails).permute(0, 3, 1, 2)))


def draw_mistake(image: Image.Image, mistake: DetectionMistake) -> Image.Image:
    """Return a square thumbnail of the region of `image` around `mistake`, with its boxes."""
    box_by_color = {ANNOTATION_COLOR: mistake.annotated_box, DETECTION_COLOR: mistake.detected_box}
    corners_by_color = {color: np.reshape(box, (2, 2)) for color, box in box_by_color.items() if box}
    corners = np.concatenate(list(corners_by_color.values()))
    extent = np.ptp(corners, axis=0).max()
    side = round(min(max(MIN_CROP_SIZE, CONTEXT_FACTOR * extent), max(image.size)))
    center, margins = (corners.min(axis=0) + corners.max(axis=0)) / 2, np.array(image.size) - side
    # The crop stays inside the image, or is centered on it where the image is smaller.
    origin = np.where(margins < 0, margins / 2, np.minimum(np.maximum(center - side / 2, 0), margins)).round()
    left, top = origin.astype(int).tolist()
    thumbnail = image.crop((left, top, left + side, top + side)).resize((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE))
    draw = ImageDraw.Draw(thumbnail)
    # The annotation's line lies outside its box and the detection's inside, so that equal boxes both show. A black
    # line under each makes it visible on its own color.
    for is_underlay in (True, False):
        for color, box_corners in corners_by_color.items():
            padding = (LINE_WIDTH if color == ANNOTATION_COLOR else 0) + is_underlay
            points = (box_corners - origin) * MAX_THUMBNAIL_SIZE / side + [[-padding], [padding]]
            width = LINE_WIDTH + 2 * is_underlay
            draw.rectangle(points.ravel().tolist(), outline="black" if is_underlay else color, width=width)
    return thumbnail


def _explain_miss(item: AnnotatedObject, detections: list[Detection]) -> DetectionMistake:
    """Explain a miss from the `detections` on its image that reach the threshold."""
    class_name, box, _ = item.annotation
    index, iou = _find_nearest_box(box, [detection.box for detection in detections])
    if iou >= MATCH_IOU and detections[index].label != class_name:
        kind, description, detection = WRONG_CLASS, f"taken for {detections[index].label}", detections[index]
    elif item.confidence > -np.inf:
        kind, description, detection = LOW_CONFIDENCE, f"found at only {item.confidence:.1%}", None
    elif iou >= MIN_RELATED_IOU and detections[index].label == class_name:
        kind, description, detection = INEXACT_BOX, f"the nearest box has IoU {iou:.2f}", detections[index]
    else:
        kind, description, detection = NO_BOX, "no box", None
    return DetectionMistake(item.path, class_name, kind, description, box, detection.box if detection else None)


def _explain_false_box(detection: Detection, boxes: list[AnnotatedBox]) -> DetectionMistake:
    boxes = [box for box in boxes if not box.is_crowd]
    index, iou = _find_nearest_box(detection.box, [box.box for box in boxes])
    title = f"{detection.label} {detection.confidence:.0%}"
    if iou >= MATCH_IOU and boxes[index].class_name != detection.label:
        kind, description = WRONG_CLASS, f"annotated as {boxes[index].class_name}"
    elif iou >= MATCH_IOU:
        kind, description = DUPLICATE_BOX, "a second box on the object"
    elif iou >= MIN_RELATED_IOU and boxes[index].class_name == detection.label:
        kind, description = INEXACT_BOX, f"IoU {iou:.2f} with the object"
    else:
        return DetectionMistake(detection.path, title, NO_OBJECT, "no annotated object", None, detection.box)
    return DetectionMistake(detection.path, title, kind, description, boxes[index].box, detection.box)


def _find_nearest_box(box: FloatBox, others: Sequence[FloatBox]) -> tuple[int, float]:
    """Return the index of the box in `others` that overlaps `box` most, and their IoU, which is 0 without others."""
    if not others:
        return -1, 0.0
    ious = compute_ious(np.array(box), np.array(others))
    return int(ious.argmax()), float(ious.max())
