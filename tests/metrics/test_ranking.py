import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlcls.metrics import _rows, average_precision, mean_average_precision, roc_auc
from tests.metrics.oracles import evaluations, known_columns, literal_ap, sklearn_ap, sklearn_auroc

VARIANTS = ["step", "envelope", "11_point"]


def one_class(scores, labels, **options):
    return average_precision(
        torch.as_tensor(scores)[:, None], torch.as_tensor(labels)[:, None], **options
    ).item()


@given(evaluations())
def test_equals_scikit_learn_with_ties_and_unknown_labels(case):
    ap = average_precision(*case, ignore_index=-1)
    np.testing.assert_allclose(ap, sklearn_ap(*case), rtol=1e-14)


@pytest.mark.parametrize("variant", VARIANTS)
@given(evaluations(infinite=True))
def test_variants_equal_their_definitions(variant, case):
    expected = [literal_ap(*column, variant) for column in known_columns(*case)]
    ap = average_precision(*case, ignore_index=-1, variant=variant)
    np.testing.assert_allclose(ap, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("variant", "expected"), [("step", 0.7), ("envelope", 0.7333), ("11_point", 0.7455)]
)
def test_worked_example(variant, expected):
    ap = one_class([6, 5, 4, 3, 2, 1], [1, 0, 0, 1, 1, 0], variant=variant)
    assert ap == pytest.approx(expected, abs=5e-5)


def test_three_of_ten_positives_reach_a_recall_of_three_tenths():
    ap = one_class(-torch.arange(20), [1] * 3 + [0] * 10 + [1] * 7, variant="11_point")
    assert ap == pytest.approx((4 * 1 + 7 * 0.5) / 11)


@given(evaluations())
def test_roc_auc_equals_scikit_learn_with_ties_and_unknown_labels(case):
    np.testing.assert_allclose(roc_auc(*case, ignore_index=-1), sklearn_auroc(*case), rtol=1e-14)


@given(evaluations(infinite=True))
def test_roc_auc_is_the_share_of_pairs_in_the_right_order(case):
    expected = []
    for scores, labels in known_columns(*case):
        pairs = [(p > n) + (p == n) / 2 for p in scores[labels == 1] for n in scores[labels == 0]]
        expected.append(np.mean(pairs) if pairs else np.nan)
    np.testing.assert_array_equal(roc_auc(*case, ignore_index=-1), expected)


@pytest.mark.parametrize("step", [1e-14, 1e300])
def test_float64_scores_keep_every_digit(step):
    ranks, target = torch.randperm(60).view(20, 3), torch.randint(2, (20, 3))
    scores = 1 + step * ranks.double()
    np.testing.assert_allclose(average_precision(scores, target), sklearn_ap(ranks, target))
    np.testing.assert_allclose(roc_auc(scores, target), sklearn_auroc(ranks, target))


def test_the_size_of_the_blocks_does_not_matter(monkeypatch):
    monkeypatch.setattr(_rows, "SCORES_PER_BLOCK", 50)
    monkeypatch.setattr(_rows, "SCORES_PER_TRANSPOSE", 300)
    scores, target = torch.randn(7, 100).T, torch.randint(-1, 2, (100, 7))
    ap = average_precision(scores, target, ignore_index=-1)
    np.testing.assert_allclose(ap, sklearn_ap(scores, target), rtol=1e-14)


def test_large_logits_keep_their_order():
    assert one_class([20.0, 18.0], [1, 0]) == 1


@given(st.permutations([1, 0, 1, 0]))
def test_equal_scores_give_the_share_of_positives_in_any_order(labels):
    assert one_class([0.3] * 4, labels) == 0.5


def test_a_class_without_positives_is_left_out_of_the_mean():
    scores, target = torch.tensor([[1.0, 1], [2, 2]]), torch.tensor([[1, 0], [0, 0]])
    assert average_precision(scores, target).isnan().tolist() == [False, True]
    assert mean_average_precision(scores, target) == 0.5
    assert math.isnan(mean_average_precision(scores, 0 * target))
    assert math.isnan(mean_average_precision(scores[:0], target[:0]))


def test_soft_targets_count_as_positive_from_one_half():
    just_below = torch.tensor(0.5).nextafter(torch.tensor(0.0)).item()
    assert one_class([4, 3, 2, 1], [just_below, 0.5, 0.1, 0.9]) == 0.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("target_dtype", [torch.bool, torch.uint8, torch.float16, torch.float32])
def test_any_precision_device_and_gradient(device, dtype, target_dtype):
    scores, target = torch.randn(50, 3).to(dtype), torch.randint(2, (50, 3))
    given_target = target.to(target_dtype, copy=True)
    ap = average_precision(scores.to(device, copy=True).requires_grad_(), given_target)
    np.testing.assert_allclose(ap, sklearn_ap(scores.double(), target), rtol=1e-14)
    assert torch.equal(given_target, target.to(target_dtype))


def test_a_byte_target_of_255_is_not_minus_one():
    labels = torch.tensor([255, 1, 0], dtype=torch.uint8)
    assert one_class([3, 2, 1], labels, ignore_index=255) == 1
    with pytest.raises(ValueError, match="invalid target"):
        one_class([3, 2, 1], labels, ignore_index=-1)


def test_minus_one_without_ignore_index_names_both_encodings():
    with pytest.raises(ValueError, match=r"-1 means unknown.*means absent"):
        one_class([1.0, 2.0], [1, -1])


@pytest.mark.parametrize(
    ("scores", "labels", "options", "message"),
    [
        ([math.nan, 1], [1, 0], {}, "without NaN"),
        ([1, 2], [1, math.nan], {"ignore_index": -1}, "got NaN.*nan_to_num"),
        ([1, 2], [1, math.nan], {}, "class 0 .* got NaN"),
        ([1, 2], [1, math.nan], {"ignore_index": math.nan}, "ignore_index to be a number"),
        ([1, 2], [1, math.inf], {}, "-1 means unknown"),
        ([1, 2], [1, 1.001], {}, "invalid target"),
        ([1, 2], [1, -2], {"ignore_index": -1}, "invalid target"),
        ([1, 2], [1, 0], {"ignore_index": 0}, "outside"),
        ([1, 2], [1], {}, r"target of shape \(2, 1\)"),
        ([1, 2], [1, 0], {"variant": "11point"}, "did you mean '11_point'"),
    ],
)
def test_bad_input(scores, labels, options, message):
    with pytest.raises(ValueError, match=message):
        one_class(scores, labels, **options)
