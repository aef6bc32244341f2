import json
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import beta, norm

from mlcls.metrics import multilabel_metrics, predict_labels, tune_thresholds
from tests.metrics.oracles import evaluations, has_both_labels, known_columns, simulated

pytestmark = pytest.mark.filterwarnings("ignore:no (threshold|positive|negative)")


def every_cut(scores, labels):
    """Precision, recall and F1 above each possible threshold."""
    for threshold in [-math.inf, *set(scores)]:
        kept = labels[scores > threshold]
        hits, positives = kept.sum(), labels.sum()
        f1 = 2 * hits / max(len(kept) + positives, 1)
        yield hits / max(len(kept), 1), hits / max(positives, 1), f1


def tuned(scores, target, **options):
    assume(has_both_labels(target))
    common = {"ignore_index": -1, "from_logits": True}
    threshold = tune_thresholds(scores, target, **{"shrink": False} | common | options)
    return multilabel_metrics(scores, target, threshold=threshold, **common)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(evaluations(infinite=True))
def test_per_class_thresholds_reach_the_best_f1(case):
    best = [max(f1 for *_, f1 in every_cut(*column)) for column in known_columns(*case)]
    assert tuned(*case).per_class["F1"].tolist() == best


@given(evaluations(infinite=True))
def test_a_shared_threshold_reaches_the_best_overall_f1(case):
    (pooled,) = known_columns(*(tensor.reshape(-1, 1) for tensor in case))
    assert tuned(*case, per_class=False)["OF1"] == max(f1 for *_, f1 in every_cut(*pooled))
    assert (
        len(tune_thresholds(*case, per_class=False, ignore_index=-1, from_logits=True).unique())
        == 1
    )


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
    threshold = tune_thresholds(scores, target, shrink=False, from_logits=True)
    saved = torch.tensor(json.loads(json.dumps(threshold.tolist())), dtype=torch.float64)
    assert multilabel_metrics(scores, target, threshold=saved, from_logits=True)["OF1"] == 1
    assert torch.equal(scores.cpu() > threshold, target.bool())


def test_probabilities_give_thresholds_that_are_probabilities():
    scores, target = torch.tensor([[0.75, 0], [0.5, 0]]), torch.tensor([[1, 1], [0, 1]])
    threshold = tune_thresholds(scores, target, shrink=False, from_logits=False)
    assert threshold.tolist() == pytest.approx([0.625, 0], abs=1e-6)
    assert multilabel_metrics(scores, target, threshold=threshold, from_logits=False)["OF1"] == 1
    logits, target = simulated(200, 5)
    threshold = tune_thresholds(logits.sigmoid(), target, from_logits=False)
    torch.testing.assert_close(
        threshold, tune_thresholds(logits, target).sigmoid(), atol=1e-3, rtol=0
    )


def test_the_highest_of_equally_good_cuts_wins():
    scores, target = torch.tensor([[4.0], [3], [2], [1]]), torch.tensor([[1], [0], [0], [1]])
    assert tune_thresholds(scores, target, shrink=False).item() == 3.5


def test_a_precision_out_of_reach_warns_and_predicts_nothing():
    scores, target = torch.tensor([[2.0, 2], [1, 1]]), torch.tensor([[1, 0], [0, 1]])
    with pytest.warns(UserWarning, match="precision of 0.9 for class 1; "):
        thresholds = tune_thresholds(scores, target, shrink=False, min_precision=0.9)
    assert thresholds.tolist() == [1.5, math.inf]


@pytest.mark.parametrize(
    ("scores", "labels", "options", "problem", "expected"),
    [
        ([2, 1], [0, 0], {}, "no positives", 3),
        ([2, 1], [-1, -1], {}, "no positives", 3),
        ([2, 1], [0, -1], {"min_precision": 0.5}, "no threshold reaches", math.inf),
    ],
)
def test_a_class_that_cannot_be_tuned_is_named(scores, labels, options, problem, expected):
    case = torch.tensor([[4.0, 2], scores]).T, torch.tensor([[1, 0], labels]).T
    with pytest.warns(UserWarning, match=rf"{problem}.* for class 1 \('dog'\); ") as caught:
        thresholds = tune_thresholds(
            *case, ignore_index=-1, class_names=["cat", "dog"], shrink=False, **options
        )
    assert thresholds.tolist() == pytest.approx([3, expected])
    assert [warning.filename for warning in caught] == [__file__]


def fresh_scores(num_images, num_classes, distort, draws, **options):
    """Mean OF1, macro F1 and OP on new images: of the true logits, and distorted and tuned."""
    logits, target = simulated(5000, num_classes)
    reports = [multilabel_metrics(logits, target)]
    for _ in range(draws):
        val_logits, val_target = simulated(num_images, num_classes)
        threshold = tune_thresholds(distort(val_logits), val_target, **options)
        reports.append(multilabel_metrics(distort(logits), target, threshold=threshold, top_k=None))
    table = np.array([[report[key] for key in ("OF1", "macro_F1", "OP")] for report in reports])
    return table[0], table[1:].mean(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("num_classes", "shift"), [(3, 0), (40, 0), (40, 2)])
def test_tuning_on_a_hundred_images_does_no_harm(num_classes, shift):
    untuned, shrunk = fresh_scores(100, num_classes, lambda logits: logits + shift, 8)
    assert (shrunk[:2] > untuned[:2] - 0.01).all()


