import numpy as np
import pytest
import torch
from scipy.stats import binomtest, norm

from toughen.evaluation import intervals
from toughen.evaluation.results import EvaluationResult, Variant, count_comparisons
from toughen.ood.scores import ScoredLogits
from toughen.report.summary import summarize_results

# The words by which the summary claims a significant gain or loss.
GAIN_CLAIM, LOSS_CLAIM = "beats", "loses"


def make_result(correct, known_scores=None, ood_scores=None, **fields):
    def make_outputs(scores):
        return ScoredLogits(torch.tensor([[0.0, 1.0]]).expand(len(scores), 2), {"score": torch.from_numpy(scores)})

    known = make_outputs(np.zeros(len(correct)) if known_scores is None else known_scores)
    ood = {} if ood_scores is None else {"other": make_outputs(ood_scores)}
    return EvaluationResult(torch.from_numpy(correct).long(), known, ood, "score", **fields)


def simulate_variants(rng, image_count, synthetic, seed_count=1, seed_std=0.0, effects=None, copy_count=1):
    """Simulate one variant per flag in `synthetic`, with a per-image difficulty that all variants share.

    `effects` shifts each variant's margins, `seed_std` is the standard deviation between seeds, and each known image
    occurs `copy_count` times.
    """
    shared_noise, groups = rng.normal(0, 0.7, (3, image_count)), np.arange(image_count).repeat(copy_count)

    def simulate_result(effect):
        noise = shared_noise + rng.normal(0, 0.7, (3, image_count))
        margins, known_scores, ood_scores = noise + rng.normal(effect + 0.5, seed_std, (3, 1))
        return make_result(margins[groups] > 0, -known_scores[groups], ood_scores, groups=groups)

    variants = []
    for index, is_synthetic in enumerate(synthetic):
        results = [simulate_result(effects[index] if effects else 0) for _ in range(seed_count)]
        variants.append(Variant(f"variant{index}", results, is_synthetic))
    return variants


def detect_claims(sentence):
    return GAIN_CLAIM in sentence, LOSS_CLAIM in sentence


def measure_claim_rates(trial_count, **design):
    """Return how often the summary makes each claim. Rows are accuracy and AUROC; columns are gain and loss."""
    rng = np.random.default_rng(0)
    summaries = [summarize_results(simulate_variants(rng, **design), "test") for _ in range(trial_count)]
    return np.mean([[detect_claims(summary[0]), detect_claims(summary[2])] for summary in summaries], axis=0)


def estimate_gain_from_counts(win_count, loss_count, image_count):
    tie_count = image_count - win_count - loss_count
    return intervals.estimate_gain(np.array([[1.0] * win_count + [-1.0] * loss_count + [0.0] * tie_count]))


def test_rate_has_the_wilson_interval_and_seed_variance_widens_it():
    one_seed, three_seeds = intervals.estimate_rate([0.9], 50), intervals.estimate_rate([0.85, 0.9, 0.95], 50)
    assert one_seed[1:] == pytest.approx(binomtest(45, 50).proportion_ci(method="wilson"))
    assert three_seeds.low < one_seed.low - 0.02


def test_mean_auroc_interval_covers_and_is_not_much_wider_than_needed():
    rng, true_auroc = np.random.default_rng(0), (norm.cdf(1 / 2**0.5) + norm.cdf(0.5 / 2**0.5)) / 2
    estimates = []
    for _ in range(600):
        known_scores, ood_sets = rng.normal(0, 1, 80), [[rng.normal(1, 1, 60)], [rng.normal(0.5, 1, 40)]]
        estimates.append(intervals.estimate_auroc(*intervals.compute_auroc_components([known_scores], ood_sets)))
    values, lows, highs = np.transpose(estimates)
    assert np.mean((lows <= true_auroc) & (true_auroc <= highs)) == pytest.approx(0.95, abs=0.03)
    assert np.mean(highs - lows) < 1.2 * 2 * 1.96 * values.std()


def sample_grouped_normal(rng, group_count, frame_count):
    """Return standard normal values with a correlation of 0.8 within each group, and their groups."""
    groups = np.arange(group_count).repeat(frame_count)
    return rng.normal(0, 0.8**0.5, group_count)[groups] + rng.normal(0, 0.2**0.5, len(groups)), groups


