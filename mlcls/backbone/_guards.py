"""Set-ups that would train without an error and learn next to nothing."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mlcls.backbone._depth import adapter_parameters, is_adapted
from mlcls.backbone._probing import parameters_behind, probing, tracing


def mark_as_random(model: nn.Module, is_random: bool) -> None:
    """Flag a model that was built with random weights, until a state dict is loaded into it."""
    vars(model)["_is_random"] = is_random
    if is_random:
        model.register_load_state_dict_pre_hook(_unmark)


def is_frozen(model: nn.Module) -> bool:
    """By its first parameter, which is the stem's. The replicas of `DataParallel` have none."""
    first = next(model.parameters(), None)
    return first is not None and not first.requires_grad


def refuse_frozen(model: nn.Module) -> None:
    if is_frozen(model):
        raise ValueError(
            "this backbone is frozen with random weights, since pretrained was left out. Pass "
            "pretrained=True or load a state dict. If random weights are meant, or you train or "
            "fill them yourself, pass pretrained=False"
        )


def _unmark(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    if any(key.startswith(prefix) for key in state):
        vars(model)["_is_random"] = False


def _trainable_adapters(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    return {
        name: trainable
        for name, layer in model.named_modules()
        if is_adapted(layer)
        and not layer.merged
        and (trainable := [p for p in adapter_parameters(layer) if p.requires_grad])
    }


def check_adapters(model: nn.Module, run: Callable[[], object]) -> None:
    """Refuse peft's adapters that have no part in the output of this run."""
    adapters = _trainable_adapters(model)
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
