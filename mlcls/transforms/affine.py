"""Affine warps, drawn once and then applied to images and maps alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torchvision.transforms.functional import _get_inverse_affine_matrix

from mlcls._checks import check_shape, check_sizes
from mlcls._precision import assert_on_device, at_least_float32, to_device
from mlcls.transforms.base import ViewTransform, as_range, centres, check_images, uniform

Size = int | Sequence[int]
Range = float | tuple[float, float]


class AffineWarp(ViewTransform):
    """One fixed warp for each image, such as the one that your own augmentation has drawn.

    The three constructors take pixels. The warp holds fractions of the sides, so it moves an image
    and its maps alike. It samples bilinearly, without antialiasing, and fills with zeros.

    Args:
        theta: From output to input positions, as in `F.affine_grid` with `align_corners=False`.
            It is `(B, 2, 3)`, or `(2, 3)` for one warp that serves a batch of any size. The
            constructors take one draw or a batch of them in the same way.
        resize: The output's height and width over the input's.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import AffineWarp
        >>> right_half = AffineWarp.from_boxes([[32, 0, 64, 64]], 64, output_size=(64, 32))
        >>> right_half(torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]]))
        tensor([[[[3., 4.]]]])
    """

    resize = (1.0, 1.0)

    def __init__(self, theta: Tensor, *, resize: tuple[float, float] = resize) -> None:
        super().__init__()
        hint = "for pixels, use from_boxes, from_torchvision or from_kornia"
        self.theta = _numbers("theta", theta, (2, 3), hint)  # no buffer, which .half() would round
        if len(resize) != 2 or not all(0 < factor <= 64 for factor in resize):
            raise ValueError(f"expected resize to be two ratios in (0, 64], got {resize!r}")
        self.resize = resize

    @classmethod
    def from_boxes(
        cls,
        boxes: Tensor | Sequence[Any],
        image_size: Size,
        *,
        output_size: Size | None = None,
        flipped: Tensor | Sequence[bool] | bool = False,
    ) -> "AffineWarp":
        """Cut out a box and resize it, as a random resized crop or `attention_crop` does.

        Args:
            boxes: `(B, 4)` corners x1, y1, x2, y2 in pixels, the last two exclusive.
            image_size: The (height, width) of the images that the boxes lie in, or one side.
            output_size: That of the crops, if it is another.
            flipped: `(B,)`, true where the crop was then mirrored.
        """
        (height, width), resize = _sizes(image_size, output_size)
        x1, y1, x2, y2 = _numbers("boxes", boxes, (4,)).unbind(-1)
        assert_on_device(
            ((x2 > x1) & (y2 > y1)).all(),
            "expected boxes as corners x1, y1, x2, y2, with x2 > x1 and y2 > y1; torchvision's "
            "top, left, height, width is left, top, left + width, top + height",
        )
        assert_on_device(
            ((x1 < width) & (y1 < height) & (x2 > 0) & (y2 > 0)).all(),
            "expected boxes that overlap the image; image_size is the (height, width) in which "
            "the boxes were measured",
        )
        across, zero = (x2 - x1) / width, torch.zeros_like(x1)
        if flipped is not False:
            mirrored = to_device(torch.as_tensor(flipped), across.device, torch.bool)
            check_shape("flipped", mirrored, *across.shape[: mirrored.ndim], hint="one per box")
            across = torch.where(mirrored, -across, across)
        x_row = across, zero, (x1 + x2) / width - 1
        y_row = zero, (y2 - y1) / height, (y1 + y2) / height - 1
        return cls(_matrices(*x_row, *y_row), resize=resize)

    @classmethod
    def from_torchvision(
        cls, affine: Mapping[str, Any] | Tensor | Sequence[Any], image_size: Size
    ) -> "AffineWarp":
        """The warp of torchvision's `affine`, which is what its `RandomAffine` applies.

        Args:
            affine: That function's `angle`, `translate`, `scale`, `shear` and, if it got one,
                `center`, in a dict as `v2.RandomAffine.make_params` returns it. Or the six numbers
                that it makes of them for tensors: the matrix from output to input pixels, counted
                from the image's centre. A list holds either for each image.
            image_size: The (height, width) of the images, or one side.
        """
        (height, width), _ = _sizes(image_size)
        if isinstance(affine, Mapping):
            affine = _torchvision_matrix(affine, height, width)
        elif not isinstance(affine, Tensor):
            if len(affine) == 4 and isinstance(affine[0], Real):
                raise TypeError(
                    "expected the arguments of torchvision's affine by name, got four by position; "
                    "pass dict(zip(['angle', 'translate', 'scale', 'shear'], get_params(...)))"
                )
            affine = [
                _torchvision_matrix(one, height, width) if isinstance(one, Mapping) else one
                for one in affine
            ]
        hint = "pass each matrix as six numbers, row by row"
        a, b, x, c, d, y = _numbers("affine", affine, (6,), hint).unbind(-1)
        aspect = width / height
        return cls(_matrices(a, b / aspect, 2 * x / width, c * aspect, d, 2 * y / height))

    @classmethod
    def from_kornia(
        cls, matrix: Tensor | Sequence[Any], image_size: Size, *, output_size: Size | None = None
    ) -> "AffineWarp":
        """The warp of a kornia augmentation, from its `transform_matrix` after the call.

        Args:
            matrix: `(B, 3, 3)` or `(B, 2, 3)`, from input to output pixels, with the centre of the
                first pixel at (0, 0). OpenCV's `warpAffine` takes the same.
            image_size: The (height, width) of the images that went in, or one side.
            output_size: That of the images that came out, if it is another.
        """
        (height, width), resize = _sizes(image_size, output_size)
        out_height, out_width = height * resize[0], width * resize[1]
        if matrix is None:
            raise TypeError("expected a matrix, got None; read it after calling the augmentation")
        matrix = torch.as_tensor(matrix)
        matrix = _numbers("matrix", matrix, (3 if matrix.shape[-2:] == (3, 3) else 2, 3))
        a, b, x, c, d, y, *last_row = matrix.flatten(-2).unbind(-1)
        if last_row:
            # Over the whole image, the divisor of a perspective warp stays 1 give or take rounding.
            change = (
                last_row[0].abs() * width + last_row[1].abs() * height + (last_row[2] - 1).abs()
            )
            message = "expected an affine matrix, whose last row is 0, 0, 1, not a perspective one"
            assert_on_device((change < 1e-3).all(), message)
        determinant = a * d - b * c
        assert_on_device((determinant != 0).all(), "expected a matrix that can be inverted")
        # Count both images' pixels from their centres, and invert.
        x = x + a * (width - 1) / 2 + b * (height - 1) / 2 - (out_width - 1) / 2
        y = y + c * (width - 1) / 2 + d * (height - 1) / 2 - (out_height - 1) / 2
        x_row = (d * out_width, -b * out_height, 2 * (b * y - d * x))
        y_row = (-c * out_width, a * out_height, 2 * (c * x - a * y))
        theta = _matrices(*(v / width for v in x_row), *(v / height for v in y_row))
        return cls(theta / determinant[..., None, None], resize=resize)

    def forward(self, images: Tensor) -> Tensor:
        check_images(images)
        if self.theta.ndim == 3:
            hint = "a warp serves the batch that it was drawn for"
            check_shape("images or maps", images, self.theta.shape[0], "C", "H", "W", hint=hint)
        wide = at_least_float32(images)
        theta = to_device(self.theta, wide.device, wide.dtype).expand(images.shape[0], 2, 3)
        height, width = images.shape[2:]
        if self.resize != (1, 1):
            height = max(1, round(height * self.resize[0]))
            width = max(1, round(width * self.resize[1]))
        # F.affine_grid copies from the host, and its matrix product is narrowed by autocast.
        from_x, from_y, offset = theta[:, None, None].unbind(-1)
        x, y = centres(width, wide)[:, None], centres(height, wide)[:, None, None]
        grid = offset.addcmul(from_y, y).addcmul(from_x, x)
        return F.grid_sample(wide, grid, align_corners=False).to(images.dtype)


@dataclass(kw_only=True, eq=False)
class RandomAffine:
    """A distribution of warps: crop and mirror, zoom and rotate about the centre, then shift.

    This is not a transform itself, and remembers no draw. `draw` returns an `AffineWarp` that is
    fixed for ever, with one warp per image, so an image and its maps cannot get different ones.

    Args:
        degrees: Angles are uniform in ±`degrees`.
        translate: Shifts are uniform in ±`translate`, as fractions of each side.
        scale: The range of the zoom, or one value. Above 1 enlarges. The frame keeps its size.
        crop: The range of the share of the area that a random resized crop keeps, such as (0.5, 1).
        ratio: The range of that crop's width over its height, relative to the image's own. It is
            log-uniform over the part of this range in which the crop fits.
        flip: The probability that an image is mirrored.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import RandomAffine
        >>> images = torch.rand(2, 3, 64, 96)
        >>> warp = RandomAffine(degrees=15, crop=(0.5, 1), flip=0.5).draw(images)
        >>> torch.equal(warp(images), warp(images))
        True
    """

    degrees: float = 0.0
    translate: float = 0.0
    scale: Range = 1.0
    crop: Range = 1.0
    ratio: Range = (3 / 4, 4 / 3)
    flip: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.degrees, (tuple, list)) or not 0 <= self.degrees <= 180:
            raise ValueError(f"expected degrees to be one number in [0, 180], got {self.degrees!r}")
        if isinstance(self.translate, (tuple, list)) or not 0 <= self.translate < 1:
            raise ValueError(
                f"expected translate to be one number in [0, 1), got {self.translate!r}; "
                "it is a fraction of the side, such as 32 / 224"
            )
        for name, given in (("scale", self.scale), ("crop", self.crop), ("ratio", self.ratio)):
            bounds = as_range(given)
            if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] < math.inf:
                raise ValueError(f"expected {name} to be positive, or (low, high), got {given!r}")
        if as_range(self.crop)[1] > 1:
            raise ValueError(f"expected crop to be a share of the area, up to 1, got {self.crop!r}")
        if isinstance(self.flip, bool) or not 0 <= self.flip <= 1:
            raise ValueError(f"expected flip to be a probability, such as 0.5, got {self.flip!r}")

    def draw(self, images: Tensor, *, generator: Generator | None = None) -> AffineWarp:
        """Draw one warp for each of these images.

        Args:
            images: `(B, C, H, W)`. They give the batch size, the aspect ratio and the device.
            generator: The source of randomness, on any device. By default, torch's own.
        """
        check_images(images)

        def draws(low: float, high: float) -> Tensor:
            return uniform(low, high, images, generator)

        angle = draws(-self.degrees, self.degrees).deg2rad()
        zoom = draws(*as_range(self.scale))
        # The frame spans [−1, 1] on both axes, whatever its shape.
        right, down = (draws(-2 * self.translate, 2 * self.translate) for _ in range(2))
        aspect = images.shape[3] / images.shape[2]
        cos, sin = angle.cos() / zoom, angle.sin() / zoom
        linear = torch.stack([cos, sin / -aspect, sin * aspect, cos], dim=1).view(-1, 2, 2)
        offset = -(linear * torch.stack([right, down], dim=1)[:, None]).sum(2, keepdim=True)
        theta = torch.cat([linear, offset], dim=2)
        if self.flip:
            theta[:, 0] *= torch.where(draws(0, 1) < self.flip, -1, 1)[:, None]
        if as_range(self.crop)[0] < 1:
            log_area = draws(*as_range(self.crop)).log()
            # A crop fits if its ratio lies between its area and the inverse of that.
            narrowest, widest = (
                torch.full_like(log_area, math.log(ratio)).clamp(log_area, -log_area)
                for ratio in as_range(self.ratio)
            )
            log_ratio = narrowest.lerp(widest, draws(0, 1))
            sides = (torch.stack([log_area + log_ratio, log_area - log_ratio], dim=1) / 2).exp()
            theta *= sides[..., None]
            theta[..., 2] += (1 - sides) * torch.stack([draws(-1, 1), draws(-1, 1)], dim=1)
        return AffineWarp(theta)

    def __call__(self, images: Tensor) -> NoReturn:
        raise TypeError(
            "expected a drawn warp, got RandomAffine itself; call its draw(images), "
            "and use that warp for the images and for the loss"
        )


def _numbers(name: str, given: Any, shape: tuple[int, ...], hint: str = "") -> Tensor:
    """One item of this shape or a batch of them, in at least float32."""
    numbers = at_least_float32(given if isinstance(given, Tensor) else torch.as_tensor(given))
    batch = () if numbers.ndim == len(shape) else ("B",)
    check_shape(name, numbers, *batch, *shape, hint=hint)
    return numbers


def _matrices(*entries: Tensor) -> Tensor:
    """Six entries, row by row, as (..., 2, 3)."""
    theta = torch.stack(entries, dim=-1)
    assert_on_device(theta.isfinite().all(), "expected a warp of finite numbers")
    return theta.view(*theta.shape[:-1], 2, 3)


def _sizes(
    image_size: Size, output_size: Size | None = None
) -> tuple[tuple[int, int], tuple[float, float]]:
    """The input's height and width, and the output's over them."""
    sizes = {"image_size": image_size, "output_size": output_size or image_size}
    sides: list[int] = []
    for name, size in sizes.items():
        pair = size if isinstance(size, Sequence) else (size, size)
        if len(pair) != 2:
            raise ValueError(f"expected {name} as (height, width), got {size}; pass shape[-2:]")
        for side in pair:
            check_sizes(**{name: side})
        sides += pair
    height, width, out_height, out_width = sides
    return (height, width), (out_height / height, out_width / width)


def _torchvision_matrix(affine: Mapping[str, Any], height: int, width: int) -> list[float]:
    if missing := {"angle", "translate", "scale", "shear"} - set(affine):
        raise ValueError(
            f"expected the arguments of torchvision's affine, got none for {sorted(missing)}; for "
            "a crop use from_boxes, and for a rotation RandomAffine, whose angle has the other sign"
        )
    x, y = affine.get("center") or (width / 2, height / 2)
    shear = [*affine["shear"]] if isinstance(affine["shear"], Sequence) else [affine["shear"], 0]
    centre = [x - width / 2, y - height / 2]
    return _get_inverse_affine_matrix(
        centre, affine["angle"], affine["translate"], affine["scale"], (shear * 2)[:2]
    )
