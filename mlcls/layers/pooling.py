"""What the heads share that take a soft maximum over positions."""

from torch import Tensor

from mlcls._precision import at_least_float32


def unit_rms(features: Tensor) -> Tensor:
    """Each position at a root mean square of 1, whatever the scale of the backbone."""
    wide = at_least_float32(features)
    return (wide * (wide.square().mean(dim=1, keepdim=True) + 1e-6).rsqrt()).to(features.dtype)


def log_mean_exp(scores: Tensor, temperature: float) -> Tensor:
    """Over the last axis. Taking off the peak keeps exp from overflowing."""
    wide = at_least_float32(scores)
    peak = wide.detach().amax(dim=-1)
    mean = (temperature * (wide - peak[..., None])).exp().mean(dim=-1)
    return (peak + mean.log() / temperature).to(scores.dtype)
