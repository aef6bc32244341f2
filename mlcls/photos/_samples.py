"""What Pillow leaves out of a deep file: its declared depth, and the low bytes of its colours."""

import sys
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

if TYPE_CHECKING:
    from PIL.ImageFile import _Tile as Tile

FULL = 65535

_FORMATS = ("PNG", "PPM", "TIFF")
# A tile's layout, such as "RGB;16B", ends in its byte order: big, little or native.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Tiff(TiffImagePlugin.TiffImageFile):
    """Opens one more kind of file than Pillow does, and says what the other kinds hold."""

    def _setup(self) -> None:
        tags, bits = self.tag_v2, tiff_tag(self, Tag.BitsPerSample)
        # Pillow knows 16-bit grey in which zero is white from little-endian files alone.
        if is_negative := bits == 16 and tags.get(Tag.PhotometricInterpretation) == 0:
            tags[Tag.PhotometricInterpretation] = 1
        try:
            super()._setup()
        except SyntaxError as error:
            kind = "floats" if tiff_tag(self, Tag.SampleFormat) == 3 else "integers"
            raise ValueError(
                f"Pillow cannot decode this TIFF of {bits}-bit {kind}, "
                f"{tags.get(Tag.SamplesPerPixel, 1)} for each pixel ({error}); save it with 8 or "
                "16 bits, or in grey with 32-bit floats"
            ) from None
        if is_negative:
            tags[Tag.PhotometricInterpretation] = 0


def mend_decoding(image: Image.Image) -> None:
    """Put right how Pillow is about to decode four kinds of file."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in _FORMATS or not image.tile:
        return
    first, layout = image.tile[0], _layout(image.tile[0])
    if layout in ("L;2", "L;4") and "transparency" in image.info:  # It scales the pixels alone.
        image.info["transparency"] *= 255 // (2 ** int(layout[-1]) - 1)
    elif first.codec_name == "ppm" and first.args == ("RGB", FULL):  # It would round to 8 bits.
        image.tile = [first._replace(codec_name="raw", args="RGB;16B")]
    elif first.codec_name == "libtiff" and layout.endswith(("BF", "BS")):  # It would swap twice.
        image.tile = [_with_layout(first, layout.replace("B", "N"))]
    elif layout == "R" and is_deep_colour(image):  # It takes separate planes for 8-bit ones.
        order = "B" if vars(image)["tag_v2"].prefix == b"MM" else "L"
        image.tile = [_with_layout(tile, f"{_layout(tile)};16{order}") for tile in image.tile]


def is_deep_colour(image: Image.Image) -> bool:
    if image.mode not in ("RGB", "RGBA") or image.format not in _FORMATS:
        return False
    bits = tiff_tag(image, Tag.BitsPerSample)
    return bits == 16 or any(";16" in _layout(tile) for tile in getattr(image, "tile", ()))


def is_scaled_by_pillow(image: Image.Image) -> bool:
    """Whether this is an undecoded PGM file whose maxval declares a depth."""
    tiles = getattr(image, "tile", ()) if image.format == "PPM" else ()
    return any(tile.codec_name.startswith("ppm") and tile.args[-1] != FULL for tile in tiles)


def tiff_tag(image: Image.Image, tag: Tag) -> float | None:
    value = getattr(image, "tag_v2", {}).get(tag)
    return max(value) if isinstance(value, tuple) else value


def declared_white(image: Image.Image) -> int | None:
    """The highest value of the bit depth that a TIFF or an undecoded PNG declares."""
    if image.format == "PNG" and (file := getattr(image, "fp", None)):
        file.seek(8)
        chunks = PngImagePlugin.ChunkStream(file)
        while (chunk := chunks.read())[0] != b"IDAT":
            name, start, length = chunk
            if name == b"sBIT" and length:  # Alpha's bits follow those of grey or of the colours.
                bits = max(file.read(3 if length > 2 else 1))
                return 2**bits - 1 if 0 < bits <= 16 else None
            file.seek(start + length + 4)
    if tiff_tag(image, Tag.BitsPerSample) == 12:
        return 4095
    # Writers also fill these tags with 65,535 unasked, or with the maximum of this one picture.
    maxima = [tiff_tag(image, tag) for tag in (Tag.MaxSampleValue, Tag.SMaxSampleValue)]
    return next((2**bits - 1 for bits in range(8, 16) if 2**bits - 1 in maxima), None)


def low_bytes(image: Image.Image) -> Image.Image | None:
    """An undecoded twin of a deep colour image that gives the other byte, if Pillow can."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return None
    layout, planes = _layout(image.tile[0]), tiff_tag(image, Tag.PlanarConfiguration) == 2
    if layout.startswith("RGBa") or (planes and image.tile[0].codec_name == "libtiff"):
        return None
    twin = Image.open(image.fp)
    twin.seek(image.tell())
    if layout == "LA;16B":  # Its four bytes, read as four channels.
        twin.tile = [_with_layout(tile, "RGBA") for tile in image.tile]
        return Image.fromarray(np.asarray(twin)[..., [1, 1, 1, 3]])
    order = _OTHER_ORDER[layout[-1]]
    twin.tile = [_with_layout(tile, _layout(tile)[:-1] + order) for tile in image.tile]
    return twin


def _layout(tile: "Tile") -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_layout(tile: "Tile", layout: str) -> "Tile":
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
