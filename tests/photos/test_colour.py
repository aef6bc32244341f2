"""Colour profiles, against the equations that they stand for."""

import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageCms

from mlcls.photos import ReadPhoto
from tests.photos import files
from tests.photos.files import GREY, P3, PIXELS, SRGB, assert_shows, deep, png, srgb_levels

PROFILE = files.rgb_profile(P3, 1.8)
SHOWN = srgb_levels((PIXELS / 255) ** 1.8 @ (np.linalg.inv(SRGB) @ P3).T)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_an_rgb_profile_is_applied(kind, written):
    assert np.abs(SHOWN - PIXELS).mean() > 10
    path = written(Image.fromarray(PIXELS), kind, lossless=True, icc_profile=PROFILE)
    assert_shows(path, SHOWN, tolerance=1.5)
    assert_shows(path, SHOWN @ [0.299, 0.587, 0.114], tolerance=1.5, channels=1)


def test_the_profile_holds_for_palettes_deep_files_and_under_transparency(written):
    indexed = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    indexed.putpalette(PIXELS.tobytes())
    assert_shows(written(indexed, icc_profile=PROFILE), SHOWN, tolerance=1.5)
    chunk = b"name\0\0" + zlib.compress(PROFILE)
    assert_shows(written(png(deep(PIXELS, 12), sBIT=b"\14" * 3, iCCP=chunk)), SHOWN, tolerance=1.5)
    alpha = GREY[::-1, :, None]
    path = written(png(np.dstack([PIXELS, alpha]), 8, iCCP=chunk))
    assert_shows(path, SHOWN * (alpha / 255) + (255 - alpha), tolerance=2)


@pytest.mark.parametrize("gamma", [1.0, 1.8])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_grey_profile_is_applied(gamma, bits, written):
    ramp = np.arange(256).reshape(16, 16)
    chunk = b"name\0\0" + zlib.compress(files.grey_profile(gamma))
    for values in (ramp, np.dstack([ramp, np.full_like(ramp, 255)])):
        path = written(png(deep(values, bits), bits, iCCP=chunk))
        assert_shows(path, srgb_levels((ramp / 255) ** gamma), tolerance=1)


def test_cmyk_follows_its_profile_or_else_the_plain_formula(written):
    inks = Image.frombytes("CMYK", (10, 6), np.dstack([PIXELS[::-1], GREY // 2]).tobytes())
    lightness = 100 * (1 - GREY // 2 / 255)
    path = written(inks, "TIFF", icc_profile=files.cmyk_profile())
    assert_shows(path, srgb_levels(((lightness + 16) / 116) ** 3), tolerance=2)
    plain = (255 - PIXELS[::-1]) * (1 - GREY[..., None] // 2 / 255)
    assert_shows(written(inks, "TIFF"), plain, tolerance=1)


@pytest.mark.parametrize(
    "profile",
    [b"nonsense", PROFILE[:140], PROFILE[:-30], files.grey_profile(1.0), files.cmyk_profile()],
    ids=["nonsense", "no tags", "cut short", "grey", "CMYK"],
)
def test_a_damaged_or_unfitting_profile_is_ignored_as_by_viewers(profile, written):
    assert_shows(written(Image.fromarray(PIXELS), icc_profile=profile), PIXELS)


def test_a_profile_is_parsed_once_and_srgb_is_never_applied(written):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    transform = ImageCms.ImageCmsTransform
    path = written(Image.fromarray(PIXELS), icc_profile=srgb + b"not seen before")
    with mock.patch.object(transform, "apply", autospec=True, side_effect=transform.apply) as apply:
        ReadPhoto()(path)
        assert apply.call_count == 1  # on trial colours
        assert_shows(path, PIXELS)
        assert apply.call_count == 1
