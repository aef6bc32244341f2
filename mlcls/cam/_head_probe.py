"""Finds out, by running it on random numbers, whether a model's head has an exact CAM.

The head's own weights and features could hide a mismatch: a classifier that starts at zero agrees
with any map, and every way of pooling agrees on the constant features of an untrained network.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mlcls.backbone import modes_restored, probing, to_nchw
from mlcls.cam._halves import logits_of
from mlcls.cam._linear_head import CLASSIFIERS, head_layers, maps_through

_TRIAL_BATCH = 4


def modules_of_head(model: nn.Module, features: Tensor) -> tuple[str, ...]:
    """The names of the modules that run after the final map, in order."""
    names: list[str] = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = module.register_forward_pre_hook(lambda *_, name=name: names.append(name))
            hooks.enter_context(hook)
        logits_of(model, features)
    return tuple(names)


def forward_ends_in_head(
    model: nn.Module, names: Sequence[str], image: Tensor, features: Tensor
) -> bool:
    """Whether the model's output for an image is its head's output for these features."""

    def compare() -> bool:
        expected = logits_of(model, features)
        return _agree(model(image), expected, tolerance=torch.finfo(expected.dtype).eps ** 0.5)

    return _with_random_head(model, names, compare, lambda random, own: random.to(own))


def maps_are_exact(
    model: nn.Module, names: Sequence[str], features: Tensor, grid: Sequence[int], *, training: bool
) -> bool:
    """Whether the maps' mean plus the bias gives the logits, with `nn.Dropout` switched off."""
    shape = (_TRIAL_BATCH, *features.shape[1:])
    generator = torch.Generator().manual_seed(1)
    # Large enough to have a spread of 4 once pooled, where tanh bends and ReLU6 saturates.
    trial = 4 * (grid[0] * grid[1]) ** 0.5 * _noise(shape, generator)
    layers = head_layers(model, names)
    classifiers = [layer for layer in layers if isinstance(layer, CLASSIFIERS)]

    def compare() -> bool:
        try:
            logits = logits_of(model, trial)
            maps = maps_through(to_nchw(model, trial, grid), layers)
        except RuntimeError:  # the widths do not fit: a hidden layer, or two poolings side by side
            return False
        bias = sum(layer.bias for layer in classifiers if layer.bias is not None) / len(classifiers)
        return _agree(logits, maps.mean((2, 3)) + bias, tolerance=1e-5)

    with probing(model), modes_restored(model):
        model.train(training)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.eval()
        # In float64 on the CPU, the tolerance is the same for any device, precision and autocast.
        return _with_random_head(model, names, compare, lambda random, own: random)


class _Run(nn.Module):
    """Lets `functional_call` swap a model's tensors around any function, not only its forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], bool]) -> bool:
        return function()


def _with_random_head(
    model: nn.Module,
    names: Sequence[str],
    function: Callable[[], bool],
    place: Callable[[Tensor, Tensor], Tensor],
) -> bool:
    generator = torch.Generator().manual_seed(0)
    state = {}
    for name in names:
        module = model.get_submodule(name)
        for key, own in (*module.named_parameters(), *module.named_buffers()):
            if own.is_floating_point():
                random = _noise(own.shape, generator) / own.shape[1:].numel() ** 0.5
                random = random.abs() + 0.5 if key.endswith("running_var") else random
            else:  # BatchNorm's count of batches
                random = torch.zeros_like(own, device="cpu")
            state[f"model.{name}.{key}"] = place(random, own)
    return functional_call(_Run(model), state, function)


def _noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu").double()


def _agree(output: object, expected: Tensor, tolerance: float) -> bool:
    if not isinstance(output, Tensor) or output.shape != expected.shape:
        return False
    return bool((output - expected).abs().max() <= tolerance * expected.abs().max())
