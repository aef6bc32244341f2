"""The losses on logits, against their formulas, their peers and the inputs that break others."""

import math

import pytest
import timm.loss
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import mlcls
from mlcls import losses
from tests.support import no_host_reads


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def asymmetric(gamma_pos, gamma_neg, margin):
    def terms(z):
        p = sigmoid(z)
        shifted = max(p - margin, 0)
        return -((1 - p) ** gamma_pos) * math.log(p), -(shifted**gamma_neg) * math.log(1 - shifted)

    return terms


def weighted(z):
    return -math.exp(0.75) * math.log(sigmoid(z)), -math.exp(0.25) * math.log(1 - sigmoid(z))


def hill(z):
    p, lowered = sigmoid(z), sigmoid(z - 1)
    return -((1 - lowered) ** 2) * math.log(lowered), (1.5 - p) * p**2


# A name for each loss: its class, its options, and its cost of a positive and of a negative.
PER_LABEL = {
    "bce": (losses.BCELoss, {}, asymmetric(0, 0, 0)),
    "weighted": (losses.WeightedBCELoss, {"positive_ratio": 0.25}, weighted),
    "asymmetric": (losses.AsymmetricLoss, {}, asymmetric(0, 4, 0.05)),
    "root": (
        losses.AsymmetricLoss,
        {"gamma_pos": 0.5, "gamma_neg": 0.5},
        asymmetric(0.5, 0.5, 0.05),
    ),
    "margin": (losses.AsymmetricLoss, {"gamma_neg": 0, "margin": 0.3}, asymmetric(0, 0, 0.3)),
    "focal": (losses.FocalLoss, {}, asymmetric(2, 2, 0)),
    "hill": (losses.HillLoss, {}, hill),
}
ALL = {**PER_LABEL, "zlpr": (losses.ZLPRLoss, {}), "two_way": (losses.TwoWayLoss, {})}
per_label = pytest.mark.parametrize("name", PER_LABEL)
every_loss = pytest.mark.parametrize("name", ALL)


def build(name, **options):
    return ALL[name][0](**ALL[name][1], **options)


def batch(rows=6, classes=5, **factory):
    logits = 3 * torch.randn(rows, classes, dtype=torch.float64)
    return logits.to(**factory), torch.randint(-1, 2, (rows, classes)).to(factory.get("device"))


def value_and_gradient(criterion, logits, target):
    logits = logits.detach().requires_grad_()
    loss = criterion(logits, target)
    return loss, torch.autograd.grad(loss, logits)[0]


@per_label
@given(z=st.floats(-12, 12), y=st.floats(0, 1))
def test_matches_its_formula_and_is_linear_in_the_target(name, z, y):
    positive, negative = PER_LABEL[name][2](z)
    loss = build(name)(torch.tensor([[z]], dtype=float), torch.tensor([[y]], dtype=float))
    assert loss.item() == pytest.approx(y * positive + (1 - y) * negative, rel=1e-9, abs=1e-12)


@per_label
def test_reductions_leave_out_unknown_labels(name):
    logits, target = batch()
    terms = build(name, reduction="none")(logits, target.clamp(min=0)) * (target >= 0)
    expected = {
        "none": terms,
        "sum": terms.sum(),
        "batchmean": terms.sum() / 6,
        "mean": terms.sum() / (target >= 0).sum(),
    }
    for reduction, value in expected.items():
        assert_close(build(name, ignore_index=-1, reduction=reduction)(logits, target), value)
    known = target.clamp(min=0)
    assert_close(build(name, reduction="mean")(logits, known), build(name)(logits, known) / 5)


def sides(logits, target):
    pairs = list(zip(logits.tolist(), target.tolist(), strict=True))
    return [z for z, y in pairs if y == 1], [z for z, y in pairs if y == 0]


