import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from mlcls.transforms import mixup


def signed_images(batch):
    """Image i is 1 in channel i, so a mixed image tells what went into it."""
    return torch.eye(batch)[..., None, None].repeat(1, 1, 2, 3)


def some_targets(batch):
    return torch.tensor([-1, 0, 0, 0.5, 1])[torch.randint(5, (batch, 30))]


@given(st.integers(1, 6), st.sampled_from([0.2, 1, 8]))
def test_mixup_gives_each_label_the_share_of_its_pixels(batch, alpha):
    targets = some_targets(batch)
    images, mixed = mixup(signed_images(batch), targets, alpha=alpha, ignore_index=-1)
    for row, shares in enumerate(images.mean((2, 3))):
        pair = {row, (row - 1) % batch}
        assert sum(shares[i] for i in pair).item() == pytest.approx(1)
        for k in range(30):
            known = sum(shares[i].item() * max(targets[i, k].item(), 0) for i in pair)
            unknown = known == 0 and any(targets[i, k] == -1 for i in pair)
            assert mixed[row, k].item() == pytest.approx(-1 if unknown else known, abs=1e-6)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1, 4, 1000])
def test_mixup_draws_from_the_beta_distribution(alpha):
    images = (torch.arange(40_000) % 2).float().view(-1, 1, 1, 1)
    shares = mixup(images, torch.zeros(40_000, 1), alpha=alpha)[0][::2].flatten()
    points = torch.linspace(0.01, 0.99, 99)
    below = (shares[:, None] < points).double().mean(0)
    assert below.numpy() == pytest.approx(stats.beta(alpha, alpha).cdf(points), abs=0.015)


def test_a_generator_decides_everything_and_inputs_stay():
    images, targets = torch.randn(8, 3, 7, 11), some_targets(8)
    before = images.clone(), targets.clone(), torch.get_rng_state()
    first, second, other = (
        mixup(images, targets, ignore_index=-1, generator=torch.Generator().manual_seed(seed))
        for seed in (0, 0, 1)
    )
    assert_close(first, second, rtol=0, atol=0)
    assert not first[0].equal(other[0])
    assert_close((images, targets, torch.get_rng_state()), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_images_keep_their_type_and_layout_and_targets_become_float32(dtype, device):
    images = torch.randn(8, 3, 7, 11).to(device, torch.bfloat16, memory_format=torch.channels_last)
    images, targets = mixup(images, torch.ones(8, 2, dtype=dtype, device=device))
    assert images.dtype == torch.bfloat16
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert targets.dtype == torch.float32
    assert (targets == 1).all()


def test_compiles_whole():
    compiled = torch.compile(mixup, backend="aot_eager", fullgraph=True)
    images, targets, results = torch.randn(8, 3, 6, 6), some_targets(8), []
    for function in (mixup, compiled):
        torch.manual_seed(0)
        results.append(function(images, targets, ignore_index=-1))
    assert_close(*results)


def test_bad_input_is_refused():
    images = torch.rand(4, 3, 6, 6)
    with pytest.raises(RuntimeError, match="ignore_index=-1"):
        mixup(images, -torch.eye(4))
    with pytest.raises(RuntimeError, match="got NaN"):
        mixup(images, torch.full((4, 2), math.nan), ignore_index=-1)
    with pytest.raises(ValueError, match="one_hot"):
        mixup(images, torch.arange(4))
    with pytest.raises(ValueError, match="outside"):
        mixup(images, torch.eye(4), ignore_index=0)
    with pytest.raises(TypeError, match="floating-point"):
        mixup(images.byte(), torch.eye(4))


@pytest.mark.parametrize("alpha", [0, 1e-6, -1, math.inf, math.nan])
def test_a_bad_alpha_is_refused(alpha):
    with pytest.raises(ValueError, match="alpha"):
        mixup(torch.rand(2, 3, 4, 4), torch.eye(2), alpha=alpha)
