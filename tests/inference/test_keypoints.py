import numpy as np
import pytest
import torch
from covers import make_cover, place_in_scene
from PIL import Image, ImageOps
from samples import FAST_OPTIONS

import toughen
from toughen.inference.keypoints import KeypointVerifier, VerificationRule

NAMES = ("astronaut", "coffee", "chelsea")
TEMPERATURE = 0.1


@pytest.fixture(scope="module")
def verifier():
    templates = [make_cover(name).convert("RGBA") for name in NAMES]
    return KeypointVerifier.from_templates(templates, range(3), VerificationRule(confident_score=0.5))


def verify(verifier, image, logits=(0.5, 0.6, 0.4), score=1.0):
    pixels = np.asarray(image.resize((224, 224)))[None]
    new_logits, scores = verifier.verify(pixels, np.float32([logits]) / TEMPERATURE, np.float32([score]), TEMPERATURE)
    return (new_logits[0] * TEMPERATURE).tolist(), float(scores[0])


@pytest.mark.parametrize("angle", [0, 90, 180])
def test_match_overturns_a_doubtful_prediction(verifier, angle):
    logits, score = verify(verifier, place_in_scene(make_cover("astronaut")).rotate(angle, expand=True))
    assert logits[0] > 1.2
    assert logits[1:] == pytest.approx([0.6, 0.4])
    assert score < 0.8


@pytest.mark.parametrize("cover", [make_cover("rocket"), Image.new("RGB", (9, 9), "red")])
def test_other_image_changes_nothing(verifier, cover):
    for image in (cover, place_in_scene(cover)):
        assert verify(verifier, image) == (pytest.approx([0.5, 0.6, 0.4]), 1.0)


def test_mirror_image_is_no_match(verifier):
    assert verify(verifier, ImageOps.mirror(make_cover("astronaut")))[0][0] < 0.7


def test_same_design_in_other_colors_scores_higher(verifier):
    cover = make_cover("coffee")
    recolored = Image.merge("RGB", cover.split()[::-1])
    assert verify(verifier, place_in_scene(cover))[1] < 1 < verify(verifier, place_in_scene(recolored))[1]


def measure_color_error(template, image):
    verifier = KeypointVerifier.from_templates([template.convert("RGBA")], [0], VerificationRule())
    (match,) = verifier.match_classes(np.asarray(image), np.array([0]))
    assert match.inlier_count > 20
    return match.color_error


def test_color_error_detects_another_plain_color_around_the_same_print():
    label = make_cover("astronaut").convert("L").convert("RGB").resize((130, 130))
    blue, pink = (ImageOps.expand(label, 47, color) for color in ((60, 130, 210), (210, 70, 150)))
    assert measure_color_error(blue, blue) < 0.02
    assert measure_color_error(blue, pink) > 0.5


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_color_error_tolerates_dim_warm_light(mode):
    cover = make_cover("astronaut").convert(mode).convert("RGB")
    lit = Image.fromarray((np.asarray(cover) * (0.7, 0.62, 0.54)).astype(np.uint8))
    assert measure_color_error(cover, lit) < VerificationRule().color_tolerance


def test_confident_image_is_not_matched(verifier):
    assert verify(verifier, make_cover("astronaut"), (1.0, 0.6, 0.4), 0.5) == (pytest.approx([1.0, 0.6, 0.4]), 0.5)
    assert verify(verifier, make_cover("astronaut"), (1.0, 0.6, 0.4), 0.6)[0][0] > 2


def test_serialized_verifier_gives_the_same_output(verifier):
    restored, image = KeypointVerifier.from_bytes(verifier.to_bytes()), place_in_scene(make_cover("coffee"))
    assert restored.rule == verifier.rule
    assert verify(restored, image) == verify(verifier, image)
    with pytest.raises(ValueError, match="keypoints"):
        KeypointVerifier.from_bytes(verifier.to_bytes()[:-9])


def test_featureless_templates_have_no_verifier():
    templates = [Image.new("RGBA", size, "red") for size in ((1, 1), (900, 1), (50, 50))]
    assert KeypointVerifier.from_templates(templates, range(3), VerificationRule()) is None


def test_evaluate_applies_the_keypoints_of_a_classifier(verifier, tmp_path):
    for name in NAMES:
        (tmp_path / "data" / name).mkdir(parents=True)
        place_in_scene(make_cover(name)).save(tmp_path / "data" / name / "0.png")
    classifier = toughen.train(tmp_path / "data", tmp_path / "run", "none", **FAST_OPTIONS | {"size": 224, "steps": 1})
    torch.nn.init.zeros_(classifier.head.weight)
    assert toughen.evaluate(classifier, tmp_path / "data")["accuracy"] == pytest.approx(1 / 3)
    labels = np.array([classifier.classes.index(name) for name in NAMES])[verifier.view_labels]
    classifier.keypoints = KeypointVerifier(verifier.views, labels, verifier.rule)
    assert toughen.evaluate(classifier, tmp_path / "data")["accuracy"] == 1
