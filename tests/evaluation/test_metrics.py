import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st

from toughen import ToughenError, metrics

score_lists = st.lists(st.integers(0, 5).map(float) | st.floats(-9, 9), min_size=1, max_size=50)


@given(score_lists, score_lists)
def test_auroc_matches_scikit_learn_including_ties(known, unknown):
    expected = sklearn.metrics.roc_auc_score([0] * len(known) + [1] * len(unknown), known + unknown)
    assert metrics.auroc(known, unknown) == pytest.approx(expected, abs=1e-12)
    assert sklearn.metrics.auc(*metrics.roc_curve(known, unknown)) == pytest.approx(expected, abs=1e-12)


@given(score_lists, score_lists)
def test_fpr95_matches_scikit_learn_with_known_as_positive(known, unknown):
    labels, scores = [1] * len(known) + [0] * len(unknown), -np.array(known + unknown)
    false_positive_rates, true_positive_rates, _ = sklearn.metrics.roc_curve(labels, scores, drop_intermediate=False)
    assert metrics.fpr95(known, unknown) == pytest.approx(false_positive_rates[np.argmax(true_positive_rates >= 0.95)])


def test_scores_can_be_tensors_of_any_dtype():
    assert metrics.auroc(torch.tensor([0.0, 1.0], requires_grad=True), torch.tensor([1, 2]).bfloat16()) == 0.875


@pytest.mark.parametrize("invalid_scores", [[], [float("nan")], [[1, 2], [3, 4]]])
def test_invalid_scores_are_rejected(invalid_scores):
    with pytest.raises(ToughenError, match="unknown_scores"):
        metrics.auroc([1], invalid_scores)
