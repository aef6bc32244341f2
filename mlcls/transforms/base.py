"""What every view transform can do, and their composition."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32

# A cell has a counterpart if all of it comes from inside the frame, give or take rounding.
_COVERED = 0.999


class ViewTransform(nn.Module):
    """A change of viewpoint that acts on an image and on its maps alike.

    To add one, subclass this and write `forward` for `(B, C, H, W)` tensors. It must be
    deterministic, measure lengths as fractions of the sides, and fill with zeros whatever comes
    from outside the frame. The mask and the comparison of maps follow from that.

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
        return (share * (expected - observed).square()).sum(2)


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
        got, fix = type(transform).__name__, "use one from mlcls.transforms, or subclass it"
    raise TypeError(f"expected a ViewTransform, got {got}; {fix}")


def aligned_maps(
    transform: ViewTransform, maps: Tensor, transformed_maps: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """T(M(I)) and M(T(I)) on the N pieces in which their cells overlap, each as `(B, K, N)`.

    The third tensor, `(B, 1, N)`, is each piece's share of the area that both views show.
    """
    check_shape("maps", maps, "B", "K", "H", "W", hint="pass the `maps` of a head's output")
    expected = transform.on_maps(at_least_float32(maps))
    hint = "both views must have the same images and classes"
    check_shape("transformed_maps", transformed_maps, *expected.shape[:2], "H", "W", hint=hint)
    observed = at_least_float32(transformed_maps)
    area = transform.mask(maps).to(expected.dtype)
    for axis in (2, 3):
        if expected.shape[axis] != observed.shape[axis]:
            ours, theirs, length = _overlaps(expected, observed, axis)
            expected = expected.index_select(axis, ours)
            observed = observed.index_select(axis, theirs)
            area = area.index_select(axis, ours) * (length[:, None] if axis == 2 else length)
    expected, observed, area = (_by_image(cells, maps) for cells in (expected, observed, area))
    # Areas are whole numbers, so the clamp changes only an empty one.
    return expected, observed, area / area.sum(2, keepdim=True).clamp_min(1)


def _by_image(cells: Tensor, maps: Tensor) -> Tensor:
    """Join the tiles of each image, if it has several: (B·T, K, H, W) → (B, K, T·H·W)."""
    tiles = cells.shape[0] // max(maps.shape[0], 1)
    return cells.unflatten(0, (maps.shape[0], max(tiles, 1))).transpose(1, 2).flatten(2)


def _overlaps(first: Tensor, second: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut an axis at the cell edges of both maps: each piece's cell in either, and its length."""
    n, m = first.shape[axis], second.shape[axis]
    # In units of 1/(n·m) every edge is an integer. An edge of both leaves a piece of length 0.
    first_edges = torch.arange(n + 1, device=first.device) * m
    second_edges = torch.arange(1, m, device=first.device) * n
    edges = torch.cat([first_edges, second_edges]).sort().values
    return edges[:-1] // m, edges[:-1] // n, edges.diff()
