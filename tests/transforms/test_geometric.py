import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from mlcls.transforms import (
    Compose,
    HorizontalFlip,
    RandomAffine,
    Rotate90,
    Scale,
    Tile,
    Translate,
    VerticalFlip,
    ViewTransform,
)
from tests.support import no_host_reads

TRANSFORMS = [
    HorizontalFlip(),
    VerticalFlip(),
    Rotate90(),
    Scale(0.7),
    Translate(right=0.3, down=-0.25),
]


@pytest.mark.parametrize(
    ("transform", "oracle"),
    [
        (HorizontalFlip(), Image.Transpose.FLIP_LEFT_RIGHT),
        (VerticalFlip(), Image.Transpose.FLIP_TOP_BOTTOM),
        (Rotate90(), Image.Transpose.ROTATE_90),
        (Rotate90(2), Image.Transpose.ROTATE_180),
        (Rotate90(-1), Image.Transpose.ROTATE_270),
        (Compose([HorizontalFlip(), Rotate90()]), Image.Transpose.TRANSPOSE),
    ],
)
def test_flips_and_rotations_equal_pillows_exactly(transform, oracle):
    image = torch.randn(1, 1, 3, 5)
    expected = np.asarray(Image.fromarray(image[0, 0].numpy()).transpose(oracle))
    assert np.array_equal(transform(image)[0, 0], expected)
    assert np.array_equal(transform.on_maps(image)[0, 0], expected)
    assert transform.mask(image).all()


@pytest.mark.parametrize(("factor", "size"), [(6 / 7, (18, 12)), (0.3, (6, 4)), (2, (42, 28))])
def test_scale_resizes_images_as_pillow_does_and_leaves_maps(factor, size):
    image = torch.randn(1, 1, 14, 21)
    expected = Image.fromarray(image[0, 0].numpy()).resize(size, Image.Resampling.BILINEAR)
    assert_close(Scale(factor)(image)[0, 0].numpy(), np.array(expected), atol=1e-5, rtol=0)
    assert Scale(factor).on_maps(image) is image


@given(st.floats(0.01, 2), st.sampled_from([1, 14, 32]), st.integers(1, 99), st.integers(1, 99))
def test_scale_takes_the_nearest_positive_multiple(factor, multiple, height, width):
    scaled = Scale(factor, multiple_of=multiple)(torch.ones(1, 1, height, width))
    allowed = range(multiple, 300, multiple)
    for old, new in zip((height, width), scaled.shape[2:], strict=True):
        assert new in allowed
        assert abs(new - old * factor) < min(abs(side - old * factor) for side in allowed) + 1e-9


def test_tiles_follow_their_image_in_reading_order():
    images = torch.randn(2, 3, 4, 9)
    expected = [
        image[:, top : top + 2, left : left + 3]
        for image in images
        for top in (0, 2)
        for left in (0, 3, 6)
    ]
    assert Tile(2, 3)(images).equal(torch.stack(expected))
    with pytest.raises(ValueError, match="2 × 2 tiles, got 4 × 9; resize"):
        Tile()(images)
    with pytest.raises(ValueError, match="rows to be a positive integer"):
        Tile(0)
    with pytest.raises(ValueError, match="multiple_of to be a positive integer"):
        Scale(0.5, multiple_of=0.5)


@given(st.sampled_from([4, 7, 49]), st.integers(-3, 3), st.integers(-3, 3))
def test_a_shift_by_whole_cells_is_exact(width, right, down):
    maps, shift = torch.randn(1, 1, 5, width), Translate(right=right / width, down=down / 5)
    moved, mask = shift(maps)[0, 0], shift.mask(maps)[0, 0]
    for h in range(5):
        for w in range(width):
            inside = 0 <= h - down < 5 and 0 <= w - right < width
            assert mask[h, w] == inside
            assert moved[h, w] == (maps[0, 0, h - down, w - right] if inside else 0)


@pytest.mark.parametrize("pixels", [-23, -5, 3, 8, 23])
def test_any_shift_means_the_same_on_a_map_as_on_its_image(pixels):
    maps, shift = torch.randn(1, 2, 3, 3), Translate(right=pixels / 24)
    image = maps.repeat_interleave(8, 3)
    assert_close(shift(maps), shift(image).unflatten(3, (3, 8)).mean(4))
    assert torch.equal(shift.mask(maps), shift.mask(image).unflatten(3, (3, 8)).all(4))


def test_composition_remembers_what_left_the_frame():
    there_and_back = Compose([Translate(right=0.25), Translate(right=-0.25), HorizontalFlip()])
    assert there_and_back.mask(torch.randn(1, 1, 1, 4)).flatten().tolist() == [0, 1, 1, 1]


def test_a_users_transform_gets_its_mask_from_the_zero_fill():
    class HideTopHalf(ViewTransform):
        def forward(self, images):
            return images * (torch.arange(images.shape[2]) >= images.shape[2] / 2)[:, None]

    maps, other = torch.randn(2, 2, 3, 4, 5)
    expected = (maps - other)[:, :, 2:].square().mean((2, 3))
    assert_close(HideTopHalf().squared_error(maps, other), expected)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_precision_layout_and_device(transform, device):
    images = (300 * torch.randn(2, 3, 12, 20, device=device)).half()
    expected = transform(images.double())
    with no_host_reads(device), torch.autocast(device.type):
        result = transform(images.to(memory_format=torch.channels_last))
    assert_close(result, expected.half(), atol=1, rtol=1e-3)
    assert transform(images.to("meta")).shape == expected.shape


def test_one_compiled_graph_serves_every_batch_size():
    transform = Compose(TRANSFORMS)
    compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
    for batch in (2, 5, 7):
        images = torch.randn(batch, 3, 12, 20)
        torch._dynamo.mark_dynamic(images, 0)
        with torch._dynamo.config.patch(error_on_recompile=batch > 2):
            assert_close(compiled(images), transform(images))


@pytest.mark.slow
def test_compiled_transforms_follow_a_change_of_image_size():
    transform = Compose(TRANSFORMS)
    compiled = torch.compile(lambda images: transform(images), fullgraph=True, backend="aot_eager")
    for size in ((12, 20), (17, 30)):
        images = torch.randn(2, 3, *size)
        assert_close(compiled(images), transform(images))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Rotate90(90), ValueError, "not degrees"),
        (lambda: Rotate90(0.5), ValueError, "integer"),
        (lambda: Scale(192), ValueError, "192 / 224"),
        (lambda: Scale(0), ValueError, "ratio"),
        (lambda: Translate(right=32), ValueError, "32 / 224"),
        (lambda: Translate(down=float("nan")), ValueError, "between -1 and 1"),
        (lambda: Compose([RandomAffine()]), TypeError, r"draw\(images\)"),
        (lambda: Scale(2)(torch.rand(3, 4, 4)), ValueError, "pass a batch"),
        (lambda: Scale(2)(torch.ones(1, 3, 4, 4, dtype=torch.uint8)), TypeError, "floating"),
        (lambda: ViewTransform()(torch.rand(1, 3, 4, 4)), NotImplementedError, "define forward"),
    ],
)
def test_bad_input_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()
