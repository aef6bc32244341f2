import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mlcls.transforms import RandomAffine
from tests.support import no_host_reads

RANDOM = RandomAffine(degrees=30, translate=0.1, scale=(0.8, 1.25))


def positions(batch, height, width):
    """Two channels that hold each cell's x and y, from −1 to 1 across the frame."""
    identity = torch.eye(2, 3).expand(batch, 2, 3)
    return F.affine_grid(identity, (batch, 1, height, width), False).permute(0, 3, 1, 2)


def test_a_warp_equals_torchs_affine_grid():
    images = torch.randn(3, 2, 10, 16).double()
    warp = RANDOM.draw(images)
    grid = F.affine_grid(warp.theta.double(), images.shape, align_corners=False)
    assert_close(warp(images), F.grid_sample(images, grid, align_corners=False))


def test_draws_fill_their_ranges_and_do_not_shear_a_wide_image():
    theta = RANDOM.draw(torch.empty(2000, 1, 10, 30)).theta
    motion = theta[:, :, :2].inverse()
    shift = -(motion @ theta[:, :, 2:]) / 2
    to_pixels = torch.diag(torch.tensor([30.0, 10.0]))
    motion = to_pixels @ motion @ to_pixels.inverse()
    zoom = motion.det().sqrt()
    assert_close(motion @ motion.mT, zoom[:, None, None] ** 2 * torch.eye(2))
    angle = motion[:, 0, 1].atan2(motion[:, 0, 0]).rad2deg()
    ranges = (zoom, 0.8, 1.25), (angle, -30, 30), (shift[:, 0], -0.1, 0.1), (shift[:, 1], -0.1, 0.1)
    for drawn, low, high in ranges:
        assert (drawn.min().item(), drawn.max().item()) == pytest.approx((low, high), rel=0.01)


def test_an_image_and_its_map_get_the_same_warp_whatever_is_drawn_between():
    images = positions(4, 64, 96)
    maps = F.avg_pool2d(images, (8, 6))  # cells need not be square
    warp = RANDOM.draw(images)
    warped_maps = F.avg_pool2d(warp(images), (8, 6))
    later = RANDOM.draw(images)
    later(images)
    assert not warp.mask(maps).all()
    # Not quite zero: the corner of a turned cell may take in some fill.
    assert warp.squared_error(maps, warped_maps).max() < 1e-4
    assert later.squared_error(maps, warped_maps).mean() > 1e-2


def test_a_generator_decides_the_draw_and_spares_the_global_state(device):
    images = torch.randn(2, 3, 8, 8, device=device)
    state = torch.get_rng_state()
    for where in ("cpu", device):
        generators = [torch.Generator(where).manual_seed(seed) for seed in (1, 1, 2)]
        with no_host_reads(device):
            a, b, c = (RANDOM.draw(images, generator=g)(images) for g in generators)
        assert torch.equal(a, b)
        assert not torch.equal(a, c)
    assert torch.equal(state, torch.get_rng_state())


def test_precision_layout_and_meta():
    images = torch.randn(2, 3, 300, 8).bfloat16()
    warp = RANDOM.draw(images)
    expected = warp(images.double()).bfloat16()
    with torch.autocast("cpu"):
        result = warp.bfloat16()(images.to(memory_format=torch.channels_last))
    assert_close(result, expected, atol=1e-3, rtol=1e-2)
    assert RANDOM.draw(images.to("meta"))(images.to("meta")).shape == images.shape


def test_a_warp_refuses_another_batch():
    with pytest.raises(ValueError, match="drawn for"):
        RANDOM.draw(torch.rand(1, 3, 8, 8))(torch.rand(4, 3, 8, 8))


def test_the_distribution_is_not_a_transform():
    with pytest.raises(TypeError, match=r"draw\(images\)"):
        RANDOM(torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize(
    "options",
    [{"degrees": -5}, {"degrees": (-5, 5)}, {"translate": 32}, {"scale": 0}, {"scale": (2, 1)}],
)
def test_bad_ranges_are_refused(options):
    with pytest.raises(ValueError, match=f"expected {next(iter(options))}"):
        RandomAffine(**options)
