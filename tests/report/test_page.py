import os
import re
from dataclasses import replace
from html import unescape
from unicodedata import bidirectional

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from toughen.datasets.image_grid import ImageGrid
from toughen.datasets.image_reader import FileWarning
from toughen.evaluation.intervals import Estimate
from toughen.evaluation.results import EvaluationResult, Threshold, Variant
from toughen.evaluation.robustness.audit_result import AccuracyGrid, AuditResult
from toughen.evaluation.robustness.corruptions import CORRUPTIONS
from toughen.ood.scores import ScoredLogits
from toughen.report import charts
from toughen.report.page import Report
from toughen.report.summary import TEST_SOURCE_DESCRIPTIONS, summarize_results
from toughen.training.run_records import TrainingLog

INJECTION = '"><script>=1+1{{7*7}}`a`'
SETTINGS = {"accept": 0.95, "training_images": 50}


class BlankImages:
    def __init__(self, stem="image"):
        self.stem = stem

    def get_path(self, index):
        return f"{self.stem}-{index}.png"

    def load_batch(self, indices):
        return torch.zeros(len(indices), 3, 8, 8, dtype=torch.uint8)


def make_result(labels, predictions, class_count=2, ood_names=(), **fields):
    """Make a result with evenly spaced scores: 0 to 1 for known images, and 0.5 to 1.5 for OOD images."""
    logits, scores = torch.eye(class_count)[predictions], torch.linspace(0, 1, len(labels))
    known, ood = (ScoredLogits(logits, {"softmax": scores + offset}) for offset in (0, 0.5))
    return EvaluationResult(labels, known, dict.fromkeys(ood_names, ood), "softmax", **fields)


def make_binary_result(correct_count, ood_names=("noise",), **fields):
    """Make a result on 400 images, of which the first `correct_count` are classified correctly."""
    labels = (torch.arange(400) < correct_count).long()
    return make_result(labels, torch.ones(400).long(), 2, ood_names, **fields)


def make_report(result, classes=None, **fields):
    return Report([Variant("a", [result])], "test", SETTINGS, [], [], classes=classes, **fields)


def make_audit(noise_accuracy):
    """Make an audit whose accuracy is 1 under every corruption except noise."""
    accuracy = np.array([[noise_accuracy if "noise" in name else 1.0] * 5 for name in CORRUPTIONS])
    grids = {"corruptions": AccuracyGrid(list(CORRUPTIONS), list("12345"), accuracy, 60)}
    return AuditResult(Estimate(1, 0.9, 1), "toughen", Estimate(0.2, 0.1, 0.3), grids, torch.zeros(0), None)


def extract_text(page):
    return unescape(re.sub("<[^>]*>", "", page.partition("<body>")[2]))


def extract_percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def remove_collapsed_sections(page):
    return re.sub(r"<details(?![^>]* open).*?</details>", "", page, flags=re.DOTALL)


@pytest.mark.parametrize(
    ("correct_count", "expected_headline"),
    [
        (340, "rfc beats strong2d in accuracy."),
        (301, "No clear difference in accuracy between rfc and strong2d."),
        (260, "rfc loses to strong2d in accuracy."),
    ],
)
def test_headline_compares_with_the_best_variant_without_synthesis(correct_count, expected_headline):
    variants = [
        Variant("flip", [make_binary_result(200)]),
        Variant("rfc", [make_binary_result(correct_count)], synthetic=True),
        Variant("strong2d", [make_binary_result(300)]),
    ]
    assert summarize_results(variants, "test")[0] == expected_headline


def test_page_starts_with_the_summary_and_collapses_the_score_tables():
    result = make_binary_result(300, threshold=Threshold("softmax", 0.9), images=BlankImages())
    report = make_report(result, ["cat", "dog"], logged_warnings=["Test warning."])
    page, next_steps = report.render_html(), report.as_dict()["next_steps"]
    header = extract_text(page[: page.index("<h2>Classes")])
    for expected in ("2 classes", "'cat', 'dog'", TEST_SOURCE_DESCRIPTIONS["test"], "Test warning.", *report.summary):
        assert expected in header
    # The rejection rate, and the accuracy on the accepted images.
    assert extract_percentages(report.summary[2]) == [10.0, 83.3]
    assert len(next_steps) == 3
    assert all(step.replace("`", "") in header for step in next_steps)
    assert re.findall(r"[\d.]+\d", report.summary[0]) == ["75.0", "400"]
    assert re.findall(r"<h[12][^>]*>([^<]*)", remove_collapsed_sections(page)) == [
        report.summary[0],
        "What to do next",
        "Warnings",
        "Classes",
        "Mistakes and doubtful labels",
        "The threshold",
    ]
    assert "FPR95" in page
    assert "FPR95" not in remove_collapsed_sections(page)


