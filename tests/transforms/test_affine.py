import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.transforms import v2
from torchvision.transforms.functional import _get_inverse_affine_matrix

from mlcls.losses import AttentionConsistencyLoss
from mlcls.transforms import AffineWarp, RandomAffine, attention_crop
from tests.support import no_host_reads

RANDOM = RandomAffine(degrees=30, translate=0.1, scale=(0.8, 1.25))
EVERYTHING = RandomAffine(degrees=30, translate=0.1, scale=(0.8, 1.25), crop=(0.5, 1), flip=0.5)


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
            a, b, c = (EVERYTHING.draw(images, generator=g)(images) for g in generators)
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
    [
        {"degrees": -5},
        {"degrees": (-5, 5)},
        {"translate": 32},
        {"scale": 0},
        {"scale": (2, 1)},
        {"crop": 224},
        {"crop": (0, 1)},
        {"ratio": (2, 1)},
        {"flip": True},
        {"flip": 50},
    ],
)
def test_bad_ranges_are_refused(options):
    with pytest.raises(ValueError, match=f"expected {next(iter(options))}"):
        RandomAffine(**options)


def test_a_seed_gives_the_draws_of_release_0_3():
    generator = torch.Generator().manual_seed(7)
    _, second = (RANDOM.draw(torch.empty(1, 1, 8, 12), generator=generator) for _ in range(2))
    expected = [0.969553, 0.185762, 0.103958, -0.417965, 0.969553, -0.099286]
    assert_close(second.theta.flatten(), torch.tensor(expected), atol=1e-5, rtol=0)


