"""How a photo becomes a model's input."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data import DEFAULT_CROP_PCT, create_transform
from timm.data.transforms import center_crop_or_pad
from torch import Tensor
from torchvision.transforms import Compose

from mlcls._checks import check_choice, check_sizes
from mlcls.photos._opening import Photo
from mlcls.photos._reading import ReadPhoto, Size

Shape = tuple[int, int, int]

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
MAX_SIDE, MAX_TILES = 8192, 16
# The windows along a side add up to this many times its length, so two take 0.62 of it each.
_COVER = 1.24


class Framed(NamedTuple):
    """A photo at a model's size.

    Attributes:
        pixels: (H, W, C) uint8.
        size: The (height, width) of the upright photo.
        resized: The same after the resizing, before any crop or padding about the centre.
        enlarged: With tiles, the same view at the size from which the windows are cut.
    """

    pixels: Tensor
    size: tuple[int, int]
    resized: tuple[int, int]
    enlarged: Tensor | None = None

    @property
    def parts(self) -> list[Tensor]:
        """Its tensors, in the order of `Preprocessing.shapes`."""
        return [self.pixels] if self.enlarged is None else [self.pixels, self.enlarged]


@dataclass(frozen=True)
class Preprocessing:
    """The size, resizing and normalisation of a model's photos.

    The default keeps the whole photo, since a crop can cut a label off. The fields are those of
    timm's `create_transform`; `value_range`, which is black and white in files of more than 8 bits;
    and `tiles`, the number of windows along each side that predicting scores beside the whole.
    """

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    crop_pct: float | None = 1.0
    crop_mode: str | None = "squash"
    value_range: tuple[float, float] | None = None
    tiles: int = 1

    def __post_init__(self) -> None:
        size = tuple(self.input_size) if isinstance(self.input_size, Iterable) else self.input_size
        if not isinstance(size, tuple) or len(size) != 3:
            raise ValueError(f"expected input_size to be (channels, height, width), got {size}")
        for side in size:
            check_sizes(input_size=side)
        if max(size) > MAX_SIDE:
            raise ValueError(f"expected an input_size within the limit of {MAX_SIDE:,}, got {size}")
        object.__setattr__(self, "input_size", tuple(map(int, size)))
        for name, lowest in (("mean", -math.inf), ("std", 0)):
            values = _finite_numbers(getattr(self, name))
            if len(values) not in (1, size[0]) or min(values) <= lowest:
                raise ValueError(
                    f"expected {name} to hold a finite{', positive' * (lowest == 0)} number for "
                    f"each of {size[0]} channels, got {getattr(self, name)}"
                )
            object.__setattr__(self, name, values)
        if self.crop_pct is not None:
            most = min(10, *size[1:])
            if not isinstance(self.crop_pct, Real) or not 0.1 <= self.crop_pct <= most:
                raise ValueError(f"expected crop_pct from 0.1 to {most}, got {self.crop_pct!r}")
            object.__setattr__(self, "crop_pct", float(self.crop_pct))
        if self.crop_mode is not None:
            check_choice("crop_mode", self.crop_mode, ("squash", "center", "border"))
        if self.interpolation not in _INTERPOLATIONS:
            raise ValueError(
                f"expected an interpolation among {_INTERPOLATIONS}, got {self.interpolation!r}"
            )
        if self.value_range is not None:
            values = _finite_numbers(self.value_range)
            if len(values) != 2 or values[0] >= values[1]:
                raise ValueError(
                    "expected value_range to be the values of black and white in rising order, "
                    f"such as (0, 4095), got {self.value_range!r}"
                )
            object.__setattr__(self, "value_range", values)
        check_sizes(tiles=self.tiles)
        if self.tiles > MAX_TILES:
            raise ValueError(f"expected tiles within the limit of {MAX_TILES}, got {self.tiles}")
        object.__setattr__(self, "tiles", int(self.tiles))

    @property
    def resizing(self) -> dict[str, str | float | None]:
        """The arguments of timm's `create_transform` that bring a photo to the size."""
        return {key: getattr(self, key) for key in ("interpolation", "crop_pct", "crop_mode")}

    @property
    def fill(self) -> list[int]:
        """The colour around a resized photo that is smaller than the input."""
        colour = [round(255 * value) * (self.crop_mode == "border") for value in self.mean]
        return colour * (self.input_size[0] // len(colour))

    @property
    def shapes(self) -> list[Shape]:
        """The (H, W, C) of a frame's pixels and, with tiles, of its enlarged ones."""
        channels, height, width = self.input_size
        zooms = [1] if self.tiles == 1 else [1, self.tiles / _COVER]
        return [(round(zoom * height), round(zoom * width), channels) for zoom in zooms]

    def transform(self, augment: Callable[[Image.Image], Image.Image] | None = None) -> Compose:
        """From a photo to a `(C, H, W)` tensor. `augment` gets it upright, at its full size."""
        options: dict[str, Any] = {"mean": self.mean, "std": self.std, **self.resizing}
        steps = create_transform(self.input_size, **options).transforms
        if augment is None:
            return _Transform(self, [self._reader(), *steps])
        if not callable(augment):
            raise TypeError(
                "expected augment to be a function from a PIL image to a PIL image, got "
                f"{type(augment).__name__}; join several with torchvision's Compose"
            )
        return Compose([self._reader(), augment, *steps])

    def frame(self, photo: Photo) -> Framed:
        """All but the normalisation, which `normalize` does for a batch on any device."""
        shapes = self.shapes
        resized, size = self._resized(photo, shapes)
        pixels, *enlarged = map(self._cropped, resized, shapes)
        return Framed(pixels, size[::-1], resized[0].shape[:2], *enlarged)

    def windows(self, enlarged: Tensor) -> Tensor:
        """From `(B, H', W', C)` to the `(B, tiles², H, W, C)` overlapping windows, row by row."""
        _, height, width = self.input_size
        tops, lefts = (
            [round(n * room / (self.tiles - 1)) for n in range(self.tiles)]
            for room in (enlarged.shape[1] - height, enlarged.shape[2] - width)
        )
        cuts = [enlarged[:, y : y + height, x : x + width] for y in tops for x in lefts]
        return torch.stack(cuts, dim=1)

    def normalize(
        self, pixels: Tensor, layout: torch.memory_format = torch.contiguous_format
    ) -> Tensor:
        """From `(B, H, W, C)` uint8 to `(B, C, H, W)` float32."""
        images = pixels.to(torch.float32, copy=True)
        # Filled on the device, since a copy from the host would wait for the GPU. A CPU is faster
        # with a whole row of them.
        mean, std = (
            torch.stack([images.new_full(pixels.shape[2:3], value) for value in values], dim=1)
            for values in (self.mean, self.std)
        )
        images.div_(255).sub_(mean).div_(std)
        return images.permute(0, 3, 1, 2).contiguous(memory_format=layout)

    def _reader(self) -> ReadPhoto:
        return ReadPhoto(self.input_size[0], self.value_range)

    def _resized(self, photo: Photo, shapes: Sequence[Shape]) -> tuple[list[np.ndarray], Size]:
        def sizes_for(size: Size) -> list[Size]:
            return [self._size_for(size, shape) for shape in shapes]

        return self._reader().resized(photo, sizes_for, self.interpolation)

    def _cropped(self, resized: np.ndarray, shape: Shape) -> Tensor:
        if resized.shape[:2] != shape[:2]:
            picture = Image.fromarray(resized)
            resized = np.array(center_crop_or_pad(picture, shape[:2], self.fill))  # type: ignore[arg-type]
        return torch.from_numpy(np.atleast_3d(resized))

    def _size_for(self, size: Size, shape: Shape) -> Size:
        """The (width, height) to which timm's steps resize a photo, rounded as they round."""
        share = self.crop_pct or DEFAULT_CROP_PCT
        height, width = (math.floor(side / share) for side in shape[:2])
        if self.crop_mode == "squash":
            return width, height
        if self.crop_mode != "border" and width == height:
            return int(width * size[0] / min(size)), int(height * size[1] / min(size))
        ratio = (max if self.crop_mode == "border" else min)(size[0] / width, size[1] / height)
        return max(1, round(size[0] / ratio)), max(1, round(size[1] / ratio))


class _Transform(Compose):
    """Reads and resizes in one go, unless its list of steps has been changed."""

    def __init__(self, preprocessing: Preprocessing, steps: list[Callable]) -> None:
        super().__init__(steps)
        self._preprocessing, self._first_steps = preprocessing, steps[:2]

    def __call__(self, photo: Photo) -> Tensor:
        if self.transforms[:2] != self._first_steps:
            return super().__call__(photo)
        [resized], _ = self._preprocessing._resized(photo, self._preprocessing.shapes[:1])
        return Compose(self.transforms[2:])(Image.fromarray(resized))


def _finite_numbers(values: Iterable[float]) -> tuple[float, ...]:
    """The values as floats, or nothing if any is not a number that float32 holds."""
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError, OverflowError):
        return ()
    return numbers if all(abs(n) < 1e38 for n in numbers) and not isinstance(values, str) else ()
