import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlcls.metrics import multilabel_metrics, predict_labels, tune_thresholds
from tests.metrics.oracles import evaluations, known_columns

pytestmark = pytest.mark.filterwarnings("ignore:no (threshold|positive|negative)")


def every_cut(scores, labels):
    """Precision, recall and F1 above each possible threshold."""
    for threshold in [-math.inf, *set(scores)]:
        kept = labels[scores > threshold]
        hits, positives = kept.sum(), labels.sum()
        f1 = 2 * hits / max(len(kept) + positives, 1)
        yield hits / max(len(kept), 1), hits / max(positives, 1), f1


def tuned(scores, target, **options):
    threshold = tune_thresholds(scores, target, ignore_index=-1, **options)
    return multilabel_metrics(scores, target, ignore_index=-1, threshold=threshold)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(evaluations(infinite=True))
def test_per_class_thresholds_reach_the_best_f1(case):
    best = [max(f1 for *_, f1 in every_cut(*column)) for column in known_columns(*case)]
    assert tuned(*case).per_class["F1"].tolist() == best


@given(evaluations(infinite=True))
def test_a_shared_threshold_reaches_the_best_overall_f1(case):
    (pooled,) = known_columns(*(tensor.reshape(-1, 1) for tensor in case))
    assert tuned(*case, per_class=False)["OF1"] == max(f1 for *_, f1 in every_cut(*pooled))
    assert len(tune_thresholds(*case, per_class=False, ignore_index=-1).unique()) == 1


@given(evaluations(infinite=True), st.sampled_from([0.3, 0.5, 0.8, 1]))
def test_a_required_precision_is_met_with_the_best_recall(case, required):
    per_class = tuned(*case, min_precision=required).per_class
    for k, column in enumerate(known_columns(*case)):
        best = max(((r, p) for p, r, _ in every_cut(*column) if p >= required), default=(0, 0))
        assert (per_class["recall"][k].item(), per_class["precision"][k].item()) == best


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("logit", [-74.0, 0.0, 20.0, 74.0])
def test_neighbouring_floats_are_told_apart_even_after_saving(device, dtype, logit):
    scores = torch.full((2, 2), logit, dtype=dtype)
    upwards = torch.tensor(math.inf, dtype=dtype)
    scores[:, 1] = scores[:, 1].nextafter(upwards)  # so that midpoints round both ways
    scores[0] = scores[1].nextafter(upwards)
    scores, target = scores.to(device).requires_grad_(), torch.tensor([[1, 1], [0, 0]])
    threshold = tune_thresholds(scores, target)
    saved = json.loads(json.dumps(threshold.tolist()))
    assert multilabel_metrics(scores, target, threshold=saved)["OF1"] == 1
    assert torch.equal(scores.cpu() > threshold, target.bool())


def test_probabilities_give_thresholds_that_are_probabilities():
    scores, target = torch.tensor([[0.75, 0.1, 0], [0.5, 0.2, 0]]), torch.tensor([[1, 0, 1]] * 2)
    target[1, 0] = 0
    threshold = tune_thresholds(scores, target, from_logits=False)
    assert threshold.tolist() == pytest.approx([0.625, 0.5, 0], abs=1e-6)
    assert multilabel_metrics(scores, target, threshold=threshold, from_logits=False)["OF1"] == 1


def test_the_highest_of_equally_good_cuts_wins():
    scores, target = torch.tensor([[4.0], [3], [2], [1]]), torch.tensor([[1], [0], [0], [1]])
    assert tune_thresholds(scores, target).item() == 3.5


def test_a_precision_out_of_reach_warns_and_predicts_nothing():
    scores, target = torch.tensor([[2.0, 2], [1, 1]]), torch.tensor([[1, 0], [0, 1]])
    with pytest.warns(UserWarning, match="precision of 0.9 for class 1; "):
        assert tune_thresholds(scores, target, min_precision=0.9).tolist() == [1.5, math.inf]


@pytest.mark.parametrize(
    ("scores", "labels", "options", "problem", "expected"),
    [
        ([2, 1], [0, 0], {}, "no positives", 0),
        ([2, 1], [-1, -1], {}, "no positives", 0),
        ([2, 1], [0, -1], {"min_precision": 0.5}, "no positives", math.inf),
        ([2, 1], [1, 1], {}, "no negatives", 1),
        ([2, 1], [1, -1], {"min_precision": 0.5}, "no negatives", 2),
        ([-math.inf, 1], [1, 0], {}, "no positive has a score above -inf", 0),
    ],
)
def test_a_class_that_cannot_be_tuned_is_named(scores, labels, options, problem, expected):
    case = torch.tensor([[4.0, 2], scores]).T, torch.tensor([[1, 0], labels]).T
    with pytest.warns(UserWarning, match=rf"{problem}.* for class 1 \('dog'\); ") as caught:
        thresholds = tune_thresholds(*case, ignore_index=-1, class_names=["cat", "dog"], **options)
    assert thresholds.tolist() == pytest.approx([3, expected])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_shared_threshold_warns_only_if_all_classes_lack_a_side():
    scores, target = torch.eye(2, 30), torch.eye(2, 30)
    assert tune_thresholds(scores, target, per_class=False).tolist() == [0.5] * 30
    with pytest.warns(UserWarning, match="no positives .* classes 0, 1, .*, 19 and 10 more; "):
        tune_thresholds(scores, 0 * target, per_class=False)


def test_tuning_refuses_bad_input():
    with pytest.raises(ValueError, match="min_precision in"):
        tune_thresholds(torch.ones(1, 1), torch.ones(1, 1), min_precision=90)
    with pytest.raises(ValueError, match="at least one image"):
        tune_thresholds(torch.ones(0, 1), torch.ones(0, 1))


def test_labels_come_by_falling_logit_with_their_probabilities(device):
    logits = torch.tensor([[50.0, -2, 60, 1], [0, -1, -1, -1]], device=device, requires_grad=True)
    labels = predict_labels(logits.half(), ["crane", "b", "c", "crane"])
    assert labels == [[("c", 1), ("crane", 1), ("crane", pytest.approx(1 / (1 + math.e**-1)))], []]
    assert predict_labels(torch.tensor([[0.25, 0.75]]), ["a", "b"], from_logits=False) == [
        [("b", 0.75)]
    ]


@given(evaluations(unknown=False, infinite=True), st.integers(1, 3))
def test_labels_are_the_decisions_that_the_metrics_judge(case, k):
    scores, target = case
    options = {"threshold": tune_thresholds(*case), "top_k": k}
    labels = predict_labels(scores, [str(c) for c in range(scores.shape[1])], **options)
    right = [target[image, int(name)] for image, row in enumerate(labels) for name, _ in row]
    report = multilabel_metrics(*case, **options)
    assert report[f"OP_top{k}"] == (np.mean(right) if right else 0)


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([1.0, 2.0], {}, r"scores\[None\]"),
        ([[1.0]], {}, "1 class_names"),
        ([[1.0, math.nan]], {}, "without NaN"),
        ([[1.0, 2.0]], {"top_k": 0}, "top_k"),
    ],
)
def test_prediction_refuses_bad_input(scores, options, message):
    with pytest.raises(ValueError, match=message):
        predict_labels(torch.tensor(scores), ["a", "b"], **options)
