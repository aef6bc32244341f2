"""Platt's fit of `σ(scale · logit + bias)`, plain or shrunk towards that of all classes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls.metrics.ranking import Curve

# Where sorted scores are cut into groups: finely at both ends, where single scores matter.
GROUP_EDGES = np.r_[0, 1 / (1 + np.exp(-np.sinh(np.linspace(-3.3, 3.3, 400)))), 1]
# In logits per deviation of the scores: flat enough to say nothing, steep enough to keep an order.
LEAST_SLOPE = 0.01
ROUNDING = 1e-5  # Logits that vary by less than this share are constant, but for noise.


class Groups(NamedTuple):
    """A class's like labels with neighbouring logits. Their number does not grow with N."""

    logits: Tensor  # their mean
    positive: Tensor
    sizes: Tensor
    classes: Tensor

    @property
    def has_both_sides(self) -> bool:
        return bool(self.positive.any() and not self.positive.all())

    @property
    def targets(self) -> Tensor:
        """Platt's smoothed labels, which keep a fit finite on separable data."""
        positives, negatives = self.sizes[self.positive].sum(), self.sizes[~self.positive].sum()
        return torch.where(self.positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))


@torch.inference_mode(False)  # Autograd cannot work with tensors that are made in that mode.
def grouped(points: Curve, k: int = 0) -> Groups:
    """The groups of class k. Infinite logits stay so under any fit, and have no say in it."""
    parts = []
    for positive, rising in (True, points.levels), (False, points.negatives):
        rising = rising[np.isfinite(rising)]
        edges = np.unique(np.rint(GROUP_EDGES * len(rising)).astype(int))
        sizes = np.diff(edges).astype(float)
        means = np.add.reduceat(rising, edges[:-1], dtype=float) / sizes
        arrays = means, np.full(len(sizes), positive), sizes, np.full(len(sizes), k)
        parts.append(Groups(*map(torch.from_numpy, arrays)))
    return concatenated(parts)


@torch.inference_mode(False)
def concatenated(parts: Sequence[Groups]) -> Groups:
    return Groups(*map(torch.cat, zip(*parts, strict=True)))


@torch.inference_mode(False)
def plain_fit(groups: Groups) -> tuple[Tensor, Tensor]:
    """The likeliest scale and bias for all these labels."""
    if not groups.has_both_sides:
        raise ValueError("expected finite logits for both present and absent labels, got none")
    targets, shares = groups.targets, groups.sizes / groups.sizes.sum()
    centre, base_rate = shares @ groups.logits, (shares @ targets).logit()
    deviation = shares @ (groups.logits - centre).abs()
    if deviation < ROUNDING * centre.abs().clamp(min=1):
        return torch.ones_like(centre), base_rate - centre
    standard = (groups.logits - centre) / deviation

    def loss(weights: Tensor) -> Tensor:
        logits = (LEAST_SLOPE + weights[0] ** 2) * standard + weights[1]
        return _log_loss(logits, targets, groups.sizes)

    root, intercept = _minimum(loss, centre.new_tensor([0.7, base_rate]), tolerance=1e-12)
    scale = (LEAST_SLOPE + root**2) / deviation
    return scale, intercept - scale * centre


@torch.inference_mode(False)
def shrunk_fit(by_class: Sequence[Groups]) -> tuple[Tensor, Tensor]:
    """Each class's scale and bias, as far from the shared ones as its labels justify.

    The classes' log scales and biases are taken to be normal around those of a shared fit. The
    spread of each is fitted too, by Laplace's approximation of its likelihood (empirical Bayes). So
    classes that are alike end with one fit, and classes that clearly differ end with their own.
    """
    groups, num_classes = concatenated(by_class), len(by_class)
    targets, sizes, classes = groups.targets, groups.sizes, groups.classes
    # Start from a fit that no offset of a class can spoil, since it lines the classes up first.
    anchors = torch.stack([_anchor(each) for each in by_class])
    unit, first_bias = plain_fit(groups._replace(logits=groups.logits - anchors[classes]))
    aligned = unit * (groups.logits - anchors[classes])
    # p·(1 − p) is what a label adds to the curvature of the log loss.
    doubt = sizes * (aligned + first_bias).sigmoid() * (-aligned - first_bias).sigmoid()
    offsets = unit * (anchors - anchors.mean())
    # (2, K): the curvature along each class's log scale and its bias.
    evidence = torch.stack([classes.bincount(doubt * aligned**n, num_classes) for n in (2, 0)])
    first_spread = torch.stack([offsets.new_tensor(0.2), 0.5 + offsets.std(correction=0)])[:, None]

    def unpack(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Weights count in standard errors from where the prior leads, so L-BFGS is soon done."""
        shared, spread, own = weights.split([1, 1, num_classes], dim=1)
        spread = first_spread * (1 + spread / num_classes**0.5)
        gain = 1 + spread**2 * evidence  # the prior's variance over the posterior's
        log_scale, bias = shared / (1 + (evidence / gain).sum(1, keepdim=True)).sqrt()
        prior = torch.stack([log_scale.expand(num_classes), log_scale.exp() * offsets + bias])
        log_scales, biases = prior / gain + own * spread / gain.sqrt()
        departure = own / gain.sqrt() - prior * spread * evidence / gain  # in units of the spread
        return log_scales.exp(), first_bias + biases, (departure**2 + gain.log()).sum() / 2

    def loss(weights: Tensor) -> Tensor:
        scale, bias, penalty = unpack(weights)
        return _log_loss(scale[classes] * aligned + bias[classes], targets, sizes) + penalty

    start = anchors.new_zeros(2, 2 + num_classes)
    scale, bias, penalty = unpack(_minimum(loss, start, tolerance=1e-3))
    scale, bias = scale * unit, bias - scale * unit * anchors
    before, after = (
        _log_loss(logits, groups.positive.double(), sizes)
        for logits in (groups.logits, scale[classes] * groups.logits + bias[classes])
    )
    # Fitting two numbers gains 1 in log loss by chance alone. Keep the share that exceeds that.
    distrust = 1 / (before - after - penalty).clamp(min=1)
    return scale.lerp(torch.ones_like(scale), distrust), (1 - distrust) * bias


def _anchor(groups: Groups) -> Tensor:
    """The logit above which a class has as many labels as it has positives, or 0 without labels."""
    falling, order = groups.logits.sort(descending=True)
    reached = groups.sizes[order].cumsum(0) >= groups.sizes[groups.positive].sum()
    return falling[reached][:1].sum()


def _log_loss(logits: Tensor, targets: Tensor, sizes: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, sizes, reduction="sum")


def _minimum(loss: Callable[[Tensor], Tensor], start: Tensor, *, tolerance: float) -> Tensor:
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights],
        max_iter=200,
        history_size=10,
        tolerance_change=tolerance,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        weights.grad = None
        value = loss(weights)
        value.backward()
        return value.detach()

    optimizer.step(closure)
    return weights.detach()
