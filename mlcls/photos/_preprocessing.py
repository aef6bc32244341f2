"""How a photo becomes a model's input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from PIL import Image
from timm.data import create_transform
from timm.data.transforms import str_to_interp_mode
from torch import Tensor
from torchvision.transforms import Compose
from torchvision.transforms.functional import pil_to_tensor

from mlcls._checks import check_choice, check_sizes
from mlcls.photos._reading import Photo, ReadPhoto

MAX_SIDE = 8192


class Framed(NamedTuple):
    """A photo at a model's size.

    Attributes:
        pixels: (H, W, C) uint8.
        size: The (height, width) of the upright photo.
        resized: The same after the resizing, before any crop or padding about the centre.
    """

    pixels: Tensor
    size: tuple[int, int]
    resized: tuple[int, int]


@dataclass(frozen=True)
class Preprocessing:
    """The size, resizing and normalisation of a model's photos.

    The default keeps the whole photo, since a crop can cut a label off.

    Args:
        input_size: `(C, H, W)`, with sides of at most 8,192.
        mean: What to subtract from each channel, for values in [0, 1].
        std: What to divide each channel by.
        interpolation: As in timm's `create_transform`.
        crop_pct: The same.
        crop_mode: The same.
    """

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    crop_pct: float | None = 1.0
    crop_mode: str | None = "squash"

    def __post_init__(self) -> None:
        size = tuple(self.input_size)
        if len(size) != 3:
            raise ValueError(f"expected input_size to be (channels, height, width), got {size}")
        for side in size:
            check_sizes(input_size=side)
        if max(size) > MAX_SIDE:
            raise ValueError(f"expected an input_size within the limit of {MAX_SIDE:,}, got {size}")
        object.__setattr__(self, "input_size", tuple(map(int, size)))
        for name, lowest in (("mean", -math.inf), ("std", 0)):
            values = tuple(map(float, getattr(self, name)))
            if len(values) not in (1, size[0]) or not all(lowest < v < math.inf for v in values):
                raise ValueError(
                    f"expected {name} to hold a finite{', positive' * (lowest == 0)} number for "
                    f"each of {size[0]} channels, got {values}"
                )
            object.__setattr__(self, name, values)
        if self.crop_pct is not None and not 0.1 <= self.crop_pct <= 10:
            raise ValueError(f"expected crop_pct from 0.1 to 10, got {self.crop_pct}")
        check_choice("crop_mode", self.crop_mode or "center", ("squash", "center", "border"))
        try:
            str_to_interp_mode(self.interpolation)
        except KeyError as error:
            raise ValueError(f"expected an interpolation such as 'bilinear', got {error}") from None

    @property
    def resizing(self) -> dict[str, str | float | None]:
        """The arguments of timm's `create_transform` that bring a photo to the size."""
        return {key: getattr(self, key) for key in ("interpolation", "crop_pct", "crop_mode")}

    def transform(self, augment: Callable[[Image.Image], Image.Image] | None = None) -> Compose:
        """From a path or a PIL image to a `(C, H, W)` tensor. `augment` precedes the resizing."""
        read, *rest = self._steps
        return Compose([read, *([augment] if augment else []), *rest])

    def frame(self, photo: Photo) -> Framed:
        """All but the normalisation, which `normalize` does for a batch on any device."""
        read, resize, crop, *_ = self._steps
        upright = read(photo)
        resized = resize(upright)
        pixels = pil_to_tensor(crop(resized)).permute(1, 2, 0)
        return Framed(pixels, upright.size[::-1], resized.size[::-1])

    def normalize(self, pixels: Tensor) -> Tensor:
        """From `(B, H, W, C)` uint8 to `(B, C, H, W)` float32."""
        images = pixels.permute(0, 3, 1, 2).contiguous().float() / 255
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (images - mean) / std

    @cached_property
    def _steps(self) -> list[Callable]:
        options = {"mean": self.mean, "std": self.std, **self.resizing}
        timm_steps = create_transform(self.input_size, **options).transforms
        return [ReadPhoto(self.input_size[0]), *timm_steps]
