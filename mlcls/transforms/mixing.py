"""New images from several of a batch, with targets in which unknown labels stay unknown."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Generator, Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32
from mlcls._targets import check_ignore_index, split_targets
from mlcls.transforms._inputs import check_images, uniform


def mixup(
    images: Tensor,
    targets: Tensor,
    *,
    alpha: float = 0.2,
    ignore_index: int | None = None,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Blend each image with the one before it in the batch, and their targets alike.

    Zhang et al., "mixup: Beyond Empirical Risk Minimization", ICLR 2018.

        x = λ·x₁ + (1 − λ)·x₂,    y = λ·y₁ + (1 − λ)·y₂,    λ ~ Beta(α, α) for each image

    A label that is unknown in one image and present in neither stays unknown. If the other image
    has it, it gets that image's share, which is the least that the blend is known to hold.

    Args:
        images: `(B, C, H, W)`, in shuffled order.
        targets: `(B, K)`.
        alpha: α. Near 0 one image dominates, and at 1 every blend is as likely.
        ignore_index: The target value that marks an unknown label.
        generator: The source of randomness, on any device. By default, torch's own.

    Returns:
        The blends, `(B, C, H, W)`, and their targets, `(B, K)` in at least float32.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import mixup
        >>> targets = torch.tensor([[1, 0, 0], [1, 0, -1]])
        >>> mixup(torch.rand(2, 3, 8, 8), targets, ignore_index=-1)[1]
        tensor([[ 1.,  0., -1.],
                [ 1.,  0., -1.]])
    """
    if not 0 < alpha < math.inf:
        raise ValueError(f"expected a positive, finite alpha, got {alpha!r}")
    present, unknown = _read(images, targets, ignore_index)
    share, wide = _beta(alpha, images, generator)[:, None], at_least_float32(images)
    blends = wide.lerp(wide.roll(1, 0), share[..., None, None].to(wide.dtype))
    mixed = present.lerp(present.roll(1, 0), share.to(present.dtype))
    return blends.to(images.dtype), _marked(mixed, unknown | unknown.roll(1, 0), ignore_index)


def splice_mix(
    images: Tensor,
    targets: Tensor,
    *,
    ignore_index: int | None = None,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Append one mosaic of shrunken images for every four images of the batch.

    Wang et al., "SpliceMix". Each mosaic is a grid of 1×2, 2×2 or 2×3 images, with probabilities
    0.3, 0.4 and 0.3. They are distinct, if the batch has that many.

    A mosaic has every label of its images: its target is their largest. A label that is unknown in
    one of them and present in none stays unknown.

    Args:
        images: `(B, C, H, W)`.
        targets: `(B, K)`.
        ignore_index: The target value that marks an unknown label.
        generator: The source of randomness, on any device. By default, torch's own.

    Returns:
        The B images and then the ⌊B/4⌋ mosaics, and the targets of both, in at least float32.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import splice_mix
        >>> images, targets = splice_mix(torch.rand(8, 3, 32, 48), torch.eye(8))
        >>> images.shape, targets.shape
        (torch.Size([10, 3, 32, 48]), torch.Size([10, 8]))
    """
    present, unknown = _read(images, targets, ignore_index)
    count, batch = images.shape[0] // 4, images.shape[0]
    if not count:
        return images, at_least_float32(targets)

    members = uniform(0, 1, images[:count], generator, batch).argsort(dim=1).repeat(1, 2)[:, :6]
    choice = uniform(0, 1, images[:count], generator, 1)
    size = 2 + 2 * (choice >= 0.3) + 2 * (choice >= 0.7)

    # All three grids are built, since the host does not know which one each mosaic drew.
    mosaics = _grid(images[members[:, :2]], rows=1)
    for cells in (4, 6):
        grid = _grid(images[members[:, :cells]], rows=2)
        mosaics = torch.where(size[..., None, None] == cells, grid, mosaics)

    shown = (torch.arange(6, device=images.device) < size)[..., None]
    union = (present[members] * shown).amax(1)
    union = _marked(union, (unknown[members] & shown).any(1), ignore_index)
    mosaics = torch.empty_like(images[:count]).copy_(mosaics)  # in the images' memory format
    return torch.cat([images, mosaics]), torch.cat([at_least_float32(targets), union])


def _beta(alpha: float, images: Tensor, generator: Generator | None) -> Tensor:
    """One draw from Beta(α, α) per image, since `torch.distributions` takes no generator.

    It is (1 + sin atan t)/2 for t·√(2α) from Student's t distribution, drawn by the polar method.
    """
    u, v = uniform(0, 1, images, generator, 2).unbind(1)
    t = (-u.log() / alpha).expm1().sqrt() * (2 * math.pi * v).cos()
    return (1 + t.atan().sin()) / 2


def _grid(cells: Tensor, rows: int) -> Tensor:
    """Groups of images, (M, N, C, H, W), side by side in reading order and shrunk to H × W."""
    joined = rearrange(at_least_float32(cells), "m (r c) d h w -> m d (r h) (c w)", r=rows)
    return F.interpolate(joined, cells.shape[3:], mode="bilinear", antialias=True).to(cells.dtype)


def _read(images: Tensor, targets: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """The targets with 0 where unknown, and the mask of those."""
    check_images(images)
    check_ignore_index(ignore_index)
    hint = "pass a 0 or 1 for each class; F.one_hot makes them from class indices"
    check_shape("targets", targets, images.shape[0], "K", hint=hint)
    present, unknown = split_targets(at_least_float32(targets), ignore_index)
    return present, torch.zeros_like(present, dtype=torch.bool) if unknown is None else unknown


def _marked(mixed: Tensor, any_unknown: Tensor, ignore_index: int | None) -> Tensor:
    if ignore_index is None:
        return mixed
    return mixed.masked_fill(any_unknown & (mixed == 0), ignore_index)
