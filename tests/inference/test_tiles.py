"""The whole image and its windows are scored, and their logits pooled."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, JpegImagePlugin
from torch.testing import assert_close

from mlcls.inference import pool_tiles
from mlcls.photos import Preprocessing
from tests.model.saves import tiny


def smooth(width, height):
    coarse = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def crops(image, tiles):
    side = 1.24 / tiles
    starts = np.linspace(0, 1 - side, tiles)
    corners = [(x, y, x + side, y + side) for y in starts for x in starts]
    return [image.crop(np.rint(np.multiply(box, image.size * 2)).tolist()) for box in corners]


@pytest.mark.parametrize("tiles", [2, 3, 4])
def test_windows_are_overlapping_crops_of_an_image_that_is_decoded_once(tiles, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright, path = smooth(1200, 1600), tmp_path / "large.jpg"
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)
    preprocessing = Preprocessing((3, 64, 48), (0,), (1,), tiles=tiles)
    jpeg = JpegImagePlugin.JpegImageFile
    with mock.patch.object(jpeg, "load_end", autospec=True) as decoded:
        framed = preprocessing.frame(path)
    [((image,), _)] = decoded.call_args_list
    assert 1.6 * framed.enlarged.shape[0] <= image.width <= 400
    views = [framed.pixels, *preprocessing.windows(framed.enlarged[None])[0]]
    for view, crop in zip(views, [upright, *crops(upright, tiles)], strict=True):
        assert np.abs(view.numpy() - np.asarray(crop.resize((48, 64)), int)).mean() < 2.5


@given(st.integers(2, 16), st.integers(1, 30), st.integers(1, 30))
def test_windows_leave_out_no_pixel(tiles, height, width):
    preprocessing = Preprocessing((1, height, width), (0,), (1,), tiles=tiles)
    places = torch.arange(math.prod(shape := preprocessing.shapes[1])).view(1, *shape)
    windows = preprocessing.windows(places)
    assert windows.shape == (1, tiles**2, height, width, 1)
    assert min(height, width) < 8 or len(windows.unique()) == places.numel()


@pytest.mark.parametrize(("tiles", "say"), [(2, 0.5), (3, 0.25), (4, 0), (7, 0)])
def test_the_pooling_follows_its_equation(tiles, say):
    logits = 5 * torch.randn(3, 1 + tiles**2, 6)
    for views, pooled in zip(logits.mT.flatten(0, 1), pool_tiles(logits).flatten(), strict=True):
        whole, *windows = views.tolist()
        best = sorted(windows if say else [whole, *windows])[-4:]
        expected = say * whole + (1 - say) * math.log(sum(map(math.exp, best)) / 4)
        assert pooled == pytest.approx(expected, abs=1e-5)
    assert_close(pool_tiles(torch.full_like(logits, 200)), torch.full((3, 6), 200.0))


@pytest.mark.parametrize("batch_size", [None, 3, 11])
def test_every_call_pools_the_views_of_each_image(batch_size, photos, device):
    model, sizes = tiny(prior=0.5).to(device).eval(), []
    images, options = [smooth(90, 70), *photos[:2]], {"batch_size": batch_size, "amp": False}
    plain = model.predict_logits(images)
    model.tiles = 2
    preprocessing, expected = model.backbone.preprocessing, []
    for framed in map(preprocessing.frame, images):
        windows = preprocessing.windows(framed.enlarged[None])[0]
        expected.append(model(preprocessing.normalize(windows.to(device))).logits.exp().mean(0))
    expected = (plain + torch.stack(expected).log().detach().cpu()) / 2
    model.backbone.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert_close(model.predict_logits(images, **options), expected, atol=1e-4, rtol=0)
    assert sum(sizes) == 15
    assert max(sizes) <= (batch_size or 32)
    with pytest.warns(UserWarning, match="skipped"):
        skipped, *rest = model.predict_stream([b"", *images], on_error="skip", **options)
    assert skipped is None
    assert_close(torch.stack([one.probabilities for one in rest]), expected.sigmoid())


def test_what_needs_the_whole_image_refuses_tiles(photos):
    model = tiny()
    model.tiles = 3
    for method in (model.locate, model.encode):
        with pytest.raises(
            ValueError, match=rf"tiles=3; set model.tiles = 1 for {method.__name__}"
        ):
            method(photos)
