import contextlib
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from toughen import ToughenError
from toughen.datasets.annotations.annotated_images import AnnotatedBox, AnnotatedImage, Annotations
from toughen.datasets.index import find_annotated_split
from toughen.evaluation.detection import Detection, compute_weighted_aps, evaluate_detections, match_detections
from toughen.evaluation.detection_threshold import select_min_confidence


def get_cell(index):
    return (20 * index, 0, 20 * index + 10, 10)


def build_annotations(*object_counts):
    images = [
        AnnotatedImage(f"{index}.png", [AnnotatedBox("a", get_cell(cell)) for cell in range(count)])
        for index, count in enumerate(object_counts)
    ]
    return Annotations("boxes.json", images)


def simulate_detector(annotations, seed):
    """Return up to three inexact boxes for each object, some with another class."""
    rng, classes = np.random.default_rng(seed), sorted(annotations.count_objects())
    detections = []
    for path, boxes in annotations.images:
        for name, box, _ in boxes:
            for _ in range(rng.integers(4)):
                label = name if rng.random() < 0.8 else str(rng.choice(classes))
                offsets = rng.uniform(-0.2, 0.2, 4) * np.tile(np.subtract(box[2:], box[:2]), 2)
                detections.append(Detection(path, label, rng.random(), tuple(box + offsets)))
    return detections


def test_metrics_of_a_case_worked_by_hand(capsys):
    objects = [AnnotatedBox("a", get_cell(0)), AnnotatedBox("a", get_cell(1)), AnnotatedBox("b", get_cell(2))]
    crowd = AnnotatedBox("a", (100, 0, 200, 10), is_crowd=True)
    annotations = Annotations("", [AnnotatedImage("0.png", [crowd, *objects]), AnnotatedImage("1.png", [])])
    detections = [
        Detection("./0.png", "a", 0.9, get_cell(0)),
        Detection("0.png", "a", 0.85, get_cell(6)),  # In the crowd.
        Detection("0.png", "a", 0.8, get_cell(2)),  # With the wrong class.
        Detection("1.png", "c", 0.5, get_cell(0)),  # Of a class without objects.
        Detection("0.png", "a", 0.3, (20, 0, 30, 7.2)),  # With IoU 0.72, and below the threshold.
        Detection("1.png", "a", 1.0, None),
    ]
    result = evaluate_detections(detections, annotations, 0.5)
    ap50_of_a = (51 + 50 * 2 / 3) / 101
    assert result.classes == [("b", 1, 0), ("a", 2, pytest.approx(ap50_of_a))]
    assert result.ap50.value == pytest.approx(ap50_of_a / 2)
    assert result.ap.value == pytest.approx((ap50_of_a + 51 / 101) / 4)
    assert (result.precision.value, result.recall.value) == (1 / 3, 1 / 3)
    assert [item.annotation for item in result.missed_objects] == objects[1:]
    assert result.false_boxes == detections[2:4]
    assert capsys.readouterr().out == ""


def test_more_than_100_objects_in_an_image_count():
    detections = [Detection("0.png", "a", 0.9, get_cell(index)) for index in range(130)]
    result = evaluate_detections(detections, build_annotations(130), 0.5)
    assert [result.ap.value, result.ap50.value, result.recall.value] == pytest.approx([1, 1, 1])


def test_no_boxes_give_zeros_and_few_objects_give_wide_intervals():
    metrics = evaluate_detections([], build_annotations(2, 0), 0.5).as_dict()
    assert [metrics[name] for name in ("ap", "ap50", "precision", "recall")] == [0] * 4
    assert metrics["precision_interval"] == [0, 1]
    perfect = evaluate_detections([Detection("0.png", "a", 0.9, get_cell(0))], build_annotations(1), 0.5)
    assert max(perfect.ap50.low, perfect.precision.low, perfect.recall.low) < 0.25


def test_intervals_resample_images_and_are_repeatable():
    # Either all objects of an image are found or none, so there are 6 samples and not 120.
    detections = [Detection(f"{image}.png", "a", 0.9, get_cell(cell)) for image in range(3) for cell in range(20)]
    result, repeated = (evaluate_detections(detections, build_annotations(*[20] * 6), 0.5) for _ in range(2))
    assert result.as_dict() == repeated.as_dict()
    for estimate in (result.recall, result.ap50, result.ap):
        assert estimate == pytest.approx((1 / 2, 1 / 6, 5 / 6), abs=0.01)


