"""Photos of any orientation, depth and colour mode, as the 8-bit pictures that a viewer shows."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import ExifTags, Image

from mlcls.photos._colour import in_srgb
from mlcls.photos._depth import Range, eight_bit
from mlcls.photos._opening import Photo, check_pixels, opened

Size = tuple[int, int]

# Raise it when a file comes to be read differently, so that cached features are computed again.
READING_VERSION = 1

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


@dataclass
class ReadPhoto:
    """From a path or a PIL image to a new, upright picture in sRGB or grey, at its full size."""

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
            return _upright(self._decoded(image), _orientation(image))

    def resized(
        self, photo: Photo, size_for: Callable[[Size], Size], resample: Image.Resampling
    ) -> tuple[Image.Image, Size]:
        """The picture at `size_for` its (width, height), and that size before the resizing."""
        with opened(photo) as image:
            is_large = image.width * image.height > _SMALL
            if image.format == "JPEG" and is_large and resample != Image.Resampling.NEAREST:
                orientation = _orientation(image)
                size = _turned(image.size, orientation)
                width, height = _turned(_checked(size_for(size)), orientation)
                if draft := image.draft(None, (round(_ROOM * width), round(_ROOM * height))):
                    # The box leaves out what the decoder adds to complete its last pixels.
                    small = self._decoded(image).resize((width, height), resample, box=draft[1])
                    return _upright(small, orientation), size
            upright = _upright(self._decoded(image), _orientation(image))
            return upright.resize(_checked(size_for(upright.size)), resample), upright.size

    def _decoded(self, image: Image.Image) -> Image.Image:
        picture = in_srgb(eight_bit(image, self.value_range)).convert(_MODES[self.channels])
        picture.info = {}  # Reading it again must not turn it or apply the profile once more.
        return picture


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
