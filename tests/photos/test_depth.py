"""Files of more than 8 bits a channel."""

import struct

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from mlcls.photos import ReadPhoto
from tests.model.saves import round_trip, tiny
from tests.photos.files import GREY, PIXELS, assert_shows, deep, png, pnm, tiff

WRITERS = {
    "PNG": png,
    "PNM": lambda values: pnm(values, 65535),
    "TIFF": tiff,
    "TIFF, big-endian": lambda values: tiff(values, order=">"),
    "TIFF, compressed": lambda values: tiff(values, compressed=True),
    "TIFF, both": lambda values: tiff(values, order=">", compressed=True),
}
grey_and_colour = pytest.mark.parametrize("shown", [GREY, PIXELS], ids=["grey", "colour"])


@grey_and_colour
@pytest.mark.parametrize("kind", WRITERS)
def test_twelve_bits_in_sixteen_are_refused_until_the_range_is_stated(kind, shown, written):
    assert_shows(written(WRITERS[kind](deep(shown, 16))), shown)
    with pytest.raises(OSError, match="expected values from 0 to 4095"):
        ReadPhoto(value_range=(0, 4095))(written(WRITERS[kind](deep(shown, 16))))
    path = written(WRITERS[kind](deep(shown, 12)))
    with pytest.raises(OSError, match=r"my photo\.jpg.*almost black.*value_range = \(0, 4095\)"):
        ReadPhoto()(path)
    assert_shows(path, shown, value_range=(0, 4095))
    assert_shows(path, shown / 16, tolerance=1, value_range=(0, 65535))


@grey_and_colour
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_the_declared_depth_is_used(bits, shown, written):
    values, white, channels = deep(shown, bits), 2**bits - 1, 1 if shown is GREY else 3
    for content in [
        png(values, sBIT=bytes([bits] * channels)),
        png(values << (16 - bits), sBIT=bytes([bits] * channels)),  # as the standard has it
        tiff(values, {281: [white] * channels}),
        tiff(values, {341: [white] * channels}, compressed=True),
        pnm(values, white),
    ]:
        assert_shows(written(content), shown, tolerance=1)
        with Image.open(written(content)) as image:
            assert_shows(image, shown, tolerance=1)


def test_a_dim_picture_is_not_stretched(written):
    dim = GREY // 5
    for content in [
        tiff(deep(dim, 12), bits=12),
        png(deep(dim, 12), sBIT=b"\14"),
        png(deep(dim, 14) << 2, sBIT=b"\16"),
        png(deep(dim, 16), sBIT=b"\20"),
        pnm(deep(dim, 12), 4095),
    ]:
        assert_shows(written(content), dim)
    assert_shows(written(pnm(deep(dim // 4, 12), 4095)), dim // 4, value_range=(0, 4095))
    for shown in (GREY // 3, 0 * GREY, 255 * (GREY == 255)):
        assert_shows(written(png(deep(shown, 16))), shown)


@pytest.mark.parametrize("maximum", [4000, 65535])
def test_a_maximum_that_is_no_depth_declares_nothing(maximum, written):
    with pytest.raises(OSError, match="almost black"):
        ReadPhoto()(written(tiff(deep(GREY, 11), {281: maximum})))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compressed", [False, True])
def test_zero_can_be_white(compressed, order, written):
    for values, tags in [
        (255 - GREY, {}),
        (deep(255 - GREY, 16), {}),
        (deep(255 - GREY, 12), {281: 4095}),
        (1 - GREY / np.float32(255), {}),
    ]:
        assert_shows(
            written(tiff(values, {262: 0, **tags}, order=order, compressed=compressed)), GREY
        )


def test_pillows_own_table_is_left_alone():
    assert (b"MM", 0, (1,), 1, (16,), ()) not in TiffImagePlugin.OPEN_INFO


@pytest.mark.parametrize(
    ("values", "words"),
    [(GREY / 255, "64-bit floats, 1 for"), (PIXELS / np.float32(255), "32-bit floats, 3 for")],
)
def test_a_tiff_that_pillow_cannot_decode_says_what_it_holds(values, words, written):
    with pytest.raises(OSError, match=words):
        ReadPhoto()(written(tiff(values)))


@grey_and_colour
def test_exactly_the_transparent_value_is_white(shown, written):
    values = deep(shown, 16)
    values[1, 1], values[1, 2] = 1000, 1001
    expected = shown.copy()
    expected[1, 1], expected[1, 2] = 255, 4
    key = struct.pack(">H", 1000) * (1 if shown is GREY else 3)
    assert_shows(written(png(values, tRNS=key)), expected)


@grey_and_colour
@pytest.mark.parametrize("alpha_bits", [12, 16])
def test_deep_alpha_follows_its_own_depth(alpha_bits, shown, written):
    alpha = GREY[::-1, :, None]
    path = written(png(np.dstack([deep(shown, 12), deep(alpha, alpha_bits)])))
    blend = np.atleast_3d(shown) * (alpha / 255) + (255 - alpha)
    assert_shows(path, blend, tolerance=0.51, value_range=(0, 4095))


@pytest.mark.parametrize("order", "<>")
def test_colours_in_separate_planes(order, written):
    twelve = {"values": deep(PIXELS, 12), "tags": {281: [4095] * 3}, "order": order}
    assert_shows(written(tiff(**twelve, planes=True)), PIXELS)
    for compressed in (False, True):
        content = tiff(deep(PIXELS, 16), order=order, planes=True, compressed=compressed)
        assert_shows(written(content), PIXELS)
    with pytest.raises(OSError, match="only the top 8"):
        ReadPhoto()(written(tiff(**twelve, planes=True, compressed=True)))


def test_floats_and_signed_values(written):
    assert_shows(written(tiff(GREY / np.float32(255))), GREY)
    for values, value_range in [
        (GREY.astype(np.float32), (0, 255)),
        (GREY.astype(np.int16) * 8 - 1000, (-1000, 1040)),
        (GREY.astype(np.int32), (0, 255)),
    ]:
        with pytest.raises(OSError, match="value_range"):
            ReadPhoto()(written(tiff(values)))
        for content in (tiff(values), tiff(values, order=">", compressed=True)):
            assert_shows(written(content), GREY, value_range=value_range)
    with pytest.raises(OSError, match="NaN"):
        ReadPhoto()(Image.new("F", (2, 2), np.nan))


def test_the_range_leaves_files_of_eight_bits_alone(written):
    assert_shows(written(png(PIXELS // 32, 8)), PIXELS // 32, value_range=(0, 4095))


def test_the_option_that_the_error_names_works_and_is_saved(written, tmp_path):
    model, path = tiny(), written(png(deep(GREY, 12)))
    with pytest.warns(UserWarning, match=r"model\.backbone\.value_range"):
        assert model.predict([path], on_error="skip") == [None]
    model.backbone.value_range = (0, 4095)
    logits = round_trip(model, tmp_path / "model").predict_logits([path])
    assert logits.equal(model.predict_logits([Image.fromarray(GREY)]))
