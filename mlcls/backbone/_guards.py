"""Set-ups that would train without an error and learn next to nothing."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mlcls.backbone.depth import adapter_parameters, is_adapted
from mlcls.backbone.probing import parameters_behind, probing, tracing

_SAMPLE = 64


def mark_as_random(model: nn.Module) -> None:
    """Note the first layer's weights, by which `is_frozen_at_random` tells that they are new."""
    layer = _first_layer(model)
    if layer.weight.requires_grad and not layer.weight.is_meta:  # some are fixed by design
        vars(layer)["_random_start"] = layer.weight.flatten()[:_SAMPLE].tolist()
        layer.register_load_state_dict_pre_hook(_unmark)


def is_frozen_at_random(model: nn.Module) -> bool:
    """Whether the first layer is frozen, and has been neither trained nor loaded."""
    layer = _first_layer(model)
    weight, start = layer.weight, vars(layer).get("_random_start")
    # The replicas of `DataParallel` hold plain tensors, whose flag says nothing.
    if start is None or weight.requires_grad or type(weight) is not nn.Parameter or weight.is_meta:
        return False
    if weight.flatten()[:_SAMPLE].equal(weight.new_tensor(start)):
        return True
    vars(layer)["_random_start"] = None  # so that only one step waits for the device
    return False


def _first_layer(model: nn.Module) -> nn.Conv2d | nn.Linear:
    return next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear))


def _unmark(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    if f"{prefix}weight" in state:
        vars(layer)["_random_start"] = None


def trainable_adapters(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    return {
        name: trainable
        for name, layer in model.named_modules()
        if is_adapted(layer)
        and not layer.merged
        and (trainable := [p for p in adapter_parameters(layer) if p.requires_grad])
    }


def check_adapters(model: nn.Module, run: Callable[[], object]) -> None:
    """Refuse peft's adapters that have no part in the output of this trial run."""
    adapters = trainable_adapters(model)
    # A sharded model computes with other tensors than those it lists.
    if {type(p) for parameters in adapters.values() for p in parameters} != {nn.Parameter}:
        return
    with probing(model), tracing(model):
        used = parameters_behind(out for out in tree_leaves(run()) if isinstance(out, Tensor))
    if idle := [name for name, parameters in adapters.items() if used.isdisjoint(parameters)]:
        # peft counts names from the module that it was given.
        roots = [f"{name}." for name, part in model.named_modules() if "peft_config" in vars(part)]
        idle = [min([name, *map(name.removeprefix, roots)], key=len) for name in idle]
        raise ValueError(
            f"expected every adapter to get a gradient, but {len(idle)} would get none: the model "
            "reads their layer's weight instead of calling it, or drops its output. Leave them out "
            f"with exclude_modules={idle} in peft's config"
        )
