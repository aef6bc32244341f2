"""The fixed view transforms: those of Guo et al., CVPR 2019, and tiles."""

import math

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls._precision import at_least_float32
from mlcls.transforms.base import ViewTransform, check_images


class HorizontalFlip(ViewTransform, fills=False):
    """Swap left and right, exactly."""

    def forward(self, images: Tensor) -> Tensor:
        return images.flip(-1)


class VerticalFlip(ViewTransform, fills=False):
    """Swap top and bottom, exactly."""

    def forward(self, images: Tensor) -> Tensor:
        return images.flip(-2)


class Rotate90(ViewTransform, fills=False):
    """Rotate by quarter turns, exactly. An odd number of them swaps height and width.

    Args:
        k: The number of counter-clockwise turns. A negative number turns clockwise.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import Rotate90
        >>> Rotate90()(torch.tensor([[[[1, 2], [3, 4]]]])).tolist()
        [[[[2, 4], [1, 3]]]]
    """

    def __init__(self, k: int = 1) -> None:
        super().__init__()
        if k not in range(-4, 5):
            raise ValueError(
                f"expected k to be an integer from -4 to 4, got {k!r}; "
                "it counts quarter turns, not degrees"
            )
        self.k = int(k)

    def forward(self, images: Tensor) -> Tensor:
        return images.rot90(self.k, (-2, -1))

    def extra_repr(self) -> str:
        return f"k={self.k}"


class Scale(ViewTransform, fills=False):
    """Resize images, bilinearly and with antialiasing.

    Maps are not resampled. They cover the same scene at any resolution, and `squared_error`
    compares maps of different sizes exactly.

    Args:
        factor: The new side over the old one, such as the paper's `192 / 224`.
        multiple_of: Each new side is rounded to the nearest positive multiple of this. Pass the
            backbone's stride or patch size, so that the cells of both views tile their images.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import Scale
        >>> Scale(192 / 224)(torch.rand(2, 3, 224, 448)).shape
        torch.Size([2, 3, 192, 384])
        >>> Scale(192 / 224, multiple_of=14)(torch.rand(2, 3, 224, 448)).shape
        torch.Size([2, 3, 196, 378])
    """

    def __init__(self, factor: float, *, multiple_of: int = 1) -> None:
        super().__init__()
        check_sizes(multiple_of=multiple_of)
        if not 0 < factor <= 16:
            raise ValueError(
                f"expected factor in (0, 16], got {factor!r}; it is a ratio, such as 192 / 224"
            )
        self.factor, self.multiple_of = factor, int(multiple_of)

    def forward(self, images: Tensor) -> Tensor:
        check_images(images)
        step = self.multiple_of
        size = [max(1, round(side * self.factor / step)) * step for side in images.shape[2:]]
        resized = F.interpolate(at_least_float32(images), size, mode="bilinear", antialias=True)
        return resized.to(images.dtype)

    def on_maps(self, maps: Tensor) -> Tensor:
        return maps

    def extra_repr(self) -> str:
        return f"factor={self.factor:g}, multiple_of={self.multiple_of}"


class Tile(ViewTransform, fills=False):
    """Cut each image into equal tiles, which the network then sees apart.

    Jo and Yu, "Puzzle-CAM", ICIP 2021. The batch grows: each image's tiles follow one another, in
    reading order. The consistency loss joins their maps again, and compares them with the maps of
    the whole image.

    Args:
        rows: The number of tiles from top to bottom. It must divide the images' height.
        columns: The number from left to right. It must divide their width.

    Shapes:
        (B, C, H, W) → (B·rows·columns, C, H / rows, W / columns)

    Examples:
        >>> import torch
        >>> from mlcls.transforms import Tile
        >>> Tile()(torch.tensor([[[[1, 2, 3, 4], [5, 6, 7, 8]]]])).flatten(1).tolist()
        [[1, 2], [3, 4], [5, 6], [7, 8]]
    """

    def __init__(self, rows: int = 2, columns: int = 2) -> None:
        super().__init__()
        check_sizes(rows=rows, columns=columns)
        self.rows, self.columns = int(rows), int(columns)

    def forward(self, images: Tensor) -> Tensor:
        check_shape("images", images, "B", "C", "H", "W", hint="pass a batch, such as image[None]")
        height, width = images.shape[2:]
        if height % self.rows or width % self.columns:
            raise ValueError(
                f"expected sides that divide into {self.rows} × {self.columns} tiles, got "
                f"{height} × {width}; resize the images first"
            )
        return rearrange(images, "b d (r h) (c w) -> (b r c) d h w", r=self.rows, c=self.columns)

    def on_maps(self, maps: Tensor) -> Tensor:
        # A cut may run through a cell. Repeating the cells moves it onto an edge, exactly.
        for axis, parts in ((2, self.rows), (3, self.columns)):
            if maps.shape[axis] % parts:
                maps = maps.repeat_interleave(parts, axis)
        return self(maps)

    def extra_repr(self) -> str:
        return f"rows={self.rows}, columns={self.columns}"


class Translate(ViewTransform):
    """Shift by a fraction of each side, and fill with zeros.

    A fraction means the same on an image and on its maps: the paper's `32 / 224` is 32 pixels of
    the image and one cell of its 7×7 map. A shift by whole cells or pixels is exact, and any
    other is interpolated linearly. Cells that come in from outside, even in part, are masked.

    Args:
        right: The shift as a fraction of the width. A negative one moves left.
        down: The shift as a fraction of the height. A negative one moves up.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import Translate
        >>> shift, maps = Translate(right=1 / 4), torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]])
        >>> shift(maps), shift.mask(maps)
        (tensor([[[[0., 1., 2., 3.]]]]), tensor([[[[False,  True,  True,  True]]]]))
    """

    def __init__(self, *, right: float = 0.0, down: float = 0.0) -> None:
        super().__init__()
        if not (abs(right) < 1 and abs(down) < 1):
            raise ValueError(
                f"expected shifts between -1 and 1, got right={right!r}, down={down!r}; "
                "they are fractions of the side, such as 32 / 224"
            )
        self.right, self.down = right, down

    def forward(self, images: Tensor) -> Tensor:
        check_images(images)
        return _shift(_shift(images, self.right, axis=3), self.down, axis=2)

    def extra_repr(self) -> str:
        return f"right={self.right:g}, down={self.down:g}"


def _shift(images: Tensor, fraction: float, axis: int) -> Tensor:
    def by(cells: int) -> Tensor:
        return F.pad(images, (cells, -cells) if axis == 3 else (0, 0, cells, -cells))

    distance = fraction * images.shape[axis]
    if abs(distance - round(distance)) < 1e-6:  # 1 / 49 * 49 is not quite 1
        return by(round(distance))
    whole = math.floor(distance)
    return by(whole).lerp(by(whole + 1), distance - whole)
