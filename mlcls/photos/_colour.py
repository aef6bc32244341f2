"""From any colour mode and profile to sRGB over white."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

Conversion = Callable[[Image.Image], Image.Image]


def in_srgb(image: Image.Image) -> Image.Image:
    """An 8-bit image in mode L or RGB. The given one is left as it is, and may be returned."""
    profile, alpha = image.info.get("icc_profile"), None
    grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        # Converting writes the transparency into the palette of its source, hence the copy.
        image = (image.convert("LA") if image.mode == "La" else image.copy()).convert("RGBA")
        alpha = image.getchannel("A")
    mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if isinstance(profile, bytes):
        # Pillow widens some grey files to RGB, and keeps their profile.
        if mode == "RGB" and profile[16:20] == b"GRAY" and not np.diff(np.asarray(image)).any():
            image = image.convert("L")
        if conversion := _to_srgb(profile, image.mode):
            image = conversion(image)
    if alpha is not None:  # The colours under transparent pixels are arbitrary.
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Conversion | None:
    """None for sRGB itself, and for what viewers ignore: a damaged profile, or another mode's."""
    # The optimised transform is coarse in the shadows of grey, which needs only 256 values.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        source, srgb = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        conversion = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags).apply
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return conversion
    if mode == "L":
        levels = conversion(Image.frombytes("L", (256, 1), bytes(range(256)))).convert("L")
        return lambda image: image.point(list(levels.tobytes()))
    # Profiles of sRGB come under many names, so tell them by what they do.
    colours = (17 * np.indices((16, 16, 16)).T.reshape(64, 64, 3)).astype(np.uint8)
    change = np.asarray(conversion(Image.fromarray(colours)), int) - colours
    return conversion if np.abs(change).max() > 1 else None
