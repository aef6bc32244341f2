"""Orientation, transparency, bad files, and images that belong to the caller."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlcls.photos import ReadPhoto
from tests.photos.files import GREY, P3, PIXELS, STORED, assert_shows, deep, png, rgb_profile, tiff

RGBA = np.dstack([PIXELS, np.full_like(GREY, 255)])


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(orientation, written):
    stored, tags = STORED[orientation], {274: orientation}
    palette = {262: 3, 320: [*range(0, 65536, 257)] * 3}
    for content, shown in [
        (tiff(stored(GREY), tags), GREY),
        (tiff(stored(GREY), tags | palette), GREY),
        (tiff(stored(RGBA), tags), PIXELS),
        (tiff(stored(deep(GREY, 16)), tags), GREY),
        (tiff(stored(PIXELS), tags, compressed=True), PIXELS),
        (tiff(stored(deep(PIXELS, 12)), tags | {281: [4095] * 3}), PIXELS),
        (png(stored(deep(GREY, 16)), eXIf=exif_of(orientation).tobytes()[6:]), GREY),
    ]:
        assert_shows(written(content), shown)
        with Image.open(written(content)) as image:
            assert_shows(image, shown)
    image = Image.fromarray(stored(PIXELS))
    assert_shows(written(image, "WEBP", lossless=True, exif=exif_of(orientation)), PIXELS)


def test_a_tag_of_the_wrong_type_does_not_hide_the_orientation(written):
    entries = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0" + entries + bytes(4)
    path = written(Image.fromarray(np.rot90(GREY)), "JPEG", quality=100, exif=exif)
    assert_shows(path, GREY, tolerance=2)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"no exif here", b"II*\0", b"II*\0\xff\xff\0\0", exif_of(9)])
def test_unreadable_exif_leaves_the_picture(kind, exif, written):
    assert_shows(written(Image.fromarray(PIXELS), kind, lossless=True, exif=exif), PIXELS)


def test_what_is_transparent_is_white(written):
    alpha = PIXELS[..., 1:2]
    for colours in (PIXELS, GREY[..., None]):
        blend = colours * (alpha / 255) + (255 - alpha)
        assert_shows(written(png(np.dstack([colours, alpha]), 8)), blend, tolerance=0.51)
    for bits in (1, 2, 4, 8):
        values = GREY >> (8 - bits)
        key = int(values[0, 1]) if bits > 1 else 0
        shown = np.where(values == key, 255, values * (255 // (2**bits - 1)))
        assert_shows(written(png(values, bits, tRNS=struct.pack(">H", key))), shown)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow_is_read(mode, channels):
    picture = ReadPhoto(channels)(Image.new(mode, (3, 2)))
    assert (picture.size, picture.mode) == ((3, 2), "RGB" if channels == 3 else "L")


def test_reading_twice_changes_nothing_more(written):
    options = {"exif": exif_of(6), "icc_profile": rgb_profile(P3, 1.8), "transparency": (255,) * 3}
    once = ReadPhoto()(written(Image.fromarray(PIXELS), **options))
    assert_shows(once, np.asarray(once))


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "GIF"])
def test_threads_share_an_image_and_leave_it_as_it_was(kind, decoded, written):
    source = Image.fromarray(PIXELS).convert("P" if kind in ("PNG", "GIF") else "RGB")
    path = written(source, kind, exif=exif_of(6), transparency=0)
    with Image.open(path) as image, Image.open(path) as untouched:
        if decoded:
            image.load()
        with ThreadPoolExecutor(4) as threads:
            pictures = list(threads.map(ReadPhoto(), [image] * 8))
        assert all(picture == ReadPhoto()(path) for picture in pictures)
        assert image.tobytes() == untouched.tobytes()
        assert (image.size, image.info) == (untouched.size, untouched.info)
        assert image.getpalette("RGBA") == untouched.getpalette("RGBA")
        assert image.getexif() == untouched.getexif()


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "GIF"])
def test_a_path_gives_the_first_frame_and_an_image_its_current_one(kind, written):
    second = [Image.fromarray(255 - GREY)]
    path = written(Image.fromarray(GREY), kind, save_all=True, append_images=second)
    assert_shows(path, GREY)
    with Image.open(path) as image:
        assert_shows(image, GREY)
        image.seek(1)
        assert_shows(image, 255 - GREY)


def encoded(kind):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "an empty file"),
        (b"<html>", "starts with b'<html>'"),
        (encoded("JPEG")[:-20], "truncated"),
        (encoded("PNG")[:-60], "truncated"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC.*pillow-heif"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC.*pillow-heif"),
        (png(GREY, 8, size=(20_000, 20_000)), "400000000 pixels.*MAX_IMAGE_PIXELS"),
        (
            encoded("JPEG").replace(struct.pack(">BHH", 8, 6, 10), b"\x08\xea\x60\xea\x60"),
            "at most 178,956,970 pixels, got 60,000 × 60,000.*MAX_IMAGE_PIXELS",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(content, cause, written):
    with pytest.raises(OSError, match=rf"cannot read the photo .*my photo\.jpg: .*{cause}"):
        ReadPhoto()(written(content))


def test_other_mistakes_are_named(written, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ReadPhoto()("nowhere.jpg")
    with pytest.raises(OSError, match=tmp_path.name):
        ReadPhoto()(tmp_path)
    with Image.open(written(encoded("JPEG"))) as closed:
        pass
    with pytest.raises(OSError, match=r"my photo\.jpg: its file was closed"):
        ReadPhoto()(closed)
    with pytest.raises(OSError, match=r"of 6 bytes: .*starts with b'<html>'"):
        ReadPhoto()(b"<html>")
    for wrong in (PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS[None], PIXELS[0, 0]):
        with pytest.raises(TypeError, match=r"uint8 array of shape \(H, W\)"):
            ReadPhoto()(wrong)
    with pytest.raises(TypeError, match="got Tensor"):
        ReadPhoto()(torch.tensor(PIXELS))


def test_bytes_and_arrays_are_read_as_their_files_are(written):
    content = written(Image.fromarray(STORED[6](PIXELS)), exif=exif_of(6)).read_bytes()
    for photo in (content, bytearray(content), memoryview(content), PIXELS):
        assert_shows(photo, PIXELS)
    assert_shows(PIXELS[..., ::-1], PIXELS[..., ::-1])
    assert_shows(GREY, GREY)
    assert_shows(GREY[..., None], GREY)
    assert_shows(np.dstack([PIXELS, 0 * GREY]), np.full_like(PIXELS, 255))


def test_a_lack_of_memory_is_called_so(written):
    path = written(encoded("JPEG"))
    with (
        mock.patch.object(Image.core, "new", side_effect=MemoryError),
        pytest.raises(OSError, match=r"my photo\.jpg: there is not enough memory"),
    ):
        ReadPhoto()(path)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "GIF"]), st.data())
def test_a_damaged_file_gives_a_picture_or_an_os_error(tmp_path_factory, kind, data):
    content, path = bytearray(encoded(kind)), tmp_path_factory.getbasetemp() / "damaged"
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        outcome = ReadPhoto()(path).mode
    except OSError as error:
        outcome = str(error)
    assert outcome == "RGB" or str(path) in outcome
