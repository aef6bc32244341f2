import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import jaccard_score, precision_recall_fscore_support, recall_score

from mlcls.metrics import multilabel_metrics
from tests.metrics.oracles import evaluations, known_columns, same, sklearn_ap, sklearn_auroc


def harmonic(p, r):
    return 2 * p * r / (p + r) if p + r else 0


def sklearn_scores(predicted, target):
    def prf(p, y):
        return precision_recall_fscore_support(y, p, average="binary", zero_division=0)[:3]

    cp, cr, f1 = np.mean([prf(p, y) for p, y in known_columns(predicted, target) if len(y)], 0)
    op, recall, of1 = prf(predicted[target != -1], target[target != -1])
    by_class = {"CP": cp, "CR": cr, "CF1": harmonic(cp, cr), "macro_F1": f1}
    return by_class | {"OP": op, "OR": recall, "OF1": of1}


def test_worked_example():
    target = torch.tensor([[1, 0, 1], [1, 1, 0], [0, 1, 0], [1, 0, 0]])
    predicted = torch.tensor([[1, 1, 1], [0, 1, 0], [0, 1, 1], [0, 1, 0]])
    report = multilabel_metrics(2.0 * predicted - 1, target, top_k=None)
    del report["mAP"], report["AUROC"]
    expected = {"CP": 0.6667, "CR": 0.7778, "CF1": 0.7179, "macro_F1": 0.6111}
    expected |= {"OP": 0.5714, "OR": 0.6667, "OF1": 0.6154, "mA": 0.6667}
    expected |= {"image_accuracy": 0.4167, "image_precision": 0.5417}
    expected |= {"image_recall": 0.6250, "image_F1": 0.5804}
    assert dict(report) == pytest.approx(expected, abs=5e-5)


@given(evaluations(), st.integers(1, 4), st.booleans())
def test_class_and_top_k_scores_equal_scikit_learn(case, k, thresholded):
    scores, target = case
    assume((target != -1).any())
    threshold = torch.linspace(-1, 1, scores.shape[1])
    report = multilabel_metrics(
        *case, ignore_index=-1, threshold=threshold, top_k=k, threshold_top_k=thresholded
    )
    predicted = (scores > threshold).long()
    top = torch.zeros_like(target)
    for image, row in enumerate(scores.tolist()):
        top[image, sorted(range(len(row)), key=row.__getitem__, reverse=True)[:k]] = 1
    expected = sklearn_scores(predicted, target)
    for key, value in sklearn_scores(top * predicted if thresholded else top, target).items():
        expected[f"{key}_top{k}"] = value
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=1e-14)
    np.testing.assert_allclose(report.per_class["AP"], sklearn_ap(*case), rtol=1e-14)


@given(evaluations())
def test_auroc_is_the_mean_over_the_classes_with_both_sides(case):
    report, expected = multilabel_metrics(*case, ignore_index=-1), sklearn_auroc(*case)
    np.testing.assert_allclose(report.per_class["AUROC"], expected, rtol=1e-14)
    np.testing.assert_allclose(report["AUROC"], torch.tensor(expected).nanmean(), rtol=1e-14)


@given(evaluations(), st.sampled_from([0, 1]))
def test_attribute_scores_equal_scikit_learn(case, zero_division):
    scores, target = case
    known = target != -1
    assume(known.any() and scores.shape[1] > 1)
    report = multilabel_metrics(*case, ignore_index=-1, zero_division=zero_division)
    balanced = [
        recall_score(y, s > 0, labels=[0, 1], average="macro", zero_division=0)
        for s, y in known_columns(*case)
        if len(y)
    ]
    pair = (target == 1)[known.any(1)], ((scores > 0) & known)[known.any(1)]
    p, r, *_ = precision_recall_fscore_support(
        *pair, average="samples", zero_division=zero_division
    )
    expected = {
        "mA": np.mean(balanced),
        "image_accuracy": jaccard_score(*pair, average="samples", zero_division=zero_division),
        "image_precision": p,
        "image_recall": r,
        "image_F1": harmonic(p, r),
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=1e-14)