def test_page_escapes_names_and_has_no_external_links(tmp_path):
    image_grid = ImageGrid.from_images("Examples", torch.zeros(1, 3, 8, 8, dtype=torch.uint8), [INJECTION])
    file_warnings = [FileWarning(INJECTION + os.fsdecode(b"\xff"), "unreadable")]
    result = make_binary_result(300, [INJECTION], images=BlankImages(INJECTION), threshold=Threshold("softmax", 0.9))
    report = Report(
        [Variant("rfc", [result])],
        "test",
        {"model": INJECTION},
        [image_grid],
        file_warnings,
        training_log=TrainingLog([INJECTION], [INJECTION], [dict.fromkeys(("path", "label", "suggested"), INJECTION)]),
        classes=[INJECTION, INJECTION + "2"],
    )
    page = report.write(tmp_path).read_text()
    assert "<script" not in page
    assert page.count("&#34;&gt;&lt;script&gt;=1+1{{7*7}}`a`") == page.count("script&gt;") > 20
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))


@pytest.mark.parametrize("correct_count", [0, 200, 400])
@pytest.mark.parametrize("threshold", [None, Threshold("softmax", -1), Threshold("softmax", 9)])
def test_charts_without_ood_sets_contain_no_nan(correct_count, threshold):
    result = make_binary_result(correct_count, ood_names=(), threshold=threshold)
    page = Report([Variant("a", [result])], "test", {}, [], []).render_html()
    assert "<polyline" in page
    assert not re.search(r"\bnan\b", page)


def test_class_metrics_match_scikit_learn():
    labels, predictions = torch.randint(5, (2, 300))
    report = make_report(make_result(labels, predictions, 5), list("abcde"))
    class_metrics = report.as_dict()["classes"]
    precision, recall, _, support = precision_recall_fscore_support(labels, predictions, average=None)
    assert list(class_metrics) == ["abcde"[label] for label in np.lexsort((-support, recall))]
    for key, expected in (("precision", precision), ("accuracy", recall), ("count", support)):
        assert [class_metrics[name][key] for name in "abcde"] == pytest.approx(expected)
    expected_matrix = confusion_matrix(labels, predictions)
    assert (report.details[0].confusion_matrix.counts[:, :-1] == expected_matrix).all()
    assert class_metrics["a"]["taken_for"] == dict(zip("bcde", expected_matrix[0, 1:], strict=True))


def test_page_with_1000_classes_shows_the_weakest_and_collapses_the_rest():
    labels = torch.arange(5000) % 1000
    predictions = torch.where((labels == 700) | (torch.arange(5000) < 300), (labels + 1) % 1000, labels)
    report = make_report(make_result(labels, predictions, 1000), [f"class{label:03}" for label in range(1000)])
    page = report.render_html()
    visible_names = re.findall(r"class\d+", remove_collapsed_sections(page[page.index("<h2>Classes") :]))
    assert visible_names[:2] == ["class700", "class701"]
    assert len(set(visible_names)) < 30
    assert len(set(re.findall(r"class\d+", page))) == 1000
    assert len(page) < 500_000
    assert (report.details[0].confusion_matrix.counts.sum(axis=1) == 5).all()


def test_report_summarizes_the_current_threshold_and_lists_alternatives():
    metrics = make_report(make_binary_result(300, threshold=Threshold("softmax", 1.39))).as_dict()
    # The summary ends with the OOD acceptance rate at the current threshold, and omits the FPR95 of 45%.
    assert extract_percentages(metrics["verdict"])[-1] == 89.0
    assert metrics["ood"]["noise"]["fpr95"] == 0.45
    assert 45.0 not in extract_percentages(metrics["verdict"])
    assert "calibrate RUN --accept 0.8" in " ".join(metrics["next_steps"])
    rows = [(row["accepted"], row["accuracy"], row["unknown_accepted"]["noise"]) for row in metrics["thresholds"]]
    assert rows[:2] == [(0.5, 1, 0), pytest.approx((0.8, 300 / 320, 0.3))]
    assert [row["is_own"] for row in metrics["thresholds"]] == [False] * 6 + [True]


