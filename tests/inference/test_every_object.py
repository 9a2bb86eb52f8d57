import csv
import math

import numpy as np
import pytest
from backends import ChannelBackend
from PIL import Image

from toughen.core.errors import ToughenError
from toughen.inference.box_voting import Candidate, CellBoxes, vote_boxes
from toughen.inference.csv_writer import write_csv
from toughen.inference.object_detector import ConfidenceRule, ObjectDetector, select_scales
from toughen.inference.pipeline import PredictionPipeline
from toughen.inference.token_maps import extract_token_map

RED_BOX, BLUE_BOX, GRAY_BOX = (10, 10, 50, 60), (100, 20, 160, 70), (60, 5, 90, 35)


class FixedNetwork:
    """Finds the same candidates in every image that is not black."""

    def __init__(self, quality_by_box):
        self.quality_by_box = quality_by_box

    def find_candidates(self, image):
        items = self.quality_by_box.items() if image.getbbox() else ()
        return [Candidate(np.array(box, float), quality, np.zeros(3)) for box, quality in items]


def create_pipeline(quality_by_box, **options):
    backend = ChannelBackend()
    rule = ConfidenceRule(8, -3, reference_score=0.65, score_weight=20, classifier_bias=0, crop_margin=0)
    backend.object_detector = ObjectDetector(FixedNetwork(quality_by_box), rule, min_confidence=0.4)
    return PredictionPipeline.from_backend(backend, every_object=True, **options)


@pytest.fixture
def photo():
    image = Image.new("RGB", (200, 100), "gray")
    image.paste("red", RED_BOX)
    image.paste("blue", BLUE_BOX)
    return image


def make_cells(*rows):
    boxes, qualities, labels, level_indices = map(np.array, zip(*rows, strict=True))
    return CellBoxes(boxes.astype(float), qualities, np.eye(2)[labels], level_indices)


def test_classifier_names_each_box_or_rejects_it(photo):
    pipeline = create_pipeline({GRAY_BOX: 0.95, BLUE_BOX: 0.6, RED_BOX: 0.9})
    predictions = pipeline.predict(photo)
    assert [(entry.label, entry.box, entry.unknown) for entry in predictions] == [
        ("red", RED_BOX, False),
        ("blue", BLUE_BOX, False),
    ]
    assert predictions[1].confidence == pytest.approx(1 / (1 + math.exp(3 - 8 * 0.6)), abs=1e-4)
    assert predictions[1].top[0] == ("blue", predictions[1].confidence)


@pytest.mark.parametrize(("min_confidence", "expected_count"), [(0, 3), (0.4, 2), (0.9, 1)])
def test_min_confidence_filters_the_same_boxes(photo, min_confidence, expected_count):
    quality_by_box = {GRAY_BOX: 0.95, BLUE_BOX: 0.6, RED_BOX: 0.9}
    all_predictions = create_pipeline(quality_by_box, min_confidence=0).predict(photo)
    predictions = create_pipeline(quality_by_box, min_confidence=min_confidence).predict(photo)
    assert predictions == all_predictions[:expected_count]


def test_part_of_an_object_is_not_reported_again(photo):
    assert [entry.box for entry in create_pipeline({RED_BOX: 0.9, (15, 15, 30, 30): 0.8}).predict(photo)] == [RED_BOX]


def test_image_without_an_object_has_one_row_without_a_box(photo, tmp_path):
    pipeline = create_pipeline({GRAY_BOX: 0.95, RED_BOX: 0.9})
    images = [Image.new("RGB", photo.size), photo, Image.new("RGB", photo.size, "gray")]
    rows = pipeline.to_rows(pipeline.predict(images))
    assert [(row["box"], row["unknown"], row["reason"]) for row in rows] == [
        (None, True, "no object found"),
        (list(RED_BOX), False, None),
        (None, True, "no object found"),
    ]
    write_csv(tmp_path / "rows.csv", rows)
    with (tmp_path / "rows.csv").open() as file:
        assert [record["right"] for record in csv.DictReader(file)] == ["", "50", ""]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"every_object": True}, "--detect"),
        ({"min_confidence": 0.5}, "needs --every-object"),
        ({"every_object": True, "min_confidence": 50}, "--min-confidence"),
        ({"every_object": True, "min_confidence": math.nan}, "--min-confidence"),
        ({"every_object": True, "every_face": True}, "only one"),
    ],
)
def test_invalid_options_name_the_cause(options, expected_message):
    with pytest.raises(ToughenError, match=expected_message):
        PredictionPipeline.from_backend(ChannelBackend(), **options)


def test_cells_vote_on_one_box_per_object():
    cells = make_cells(((0, 0, 40, 40), 0.8, 0, 0), ((4, 0, 44, 40), 0.8, 0, 0), ((44, 0, 84, 40), 0.7, 0, 0))
    assert [voted.box.round(6).tolist() for voted in vote_boxes(cells, [1])] == [[2, 0, 42, 40], [44, 0, 84, 40]]


def test_box_that_a_better_level_lacks_loses_quality():
    large_box, small_box, unsupported_box = (0, 0, 80, 80), (100, 0, 120, 20), (200, 0, 280, 80)
    cells = make_cells(
        (large_box, 0.8, 0, 0), (large_box, 0.8, 0, 1), (small_box, 0.8, 0, 0), (unsupported_box, 0.8, 1, 0)
    )
    quality_by_box = {tuple(voted.box.round()): voted.quality for voted in vote_boxes(cells, [1, 0.5])}
    assert quality_by_box[large_box] == pytest.approx(0.8)
    # The first level has 80% of the weight for a box of 20 px, and 47% for one of 80 px.
    assert quality_by_box[small_box] == pytest.approx(0.8 * 0.797, abs=0.002)
    assert quality_by_box[unsupported_box] == pytest.approx(0.8 * 0.467, abs=0.002)


def test_no_cells_give_no_boxes():
    assert vote_boxes(CellBoxes(np.zeros((0, 4)), np.zeros(0), np.zeros((0, 2)), np.zeros(0, int)), [1, 0.5]) == []


@pytest.mark.parametrize("size", [(1, 1), (40, 30), (640, 480), (1280, 960), (4000, 3000), (30_000, 200)])
def test_pyramid_covers_small_and_large_objects_at_a_bounded_cost(size):
    scales = np.array(select_scales(*size))
    assert (scales**2).sum() * math.prod(size) < 6 * 10**6
    assert scales[0] > 0.55
    assert 80 < scales[-1] * max(size) <= 170


def test_windows_are_joined_in_the_order_of_the_image():
    pixels = np.random.default_rng(0).integers(0, 256, (31, 50, 3), np.uint8).repeat(14, 0).repeat(14, 1)

    def compute_tokens(images):
        assert max(max(image.shape) for image in images) <= 24 * 14
        patch_tokens = [np.pad(image[:, ::14, ::14].reshape(3, -1).T, ((1, 0), (0, 0))) for image in images]
        return [np.stack([-tokens, tokens]) for tokens in patch_tokens]

    token_map = extract_token_map(compute_tokens, pixels)
    expected = (pixels[::14, ::14] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(token_map, np.dstack([-expected, expected]), atol=1e-5)
