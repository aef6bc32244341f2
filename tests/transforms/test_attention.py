import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.transforms import (
    attention_crop,
    attention_crop_and_erase,
    attention_erase,
    mean_attention_crop,
)
from tests.support import no_host_reads

VIEWS = [attention_crop, attention_erase, mean_attention_crop]


def enlarged(one_map, image):
    return F.interpolate(one_map[None, None], image.shape[1:], mode="bilinear")[0, 0]


def literal_crop(image, one_map, theta, padding):
    height, width = image.shape[1:]
    heat = enlarged(one_map, image)
    rows, columns = (heat >= theta * heat.max()).nonzero().unbind(1)
    top = max(int(rows.min()) - round(padding * height), 0)
    bottom = min(int(rows.max()) + 1 + round(padding * height), height)
    left = max(int(columns.min()) - round(padding * width), 0)
    right = min(int(columns.max()) + 1 + round(padding * width), width)
    crop = F.interpolate(image[None, :, top:bottom, left:right], (height, width), mode="bilinear")
    return crop[0], [left, top, right, bottom]


def seeded(seed, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))
grids = st.tuples(st.integers(1, 7), st.integers(1, 7))
thetas = st.sampled_from([0.0, 0.125, 0.5, 0.75, 1.0])


@given(sizes, grids, thetas, st.sampled_from([0, 0.05, 0.1]))
def test_crop_equals_a_loop_over_images(size, grid, theta, padding):
    images, attention = torch.randn(3, 2, *size).double(), torch.rand(3, 1, *grid).double() ** 8
    crops, boxes = attention_crop(
        images, attention, threshold=theta, padding=padding, return_boxes=True
    )
    for b in range(3):
        crop, box = literal_crop(images[b], attention[b, 0], theta, padding)
        assert boxes[b].tolist() == box
        assert_close(crops[b], crop)


@given(sizes, grids, thetas)
def test_erase_equals_a_loop_over_images(size, grid, theta):
    images, attention = torch.randn(3, 2, *size).double(), torch.rand(3, 1, *grid).double() ** 8
    erased, masks = attention_erase(images, attention, threshold=theta, return_masks=True)
    for b in range(3):
        heat = enlarged(attention[b, 0], images[b])
        assert torch.equal(masks[b, 0], heat >= theta * heat.max())
        assert torch.equal(erased[b], images[b] * (heat < theta * heat.max()))


def test_the_test_time_crop_uses_the_mean_map_and_draws_nothing():
    images, attention = torch.randn(2, 3, 60, 80), torch.zeros(2, 2, 6, 8)
    attention[:, 0, 1, 2], attention[:, 1, 3, 4] = 1, 2
    state = torch.get_rng_state()
    crops = mean_attention_crop(images, attention)
    assert torch.equal(state, torch.get_rng_state())
    expected, _ = literal_crop(images[1], attention[1].mean(0), 0.1, 0.05)
    assert_close(crops[1], expected, atol=1e-4, rtol=0)


def test_maps_are_drawn_by_the_square_root_of_their_mass():
    attention = torch.diag(torch.tensor([0.0, 1, 0, 4, 9, 0]))[None, :, None]
    _, masks = attention_erase(
        torch.ones(6000, 1, 1, 6), attention.expand(6000, -1, -1, -1), return_masks=True
    )
    shares = masks.float().mean((0, 1, 2))
    assert_close(shares, torch.tensor([0, 1, 0, 2, 3, 0]) / 6, atol=0.02, rtol=0)
    assert shares[[0, 2, 5]].eq(0).all()


def test_each_image_draws_its_own_threshold_from_the_papers_range():
    images = torch.ones(500, 1, 1, 200)
    ramp = torch.linspace(0, 1, 200).expand(500, 1, 1, 200)
    crop_thetas = attention_crop(images, ramp, padding=0, return_boxes=True)[1][:, 0] / 200
    erase_thetas = attention_erase(images, ramp).mean((1, 2, 3))
    for drawn, bounds in ((crop_thetas, (0.4, 0.6)), (erase_thetas, (0.2, 0.5))):
        assert (drawn.min().item(), drawn.max().item()) == pytest.approx(bounds, abs=0.01)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("value", [0.0, -torch.inf, torch.nan, torch.inf])
def test_empty_or_overflowed_attention_leaves_only_that_image_unchanged(view, value):
    images, attention = torch.randn(2, 3, 37, 53), torch.zeros(2, 3, 5, 7)
    attention[0, 1, 2, 2], attention[1, :, 2, 2] = value, 1
    result = view(images, attention)
    assert torch.equal(result[0], images[0])
    assert not torch.equal(result[1], images[1])