def test_threshold_applies_to_its_score_when_the_metrics_use_another():
    result = make_binary_result(300, ood_names=(), threshold=Threshold("combined", 0))
    result.known.scores["combined"] = torch.linspace(-1, 3, 400)
    # The rejection rate, and the accuracy on the accepted images.
    assert extract_percentages(make_report(result).summary[2]) == [75.0, 100.0]


def test_chart_ticks_and_threshold_have_the_expected_coordinates():
    result = make_binary_result(300, threshold=Threshold("softmax", 1.0))
    histogram = charts.build_score_histogram("a", result)
    (roc_chart,) = charts.build_roc_charts([Variant("a", [result])])
    assert list(histogram.x.ticks) == ["0", "0.5", "1", "1.5"]
    assert histogram.threshold == histogram.x.ticks["1"]
    assert roc_chart.markers == {"noise": [[50, 0]]}
    assert roc_chart.x.ticks["20%"] == 20
    page = make_report(result).render_html()
    assert f'class="threshold" d="M{histogram.threshold} ' in page
    assert page.count('class="tick"') > 24


def test_class_with_8_percent_recall_outranks_noise():
    labels = torch.arange(120) % 10
    predictions = torch.where((labels == 3) & (torch.arange(120) > 3), 4, labels)
    metrics = make_report(make_result(labels, predictions, 10), audits={"a": make_audit(noise_accuracy=0)}).as_dict()
    for recommendations in metrics["weaknesses"], metrics["next_steps"]:
        # The recall, the class, its correct and total counts, and the class that it is confused with.
        assert re.findall(r"'\d'|\d+%?", recommendations[0]) == ["8%", "'3'", "1", "12", "'4'"]
        assert "gaussian noise" in recommendations[1]


def test_single_error_does_not_outrank_noise():
    labels = torch.arange(120) % 10
    predictions = torch.where(torch.arange(120) == 3, 4, labels)
    metrics = make_report(make_result(labels, predictions, 10), audits={"a": make_audit(0.5)}).as_dict()
    assert "gaussian noise" in metrics["weaknesses"][0]


@pytest.mark.parametrize("correct_count", [100, 400])
@pytest.mark.parametrize("ood_names", [(), ("noise",)])
def test_recommendations_for_a_custom_model_use_the_python_api(correct_count, ood_names):
    result = make_binary_result(correct_count, ood_names, images=BlankImages())
    report = make_report(result, audits={"a": make_audit(0.5)})
    assert re.search(r"--\w", extract_text(report.render_html()))
    custom_model_text = extract_text(replace(report, is_custom_model=True).render_html())
    assert not re.search(r"--\w|toughen (train|evaluate|calibrate|predict)", custom_model_text)
    assert "toughen.SynthDataset(" in custom_model_text


@pytest.mark.parametrize(
    ("correct_counts", "expected_seeds"), [((280, 360), ["5"]), ((300, 310, 380), ["6"]), ((302, 302), [])]
)
def test_seeds_are_named_if_they_cause_most_of_a_wide_interval(correct_counts, expected_seeds):
    baseline = Variant("flip", [make_binary_result(300)] * len(correct_counts))
    variant = Variant("rfc", [make_binary_result(count) for count in correct_counts], synthetic=True)
    report = Report([baseline, variant], "test", SETTINGS, [], [])
    step = next(str(step) for step in report.next_steps if "rfc" in step.finding)
    assert re.findall(r"--seeds (\d+)", step) == expected_seeds
    assert ("test images" in step) == (not expected_seeds)
    assert (f"{len(correct_counts)} seeds" in " ".join(report.summary)) == bool(expected_seeds)


def test_right_to_left_names_are_isolated_from_each_other_and_from_numbers():
    classes = ["\u05d7\u05ea\u05d5\u05dc \u05e9\u05d7\u05d5\u05e8", "\u0643\u0644\u0628"]
    ood_name, directory = "\u05d0\u05d7\u05e8", "\u0635\u0648\u0631"
    result = make_binary_result(300, [ood_name], images=BlankImages(f"{directory}/\u202egnp"))
    page = make_report(result, classes).render_html()
    assert set(re.findall("<bdi>(.*?)</bdi>", page)) == {*classes, ood_name, directory}
    other_text = extract_text(re.sub("<bdi>.*?</bdi>", "", page))
    assert not set(map(bidirectional, other_text)) & {"R", "AL", "AN", "RLO"}
    assert f"{directory}/\\u202egnp" in extract_text(page)
