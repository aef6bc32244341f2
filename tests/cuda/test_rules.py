"""Each rule fires on the fault that it stands for, and not on its harmless neighbour."""

import pytest
import torch
import torch.nn.functional as F

from tests.cuda import rules
from tests.cuda.rules import CudaRules, fake_cuda, move_to_fake_cuda, needs_cuda_build


def broken_by(function, features):
    with CudaRules() as watched:
        result = function(features)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.sum().backward()
    return set(watched.broken)


def asserting(message):
    return lambda x: torch._assert_async(x.isfinite().all(), message)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def scattered(reduce):
    return lambda x: x.detach().scatter_reduce(0, torch.zeros_like(x).long(), x.detach(), reduce)


def forked(draw):
    def run(x):
        with torch.random.fork_rng(devices=[]), torch.device("cuda"):
            return draw()

    return run


ON_THE_CPU = {
    "message": (rules.LONG_MESSAGE, asserting("x" * 250), asserting("x" * 249)),
    "message in bytes": (rules.LONG_MESSAGE, asserting("×" * 125), asserting("×" * 124)),
    "adaptive mean": (
        rules.NONDETERMINISTIC,
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: F.adaptive_avg_pool2d(x, 1),
    ),
    "adaptive maximum": (
        rules.NONDETERMINISTIC,
        lambda x: F.adaptive_max_pool2d(x, 2),
        lambda x: F.max_pool2d(x, 2),
    ),
    "grid_sample": (
        rules.NONDETERMINISTIC,
        lambda x: F.grid_sample(x, torch.zeros(2, 1, 1, 2), align_corners=False),
        lambda x: F.grid_sample(x.detach(), torch.zeros(2, 1, 1, 2), align_corners=False),
    ),
    "interpolate": (
        rules.NONDETERMINISTIC,
        lambda x: F.interpolate(x, 7, mode="bicubic"),
        lambda x: F.interpolate(x, 7, mode="nearest"),
    ),
    "median": (rules.NONDETERMINISTIC, lambda x: x.median(1)[0], lambda x: x.detach().median()),
    "scatter_reduce": (rules.NONDETERMINISTIC, scattered("prod"), scattered("sum")),
    "pool's layout": (
        rules.PADDED_POOL,
        lambda x: F.avg_pool2d(channels_last(x), 3, 1, 1),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
    ),
    "pool's padding": (
        rules.PADDED_POOL,
        lambda x: F.avg_pool2d(channels_last(x)[:, :2], 3, 1, (0, 1)),
        lambda x: F.avg_pool2d(channels_last(x), 3, 1),
    ),
    "branch": (rules.HOST_READ, lambda x: bool(x.sum() > 0), lambda x: x.sum() > 0),
    "mask": (rules.HOST_READ, lambda x: x[x > 0], lambda x: x[torch.arange(2)]),
    "unique": (rules.HOST_READ, lambda x: x.detach().unique(), lambda x: x.sort()[0]),
}
ON_FAKE_CUDA = {
    "to the device": (
        rules.BLOCKING_COPY,
        lambda x: torch.ones(3).to(x),
        lambda x: torch.ones(3).to(x, non_blocking=True),
    ),
    "to the host": (rules.BLOCKING_COPY, lambda x: x.cpu(), lambda x: x.half()),
    "literal": (rules.BLOCKING_COPY, lambda x: x.new_tensor([1, 2]), lambda x: x.new_ones(2)),
    "index": (
        rules.BLOCKING_COPY,
        lambda x: torch.ops.aten.index(x, [torch.arange(2)]),
        lambda x: torch.ops.aten.index(x, [torch.arange(2, device="cuda")]),
    ),
    "fork": (
        rules.UNFORKED_DRAW,
        forked(lambda: torch.rand(2)),
        forked(lambda: torch.rand(2, device="cpu")),
    ),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_a_rule_fires_on_the_cpu(name):
    rule, fault, harmless = ON_THE_CPU[name]
    features = torch.randn(2, 3, 4, 5, requires_grad=True)
    assert broken_by(fault, features) == {rule}
    assert broken_by(harmless, features) == set()


@needs_cuda_build
@pytest.mark.parametrize("name", ON_FAKE_CUDA)
def test_a_rule_fires_on_fake_tensors(name):
    if name == "literal" and torch.__version__ < "2.14" and not torch.cuda.is_available():
        pytest.skip("older torch calls the driver for a literal, even a fake one")
    rule, fault, harmless = ON_FAKE_CUDA[name]
    with fake_cuda():
        features = torch.empty(2, 3, device="cuda")
        assert broken_by(fault, features) == {rule}
        assert broken_by(harmless, features) == set()


def test_the_listed_operators_exist():
    assert [
        name for name in rules.NO_DETERMINISTIC_KERNEL if not hasattr(torch.ops.aten, name)
    ] == []


@needs_cuda_build
def test_fake_tensors_follow_the_autocast_of_cuda():
    with fake_cuda(autocast=torch.bfloat16):
        square = torch.empty(3, 3, device="cuda")
        assert (square @ square).dtype == torch.bfloat16
        assert (square @ square).softmax(1).dtype == torch.float32  # not so on the CPU
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(square, square)
    assert not torch.is_autocast_enabled("cuda")


@needs_cuda_build
def test_a_tensor_that_is_no_buffer_stays_behind_and_is_refused():
    layer = torch.nn.Linear(3, 3)
    layer.offset = torch.ones(3)
    with fake_cuda():
        out = move_to_fake_cuda(layer)(torch.empty(2, 3, device="cuda"))
        with pytest.raises(RuntimeError, match="device"):
            out + layer.offset