def test_weighted_ap_equals_pycocotools_on_repeated_images():
    rng = np.random.default_rng(0)
    images = [
        AnnotatedImage(
            f"{index}.png", [AnnotatedBox("abc"[rng.integers(3)], get_cell(i), i == 3) for i in range(index)]
        )
        for index in range(7)
    ]
    annotations = Annotations("", images)
    detections = simulate_detector(annotations, 0)
    weights = np.array([[1] * 7, [0, 3, 0, 0, 0, 0, 0], [2, 0, 1, 3, 0, 2, 1]])
    for counts, aps in zip(
        weights, compute_weighted_aps(match_detections(detections, annotations), weights), strict=True
    ):
        copies = [
            (f"{i}-{image.path}", image) for image, count in zip(images, counts, strict=True) for i in range(count)
        ]
        matches = match_detections(
            [item._replace(path=path) for path, image in copies for item in detections if item.path == image.path],
            Annotations("", [image._replace(path=path) for path, image in copies]),
        )
        assert aps == pytest.approx(np.mean(list(matches.precision_by_class.values()), axis=(0, 2)))


def test_ap_on_real_annotations_equals_the_summary_of_pycocotools(real_data):
    path = real_data / "scenes/shelf/val/annotations.json"
    annotations, content = find_annotated_split(path, None).read_annotations(), json.loads(path.read_text())
    detections = simulate_detector(annotations, 1)
    image_ids = {str(path.parent / "images" / image["file_name"]): image["id"] for image in content["images"]}
    category_ids = {category["name"]: category["id"] for category in content["categories"]}
    records = [
        {"image_id": image_ids[name], "category_id": category_ids[label], "score": score, "bbox": [x, y, u - x, v - y]}
        for name, label, score, (x, y, u, v) in detections
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(path)
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(records), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    result = evaluate_detections(detections, annotations, 0.5)
    assert [result.ap.value, result.ap50.value] == pytest.approx(evaluator.stats[:2])
    assert 0.2 < result.ap50.value < 0.8


def test_box_on_an_unlisted_image_and_annotations_without_objects_are_errors():
    with pytest.raises(ToughenError, match=r"other\.png"):
        evaluate_detections([Detection("other.png", "a", 1, get_cell(0))], build_annotations(1), 0.5)
    with pytest.raises(ToughenError, match=r"boxes\.json"):
        evaluate_detections([], build_annotations(0), 0.5)


def select_threshold(correct_confidences, false_confidences, default=0.5):
    detections = [Detection("0.png", "a", value, get_cell(index)) for index, value in enumerate(correct_confidences)]
    detections += [Detection("1.png", "a", value, get_cell(0)) for value in false_confidences]
    return select_min_confidence(detections, build_annotations(max(1, len(correct_confidences)), 0), default)


def test_threshold_stays_near_the_default_without_evidence_against_it():
    assert select_threshold([], [], 0.3) == pytest.approx(0.3, abs=0.002)
    assert select_threshold([0.95, 0.97], [0.02]) == pytest.approx(0.5, abs=0.02)
    # The maximum of F1 is between 0.02 and 0.05.
    assert select_threshold([0.05, 0.9, 0.9], [0.02]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("low", "high"), [(0.1, 0.2), (0.8, 0.9)])
def test_threshold_moves_into_the_gap_between_false_and_correct_boxes(low, high):
    assert low < select_threshold(np.linspace(high, high + 0.05, 6), np.linspace(low - 0.05, low, 6)) <= high


def test_threshold_from_many_objects_maximizes_f1():
    rng = np.random.default_rng(0)
    correct, false = rng.beta(3, 6, 150), rng.beta(1, 9, 300)

    def compute_f1(threshold):
        return 2 * (correct >= threshold).sum() / ((correct >= threshold).sum() + (false >= threshold).sum() + 150)

    assert compute_f1(select_threshold(correct, false)) > max(map(compute_f1, correct)) - 0.01 > compute_f1(0.5) + 0.2
