"""Arguments in the wrong order or the wrong unit, which would give a plausible number."""

from functools import partial

import pytest
import torch

from mlcls import metrics
from tests.metrics.oracles import simulated


def accumulated(scores, target, **options):
    accumulator = metrics.MultiLabelMetrics(scores.shape[1], **options)
    accumulator.update(scores, target)
    return accumulator.compute()


def compared(scores, target, **options):
    return metrics.paired_bootstrap(scores, scores, target, num_resamples=2, **options)


DECIDING = [
    accumulated,
    metrics.calibrate,
    metrics.multilabel_metrics,
    metrics.tune_thresholds,
    metrics.worst_errors,
]
RANKING = [compared, metrics.average_precision, metrics.mean_average_precision, metrics.roc_auc]
LABELS = {
    "floats": lambda target: target,
    "booleans": lambda target: target.bool(),
    "smoothed": lambda target: 0.9 * target + 0.05,
    "partly unknown": lambda target: target.index_fill(1, torch.tensor([1]), -100).long(),
}


@pytest.mark.parametrize("form", LABELS)
@pytest.mark.parametrize("function", DECIDING + RANKING)
def test_swapped_arguments_are_refused(function, form, device):
    logits, target = (tensor.to(device) for tensor in simulated(20, 3))
    labels = LABELS[form](target.cpu()).to(device)
    for scores in logits, logits.sigmoid():
        with pytest.raises(ValueError, match="swap the arguments"):
            function(labels, scores, ignore_index=-100)


def test_even_one_swapped_row_is_refused():
    with pytest.raises(ValueError, match="swap the arguments"):
        metrics.multilabel_metrics(torch.tensor([[1, 0, 0]]), torch.tensor([[0.9, 0.2, 0.4]]))


def test_hard_decisions_and_constant_scores_are_not_taken_for_labels():
    logits, target = simulated(50, 3)
    expected = metrics.multilabel_metrics(logits, target)["OF1"]
    assert metrics.multilabel_metrics(logits > 0, target, from_logits=False)["OF1"] == expected
    for constant in 0.0, 0.5:
        assert metrics.roc_auc(torch.full((50, 3), constant), torch.rand(50, 3)).mean() == 0.5


@pytest.mark.parametrize("function", DECIDING)
def test_probabilities_must_be_declared(function):
    logits, target = simulated(50, 3)
    call = partial(function, logits.sigmoid(), target)
    with pytest.raises(ValueError, match="from_logits=False"):
        call()
    assert repr(call(from_logits=False)) != repr(call(from_logits=True))


@pytest.mark.parametrize("function", [*DECIDING, partial(compared, metric="mA")])
@pytest.mark.parametrize("highest", [0.0, 0.45])
def test_low_probabilities_must_be_declared_too(function, highest):
    logits, target = simulated(4000, 1)
    with pytest.raises(ValueError, match="from_logits=False"):
        function(highest * logits.sigmoid(), target)


def test_a_stated_unit_is_taken_as_given():
    logits, target = simulated(4000, 1)
    low = 0.45 * logits.sigmoid()
    assert metrics.multilabel_metrics(low, target, from_logits=False)["OR"] == 0
    assert metrics.multilabel_metrics(low, target, from_logits=True)["OR"] == 1
    with pytest.raises(ValueError, match="from_logits=False"):
        metrics.predict_labels(low[:1], ["a"])


@pytest.mark.parametrize("threshold", [0.7, [0.65, 0.8, 1.0], [0.0, 0.5, torch.inf]])
def test_plain_thresholds_in_the_unit_range_are_refused(threshold):
    logits, target = simulated(50, 3)
    with pytest.raises(ValueError, match=r"thresholds that all lie in \[0, 1\]"):
        metrics.multilabel_metrics(logits, target, threshold=threshold)
    metrics.multilabel_metrics(logits, target, threshold=torch.tensor(threshold))
    metrics.multilabel_metrics(logits, target, threshold=0)
