"""What makes a step fast on a GPU: few operators, one layout, and capture as a CUDA graph."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import mlcls
from benchmarks import operators
from benchmarks.measure import captured
from tests.cuda.subjects import LOSSES
from tests.heads.cases import CASES, CLASSES, DEFAULTS, documented_loss, features_for


@pytest.mark.parametrize(("name", "most"), [("lse_pool", 48), ("csra", 36), ("interventional", 60)])
def test_a_heads_operators_do_not_creep_back(name, most):
    assert 0 < operators.head_operators(name).total() <= most


def test_the_operators_of_losses_do_not_creep_back():
    counts = operators.loss_operators()
    assert 0 < counts["BCELoss"].total() <= 20
    assert 0 < counts["TwoWayLoss"].total() <= 70


@pytest.mark.parametrize("case", DEFAULTS, ids=str)
@pytest.mark.parametrize("classes", [CLASSES, 30], ids=["fewer classes than positions", "more"])
def test_channels_last_gives_the_same_step(case, classes):
    head, features, steps = case.build(classes).double().eval(), features_for(dtype=float), []
    for layout in (torch.contiguous_format, torch.channels_last):
        given = features.to(memory_format=layout, copy=True).requires_grad_()
        out = head(given)
        steps.append(
            [*out, *torch.autograd.grad(documented_loss(out), [given, *head.parameters()])]
        )
    assert_close(*steps)
    # The backbone's backward would otherwise start with a copy, or add maps in two layouts.
    assert steps[1][len(out)].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_ddp_finds_the_strides_that_it_expects(case):
    """Autograd mends a gradient's strides only on axes longer than 1, and DDP compares all."""
    head = case.build()
    documented_loss(head(features_for())).backward()
    assert [n for n, p in head.named_parameters() if p.grad.stride() != p.stride()] == []


def on_new_batches(step, inputs, draw, *, capture):
    """The results of three steps after two to warm up, each on new values in the same inputs."""
    torch.manual_seed(0)
    if capture:
        step = captured(step)
    else:
        step(), step()
    results = []
    for seed in (1, 2, 3):
        torch.manual_seed(seed)
        for kept, new in zip(inputs, draw(), strict=True):
            kept.detach().copy_(new)
        results.append(tree_map_only(torch.Tensor, torch.clone, step()))
    return results


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*mlcls.list_heads(), "fused attention"])
@pytest.mark.parametrize("amp", [False, True], ids=["float32", "bfloat16"])
def test_a_captured_step_gives_the_eager_result(name, amp):
    backbone = mlcls.Backbone("test_resnet", num_stages=3 if name == "mladg" else 1)
    if name == "fused attention":
        name, backbone = "avg_pool", mlcls.insert_fused_attention(backbone)
    start = mlcls.Classifier(backbone, mlcls.create_head(name, backbone.channels, CLASSES))

    def draw():
        images = torch.randn(8, 3, 96, 96).to(memory_format=torch.channels_last)
        return images, (torch.rand(8, CLASSES) < 0.4).float()

    def train(capture):
        model = copy.deepcopy(start).to("cuda", memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
        images, targets = (tensor.cuda() for tensor in first)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=amp):
                loss = documented_loss(model(images), targets)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return on_new_batches(step, (images, targets), draw, capture=capture), model.state_dict()

    first = draw()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        eager, replayed = train(capture=False), train(capture=True)
    tolerance = 2e-2 if amp else 1e-3
    assert_close(replayed, eager, rtol=tolerance, atol=tolerance)
    assert len({loss.item() for loss in replayed[0]}) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("subject", LOSSES, ids=str)
def test_a_captured_loss_gives_the_eager_result(subject):
    start, first = subject.build(), subject.arguments()

    def run(capture):
        criterion, inputs = copy.deepcopy(start).cuda(), [tensor.cuda() for tensor in first]
        inputs[0].requires_grad_()

        def step():
            loss = criterion(*inputs)
            return loss.detach(), torch.autograd.grad(loss, inputs[0])

        return on_new_batches(step, inputs, subject.arguments, capture=capture)

    assert_close(run(capture=True), run(capture=False))
