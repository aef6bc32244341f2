import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.losses import LabelCorrelationLoss


def batch():
    target = torch.randint(-1, 2, (12, 6))
    target[0], target[1], target[2] = 0, -1, 1
    return 0.4 * torch.randn(12, 6, 4, dtype=torch.float64), target


@pytest.mark.parametrize("balanced", [True, False])
def test_matches_a_loop_over_images(balanced):
    vectors, target = batch()
    terms = torch.zeros(12, 6, dtype=torch.float64)
    for image, k in itertools.product(range(12), range(6)):
        if (target[image] == 1).any() and target[image, k] >= 0:
            centre = vectors[image, target[image] == 1].mean(dim=0)
            distance = (vectors[image, k] - centre).square().sum()
            terms[image, k] = distance if target[image, k] == 1 else max(0.8 - distance, 0)
            if balanced:
                terms[image, k] /= (target[image] == target[image, k]).sum()
    expected = {
        "none": terms,
        "batchmean": terms.sum() / 12,
        "mean": terms.sum() / (target >= 0).sum(),
    }
    for reduction, value in expected.items():
        criterion = LabelCorrelationLoss(
            margin=0.8, balanced=balanced, ignore_index=-1, reduction=reduction
        )
        assert_close(criterion(vectors, target), value)


@given(st.integers(1, 6))
def test_the_pull_is_the_papers_pairwise_sum_over_the_number_of_labels(count):
    vectors = torch.randn(1, count, 3, dtype=torch.float64)
    pairwise = torch.pdist(vectors[0]).square().sum()
    summed = LabelCorrelationLoss(balanced=False)
    assert_close(summed(vectors, torch.ones(1, count)), pairwise / count)


@given(st.integers(2, 40))
def test_more_absent_labels_do_not_outweigh_the_present_ones(copies):
    vectors, target = 0.2 * torch.randn(1, 5, 3), torch.tensor([[1, 1, 0, 0, 0]])
    columns = [0, 1, *[2, 3, 4] * copies]
    criterion = LabelCorrelationLoss()
    assert_close(criterion(vectors[:, columns], target[:, columns]), criterion(vectors, target))


def test_without_a_margin_absent_labels_are_not_pushed():
    vectors, target = batch()
    loss = LabelCorrelationLoss(margin=0, ignore_index=-1)(vectors.requires_grad_(), target)
    present = [image[labels == 1] for image, labels in zip(vectors, target, strict=True)]
    assert_close(loss, sum(a.var(dim=0, correction=0).sum() for a in present if len(a)) / 12)
    assert not torch.autograd.grad(loss, vectors)[0][target < 1].any()


def test_gradcheck():
    vectors, target = batch()
    criterion = LabelCorrelationLoss(ignore_index=-1)
    assert torch.autograd.gradcheck(lambda a: criterion(a, target), vectors.requires_grad_())


def test_half_precision_with_large_vectors(device):
    vectors, target = (tensor.to(device) for tensor in batch())
    vectors, criterion = (1000 * vectors).half(), LabelCorrelationLoss(ignore_index=-1)
    with torch.autocast(device.type, torch.float16):
        loss = criterion(vectors, target)
    assert_close(loss, criterion(vectors.double(), target).float())


def test_compiles_whole_and_runs_on_meta():
    vectors, target = batch()
    criterion = LabelCorrelationLoss(ignore_index=-1)
    compiled = torch.compile(criterion, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(compiled(vectors, target), criterion(vectors, target))
    with torch.compiler.set_stance("fail_on_recompile"):
        fewer = vectors[:5].clone(), target[:5].clone()
        assert_close(compiled(*fewer), criterion(*fewer))
    assert criterion(vectors.to("meta"), target.to("meta")).is_meta


def test_bad_input_is_refused():
    vectors, target = batch()
    with pytest.raises(RuntimeError, match="ignore_index"):
        LabelCorrelationLoss()(vectors, target)
    with pytest.raises(ValueError, match=r"out\.label_vectors"):
        LabelCorrelationLoss()(vectors[..., 0], target)
