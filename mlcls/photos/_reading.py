"""Photos of any orientation and colour mode, as the 8-bit pictures that a viewer shows."""

import os
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

Photo = str | os.PathLike[str] | Image.Image

_MODES = {1: "L", 3: "RGB"}


@dataclass
class ReadPhoto:
    """From a path or a PIL image to an upright picture with so many channels."""

    channels: int = 3

    def __post_init__(self) -> None:
        if self.channels not in _MODES:
            raise ValueError(
                f"expected a model for grey or RGB photos, got one for {self.channels} channels; "
                "prepare its images yourself, and call the model on them"
            )

    def __call__(self, photo: Photo) -> Image.Image:
        if not isinstance(photo, str | os.PathLike | Image.Image):
            raise TypeError(
                f"expected a path or a PIL image, got {type(photo).__name__}; for an array, use "
                "Image.fromarray, and for prepared tensors, call the model itself"
            )
        try:
            if isinstance(photo, Image.Image):
                return self._as_shown(photo)
            with Image.open(photo) as image:
                return self._as_shown(image)
        except FileNotFoundError:
            raise
        # Pillow's decoders raise all of these for a damaged file.
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            name = getattr(photo, "filename", None) or photo
            raise OSError(f"cannot read the photo {name}: {error}") from error

    def _as_shown(self, image: Image.Image) -> Image.Image:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = _eight_bit(image)
        if image.has_transparency_data:  # The colours under transparent pixels are arbitrary.
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert(_MODES[self.channels])


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale the full range down, where Pillow's `convert` would clip it at 255."""
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"expected values from 0 to {white} in mode {image.mode}, got {values.min():g} to "
            f"{values.max():g}; scale it to 8 or 16 bits"
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
