"""Half precision, on large features and large maps."""

import copy

import pytest
import torch

from tests.heads.cases import CASES, OFFICIAL, documented_loss, features_for
from tests.support import randomised

HALVES = [torch.float16, torch.bfloat16]
TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.06}


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def check(case, dtype, device, scale, side, *, autocast):
    # Both sides start from the same rounded numbers, so only the arithmetic differs.
    head = randomised(case.build()).to(device, dtype).to(torch.float32 if autocast else dtype)
    features = (scale * features_for(2, side, side)).to(device, dtype).requires_grad_()
    expected = copy.deepcopy(head).double().eval()(features.double()).logits
    with torch.autocast(device.type, dtype, enabled=autocast):
        actual = head.eval()(features).logits
        out = head.train()(features)
        loss = documented_loss(out)
    loss.backward()
    gradients = [features.grad, *(p.grad for p in head.parameters())]
    assert all(tensor.isfinite().all() for tensor in (*out, *gradients, *head.buffers()))
    assert relative_error(actual, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("case", [*CASES, OFFICIAL], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.slow
def test_autocast_is_finite_and_close_to_float64(case, dtype, device):
    check(case, dtype, device, scale=200, side=32 if not case.options else 12, autocast=True)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.slow
def test_half_weights_are_finite_and_close_to_float64(case, device):
    side = 32 if not case.options else 12
    check(case, torch.float16, device, scale=200, side=side, autocast=False)


def test_official_add_gcn_survives_autocast_where_its_sums_leave_float16(device):
    check(OFFICIAL, torch.float16, device, scale=500, side=32, autocast=True)


def test_official_add_gcn_runs_in_half_on_features_of_ordinary_size(device):
    check(OFFICIAL, torch.float16, device, scale=1, side=14, autocast=False)
