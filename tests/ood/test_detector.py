from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.stats
import torch
from pytorch_ood import detector as pytorch_ood_detectors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import toughen
from toughen import Detector, ToughenError
from toughen.ood.scores import SCORE_NAMES


def make_samples(count):
    labels = torch.arange(count) % 3
    return (0.7 * torch.rand(count, 3, 8, 8) + 0.3 * torch.eye(3)[labels, :, None, None]), labels


@pytest.fixture(scope="module")
def trained_model():
    """A classifier, its training loader, a batch of known images and a batch of OOD images."""
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(216, 8), nn.Tanh())
    model = nn.Sequential(encoder, nn.Linear(8, 3))
    images, labels = make_samples(1500)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(60):
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), DataLoader(TensorDataset(images, labels), 500), make_samples(200)[0], torch.rand(200, 3, 8, 8)


@pytest.mark.parametrize(
    ("score", "create_reference"),
    [
        ("softmax", lambda model, _: pytorch_ood_detectors.MaxSoftmax(model)),
        ("max-logit", lambda model, _: pytorch_ood_detectors.MaxLogit(model)),
        ("energy", lambda model, _: pytorch_ood_detectors.EnergyBased(model)),
        ("knn", lambda model, train: pytorch_ood_detectors.KNN(model[0], k=50).fit(train)),
        ("mahalanobis", lambda model, train: pytorch_ood_detectors.RMD(model[0]).fit(train)),
    ],
)
def test_scores_rank_images_as_pytorch_ood_does(trained_model, score, create_reference):
    model, train, known, unknown = trained_model
    images = torch.cat([known, unknown])
    actual, expected = (
        Detector(model, score).fit(train, [known])(images),
        create_reference(model, train)(images).detach(),
    )
    assert scipy.stats.spearmanr(actual, expected).statistic > 0.995
    if score in ("max-logit", "energy", "knn"):
        assert torch.allclose(actual, expected.float(), atol=2e-3)


@pytest.mark.parametrize("score", SCORE_NAMES)
def test_ood_images_score_higher_than_known_images(trained_model, score):
    model, train, known, unknown = trained_model
    detector = Detector(model, score).fit(train)
    assert toughen.metrics.auroc(detector(known), detector(unknown)) > 0.8


def test_combined_detects_a_style_shift_that_max_logit_misses(trained_model):
    model, train, known, _ = trained_model
    constant_images = known.mean(dim=(2, 3), keepdim=True).expand_as(known)
    max_logit, combined = (Detector(model, score).fit(train) for score in ("max-logit", "combined"))
    assert toughen.metrics.auroc(max_logit(known), max_logit(constant_images)) < 0.6
    assert toughen.metrics.auroc(combined(known), combined(constant_images)) > 0.95


def test_scoring_is_thread_safe_and_removes_its_hooks(trained_model):
    model, train, known, unknown = trained_model
    detector, batches = Detector(model).fit(train), [known, unknown] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(detector, batches))
    assert all(torch.allclose(result, detector(batch)) for result, batch in zip(results, batches, strict=True))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_evaluate_fits_a_score_for_a_custom_model(trained_model):
    model, train, _, unknown = trained_model
    metrics = toughen.evaluate(model, [make_samples(90)], {"noise": [unknown]}, score="knn", train=train)
    assert metrics["ood"]["noise"]["auroc"] == metrics["scores"]["knn"]["mean_auroc"] > 0.95
    assert list(metrics["scores"]) == list(SCORE_NAMES)


@pytest.mark.parametrize("score", ["energy", "combined"])
def test_threshold_accepts_the_requested_fraction_of_known_images(trained_model, score):
    model, train, _, unknown = trained_model
    detector = Detector(model, score).fit(train).calibrate([make_samples(1000)], accept=0.8)
    assert detector.is_unknown(make_samples(2000)[0]).float().mean() == pytest.approx(0.2, abs=0.04)
    assert detector.is_unknown(unknown).float().mean() > 0.6
    assert torch.equal(detector.is_unknown(unknown), detector(unknown) > detector.threshold)
    assert (detector.fit(train).threshold is None) == (score == "combined")


def test_threshold_errors_name_the_missing_requirement(trained_model):
    model, _, known, _ = trained_model
    with pytest.raises(ToughenError, match="calibrate"):
        Detector(model, "energy").is_unknown(known)
    with pytest.raises(ToughenError, match=r"\b6\b.*\b5\b"):
        Detector(model, "energy").calibrate(known[:5])
    with pytest.raises(ToughenError, match=r"accept.*\b95\b"):
        Detector(model, "energy").calibrate(known, accept=95)
    with pytest.raises(ToughenError, match=r"toughen\.load\(RUN\)"):
        Detector("runs/a")


def test_score_errors_name_the_missing_requirement(trained_model):
    model, train, known, _ = trained_model
    with pytest.raises(ToughenError, match=r"knn.*\bfit\b"):
        Detector(model, "knn")(known)
    with pytest.raises(ToughenError, match=r"nn\.Linear"):
        Detector(lambda images: model(images)).fit(train)
    with pytest.raises(ToughenError, match=r"\b50\b.*\b9\b"):
        Detector(model).fit([make_samples(9)])
    with pytest.raises(ToughenError, match=r"\(images, labels\)"):
        Detector(model).fit([known])
