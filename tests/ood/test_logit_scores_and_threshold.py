import numpy as np
import pytest
import torch
from scipy.stats import norm

from toughen.ood.calibration import compute_acceptance_threshold
from toughen.ood.scores import LOGIT_SCORES, compute_softmax_score


@pytest.mark.parametrize("name", LOGIT_SCORES)
def test_score_is_higher_for_uniform_logits(name):
    confident_score, uniform_score = LOGIT_SCORES[name](torch.tensor([[9.0, 0, 0], [1, 1, 1]]))
    assert uniform_score > confident_score


def test_softmax_score_ranks_like_the_maximum_probability_even_where_that_rounds_to_one():
    logits = torch.cat([torch.randn(50, 4), torch.tensor([[20.0, 0, 0, 0], [25, 0, 0, 0]])])
    assert torch.equal(compute_softmax_score(logits).argsort(), (-logits.double().softmax(1).amax(1)).argsort())


def test_threshold_accepts_the_requested_rate_of_uniform_scores():
    rng = np.random.default_rng(0)
    thresholds = [compute_acceptance_threshold(rng.random(119), 0.95) for _ in range(2000)]
    assert np.mean(thresholds) == pytest.approx(0.95, abs=0.003)


@pytest.mark.parametrize("score_count", [6, 15, 19, 59])
def test_threshold_from_few_scores_approximates_the_requested_rate(score_count):
    rng = np.random.default_rng(0)
    thresholds = [compute_acceptance_threshold(rng.normal(size=score_count), 0.95) for _ in range(1000)]
    assert norm.cdf(thresholds).mean() == pytest.approx(0.95, abs=0.015)