@pytest.mark.parametrize(
    ("known_count", "ood_count", "frame_count"),
    [
        (5, 5, 1),
        (20, 5, 1),
        (10, 100, 1),
        (50, 20, 1),
        (100, 10, 1),
        (100, 100, 1),
        (400, 400, 1),
        (20, 5, 8),
        (80, 30, 4),
    ],
)
# Each OOD image has the given mean and standard deviation, or with `hard_fraction` the distribution of known images.
@pytest.mark.parametrize(
    ("mean", "std", "hard_fraction"),
    [(0, 1, 0), (1.5, 1, 0), (3, 1, 0), (5, 1, 0), (3, 3, 0), (2, 0.3, 0), (6, 1, 0.15)],
)
def test_auroc_and_fpr95_intervals_cover_at_least_93_percent(
    known_count, ood_count, frame_count, mean, std, hard_fraction
):
    rng, trial_count = np.random.default_rng(0), 200
    true_auroc = hard_fraction * 0.5 + (1 - hard_fraction) * norm.cdf(mean / np.hypot(1, std))
    true_fpr95 = hard_fraction * 0.95 + (1 - hard_fraction) * norm.cdf(norm.ppf(0.95), mean, std)
    covered_counts = np.zeros(2)
    for _ in range(trial_count):
        known, known_groups = sample_grouped_normal(rng, known_count, frame_count)
        ood, ood_groups = sample_grouped_normal(rng, ood_count, frame_count)
        ood = np.where(rng.random(ood_count)[ood_groups] < hard_fraction, ood, mean + std * ood)
        groups = [known_groups, ood_groups]
        auroc = intervals.estimate_auroc(*intervals.compute_auroc_components([known], [[ood]]), groups=groups)
        fpr95 = intervals.estimate_fpr95([known], [ood], groups)
        covered_counts += auroc.low <= true_auroc <= auroc.high, fpr95.low <= true_fpr95 <= fpr95.high
    assert covered_counts.min() / trial_count >= 0.93


@pytest.mark.parametrize(
    ("known_count", "ood_count", "expected_auroc_low", "expected_fpr95_high"),
    [(20, 5, 0.478, 1), (500, 500, 0.993, 0.007)],
)
def test_intervals_of_separated_scores(known_count, ood_count, expected_auroc_low, expected_fpr95_high):
    result = make_result(np.ones(known_count, bool), np.linspace(0, 1, known_count), np.linspace(2, 3, ood_count))
    metrics = Variant("", [result]).as_dict()["ood"]["other"]
    assert metrics["auroc_interval"] == pytest.approx([expected_auroc_low, 1], abs=1e-3)
    assert metrics["fpr95_interval"] == pytest.approx([0, expected_fpr95_high], abs=1e-3)


def test_duplicate_ood_images_do_not_narrow_the_intervals():
    def compute_intervals(copy_count):
        groups = np.arange(10).repeat(copy_count)
        fields = {"ood_groups": {"other": groups}, "ood_acceptance_rates": {"other": 0.3}}
        result = make_result(np.ones(100, bool), np.linspace(0, 1, 100), 0.72 + groups / 10, **fields)
        metrics = Variant("", [result]).as_dict()["ood"]["other"]
        return np.array([metrics[f"{name}_interval"] for name in ("auroc", "fpr95", "accepted")])

    assert compute_intervals(8) == pytest.approx(compute_intervals(1))


@pytest.mark.parametrize(("win_count", "is_significant"), [(4, False), (5, False), (7, True)])
def test_summary_claims_a_gain_on_20_images_only_if_significant(win_count, is_significant):
    old, new = (make_result(np.arange(20) < correct_count) for correct_count in (10, 10 + win_count))
    headline = summarize_results([Variant("old", [old]), Variant("new", [new], synthetic=True)], "test")[0]
    assert detect_claims(headline) == (is_significant, False)
    assert headline.startswith("new") == is_significant


def test_gain_on_two_images_has_a_wide_interval():
    scores = np.array([0.0, 1.0])
    best = Variant("best", [make_result(np.ones(2, bool), scores, scores + 5)] * 3)
    worst = Variant("worst", [make_result(np.zeros(2, bool), scores, scores - 5)] * 3)
    for gain in best.estimate_accuracy_gain(worst), best.estimate_auroc_gain(worst):
        assert gain.value == gain.high == 1
        assert gain.low < -0.5