def test_zlpr_matches_its_formula():
    logits, target = batch(20)
    expected = []
    for positives, negatives in map(sides, logits, target):
        low = math.log1p(sum(math.exp(-z) for z in positives))
        expected.append(low + math.log1p(sum(map(math.exp, negatives))))
    actual = losses.ZLPRLoss(ignore_index=-1, reduction="none")(logits, target)
    assert actual.tolist() == pytest.approx(expected, rel=1e-12)
    assert_close(losses.ZLPRLoss(ignore_index=-1)(logits, target), actual.mean())


def test_zlpr_of_one_hard_label_is_bce_and_soft_targets_weigh_its_sums():
    logits, target = batch(classes=1)
    criterion = losses.ZLPRLoss(ignore_index=-1)
    assert_close(criterion(logits, target), losses.BCELoss(ignore_index=-1)(logits, target))
    soft = criterion(torch.tensor([[2.0]]), torch.tensor([[0.25]]))
    assert soft.item() == pytest.approx(math.log1p(0.25 / math.e**2) + math.log1p(0.75 * math.e**2))


@pytest.mark.parametrize(("t_p", "t_n"), [(4, 1), (0.5, 2)])
def test_two_way_matches_its_formula(t_p, t_n):
    def one_way(logits, target):
        terms = []
        for positives, negatives in map(sides, logits, target):
            low = sum(math.exp(-z / t_p) for z in positives) ** t_p
            high = sum(math.exp(z / t_n) for z in negatives) ** t_n
            terms += [math.log1p(low * high)] if positives else []
        return sum(terms) / len(terms)

    logits, target = batch(20, 4)
    target[0], target[1], target[:, 3] = 0, 1, -1
    criterion = losses.TwoWayLoss(
        positive_temperature=t_p, negative_temperature=t_n, ignore_index=-1
    )
    expected = one_way(logits, target) + one_way(logits.T, target.T)
    assert criterion(logits, target).item() == pytest.approx(expected, rel=1e-12)
    assert criterion(logits + 7, target).item() == pytest.approx(expected, rel=1e-12)


def test_bce_matches_torch_with_smoothing_and_pos_weight():
    logits, target = batch()
    target, pos_weight = target.clamp(min=0), 3 * torch.rand(5, dtype=torch.float64)
    expected = F.binary_cross_entropy_with_logits(
        logits, 0.9 * target.double() + 0.05, pos_weight=pos_weight
    )
    criterion = losses.BCELoss(label_smoothing=0.1, pos_weight=pos_weight, reduction="mean")
    assert_close(criterion(logits, target), expected)


def test_weighted_bce_takes_one_ratio_per_class():
    logits, target = batch()
    target, ratio = target.clamp(min=0).double(), torch.rand(5, dtype=torch.float64)
    weight = torch.where(target == 1, 1 - ratio, ratio).exp()
    expected = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum") / 6
    assert_close(losses.WeightedBCELoss(ratio)(logits, target), expected)


@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        (losses.AsymmetricLoss(gamma_pos=1), timm.loss.AsymmetricLossMultiLabel()),
        (
            losses.FocalLoss(),
            timm.loss.AsymmetricLossMultiLabel(gamma_neg=2, gamma_pos=2, clip=0),
        ),
        (
            losses.FocalLoss(reduction="sum"),
            lambda z, y: torchvision.ops.sigmoid_focal_loss(z, y, alpha=-1, reduction="sum"),
        ),
        (losses.BCELoss(), timm.loss.BinaryCrossEntropy(smoothing=0, sum_classes=True)),
        (losses.ZLPRLoss(), timm.loss.ZlprLoss()),
        (losses.TwoWayLoss(), timm.loss.TwoWayLoss()),
    ],
)
def test_values_and_gradients_match_peers(ours, peer):
    logits, target = batch(16, 9, dtype=torch.float32)
    target = target.clamp(min=0).float()
    assert_close(value_and_gradient(ours, logits, target), value_and_gradient(peer, logits, target))


@every_loss
def test_gradcheck(name):
    logits, target = batch(4, 3)
    criterion = build(name, ignore_index=-1)
    assert torch.autograd.gradcheck(lambda z: criterion(z, target), logits.requires_grad_())