@given(evaluations(infinite=True))
def test_neither_row_order_nor_unknown_rows_change_a_digit(case):
    scores, target = case
    assume((target == 1).any())
    order = torch.randperm(len(scores))
    more = torch.cat([scores[order], -scores]), torch.cat([target[order], 0 * target - 1])
    report = multilabel_metrics(*case, ignore_index=-1)
    assert same(multilabel_metrics(*more, ignore_index=-1), report)
    assert all(0 <= value <= 1 for value in report.values() if not np.isnan(value))


@pytest.mark.parametrize(("zero_division", "expected"), [(0, 1 / 3), (1, 1), (np.nan, 1)])
def test_perfect_predictions_on_images_without_labels(zero_division, expected):
    target = torch.tensor([[0, 0], [0, 0], [1, 1]])
    report = multilabel_metrics(2.0 * target - 1, target, zero_division=zero_division)
    assert [v for key, v in report.items() if "image" in key] == pytest.approx([expected] * 4)
    assert ("0/0 in an image" in str(report)) == (zero_division != 0)


def test_a_zero_division_of_nan_leaves_an_image_out_of_that_mean_alone():
    target = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 0]])
    predicted = torch.tensor([[0, 0], [0, 0], [1, 0], [1, 0]])
    report = multilabel_metrics(2.0 * predicted - 1, target, zero_division=np.nan)
    p, r, *_ = precision_recall_fscore_support(
        target, predicted, average="samples", zero_division=np.nan
    )
    assert (report["image_precision"], report["image_recall"]) == (p, r) == (0.5, 0.25)
    assert report["image_accuracy"] == 0.5 / 3


def test_top_three_must_also_pass_the_threshold():
    case = torch.tensor([[3.0, -1, -2, -3]]), torch.tensor([[1, 0, 0, 0]])
    assert multilabel_metrics(*case)["OP_top3"] == 1
    assert multilabel_metrics(*case, threshold_top_k=False)["OP_top3"] == 1 / 3


def test_probabilities_are_declared_and_never_guessed():
    case = torch.tensor([[0.9], [0.3], [0.1]]), torch.tensor([[1], [0], [0]])
    assert multilabel_metrics(*case, from_logits=True)["OP"] == 1 / 3
    assert multilabel_metrics(*case, from_logits=False)["OP"] == 1
    assert multilabel_metrics(*case, from_logits=False, threshold=0.3)["OP"] == 1
    assert multilabel_metrics(*case, from_logits=False, threshold=0.2)["OP"] == 0.5


@pytest.mark.parametrize(
    "threshold", [0.6, np.float32(0.6), np.array(0.6), [0.6, 0.3], (0.6, 0.3), np.array([0.6, 0.3])]
)
def test_a_threshold_that_looks_like_a_probability_is_refused(threshold):
    case = torch.tensor([[0.9, 0.7], [0.3, 0.1]]), torch.tensor([[1, 1], [0, 0]])
    with pytest.raises(ValueError, match="thresholds that all lie in"):
        multilabel_metrics(*case, threshold=threshold, from_logits=True)
    assert (
        multilabel_metrics(*case, threshold=torch.tensor(threshold), from_logits=True)["OF1"] == 1
    )
    assert multilabel_metrics(*case, threshold=threshold, from_logits=False)["OF1"] == 1
    assert multilabel_metrics(*case, threshold=[0.6, 1.5], from_logits=True)["OR"] == 0.5


def test_half_precision_scores_do_not_round_the_threshold():
    scores = torch.tensor([[20.0]], dtype=torch.bfloat16)
    assert multilabel_metrics(scores, torch.ones(1, 1), threshold=19.99)["OR"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": [0.0, 0.0]}, "each of 3 classes"),
        ({"threshold": float("nan")}, "without NaN"),
        ({"from_logits": False}, "probabilities in"),
        ({"from_logits": False, "threshold": -2.0}, "tuned on logits"),
        ({"top_k": 0}, "positive integer"),
        ({"top_k": None, "threshold_top_k": False}, "expected a top_k"),
        ({"zero_division": "warn"}, "0, 1 or NaN"),
        ({"variant": "voc"}, "variant"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        multilabel_metrics(torch.full((2, 3), 2.0), torch.ones(2, 3), **options)