@pytest.mark.parametrize("view", VIEWS)
def test_maps_without_a_positive_value_are_measured_from_their_minimum(view):
    images, attention = torch.randn(3, 3, 40, 56), torch.zeros(3, 2, 5, 7)
    attention[:2, 0, 1, 2], attention[:2, 1, 3, 4] = 1, 2
    maps = attention - torch.tensor([3.0, 8.0])[:, None, None]  # each class has its own bias
    maps[1] = attention[1].where(attention[1] > 0, -5)  # Beside evidence, negatives count as zero.
    torch.manual_seed(1)
    expected = view(images, attention)
    torch.manual_seed(1)
    assert torch.equal(view(images, maps), expected)
    assert [*map(torch.equal, expected, images)] == [False, False, True]


def test_one_map_guides_both_the_crop_and_the_erasing():
    images, attention = (
        torch.rand(32, 1, 8, 8) + 1,
        torch.eye(4).view(1, 4, 2, 2).repeat(32, 1, 1, 1),
    )
    crops, erased = attention_crop_and_erase(
        images, attention, crop_threshold=0.5, erase_threshold=0.3
    )
    parts = F.avg_pool2d(erased, 4).flatten(1).argmin(1)
    assert set(parts.tolist()) == {0, 1, 2, 3}
    for image, part, crop, rest in zip(images, parts, crops, erased, strict=True):
        assert_close(crop, literal_crop(image, attention[0, part], 0.5, 0.1)[0])
        assert torch.equal(rest, image * (enlarged(attention[0, part], image) < 0.3))


@pytest.mark.parametrize("view", [attention_crop, attention_erase])
def test_a_generator_decides_the_draw_and_spares_the_global_state(view, device):
    images = torch.randn(8, 3, 32, 32, device=device)
    attention = torch.rand(8, 4, 4, 4, device=device) ** 8
    state = torch.get_rng_state()
    for where in ("cpu", device):
        with no_host_reads(device):
            a, b, c = (view(images, attention, generator=seeded(s, where)) for s in (1, 1, 2))
        assert torch.equal(a, b)
        assert not torch.equal(a, c)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("view", VIEWS)
def test_views_have_no_gradient_and_leave_their_inputs_alone(view):
    images = torch.randn(2, 3, 16, 16, requires_grad=True)
    attention = torch.randn(2, 3, 4, 4, requires_grad=True)
    before = images.clone(), attention.clone()
    assert not view(images, attention).requires_grad
    assert_close((images, attention), before, atol=0, rtol=0)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_find_the_same_region(view, dtype, device):
    images = torch.randn(2, 3, 64, 300, device=device).to(dtype)
    attention = (torch.rand(2, 3, 32, 32, device=device) ** 200 * 60000).to(dtype)
    torch.manual_seed(1)
    expected = view(images.float(), attention.float()).to(dtype)
    torch.manual_seed(1)
    with torch.autocast(device.type, dtype), no_host_reads(device):
        result = view(images, attention)
    assert_close(result, expected)


@pytest.mark.parametrize("view", VIEWS)
def test_channels_last_is_kept_and_changes_nothing(view):
    images, attention = torch.randn(2, 3, 20, 30), torch.rand(2, 4, 5, 6) ** 30
    torch.manual_seed(1)
    expected = view(images, attention)
    torch.manual_seed(1)
    result = view(*(t.to(memory_format=torch.channels_last) for t in (images, attention)))
    assert_close(result, expected)
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("view", VIEWS)
def test_the_meta_device_shows_no_host_read(view):
    images = torch.empty(2, 3, 20, 30, device="meta")
    result = view(images, torch.empty(2, 4, 5, 6, device="meta"))
    assert (result.shape, result.device) == (images.shape, images.device)


@pytest.mark.slow
def test_one_compiled_graph_serves_every_batch_size():
    def views(images, attention):
        return [view(images, attention) for view in VIEWS]

    compiled = torch.compile(views, fullgraph=True, backend="aot_eager")
    for batch in (2, 5, 7):
        inputs = torch.randn(batch, 3, 20, 30), torch.rand(batch, 4, 5, 6) ** 30
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        torch.manual_seed(1)
        expected = views(*inputs)
        torch.manual_seed(1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(compiled(*inputs), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"images": torch.rand(3, 8, 8)}, ValueError, r"image\[None\]"),
        ({"images": torch.ones(2, 3, 8, 8, dtype=torch.uint8)}, TypeError, "floating-point"),
        ({"attention": torch.rand(1, 4, 2, 2)}, ValueError, r"\(2, M, h, w\), got \(1, 4"),
        ({"threshold": 50}, ValueError, "fraction of the map's maximum"),
        ({"threshold": (0.6, 0.4)}, ValueError, r"\(low, high\)"),
        ({"padding": 16}, ValueError, "fraction of the image's side"),
    ],
)
def test_bad_input_is_explained(change, error, message):
    arguments = {"images": torch.rand(2, 3, 8, 8), "attention": torch.rand(2, 4, 2, 2)}
    with pytest.raises(error, match=message):
        attention_crop(**arguments | change)