@every_loss
def test_soft_targets_get_a_finite_gradient_at_0_and_1(name):
    target = torch.tensor([[0, 0.3, 1], [1, 0, 0]], requires_grad=True)
    assert torch.autograd.grad(build(name)(torch.randn(2, 3), target), target)[0].isfinite().all()


@every_loss
def test_confident_half_logits_cost_nothing(name, device):
    logits = torch.tensor([[74.0, -20.0]], dtype=torch.float16, device=device)
    target = torch.tensor([[1, 0]], device=device)
    loss, gradient = value_and_gradient(build(name).to(device), logits, target)
    assert 0 <= loss < 1e-6
    assert gradient.isfinite().all()


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_summed_in_float32(name, dtype, device):
    logits = (100 * torch.randn(16, 9605)).to(device, dtype)
    target, criterion = torch.rand(16, 9605, device=device) < 0.3, build(name).to(device)
    with torch.autocast(device.type, dtype):
        loss, gradient = value_and_gradient(criterion, logits, target)
    assert loss.dtype == torch.float32
    assert gradient.isfinite().all()
    assert_close(loss, criterion(logits.double(), target).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "cast",
    [
        torch.nn.Module.half,
        torch.nn.Module.bfloat16,
        lambda criterion: torch.nn.ModuleList([criterion]).to(torch.float16)[0],
        lambda criterion: criterion.type(torch.float16).double(),
    ],
    ids=["half", "bfloat16", "parent", "there and back"],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: losses.BCELoss(pos_weight=[1, 1e5]),
        lambda: losses.BCELoss(pos_weight=torch.tensor([1001, 100_000])),
        lambda: losses.BCELoss(pos_weight=1e-9),
        lambda: losses.WeightedBCELoss([0.123456, 0.999]),
    ],
    ids=["large", "integer", "small", "ratio"],
)
def test_casting_a_loss_keeps_every_digit_of_its_weights(make, cast):
    logits, target = torch.tensor([[0.5, 2.0]] * 2).half(), torch.tensor([[1, 1], [1, 0]])
    assert cast(make())(logits, target) == make()(logits, target)


def test_a_half_precision_default_dtype_keeps_the_weights():
    torch.set_default_dtype(torch.float16)
    try:
        criterion = losses.BCELoss(pos_weight=[1, 1e5])
    finally:
        torch.set_default_dtype(torch.float32)
    assert criterion.pos_weight.tolist() == [1, 1e5]


@pytest.mark.parametrize("margin", [0, 0.05])
@given(z=st.floats(-8, 8))
def test_a_detached_focus_only_weighs_the_gradient(margin, z):
    options = {"gamma_pos": 1, "margin": margin}
    logits, target = torch.tensor([[z, z]], dtype=float), torch.tensor([[1, 0]])
    criterion = losses.AsymmetricLoss(**options, detach_focus=True)
    loss, gradient = value_and_gradient(criterion, logits, target)
    p = sigmoid(z)
    shifted = max(p - margin, 0)
    assert loss == losses.AsymmetricLoss(**options)(logits, target)
    assert gradient[0].tolist() == pytest.approx(
        [-((1 - p) ** 2), shifted**4 * p * (1 - p) / (1 - shifted)]
    )


def test_a_badly_wrong_positive_keeps_its_gradient():
    logits = torch.tensor([[-20.0, -200.0]])
    _, gradient = value_and_gradient(losses.AsymmetricLoss(), logits, torch.ones(1, 2))
    assert_close(gradient, -torch.ones(1, 2))


@pytest.mark.parametrize("margin", [0, 0.05])
def test_a_fractional_gamma_has_a_finite_gradient(margin):
    criterion = losses.AsymmetricLoss(gamma_neg=0.5, gamma_pos=0.5, margin=margin)
    logits = torch.tensor([[-5.0, -200.0, 200.0]]).repeat(2, 1)
    with torch.autograd.set_detect_anomaly(True):
        _, gradient = value_and_gradient(criterion, logits, torch.tensor([[0] * 3, [1] * 3]))
    assert gradient.isfinite().all()


