"""What every view transform can do, their composition, and what they take in."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32, to_device

# A cell has a counterpart if all of it comes from inside the frame, give or take rounding.
_COVERED = 0.999


class ViewTransform(nn.Module):
    """A change of viewpoint that acts on an image and on its maps alike.

    To add one, subclass this and write `forward` for `(B, C, H, W)` tensors. It must be
    deterministic, measure lengths as fractions of the sides, and fill with zeros whatever comes
    from outside the frame. The mask and the comparison of maps follow from that, and
    `mlcls.testing.check_view_transform` checks it. It only moves values: change colours outside
    it, on the images alone. For a random crop or warp, use `RandomAffine` or `AffineWarp`.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import ViewTransform
        >>> class Transpose(ViewTransform):
        ...     def forward(self, images):
        ...         return images.transpose(-2, -1)
        >>> maps = torch.randn(1, 2, 3, 5)
        >>> Transpose().squared_error(maps, maps.transpose(-2, -1))
        tensor([[0., 0.]])
    """

    _fills = True

    def __init_subclass__(cls, *, fills: bool = True) -> None:
        """`fills=False` spares the mask. It is not inherited, since a subclass may well fill."""
        super().__init_subclass__()
        cls._fills = fills

    def forward(self, images: Tensor) -> Tensor:
        """Transform images of shape `(B, C, H, W)`."""
        raise NotImplementedError(f"expected {type(self).__name__} to define forward(images)")

    def on_maps(self, maps: Tensor) -> Tensor:
        """T(M): move maps of shape `(B, K, H, W)` to where the transformed image has them."""
        return self(maps)

    def mask(self, maps: Tensor) -> Tensor:
        """Which cells of `on_maps(maps)` have a counterpart in `maps`, as `(B, 1, H′, W′)`."""
        return self.on_maps(torch.ones_like(maps[:, :1], dtype=torch.float32)) > _COVERED

    def squared_error(self, maps: Tensor, transformed_maps: Tensor) -> Tensor:
        """The mean of (T(M(I)) − M(T(I)))² over the area that both views show.

        Maps of different sizes are compared cell against overlapping cell, weighted by the area
        they share. That equals enlarging both to the least common multiple of their sides.

        Args:
            maps: M(I), of shape `(B, K, H, W)`.
            transformed_maps: M(T(I)), of shape `(B, K, H′, W′)`.

        Returns:
            `(B, K)`, in at least float32. It is 0 where the views have no whole cell in common.
        """
        expected, observed, share = aligned_maps(self, maps, transformed_maps)
        return area_mean(F.mse_loss(expected, observed, reduction="none"), share)


class Compose(ViewTransform):
    """Apply several view transforms in order.

    Args:
        transforms: The transforms, first to last.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import Compose, HorizontalFlip, Scale
        >>> Compose([HorizontalFlip(), Scale(192 / 224)])(torch.rand(2, 3, 224, 224)).shape
        torch.Size([2, 3, 192, 192])
    """

    def __init__(self, transforms: Iterable[ViewTransform]) -> None:
        super().__init__()
        self.transforms = tuple(transforms)
        for position, transform in enumerate(self.transforms):
            check_transform(transform)
            self.add_module(str(position), transform)
        if type(self) is Compose:
            self._fills = any(transform._fills for transform in self.transforms)

    def forward(self, images: Tensor) -> Tensor:
        for transform in self.transforms:
            images = transform(images)
        return images

    def on_maps(self, maps: Tensor) -> Tensor:
        for transform in self.transforms:
            maps = transform.on_maps(maps)
        return maps


def check_transform(transform: object) -> None:
    """Refuse anything that might treat an image and its maps differently."""
    if isinstance(transform, ViewTransform):
        return
    if isinstance(transform, type):
        got, fix = f"the class {transform.__name__}", "create an instance of it"
    elif hasattr(transform, "draw"):
        got, fix = type(transform).__name__, "pass the warp that its draw(images) returns"
    else:
        got = f"{type(transform).__module__}.{type(transform).__name__}"
        fix = (
            "the maps must move as the images did, which a second draw would not do. Pass what "
            "mlcls.transforms.RandomAffine(...).draw(images) returns, or describe your own draw "
            "with AffineWarp.from_boxes, from_torchvision or from_kornia. Change colours on the "
            "images alone, outside the transform"
        )
    raise TypeError(f"expected a ViewTransform, got {got}; {fix}")


def aligned_maps(
    transform: ViewTransform, maps: Tensor, transformed_maps: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """T(M(I)) and M(T(I)) on the N pieces in which their cells overlap, each as `(B, K, N)`.

    The third is each piece's share of the area that both views show, as `(B, 1, N)`. It is `None`
    if all count alike.
    """
    check_shape("maps", maps, "B", "K", "H", "W", hint="pass the `maps` of a head's output")
    expected = transform.on_maps(at_least_float32(maps))
    hint = "both views must have the same images and classes"
    check_shape("transformed_maps", transformed_maps, *expected.shape[:2], "H", "W", hint=hint)
    grid, other_grid = expected.shape[2:], transformed_maps.shape[2:]
    expected, observed = expected.flatten(2), transformed_maps.to(expected.dtype).flatten(2)
    area = transform.mask(maps).flatten(2) if transform._fills else None
    if grid != other_grid:
        ours, theirs, size = _pieces(grid, other_grid, maps.device)
        expected, observed = expected.index_select(2, ours), observed.index_select(2, theirs)
        size = size.expand(expected.shape[0], 1, -1)
        area = size if area is None else size * area.index_select(2, ours)
    expected, observed = _by_image(expected, maps), _by_image(observed, maps)
    if area is None:
        return expected, observed, None
    area = _by_image(area, maps).to(expected.dtype)
    # Areas are whole numbers, so the clamp changes only an empty one.
    return expected, observed, area / area.sum(2, keepdim=True).clamp_min(1)


def area_mean(values: Tensor, share: Tensor | None) -> Tensor:
    """From a value for each piece of `aligned_maps` to one for each map."""
    return values.mean(2) if share is None else (share * values).sum(2)


def _by_image(cells: Tensor, maps: Tensor) -> Tensor:
    """Join the tiles of each image, if it has several: (B·T, K, N) → (B, K, T·N)."""
    tiles = cells.shape[0] // max(maps.shape[0], 1)
    return cells.unflatten(0, (maps.shape[0], max(tiles, 1))).transpose(1, 2).flatten(2)


def _pieces(first: torch.Size, second: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    """Cut the frame at the cell edges of two grids: each piece's cell in either, and its area."""
    row, other_row, height = _overlaps(first[0], second[0], device)
    column, other_column, width = row, other_row, height
    if (first[0], second[0]) != (first[1], second[1]):
        column, other_column, width = _overlaps(first[1], second[1], device)
    ours = column + row[:, None] * first[1]
    theirs = other_column + other_row[:, None] * second[1]
    return ours.flatten(), theirs.flatten(), height.outer(width).flatten()