def test_random_crops_stay_inside_and_fill_their_ranges():
    theta = RandomAffine(crop=(0.3, 1), flip=0.25).draw(torch.empty(4000, 1, 10, 30)).theta
    width, height = theta[:, 0, 0].abs(), theta[:, 1, 1]
    reach = theta[..., 2].abs() + torch.stack([width, height], dim=1)
    assert reach.max() <= 1 + 1e-6
    assert (theta[..., 2].mean(0).abs() < 0.01).all()
    assert (theta[:, 0, 0] < 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    for drawn, ends in (width * height, (0.3, 1)), (width / height, (3 / 4, 4 / 3)):
        assert (drawn.min().item(), drawn.max().item()) == pytest.approx(ends, rel=0.01)
    assert reach[width * height < 0.35].amax(0).tolist() == pytest.approx([1, 1], abs=0.01)


def test_each_image_is_mirrored_or_not():
    images = torch.randn(16, 2, 8, 8)
    view = RandomAffine(flip=0.5).draw(images)(images)
    same, mirrored = ((view - to).abs().amax((1, 2, 3)) < 1e-5 for to in (images, images.flip(-1)))
    assert (same ^ mirrored).all()
    assert 0 < same.sum() < 16


def assert_describes(warp, images, view, border=0):
    """The warp gives the library's own view, and maps that follow the images cost nothing."""
    inner = (..., slice(border, -border or None), slice(border, -border or None))
    assert_close(warp(images)[inner], view[inner], atol=1e-3, rtol=0)
    maps, other = (F.avg_pool2d(batch[:, :2], 8) for batch in (images, view))
    assert warp.mask(maps).flatten(1).any(1).all()
    assert AttentionConsistencyLoss(warp)(maps, other) < 1e-3


def scene(batch=3):
    """Two channels of positions, whose maps follow any warp, and one of noise."""
    return torch.cat([positions(batch, 64, 96), torch.rand(batch, 1, 64, 96)], dim=1)


@given(st.integers(0, 1000), st.sampled_from([None, (64, 64), (96, 128)]))
def test_boxes_describe_torchvisions_resized_crop(seed, size):
    torch.manual_seed(seed)
    images, flipped, boxes, crops = scene(), [True, False, True], [], []
    for image, flip in zip(images, flipped, strict=True):
        top, left, height, width = v2.RandomResizedCrop.get_params(image, (0.3, 1), (1, 2))
        sides = size or (64, 96)
        crop = v2.functional.resized_crop(image, top, left, height, width, sides, antialias=False)
        boxes.append([left, top, left + width, top + height])
        crops.append(crop.flip(-1) if flip else crop)
    warp = AffineWarp.from_boxes(boxes, (64, 96), output_size=size, flipped=flipped)
    assert_describes(warp, images, torch.stack(crops), border=2)


def test_boxes_describe_the_attention_crop(device):
    images, attention = scene().to(device), torch.rand(3, 1, 4, 6, device=device) ** 20
    with no_host_reads(device):
        crops, boxes = attention_crop(images, attention, return_boxes=True)
        warp = AffineWarp.from_boxes(boxes, images.shape[-2:])
    assert_describes(warp, images, crops, border=3)


@given(st.integers(0, 1000), st.sampled_from([None, [40, 20]]))
def test_it_follows_torchvisions_random_affine(seed, center):
    torch.manual_seed(seed)
    augment = v2.RandomAffine(40, (0.1, 0.1), (0.9, 1.3), [-9, 9, -9, 9], 2, None, center)
    images = scene()
    draws = [augment.make_params([image]) for image in images]
    views = torch.stack([*map(augment.transform, images, draws)])
    draws = [draw | {"center": center} for draw in draws]
    assert_describes(AffineWarp.from_torchvision(draws, (64, 96)), images, views)


@pytest.mark.parametrize(("shear", "both"), [(10, [10, 0]), ([10], [10, 10]), ([4, -7], [4, -7])])
def test_one_torchvision_draw_or_matrix_serves_a_whole_batch(shear, both):
    images, draw = scene(), {"angle": 20, "translate": [5, -3], "scale": 1.2, "shear": shear}
    view = v2.functional.affine(images, **draw, interpolation=2)
    matrix = _get_inverse_affine_matrix([0, 0], 20, [5, -3], 1.2, both)
    for affine in draw, matrix, torch.tensor([matrix] * 3):
        assert_describes(AffineWarp.from_torchvision(affine, (64, 96)), images, view)


@pytest.mark.parametrize(
    ("build", "border"),
    [
        (
            lambda K: K.RandomAffine(40, (0.1, 0.1), (0.9, 1.3), shear=10, p=1, align_corners=True),
            0,
        ),
        (lambda K: K.RandomResizedCrop((48, 64), (0.4, 1)), 2),
        (lambda K: K.RandomHorizontalFlip(), 0),
        (lambda K: K.AugmentationSequential(K.RandomVerticalFlip(), K.RandomRotation(30)), 0),
    ],
    ids=["affine", "crop", "flip", "sequence"],
)
def test_it_follows_kornia(build, border):
    augment, images = build(pytest.importorskip("kornia.augmentation")), scene(6)
    view = augment(images)
    for matrix in augment.transform_matrix, augment.transform_matrix[:, :2]:
        warp = AffineWarp.from_kornia(matrix, (64, 96), output_size=view.shape[-2:])
        assert_describes(warp, images, view, border)


@pytest.mark.parametrize(
    ("constructor", "arguments", "message"),
    [
        ("from_boxes", ([[30, 30, 20, 20]], 64), r"left \+ width"),
        ("from_boxes", ([[70, 10, 90, 30]], 64), "overlap the image"),
        ("from_torchvision", ((5.0, (0, 0), 1.0, (0.0, 0.0)), 64), "by name"),
        ("from_boxes", ([[0, 0, 20]], 64), r"\(B, 4\)"),
        ("from_boxes", ([0, 0, 20, torch.inf], 64), "finite"),
        ("from_boxes", ([0, 0, 20, 20], (3, 64, 64)), r"shape\[-2:\]"),
        ("from_torchvision", ({"angle": 10}, 64), "other sign"),
        ("from_torchvision", (torch.eye(3)[None], 64), "six numbers"),
        ("from_kornia", ([[1, 0, 0], [0, 1, 0], [1e-3, 0, 1]], 64), "perspective"),
        ("from_kornia", (torch.zeros(2, 2, 3), 64), "inverted"),
        ("from_kornia", (None, 64), "after calling"),
    ],
)
def test_a_draw_in_another_form_is_refused(constructor, arguments, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        getattr(AffineWarp, constructor)(*arguments)