@pytest.mark.parametrize("image_count", [1, 2, 5, 6, 12, 20, 50, 1000])
def test_gain_significance_agrees_with_the_exact_sign_test(image_count):
    for discordant_count in range(1, min(image_count, 30) + 1):
        for loss_count in range(discordant_count // 2 + 1):
            p_value = binomtest(loss_count, discordant_count).pvalue
            if estimate_gain_from_counts(discordant_count - loss_count, loss_count, image_count).low > 0:
                assert p_value <= 0.05, (discordant_count, loss_count)
            else:
                assert p_value > 0.02, (discordant_count, loss_count)


@pytest.mark.parametrize("image_count", [2, 10, 40, 300])
@pytest.mark.parametrize("probabilities", [(0.05, 0.0, 0.95), (0.3, 0.1, 0.6), (0.9, 0.02, 0.08)])
def test_gain_interval_covers_the_true_gain(image_count, probabilities):
    counts = np.random.default_rng(0).multinomial(image_count, probabilities, 500)
    gains = [estimate_gain_from_counts(win_count, loss_count, image_count) for win_count, loss_count, _ in counts]
    assert np.mean([gain.low <= probabilities[0] - probabilities[1] <= gain.high for gain in gains]) > 0.93


@pytest.mark.parametrize(
    "design",
    [
        {"image_count": 5, "synthetic": [False, True]},
        {"image_count": 20, "synthetic": [False, True]},
        {"image_count": 200, "synthetic": [False, True]},
        {"image_count": 200, "synthetic": [False] + [True] * 6},
        {"image_count": 200, "synthetic": [False] * 6 + [True]},
        {"image_count": 200, "synthetic": [False] * 7},
        {"image_count": 200, "synthetic": [False, True, True, True], "seed_count": 3, "seed_std": 0.3},
        {"image_count": 30, "synthetic": [False, True], "copy_count": 8},
    ],
    ids=["5", "20", "200", "best of six", "best baseline", "no synthesis", "seed variance", "duplicates"],
)
def test_false_positive_rate_for_equal_variants_is_bounded(design):
    assert measure_claim_rates(300, **design).sum(axis=1).max() <= 0.06


@pytest.mark.parametrize("seed_count", [1, 5])
def test_better_variant_among_seven_is_detected(seed_count):
    design = {"image_count": 300, "synthetic": [False] + [True] * 6, "effects": [0] * 6 + [0.6], "seed_std": 0.03}
    assert measure_claim_rates(40, seed_count=seed_count, **design)[:, 0].min() > 0.85


@pytest.mark.parametrize(
    ("synthetic", "expected"),
    [([False, True], 1), ([False, True, True], 2), ([False, False, True, True], 5), ([False] * 4, 6), ([True] * 4, 3)],
)
def test_every_pair_with_a_baseline_candidate_counts_as_a_comparison(synthetic, expected):
    assert count_comparisons([Variant("", [], is_synthetic) for is_synthetic in synthetic]) == expected


@pytest.mark.parametrize("correct_count", [0, 1, 37, 50])
def test_singleton_groups_give_the_wilson_interval(correct_count):
    estimate = intervals.estimate_grouped_rate(np.arange(50) < correct_count, np.arange(50)[::-1] * 3)
    assert estimate[1:] == pytest.approx(binomtest(correct_count, 50).proportion_ci(method="wilson"), abs=1e-6)


@pytest.mark.parametrize("true_rate", [0.5, 0.8, 0.95])
@pytest.mark.parametrize(
    ("group_sizes", "correlation", "max_coverage"),
    [([8] * 30, 1.0, 0.985), ([8] * 30, 0.8, 0.985), ([8] * 30, 0.3, 1), ([100, 50] + [1] * 90, 0.9, 1)],
)
def test_grouped_rate_interval_covers_the_true_rate(true_rate, group_sizes, correlation, max_coverage):
    rng, groups = np.random.default_rng(0), np.arange(len(group_sizes)).repeat(group_sizes)
    noise = rng.normal(0, correlation**0.5, (1000, len(group_sizes)))[:, groups]
    noise += rng.normal(0, (1 - correlation) ** 0.5, noise.shape)
    estimates = [intervals.estimate_grouped_rate(row < norm.ppf(true_rate), groups) for row in noise]
    assert 0.935 <= np.mean([estimate.low <= true_rate <= estimate.high for estimate in estimates]) <= max_coverage


def test_duplicate_images_do_not_narrow_the_intervals_of_a_variant():
    def compute_estimates(copy_count):
        old, new = simulate_variants(np.random.default_rng(0), 30, [False, True], copy_count=copy_count)
        thresholded = Variant("", [make_result(np.ones(30 * copy_count, bool), acceptance_rate=0.9, groups=new.groups)])
        estimates = [new.estimate_accuracy(), new.estimate_auroc()]
        estimates += [new.estimate_accuracy_gain(old), new.estimate_auroc_gain(old)]
        return np.append(estimates, thresholded.as_dict()["accepted_interval"])

    assert compute_estimates(8) == pytest.approx(compute_estimates(1))