def _overlaps(n: int, m: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The same for one axis, of n and of m cells."""
    # In units of 1/(n·m) every edge is an integer. An edge of both leaves a piece of length 0.
    first = torch.arange(0, n * m + 1, m, device=device)
    edges = torch.cat([first, torch.arange(n, n * m, n, device=device)]).sort().values
    return edges[:-1] // m, edges[:-1] // n, edges.diff()


def centres(size: int, like: Tensor) -> Tensor:
    """Those of `size` cells, in a frame that spans [−1, 1]."""
    return torch.arange(1 - size, size, 2, dtype=like.dtype, device=like.device) / size


def check_images(images: Tensor) -> None:
    """Require a batch that can be interpolated."""
    check_shape("images", images, "B", "C", "H", "W", hint="pass a batch, such as image[None]")
    if not images.is_floating_point():
        raise TypeError(
            f"expected floating-point images, got {images.dtype}; convert and normalise them first"
        )


def as_range(value: float | tuple[float, float]) -> tuple[float, ...]:
    """A number is the range that holds nothing else."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def uniform(low: float, high: float, batch: Tensor, generator: torch.Generator | None) -> Tensor:
    """One float32 draw per image, on the batch's device wherever the generator lives."""
    shape = batch.shape[:1]
    if low == high:
        return batch.new_full(shape, low, dtype=torch.float32)
    device = batch.device if generator is None else generator.device
    draws = torch.empty(shape, dtype=torch.float32, device=device)
    return to_device(draws.uniform_(low, high, generator=generator), batch.device)
