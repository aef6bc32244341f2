"""Blends of a batch's images, with targets in which unknown labels stay unknown."""

import math

import torch
from torch import Generator, Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32, to_device
from mlcls._targets import check_ignore_index, split_targets
from mlcls.transforms.base import check_images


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
    if not 0.01 <= alpha < math.inf:  # Below that, torch's draws underflow to even blends.
        raise ValueError(f"expected a finite alpha of at least 0.01, got {alpha!r}")
    check_ignore_index(ignore_index)
    check_images(images)
    hint = "pass a 0 or 1 for each class; F.one_hot makes them from class indices"
    check_shape("targets", targets, images.shape[0], "K", hint=hint)
    present, unknown = split_targets(at_least_float32(targets), ignore_index)

    share, wide = _beta(alpha, images, generator)[:, None], at_least_float32(images)
    blends = wide.lerp(wide.roll(1, 0), share[..., None, None].to(wide.dtype))
    mixed = present.lerp(present.roll(1, 0), share.to(present.dtype))
    if ignore_index is not None and unknown is not None:
        mixed = mixed.masked_fill((unknown | unknown.roll(1, 0)) & (mixed == 0), ignore_index)
    return blends.to(images.dtype), mixed


def _beta(alpha: float, images: Tensor, generator: Generator | None) -> Tensor:
    """One draw from Beta(α, α) per image, by what `torch.distributions` calls, with a generator."""
    device = generator.device if generator else "cpu" if images.is_mps else images.device
    alphas = torch.full((images.shape[0], 2), alpha, dtype=torch.float64, device=device)
    gammas = torch._standard_gamma(alphas, generator)
    return to_device((gammas[:, 0] / gammas.sum(1)).float(), images.device)
