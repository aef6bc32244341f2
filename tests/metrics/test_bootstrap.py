import numpy as np
import pytest
import torch
from scipy.stats import ttest_ind
from sklearn.metrics import accuracy_score, f1_score

from mlcls.metrics import bootstrap, mean_average_precision, multilabel_metrics, paired_bootstrap
from tests.metrics.oracles import sklearn_ap


@pytest.fixture
def case():
    """Tied scores, unknown labels, a class that resamples often miss, and an empty class."""
    target = torch.randint(-1, 2, (30, 4))
    target[:, 2:] = 0
    target[0, 2] = 1
    scores, baseline = (2 * torch.randn(2, 30, 4) + target).round()
    return scores, baseline, target


def test_equals_resampling_the_rows_for_scikit_learn(case, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES_AT_ONCE", 16)
    scores, baseline, target = case

    def gain(rows):
        first, second = (np.nanmean(sklearn_ap(s[rows], target[rows])) for s in (scores, baseline))
        return first - second

    random = np.random.default_rng(7)
    gains = [gain(random.integers(30, size=30)) for _ in range(40)]
    result = paired_bootstrap(*case, ignore_index=-1, num_resamples=40, confidence=0.8, seed=7)
    assert result == pytest.approx((gain(slice(None)), *np.quantile(gains, [0.1, 0.9])), abs=1e-14)


@pytest.mark.parametrize("metric", ["OF1", "top1"])
def test_other_metrics_equal_resampling_the_rows_for_scikit_learn(metric):
    scores, baseline = torch.randn(2, 30, 4)
    target = torch.randint(-1, 2, (30, 4)) if metric == "OF1" else torch.randint(-1, 4, (30,))

    def value(logits, truth):
        known = truth != -1
        if metric == "OF1":
            return f1_score(truth[known], logits[known] > 0)
        return accuracy_score(truth[known], logits[known].argmax(1))

    def gain(rows):
        return value(scores[rows], target[rows]) - value(baseline[rows], target[rows])

    random = np.random.default_rng(7)
    gains = [gain(random.integers(30, size=30)) for _ in range(20)]
    options = {"ignore_index": -1, "num_resamples": 20, "confidence": 0.8, "seed": 7}
    result = paired_bootstrap(scores, baseline, target, metric=metric, **options)
    assert result == pytest.approx((gain(slice(None)), *np.quantile(gains, [0.1, 0.9])))
    several = paired_bootstrap([scores, scores], baseline, target, metric=metric, **options)
    assert several.difference == pytest.approx(result.difference)


def test_the_same_ranking_differs_by_exactly_nothing(case):
    scores, _, target = case
    assert paired_bootstrap(scores, 3 * scores + 1, target, ignore_index=-1) == (0, 0, 0)


def test_swapping_the_models_mirrors_the_interval(case, device):
    scores, baseline, target = case
    scores[:2, 0] = torch.tensor([torch.inf, -torch.inf])
    difference, low, high = paired_bootstrap(*case, ignore_index=-1)
    there = scores.to(device, torch.bfloat16).requires_grad_()
    with torch.autocast(device.type):
        swapped = paired_bootstrap(baseline, there, target, ignore_index=-1)
    assert swapped == pytest.approx((-difference, -high, -low), abs=1e-14)
    first, second = (mean_average_precision(s, target, ignore_index=-1) for s in case[:2])
    assert difference == pytest.approx(first - second, abs=1e-14)


def test_only_the_seed_decides_the_draws(case):
    state = torch.get_rng_state()
    results = [paired_bootstrap(*case, ignore_index=-1, seed=seed) for seed in (1, 1, 2)]
    assert results[0] == results[1] != results[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_resamples_without_a_positive_are_left_out():
    scores, target = torch.tensor([[1.0], [0.0]]), torch.tensor([[1], [0]])
    assert paired_bootstrap(scores, -scores, target) == (0.5, 0, 0.5)


def test_mean_accuracy_equals_resampling_the_rows_for_the_report(case):
    scores, baseline, target = case

    def gain(rows):
        reports = (multilabel_metrics(s[rows], target[rows], ignore_index=-1) for s in case[:2])
        return next(reports)["mA"] - next(reports)["mA"]

    random = np.random.default_rng(0)
    gains = [gain(random.integers(30, size=30)) for _ in range(20)]
    options = {"metric": "mA", "ignore_index": -1, "num_resamples": 20}
    result = paired_bootstrap(*case, **options)
    assert result == pytest.approx((gain(slice(None)), *np.quantile(gains, [0.025, 0.975])))
    probabilities = scores.sigmoid(), baseline.sigmoid()
    assert paired_bootstrap(*probabilities, target, from_logits=False, **options) == result


def test_runs_that_differ_much_give_welchs_interval():
    target = torch.rand(4000, 2) < 0.5
    noise = torch.randn(4000, 2)
    ours, theirs = (
        [noise + gap * target for gap in gaps] for gaps in ([1, 1.5, 2], [0.2, 0.4, 1.2, 0.8])
    )
    values = [[mean_average_precision(run, target) for run in runs] for runs in (ours, theirs)]
    result = paired_bootstrap(ours, theirs, target, num_resamples=64)
    assert result.difference == pytest.approx(np.mean(values[0]) - np.mean(values[1]))
    assert result[1:] == pytest.approx(
        ttest_ind(*values, equal_var=False).confidence_interval(), abs=0.01
    )
    assert paired_bootstrap(torch.stack(ours), np.stack(theirs), target, num_resamples=64) == result


def test_runs_that_agree_add_nothing_to_the_interval(case):
    scores, baseline, target = case
    one = paired_bootstrap(*case, ignore_index=-1)
    assert paired_bootstrap([scores], baseline[None], target, ignore_index=-1) == one
    assert paired_bootstrap([scores] * 3, baseline, target, ignore_index=-1) == pytest.approx(
        one, abs=0.01
    )


@pytest.mark.slow
def test_three_seeds_cover_the_luck_of_training_and_one_does_not():
    held = []
    for trial in range(60):  # Both sides are one method, so the true difference is 0.
        target = torch.rand(200, 1) < 0.3
        runs = torch.randn(200, 1) + (1.5 + 0.3 * torch.randn(2, 3, 1, 1)) * target
        results = (
            paired_bootstrap(*runs[:, :s], target, num_resamples=64, seed=trial) for s in (3, 1)
        )
        held.append([result.low <= 0 <= result.high for result in results])
    three, one = np.mean(held, axis=0)
    assert one < 0.5 < 0.9 <= three


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"baseline": torch.ones(3, 2)}, "same images"),
        ({"baseline": torch.full((2, 2), torch.nan)}, "without NaN"),
        ({"target": torch.zeros(2, 2)}, "at least one positive"),
        ({"scores": [torch.eye(2), torch.eye(3)]}, "same images"),
        ({"scores": []}, "at least one run"),
        ({"metric": "map"}, "did you mean 'mAP'"),
        ({"confidence": 95}, "confidence in"),
        ({"num_resamples": 0}, "num_resamples"),
    ],
)
def test_bad_input(changes, message):
    arguments = dict.fromkeys(["scores", "baseline", "target"], torch.eye(2))
    with pytest.raises(ValueError, match=message):
        paired_bootstrap(**arguments | changes)