@every_loss
def test_every_kind_of_target_gives_the_same_loss(name):
    logits, target = batch()
    expected = build(name)(logits, (target > 0).double())
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.float16):
        assert build(name)(logits, (target > 0).to(dtype)) == expected
    marked = target.masked_fill(target < 0, 255).to(torch.uint8)
    assert build(name, ignore_index=255)(logits, marked) == build(name, ignore_index=-1)(
        logits, target
    )


@every_loss
@pytest.mark.parametrize("fill", [-1, 0, 1])
def test_a_batch_with_one_kind_of_label_is_finite(name, fill):
    criterion = build(name, ignore_index=-1)
    loss, gradient = value_and_gradient(criterion, torch.randn(3, 4), torch.full((3, 4), fill))
    assert loss.isfinite()
    assert gradient.isfinite().all()
    if fill == -1:
        assert loss == 0
        assert not gradient.any()


@per_label
def test_the_mean_of_no_labels_is_zero(name):
    criterion = build(name, ignore_index=-1, reduction="mean")
    assert criterion(torch.randn(3, 4), torch.full((3, 4), -1)) == 0
    assert build(name)(torch.randn(0, 4), torch.zeros(0, 4)) == 0


@every_loss
def test_bad_input_is_refused(name):
    criterion, logits = build(name), torch.zeros(2, 2)
    with pytest.raises(ValueError, match=r"target of shape \(2, 2\), got \(2,\)"):
        criterion(logits, torch.zeros(2))
    for value in (-1, 2, torch.inf):
        with pytest.raises(RuntimeError, match=r"ignore_index=-1.*VOC"):
            criterion(logits, torch.full((2, 2), value))
    with pytest.raises(RuntimeError, match=r"got NaN.*nan_to_num"):
        build(name, ignore_index=-1)(logits, torch.tensor([[0, 1], [torch.nan, -1]]))
    with pytest.raises(ValueError, match=r"ignore_index.*NaN.*nan_to_num"):
        build(name, ignore_index=math.nan)
    with pytest.raises(TypeError, match=r"\.logits"):
        criterion(mlcls.create_head("avg_pool", 1, 2)(torch.ones(2, 1, 1, 1)), logits)
    with pytest.raises(ValueError, match="from_signed"):
        build(name, ignore_index=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.BCELoss(reduction="avg"), "reduction"),
        (lambda: losses.BCELoss(label_smoothing=2), "label_smoothing"),
        (lambda: losses.BCELoss(pos_weight=[1, math.inf]), "pos_weight.*class 1"),
        (lambda: losses.BCELoss(pos_weight=[2])(torch.ones(1, 3), torch.ones(1, 3)), "per class"),
        (lambda: losses.WeightedBCELoss([0.5, 120]), "positive_ratio"),
        (lambda: losses.AsymmetricLoss(margin=1), "margin"),
        (lambda: losses.FocalLoss(gamma=-1), "gamma"),
        (lambda: losses.TwoWayLoss(positive_temperature=0), "temperature"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@every_loss
def test_reads_nothing_back_and_has_no_parameters(name, device):
    criterion = build(name, ignore_index=-1).to(device)
    logits, target = batch(device=device)
    with no_host_reads(device):
        value_and_gradient(criterion, logits, target)
    _, gradient = value_and_gradient(criterion.to("meta"), logits.to("meta"), target.to("meta"))
    assert gradient.is_meta
    assert not list(criterion.parameters())


@every_loss
@pytest.mark.slow
def test_compiles_whole_and_once_for_all_batch_sizes(name, device):
    torch.compiler.reset()
    criterion, counter = (
        build(name, ignore_index=-1).to(device),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(criterion, backend=counter, fullgraph=True)
    for rows in (3, 7, 9):
        logits, target = batch(rows, device=device)
        torch._dynamo.mark_dynamic(logits.requires_grad_(), 0)
        torch._dynamo.mark_dynamic(target, 0)
        loss = compiled(logits, target)
        actual = loss, torch.autograd.grad(loss, logits)[0]
        assert_close(actual, value_and_gradient(criterion, logits, target))
    assert counter.frame_count == 1