@pytest.mark.slow
def test_a_required_precision_holds_on_new_images_only_with_shrinkage():
    _, shrunk = fresh_scores(100, 40, torch.clone, 8, min_precision=0.9)
    _, exact = fresh_scores(100, 40, torch.clone, 8, min_precision=0.9, shrink=False)
    assert exact[2] < 0.88 <= shrunk[2]


@pytest.mark.slow
def test_classes_that_clearly_differ_get_their_own_thresholds():
    offsets = 3 * torch.randn(20)
    untuned, shrunk = fresh_scores(500, 20, lambda logits: logits + offsets, 2)
    assert (shrunk[:2] > untuned[:2] - 0.01).all()


@pytest.mark.filterwarnings("error")
def test_a_class_without_positives_gets_a_threshold_like_the_others():
    logits, target = simulated(300, 10)
    logits[:, 9], target[:, 9] = logits[:, 9].clamp(max=-3), 0
    logits[:, 8], target[:, 8] = 0, -1
    thresholds = tune_thresholds(logits + 5, target, ignore_index=-1)
    assert (thresholds[8:] - thresholds[:8].median()).abs().max() < 0.5


def test_a_large_class_that_cannot_reach_the_precision_is_given_up():
    logits, target = simulated(2000, 3)
    logits[:, 0] = 0
    with pytest.warns(UserWarning, match="precision of 0.9 for class 0; "):
        thresholds = tune_thresholds(logits, target, min_precision=0.9)
    assert thresholds.isinf().tolist() == [True, False, False]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(evaluations(infinite=True), st.sampled_from([None, 0.7]))
def test_shrunk_thresholds_are_numbers_whatever_the_data(case, required):
    assume(has_both_labels(case[1][case[0].isfinite()]))
    with torch.inference_mode():
        thresholds = tune_thresholds(
            *case, min_precision=required, ignore_index=-1, from_logits=True
        )
    assert (thresholds.isfinite() if required is None else thresholds > -math.inf).all()


@pytest.mark.parametrize("grain", [2, 1000])
def test_confidence_stops_where_the_clopper_pearson_bound_first_fails(grain):
    logits, target = simulated(1500, 6)
    logits = (logits * grain).round() / grain
    thresholds = tune_thresholds(logits, target, min_precision=0.8, confidence=0.9)
    assert thresholds.isfinite().sum() >= 2
    for (scores, labels), threshold in zip(known_columns(logits, target), thresholds, strict=True):
        proven = 0
        for level in np.unique(scores)[::-1]:
            kept = labels[scores >= level]
            if len(kept) >= max(11, labels.sum() // 10):  # 0.8¹¹ is the first power below 0.1
                if not beta.ppf(0.1, kept.sum(), len(kept) - kept.sum() + 1) >= 0.8:
                    break
                proven = len(kept)
        assert (scores > threshold.item()).sum() == proven


def test_a_proof_takes_29_right_predictions():
    target = (torch.arange(100)[:, None] < torch.tensor([28, 29])).float()
    with pytest.warns(UserWarning, match="class 0; .* at least 29"):
        thresholds = tune_thresholds(4 * target - 2, target, min_precision=0.9, confidence=0.95)
    assert thresholds.tolist() == [math.inf, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("num_images", "gap"), [(200, 2.5), (2000, 1.5), (2000, 2.5)])
def test_the_guarantee_fails_no_more_often_than_it_says(num_images, gap):
    target = torch.rand(num_images, 400) < 0.3  # Each class is one trial.
    logits = torch.randn(target.shape) + gap * target
    cuts = tune_thresholds(logits, target, min_precision=0.9, confidence=0.9).numpy()
    cuts = cuts[np.isfinite(cuts)]
    hits, false_alarms = 0.3 * norm.sf(cuts - gap), 0.7 * norm.sf(cuts)
    assert len(cuts) > 80
    assert (hits / (hits + false_alarms) < 0.9).sum() <= 40


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"min_precision": 90}, "min_precision in"),
        ({"min_precision": 0.9, "confidence": 95}, "confidence in"),
        ({"confidence": 0.95}, "min_precision below 1"),
        ({"confidence": 0.95, "min_precision": 1}, "min_precision below 1"),
        ({"confidence": 0.95, "min_precision": 0.9, "per_class": False}, "per_class=True"),
        ({"scores": torch.ones(0, 2), "target": torch.ones(0, 2)}, "at least one image"),
        ({"scores": torch.rand(2, 2)}, "from_logits=False"),
        ({"target": torch.zeros(2, 2)}, "no present one"),
        ({"target": 2 * torch.eye(2) - 1, "ignore_index": -1}, "no absent one"),
    ],
)
def test_tuning_refuses_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        tune_thresholds(**{"scores": 2 * torch.eye(2), "target": torch.eye(2)} | changes)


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
    options = {"threshold": scores[0], "top_k": k, "from_logits": True}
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


@pytest.mark.parametrize("options", [{}, {"min_precision": 0.7, "confidence": 0.9}])
def test_tuning_ignores_the_default_device_autocast_and_the_gradient_mode(options):
    logits, target = simulated(200, 3)
    expected = tune_thresholds(logits, target, **options)
    with torch.device("meta"), torch.autocast("cpu"), torch.no_grad():
        assert torch.equal(tune_thresholds(logits, target, **options), expected)
