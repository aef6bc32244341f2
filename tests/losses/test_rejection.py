import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.losses import LargeLossRejection

TERMS = LargeLossRejection(ignore_index=-1, reduction="none")


@given(st.integers(1, 10), st.integers(1, 10), st.integers(0, 100), st.booleans())
def test_matches_a_sorted_list(rows, classes, percent, as_tensor):
    logits = 3 * torch.randn(rows, classes, dtype=torch.float64)
    target = torch.tensor([-1, -1, 0, 0.25, 1]).double()[torch.randint(5, (rows, classes))]
    expected = F.binary_cross_entropy_with_logits(logits, target.clamp(min=0), reduction="none")
    unknown = sorted(map(tuple, (target == -1).nonzero().tolist()), key=lambda at: -expected[at])
    for at in unknown[: math.ceil(Fraction(percent, 100) * rows * classes)]:
        expected[at] = 0
    share = torch.tensor(percent / 100) if as_tensor else percent / 100
    total = expected.sum()
    values = {"none": expected, "sum": total, "batchmean": total / rows, "mean": expected.mean()}
    for reduction, value in values.items():
        criterion = LargeLossRejection(ignore_index=-1, reduction=reduction)
        assert_close(criterion(logits, target, share=share), value)


@pytest.mark.parametrize(("share", "count"), [(0, 0), (1e-9, 1), (0.07, 7), (0.071, 8), (1, 100)])
def test_equal_losses_are_rejected_by_the_count_and_get_no_gradient(share, count):
    logits = torch.zeros(10, 10, requires_grad=True)
    TERMS(logits, -torch.ones(10, 10), share=share).sum().backward()
    assert logits.grad.flatten().tolist() == [0] * count + [0.5] * (100 - count)


def test_keeps_the_contract_of_the_losses():
    criterion = LargeLossRejection(ignore_index=255)
    logits = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    target = torch.tensor([[1, 255, 255, 0]] * 3, dtype=torch.uint8)
    assert torch.autograd.gradcheck(lambda z: criterion(z, target, share=0.2), logits)
    assert_close(
        criterion(logits.T.contiguous().T, target.T.contiguous().T, 0.2),
        criterion(logits, target, 0.2),
    )
    assert criterion(logits[:0], target[:0], share=0.2) == 0
    assert criterion(torch.tensor([[74.0, -20.0]]).half(), target[:1, :2]) < 1e-6
    wide = criterion(100 * torch.ones(16, 9605).half(), torch.full((16, 9605), 255), share=0.5)
    assert wide.item() == pytest.approx(100 * 9605 / 2)


def test_one_compiled_graph_serves_every_share_and_batch_size():
    compiled = torch.compile(TERMS, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in [(3, "default"), (7, "fail_on_recompile")]:
        arguments = torch.randn(rows, 5), torch.randint(-1, 2, (rows, 5)), torch.tensor(rows / 50)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*arguments), TERMS(*arguments))


def test_bad_input_is_refused():
    logits, target = torch.zeros(2, 2), -torch.ones(2, 2)
    for share in (-0.1, 2, math.nan):
        with pytest.raises(ValueError, match=r"share in \[0, 1\]"):
            TERMS(logits, target, share=share)
        with pytest.raises(RuntimeError, match=r"share in \[0, 1\]"):
            TERMS(logits, target, share=torch.tensor(share))
    with pytest.raises(ValueError, match="pass ignore_index=-1"):
        LargeLossRejection()(logits, torch.eye(2), share=0.1)
    with pytest.raises(RuntimeError, match="ignore_index=-1"):
        LargeLossRejection()(logits, target)
    with pytest.raises(ValueError, match=r"target of shape \(2, 2\)"):
        TERMS(logits, target[0])
