import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from mlcls.transforms import mixup, splice_mix

both = pytest.mark.parametrize("mix", [mixup, splice_mix])


def signed_images(batch, height=12, width=24):
    """Image i is 1 in channel i, so a mixed image tells what went into it."""
    return torch.eye(batch)[..., None, None].repeat(1, 1, height, width)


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


@given(st.integers(1, 13))
def test_a_mosaic_has_the_labels_of_the_images_that_it_shows(batch):
    originals, targets = signed_images(batch), some_targets(batch)
    images, mixed = splice_mix(originals, targets, ignore_index=-1)
    assert len(images) == len(mixed) == batch + batch // 4
    assert images[:batch].equal(originals)
    assert mixed[:batch].equal(targets)
    for mosaic, union in zip(images[batch:], mixed[batch:], strict=True):
        for column, label in zip(targets[mosaic.amax((1, 2)) > 0].T, union, strict=True):
            assert label == (column.max() if column.max() > 0 else column.min())


def test_mosaics_are_the_three_grids_at_their_probabilities():
    mosaics = torch.cat([splice_mix(signed_images(40), torch.eye(40))[0][40:] for _ in range(100)])
    grids = {2: (1, 2), 4: (2, 2), 6: (2, 3)}
    sizes = [len(mosaic.argmax(0).unique()) for mosaic in mosaics]
    for mosaic, size in zip(mosaics, sizes, strict=True):
        (rows, columns), owner = grids[size], mosaic.argmax(0)
        cells = owner.view(rows, 12 // rows, columns, 24 // columns)
        assert (cells == cells[:, :1, :, :1]).all()
    assert [sizes.count(size) / 1000 for size in grids] == pytest.approx([0.3, 0.4, 0.3], abs=0.05)


@both
def test_a_generator_decides_everything_and_inputs_stay(mix):
    images, targets = torch.randn(8, 3, 7, 11), some_targets(8)
    before = images.clone(), targets.clone(), torch.get_rng_state()
    first, second, other = (
        mix(images, targets, ignore_index=-1, generator=torch.Generator().manual_seed(seed))
        for seed in (0, 0, 1)
    )
    assert_close(first, second, rtol=0, atol=0)
    assert not first[0].equal(other[0])
    assert_close((images, targets, torch.get_rng_state()), before, rtol=0, atol=0)


@both
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_images_keep_their_type_and_layout_and_targets_become_float32(mix, dtype, device):
    images = torch.randn(8, 3, 7, 11).to(device, torch.bfloat16, memory_format=torch.channels_last)
    images, targets = mix(images, torch.ones(8, 2, dtype=dtype, device=device))
    assert images.dtype == torch.bfloat16
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert targets.dtype == torch.float32
    assert (targets == 1).all()


@both
def test_compiles_whole(mix):
    compiled = torch.compile(mix, backend="aot_eager", fullgraph=True)
    images, targets, results = torch.randn(8, 3, 6, 6), some_targets(8), []
    for function in (mix, compiled):
        torch.manual_seed(0)
        results.append(function(images, targets, ignore_index=-1))
    assert_close(*results)


@both
def test_bad_input_is_refused(mix):
    images = torch.rand(4, 3, 6, 6)
    with pytest.raises(RuntimeError, match="ignore_index=-1"):
        mix(images, -torch.eye(4))
    with pytest.raises(RuntimeError, match="got NaN"):
        mix(images, torch.full((4, 2), math.nan), ignore_index=-1)
    with pytest.raises(ValueError, match="one_hot"):
        mix(images, torch.arange(4))
    with pytest.raises(ValueError, match="outside"):
        mix(images, torch.eye(4), ignore_index=0)
    with pytest.raises(TypeError, match="floating-point"):
        mix(images.byte(), torch.eye(4))


@pytest.mark.parametrize("alpha", [0, -1, math.inf, math.nan])
def test_a_bad_alpha_is_refused(alpha):
    with pytest.raises(ValueError, match="alpha"):
        mixup(torch.rand(2, 3, 4, 4), torch.eye(2), alpha=alpha)
