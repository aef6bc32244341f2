"""Random affine warps, drawn once and then applied to images and maps alike."""

import math
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32
from mlcls.transforms._inputs import as_range, check_images, uniform
from mlcls.transforms.base import ViewTransform


class RandomAffine:
    """A distribution of warps: zoom and rotate about the centre, then shift.

    This is not a transform itself, and remembers no draw. `draw` returns a `ViewTransform` that
    is fixed for ever, with one warp per image, so an image and its maps cannot get different ones.

    Args:
        degrees: Angles are uniform in ±`degrees`.
        translate: Shifts are uniform in ±`translate`, as fractions of each side.
        scale: The range of the zoom, or one value. Above 1 enlarges. The frame keeps its size.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import RandomAffine
        >>> images = torch.rand(2, 3, 64, 96)
        >>> warp = RandomAffine(degrees=15, translate=0.1, scale=(0.8, 1.25)).draw(images)
        >>> torch.equal(warp(images), warp(images))
        True
    """

    def __init__(
        self,
        *,
        degrees: float = 0.0,
        translate: float = 0.0,
        scale: float | tuple[float, float] = 1.0,
    ) -> None:
        self.degrees, self.translate, self.scale = degrees, translate, as_range(scale)
        if isinstance(degrees, (tuple, list)) or not 0 <= degrees <= 180:
            raise ValueError(f"expected degrees to be one number in [0, 180], got {degrees!r}")
        if isinstance(translate, (tuple, list)) or not 0 <= translate < 1:
            raise ValueError(
                f"expected translate to be one number in [0, 1), got {translate!r}; "
                "it is a fraction of the side, such as 32 / 224"
            )
        if len(self.scale) != 2 or not 0 < self.scale[0] <= self.scale[1] < math.inf:
            raise ValueError(f"expected scale to be positive, or (low, high), got {scale!r}")

    def draw(self, images: Tensor, *, generator: torch.Generator | None = None) -> ViewTransform:
        """Draw one warp for each of these images.

        Args:
            images: `(B, C, H, W)`. They give the batch size, the aspect ratio and the device.
            generator: The source of randomness, on any device. By default, torch's own.
        """
        check_images(images)
        angle = uniform(-self.degrees, self.degrees, images, generator).deg2rad()
        zoom = uniform(self.scale[0], self.scale[1], images, generator)
        # The frame spans [−1, 1] on both axes, whatever its shape.
        right = 2 * uniform(-self.translate, self.translate, images, generator)
        down = 2 * uniform(-self.translate, self.translate, images, generator)
        aspect = images.shape[3] / images.shape[2]
        cos, sin = angle.cos() / zoom, angle.sin() / zoom
        rows = [(cos, -sin / aspect), (sin * aspect, cos)]
        inverse = [torch.stack([x, y, -x * right - y * down], dim=1) for x, y in rows]
        return AffineWarp(torch.stack(inverse, dim=1))

    def __call__(self, images: Tensor) -> NoReturn:
        raise TypeError(
            "expected a drawn warp, got RandomAffine itself; call its draw(images), "
            "and use that warp for the images and for the loss"
        )

    def __repr__(self) -> str:
        options = f"degrees={self.degrees:g}, translate={self.translate:g}, scale={self.scale}"
        return f"RandomAffine({options})"


class AffineWarp(ViewTransform):
    """One draw. `theta`, `(B, 2, 3)`, takes output to input positions, as in `F.affine_grid`."""

    def __init__(self, theta: Tensor) -> None:
        super().__init__()
        self.theta = theta  # not a buffer, which .half() would round

    def forward(self, images: Tensor) -> Tensor:
        check_images(images)
        hint = "a warp serves the batch that it was drawn for"
        check_shape("images or maps", images, self.theta.shape[0], "C", "H", "W", hint=hint)
        wide = at_least_float32(images)
        # F.affine_grid copies from the host, and its matrix product is narrowed by autocast.
        from_x, from_y, offset = self.theta.to(wide)[:, None, None].unbind(-1)
        x, y = _centres(wide, axis=3)[:, None], _centres(wide, axis=2)[:, None, None]
        grid = from_x * x + (from_y * y + offset)
        return F.grid_sample(wide, grid, align_corners=False).to(images.dtype)


def _centres(images: Tensor, axis: int) -> Tensor:
    size = images.shape[axis]
    return (2 * torch.arange(size, dtype=images.dtype, device=images.device) + 1) / size - 1
