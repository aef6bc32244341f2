"""A module's tensors under the names that a save gives them, and filling a module from those."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import init
from torch.overrides import TorchFunctionMode

from mlcls.backbone import SIZE_NOTE, empty_caches, plain_name
from mlcls.storage import check_same


class ZeroStart(TorchFunctionMode):
    """Layers built here start at zero, since drawing weights that a save overwrites is slow."""

    _DRAWS = (Tensor.normal_, Tensor.uniform_, init.normal_, init.uniform_, init.kaiming_uniform_)

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        weight = args[0] if args else kwargs.get("tensor")
        if func in self._DRAWS and isinstance(weight, nn.Parameter):
            return init.zeros_(weight)
        return func(*args, **kwargs)


def saved_state(module: nn.Module) -> dict[str, Tensor]:
    return {plain_name(key): value for key, value in module.state_dict().items()}


def of_part(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = f"{part}."
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def check_fits(name: str, module: nn.Module, saved: dict[str, Tensor], source: str) -> None:
    """Require the same tensors in the same shapes, but for counts that some saves lack."""
    optional = ("num_batches_tracked", SIZE_NOTE)
    shapes = [
        {key: tuple(t.shape) for key, t in state.items() if not key.endswith(optional)}
        for state in (saved_state(module), saved)
    ]
    check_same(name, shapes[0], shapes[1], source)


def fill(module: nn.Module, saved: dict[str, Tensor]) -> None:
    state = module.state_dict()
    module.load_state_dict({key: saved.get(plain_name(key), own) for key, own in state.items()})
    # Both may hold results of the weights that were just replaced.
    torch.clear_autocast_cache()
    empty_caches(module)


def make_ready(name: str, module: nn.Module, saved: dict[str, Tensor]) -> None:
    """Check a module that was just built, and give it the precision of the saved parameters."""
    check_fits(name, module, saved, "by the config")
    if dtypes := [saved[key].dtype for key, _ in module.named_parameters()]:
        module.to(reduce(torch.promote_types, dtypes))
