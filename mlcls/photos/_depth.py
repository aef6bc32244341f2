"""From more than 8 bits a channel to 8, where Pillow's `convert` would clip at 255."""

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from mlcls.photos import _samples
from mlcls.photos._samples import FULL

Range = tuple[float, float]

_STATE_THE_RANGE = (
    "state the values of black and white, as in model.backbone.value_range = (0, 4095) for 12 "
    "bits, or (0, 65535) for all 16"
)


def eight_bit(image: Image.Image, stated: Range | None) -> Image.Image:
    """Decode the image, and scale a deep one from its range. Any other is returned itself."""
    _samples.mend_decoding(image)
    colour = _samples.is_deep_colour(image)
    if not colour and not image.mode.startswith(("I", "F")):
        image.load()
        return image
    if _samples.is_scaled_by_pillow(image):
        stated = (0, FULL)
    declared, transparent = _samples.declared_white(image), image.info.get("transparency")
    low = _samples.low_bytes(image) if colour else None
    values = np.atleast_3d(np.asarray(image))
    if colour:
        is_full = int(values[..., :3].max()) << 8 > (declared or FULL // 4)
        if transparent is None and (stated == (0, FULL) if stated else is_full):
            return image
        values = values.astype(np.uint16) << 8 | np.asarray(low or image)

    colours, alpha = values[..., :3], values[..., 3:]
    opaque = None if transparent is None else (colours != transparent).any(axis=2)
    shown = colours if opaque is None else colours[opaque]
    black, white = _range(shown, stated, declared, 1 if image.mode == "F" else FULL)
    if colour and low is None and white != FULL:
        raise ValueError(
            "Pillow gives only the top 8 of its 16 bits; pass the path of a PNG, or of a TIFF "
            "whose colours are interleaved and not premultiplied"
        )
    levels = (colours.astype(np.float32) - black) * (255 / (white - black))
    if _samples.tiff_tag(image, Tag.PhotometricInterpretation) == 0:  # Zero is white.
        levels = 255 - levels
    if opaque is not None:
        levels = np.dstack([levels, opaque * np.float32(255)])
    elif alpha.size:
        opaque_value = white if alpha.max() <= white else FULL
        levels = np.dstack([levels, alpha * np.float32(255 / opaque_value)])
    pixels = np.rint(levels).clip(0, 255).astype(np.uint8)
    scaled = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    scaled.info["icc_profile"] = image.info.get("icc_profile")
    return scaled


def _range(values: np.ndarray, stated: Range | None, declared: int | None, full: int) -> Range:
    """The values of black and white."""
    if not values.size:
        return 0, full
    lowest, highest = values.min(), values.max()
    black, white = stated or (0, declared if declared and _is_unscaled(values, declared) else full)
    if not black <= lowest <= highest <= white:
        raise ValueError(
            f"expected values from {black:g} to {white:g}, got {lowest:g} to {highest:g}; "
            + ("replace its NaNs" if np.isnan(highest) else _STATE_THE_RANGE)
        )
    if not (stated or declared) and 0 < highest <= full / 4 and values.mean() < full / 10:
        raise ValueError(
            f"it declares no bit depth and its values reach only {highest:g} of {full}, so it "
            f"would be almost black; {_STATE_THE_RANGE}"
        )
    return black, white


def _is_unscaled(values: np.ndarray, declared: int) -> bool:
    """Some writers store the declared bits as they are, and others scale them up to 16."""
    highest = values.max()
    if highest > declared:
        return False
    if highest < FULL / 16:
        return True
    # A dim picture fits either way, but scaling, by a shift or a factor, gives only some values.
    step, present = (FULL + 1) // (declared + 1), np.unique(values)
    scaled = np.rint(present // step * (FULL / declared))
    return bool((present % step).any() and (present != scaled).any())
