"""Photos of any orientation, depth and colour mode, as the 8-bit pictures that a viewer shows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import ExifTags, Image
from torch.nn.functional import interpolate

from mlcls.photos._colour import in_srgb
from mlcls.photos._depth import Range, eight_bit
from mlcls.photos._opening import Photo, check_pixels, opened

Size = tuple[int, int]

# Raise it when a file comes to be read differently, so that cached features are computed again.
READING_VERSION = 2

_MODES = {1: "L", 3: "RGB"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A JPEG of more pixels is decoded at a reduced scale that leaves this many times the needed sides.
_SMALL, _ROOM = 1024 * 1024, 1.6
# Pillow resizes a picture of fewer pixels so fast that there is nothing to gain.
_TINY = 128 * 128


@dataclass
class ReadPhoto:
    """From any kind of photo to a new, upright picture in sRGB or grey, at its full size."""

    channels: int = 3
    value_range: Range | None = None

    def __post_init__(self) -> None:
        if self.channels not in _MODES:
            raise ValueError(
                f"expected a model for grey or RGB photos, got one for {self.channels} channels; "
                "prepare its images yourself, and call the model on them"
            )

    def __call__(self, photo: Photo) -> Image.Image:
        with opened(photo) as image:
            picture = _upright(self._decoded(image), _orientation(image)).copy()
        picture.info = {}  # Reading it again must not turn it or apply the profile once more.
        return picture

    def resized(
        self, photo: Photo, sizes_for: Callable[[Size], list[Size]], interpolation: str
    ) -> tuple[list[np.ndarray], Size]:
        """The pixels at each of the rising `sizes_for` its (width, height), and that size."""
        resample = Image.Resampling[interpolation.upper()]
        with opened(photo) as image:
            is_large = image.width * image.height > _SMALL
            if image.format == "JPEG" and is_large and interpolation != "nearest":
                orientation = _orientation(image)
                size = _turned(image.size, orientation)
                sizes = [_turned(_checked(new), orientation) for new in sizes_for(size)]
                width, height = sizes[-1]
                draft = image.draft(None, (round(_ROOM * width), round(_ROOM * height)))
                if draft and _turned(image.size, orientation) != size:
                    # The box leaves out what the decoder adds to complete its last pixels.
                    picture = self._decoded(image)
                    small = [picture.resize(new, resample, box=draft[1]) for new in sizes]
                    return [np.array(_upright(one, orientation)) for one in small], size
            upright = _upright(self._decoded(image), _orientation(image))
            sizes = sizes_for(upright.size)
            return [_resize(upright, _checked(new), resample) for new in sizes], upright.size

    def _decoded(self, image: Image.Image) -> Image.Image:
        """It may be the given image, so do not change it."""
        picture, mode = in_srgb(eight_bit(image, self.value_range)), _MODES[self.channels]
        return picture if picture.mode == mode else picture.convert(mode)


def _resize(picture: Image.Image, size: Size, resample: Image.Resampling) -> np.ndarray:
    """With torch's uint8 kernel where that is faster and stays within a level of Pillow's."""
    # Enlarging can differ by two. Pillow 13 starts with the height if that loses over twice what
    # the width does, torch always with the width, and bicubic overshoot makes the order show.
    matches = 0 <= picture.height - size[1] <= 2 * (picture.width - size[0])
    is_worth_it = picture.mode == "RGB" and picture.width * picture.height > _TINY
    if not (matches and is_worth_it and resample.name in ("BILINEAR", "BICUBIC")):
        return np.array(picture.resize(size, resample))
    pixels = torch.from_numpy(np.array(picture))[None].permute(0, 3, 1, 2)
    resized = interpolate(pixels, size[::-1], mode=resample.name.lower(), antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def _checked(size: Size) -> Size:
    check_pixels(*size)  # A thin strip grows without bound when its short side is fitted.
    return size


def _orientation(image: Image.Image) -> int:
    """Ask after decoding: Pillow then turns a TIFF itself, and finds the EXIF at a PNG's end."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # A viewer shows the picture, whatever is wrong with its EXIF.
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _turned(size: Size, orientation: int) -> Size:
    return size[::-1] if orientation >= 5 else size


def _upright(picture: Image.Image, orientation: int) -> Image.Image:
    return picture.transpose(_TURNS[orientation]) if orientation in _TURNS else picture
