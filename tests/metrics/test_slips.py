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
    assert metrics.multilabel_metrics(logits > 0, target)["OF1"] == expected
    for constant in 0.0, 0.5:
        report = metrics.multilabel_metrics(torch.full((50, 3), constant), torch.rand(50, 3))
        assert report["AUROC"] == 0.5


@pytest.mark.parametrize("function", DECIDING)
def test_probabilities_must_be_declared(function):
    logits, target = simulated(50, 3)
    call = partial(function, logits.sigmoid(), target)
    with pytest.raises(ValueError, match="from_logits=False"):
        call()
    assert repr(call(from_logits=False)) != repr(call(from_logits=True))


def test_the_small_logits_of_an_untrained_model_pass():
    logits, target = simulated(50, 3)
    assert metrics.multilabel_metrics(0.1 + logits.sigmoid() / 5, target)["OR"] == 1
    with pytest.raises(ValueError, match="from_logits=False"):
        metrics.predict_labels(logits.sigmoid(), ["a", "b", "c"])
