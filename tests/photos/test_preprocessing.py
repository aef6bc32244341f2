"""`Preprocessing` against timm's transform, and large JPEGs against their full decoding."""

import dataclasses
import json
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision.transforms import Compose

from mlcls.photos import Preprocessing, ReadPhoto
from tests.photos.files import GREY, P3, PIXELS, STORED, deep, png, rgb_profile
from tests.support import no_host_reads

PLAIN = Preprocessing((3, 64, 96), (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
SIDES = st.integers(8, 60)


def noise(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="B")
    )


@settings(max_examples=60)
@given(
    photo=st.tuples(SIDES, SIDES),
    size=st.sampled_from([(3, 16, 16), (3, 17, 24), (1, 24, 16), (1, 21, 21)]),
    interpolation=st.sampled_from(["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]),
    crop_pct=st.sampled_from([None, 0.9, 1.0, 1.3]),
    crop_mode=st.sampled_from([None, "squash", "center", "border"]),
)
def test_every_route_gives_timms_tensor_for_a_small_photo(photo, size, **resizing):
    statistics = {"mean": PLAIN.mean[: size[0]], "std": PLAIN.std[: size[0]]}
    preprocessing, image = Preprocessing(size, **statistics, **resizing), noise(*photo)
    theirs = create_transform(size, **statistics, **resizing)
    expected = theirs(image.convert("RGB" if size[0] == 3 else "L"))
    framed = preprocessing.frame(image)
    assert preprocessing.normalize(framed.pixels[None])[0].equal(expected)
    assert preprocessing.transform()(image).equal(expected)
    assert Compose(preprocessing.transform().transforms)(image).equal(expected)
    assert framed.size == photo[::-1]
    assert framed.resized == theirs.transforms[0](image).size[::-1]


def test_a_small_jpeg_is_decoded_in_full(written):
    path = written(noise(1024, 768), "JPEG")
    with Image.open(path) as image:
        assert PLAIN.transform()(path).equal(PLAIN.transform()(np.asarray(image)))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@given(
    photo=st.tuples(st.integers(100, 700), st.integers(100, 700)),
    size=st.sampled_from([(3, 224, 224), (3, 33, 128)]),
    crop_mode=st.sampled_from(["squash", "center", "border"]),
    has_edges=st.booleans(),
)
def test_torchs_kernel_stays_within_a_level_of_pillow(
    interpolation, photo, size, crop_mode, has_edges
):
    resizing = {"interpolation": interpolation, "crop_mode": crop_mode}
    image = noise(*photo).point(lambda level: 255 * (level > 127) if has_edges else level)
    preprocessing = Preprocessing(size, (0,), (1,), **resizing)
    ours = preprocessing.transform()(image)
    theirs = create_transform(size, mean=(0,) * 3, std=(1,) * 3, crop_pct=1.0, **resizing)(image)
    levels = (255 * (ours - theirs)).round().abs()
    assert levels.max() <= 1
    assert levels.mean() < 0.1
    assert preprocessing.normalize(preprocessing.frame(image).pixels[None])[0].equal(ours)


@pytest.fixture(scope="module")
def large():
    """Sides that no scale divides, and edges that a shift by half a pixel moves by 4 levels."""
    return np.asarray(noise(37, 25).resize((1281, 833), Image.Resampling.NEAREST)) // 3 + 100


@pytest.mark.parametrize("orientation", STORED)
def test_a_large_jpeg_is_decoded_small_and_comes_out_alike(orientation, large, written):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation](large))
    path = written(stored, "JPEG", exif=exif, icc_profile=rgb_profile(P3, 1.8), subsampling=0)
    crop_mode = ("squash", "center", "border")[orientation % 3]
    preprocessing = dataclasses.replace(PLAIN, mean=(0,), std=(1,), crop_mode=crop_mode)
    read, resize, *rest = preprocessing.transform().transforms
    assert (upright := read(path)).size == (1281, 833)
    with mock.patch.object(Image.core, "new", wraps=Image.core.new) as allocate:
        framed = preprocessing.frame(path)
    assert max(np.prod(call.args[1]) for call in allocate.call_args_list) < 1281 * 833 / 15
    assert (framed.size, framed.resized) == ((833, 1281), resize(upright).size[::-1])
    tensor = preprocessing.transform()(path)
    assert preprocessing.normalize(framed.pixels[None])[0].equal(tensor)
    assert 255 * (tensor - Compose([resize, *rest])(upright)).abs().mean() < 1.5
    with Image.open(path) as image:
        assert preprocessing.transform()(image).equal(tensor)
        assert image.size == stored.size


def test_augmentation_sees_every_pixel(large, written):
    path, seen = written(Image.fromarray(large), "JPEG"), []

    def mirror(image):
        seen.append(image.size)
        return ImageOps.mirror(image)

    expected = Compose(PLAIN.transform().transforms)(ImageOps.mirror(ReadPhoto()(path)))
    assert PLAIN.transform(mirror)(path).equal(expected)
    changed = PLAIN.transform()
    changed.transforms.insert(1, mirror)
    assert changed(path).equal(expected)
    assert seen == [(1281, 833)] * 2
    with pytest.raises(TypeError, match="Compose"):
        PLAIN.transform([mirror])


def test_a_pickled_transform_keeps_its_options_and_its_short_cut(large, written):
    transform = dataclasses.replace(PLAIN, value_range=(0, 4095)).transform()
    copy = pickle.loads(pickle.dumps(transform))
    assert copy(written(png(deep(GREY, 12)))).equal(transform(Image.fromarray(GREY)))
    path = written(Image.fromarray(large), "JPEG")
    assert copy(path).equal(transform(path))


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_is_pillows_and_a_jpeg_below_it_draws_no_warning(written, monkeypatch):
    path = written(noise(200, 100), "JPEG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    assert PLAIN.frame(path).size == (100, 200)
    with pytest.raises(OSError, match="at most 20,000 pixels, got 1,920 × 96"):
        dataclasses.replace(PLAIN, input_size=(3, 96, 96), crop_mode="center").frame(noise(20, 1))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9_999)
    with pytest.raises(OSError, match="at most 19,998 pixels, got 200 × 100"):
        PLAIN.frame(path)


def test_normalize_stays_on_the_device_and_leaves_its_input(device):
    pixels = torch.tensor(PIXELS, device=device)[None]
    with no_host_reads(device):
        images = PLAIN.normalize(pixels)
    expected = (PIXELS / 255 - PLAIN.mean) / PLAIN.std
    torch.testing.assert_close(images[0].cpu(), torch.tensor(expected).permute(2, 0, 1).float())
    assert images.is_contiguous()
    assert np.array_equal(pixels[0].cpu(), PIXELS)


def test_it_survives_json():
    original = dataclasses.replace(PLAIN, value_range=np.array([0, 4095]), crop_pct=np.float32(1))
    assert Preprocessing(**json.loads(json.dumps(dataclasses.asdict(original)))) == original


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("input_size", v) for v in [224, None, (3, 8), (3, 0, 8), (3, 8.5, 8), (3, 9000, 8)]),
        *(("mean", v) for v in [None, 0.5, "123", (0, 1), [[0]], [np.nan], [10**400], []]),
        *(("std", v) for v in [[0], [-1], [np.inf]]),
        *(("crop_pct", v) for v in [0, 11, "1", np.nan, [1]]),
        *(("crop_mode", v) for v in ["left", [], 0]),
        *(("interpolation", v) for v in ["sharp", None, []]),
        *(("value_range", v) for v in [4095, (1, 1), (0, np.inf), (0, 1, 2), "09", (0, None)]),
        *(("tiles", v) for v in [0, 17, 2.0, True, None, (2, 2)]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_value_is_named(field, value):
    with pytest.raises(ValueError, match=field):
        dataclasses.replace(PLAIN, **{field: value})
