"""From any kind of photo to a PIL image, decoded as late as possible."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import IO

import numpy as np
from PIL import Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from mlcls.photos._samples import Tiff

Photo = str | os.PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# A PIL image reads its file lazily, which two threads must not do at once.
_LOCKS = [Lock() for _ in range(61)]


@contextmanager
def opened(photo: Photo) -> Iterator[Image.Image]:
    """An undecoded image of our own, or the caller's decoded one. Errors within name the file."""
    _check_kind(photo)
    try:
        if isinstance(photo, Image.Image):
            with _LOCKS[id(photo) % len(_LOCKS)]:
                yield _borrowed(photo)
        elif isinstance(photo, np.ndarray):
            yield Image.fromarray(photo[..., 0] if photo.shape[2:] == (1,) else photo)
        elif isinstance(photo, str | os.PathLike):
            # Given a path, Pillow maps a raw TIFF into memory, and scrambles a turned one.
            with open(photo, "rb") as file:
                yield _open(file)
        else:
            yield _open(io.BytesIO(photo))
    except FileNotFoundError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen types for damaged files.
        reason = "there is not enough memory for it" if isinstance(error, MemoryError) else error
        raise OSError(f"cannot read the photo {_name(photo)}: {reason}") from error


def _check_kind(photo: object) -> None:
    if not isinstance(photo, Photo):
        raise TypeError(
            "expected a path, the bytes of a file, a PIL image or a uint8 array, got "
            f"{type(photo).__name__}; for prepared tensors, call the model itself"
        )
    if isinstance(photo, np.ndarray) and (
        photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in [(), (1,), (3,), (4,)]
    ):
        raise TypeError(
            "expected a uint8 array of shape (H, W), (H, W, 3) in RGB or (H, W, 4) in RGBA, got "
            f"{photo.dtype} of shape {photo.shape}; for more than 8 bits, use Image.fromarray"
        )


def check_pixels(width: int, height: int) -> None:
    """Refuse what `Image.open` would, so that one setting holds for the whole program."""
    if Image.MAX_IMAGE_PIXELS is not None and width * height > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(
            f"expected at most {2 * Image.MAX_IMAGE_PIXELS:,} pixels, got {width:,} × {height:,}; "
            "the limit is twice PIL.Image.MAX_IMAGE_PIXELS, which you can raise"
        )


def _name(photo: Photo) -> object:
    if isinstance(photo, np.ndarray):
        return f"of shape {photo.shape}"
    if isinstance(photo, bytes | bytearray | memoryview):
        return f"of {len(photo):,} bytes"
    return getattr(photo, "filename", None) or photo


def _open(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    start = file.read(12)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):  # Image.open warns of sizes that cameras reach.
        image = JpegImagePlugin.JpegImageFile(file)
        check_pixels(*image.size)
        image.decodermaxblock = 2**20  # It is faster, and takes Python's lock less often.
        return image
    if start[:4] in TiffImagePlugin.PREFIXES:
        tiff = Tiff(file)
        check_pixels(*tiff.size)
        return tiff
    Image.init()  # Otherwise a thread can miss a format that another is just registering.
    try:
        return Image.open(file)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} The limit is twice PIL.Image.MAX_IMAGE_PIXELS") from None
    except UnidentifiedImageError:
        if start[4:8] == b"ftyp" and start[8:] in _HEIC_BRANDS:
            raise ValueError(
                "it is a HEIC file; install pillow-heif, and call "
                "pillow_heif.register_heif_opener() before reading it"
            ) from None
        raise ValueError(
            "expected a picture in a format that Pillow reads, got "
            + (f"a file that starts with {start!r}" if start else "an empty file")
        ) from None


def _borrowed(photo: Image.Image) -> Image.Image:
    """Open an undecoded image again, so that it is read as its path is and stays as it was."""
    if getattr(photo, "tile", None):
        if (file := getattr(photo, "fp", None)) is None:
            raise ValueError("its file was closed before it was decoded; pass its path")
        as_opened = photo.tell() == 0 and not getattr(photo, "decoderconfig", None)
        if photo.format == "TIFF" or (as_opened and photo.format in ("JPEG", "MPO", "PNG", "PPM")):
            image = _open(file)
            image.seek(photo.tell())
            image.info = photo.info.copy()
            return image
    photo.load()
    return photo
