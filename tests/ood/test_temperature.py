import pytest
import torch

from toughen.evaluation.diagnostics import compute_calibration_bins, compute_calibration_error
from toughen.ood.calibration import fit_temperature


def test_temperature_corrects_overconfidence():
    logits = 2 * torch.randn(4000, 5)
    labels = logits.softmax(dim=1).multinomial(1)[:, 0]
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.1)
    assert compute_calibration_error(compute_calibration_bins(logits, labels)) < 0.03
    assert compute_calibration_error(compute_calibration_bins(3 * logits, labels)) > 0.03


def test_ten_correct_predictions_give_a_confidence_near_eleven_twelfths():
    logits = 4 * torch.eye(5).repeat(2, 1)
    temperature = fit_temperature(logits, logits.argmax(dim=1))
    assert 0.9 < (logits / temperature).softmax(dim=1).max() < 0.95
