"""Trial runs that learn a model's shapes and live parameters, and leave no trace on it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import Lock

import torch
from torch import Tensor, nn

from mlcls._precision import autocast_off

LOST_LAYERS = (
    "expected a model that still has the layers for this output, but it lacks them or an earlier "
    "head, which did not need them, took them out; start from the name or the original model"
)


class Removed(nn.Identity):
    """Stands where `drop_unused` took a layer out."""


# The modules that are in eval mode only for the time being, and how many callers need each so.
_borrowed: Counter[nn.Module] = Counter()
_borrowing = Lock()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run a model in eval mode. What was training goes back to it when the last thread is done."""
    with _borrowing:
        modules = [module for module in model.modules() if module.training or module in _borrowed]
        _borrowed.update(modules)
        for module in modules:
            module.training = False
    try:
        yield
    finally:
        with _borrowing:
            _borrowed.subtract(modules)
            for module in modules:
                if not _borrowed[module]:
                    del _borrowed[module]
                    module.training = True
            for module in modules:  # as in `empty_caches`, but never on a part that is in eval
                has_own_train = type(module).train is not nn.Module.train
                if has_own_train and all(part.training for part in module.modules()):
                    empty_caches(module)


def empty_caches(model: nn.Module) -> None:
    """Models such as LeViT keep results of eval mode, which only a call of `train` clears."""
    with modes_restored(model):
        model.train()


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Run a model in eval mode and in its own precision, and leave no trace of that."""
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        # Layers draw nothing in eval mode, so the GPUs' generators need no waking.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        # Autocast would go on using its casts of these weights after others have been loaded.
        for weight in {weight.device: weight for weight in model.parameters()}.values():
            stack.enter_context(autocast_off(weight))
        yield


def sample_image(model: nn.Module, size: Sequence[int]) -> Tensor:
    """A batch of one image, always the same, on the model's device and in its precision."""
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(1, *size, generator=generator, device="cpu")
    return image.to(next(model.parameters(), image))


@contextmanager
def tracing(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Record the graph of every parameter, frozen ones too, and yield the modules that ran."""
    called: set[nn.Module] = set()
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
            if getattr(module, "grad_checkpointing", False):  # a reentrant one hides the graph
                stack.callback(setattr, module, "grad_checkpointing", True)
                module.__dict__["grad_checkpointing"] = False
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(parameter.is_floating_point())
        stack.enter_context(torch.enable_grad())
        # No backward pass follows, so keep no activations for one.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x))
        yield called


def drop_unused(model: nn.Module, outputs: Iterable[Tensor], called: set[nn.Module]) -> None:
    """Leave the model only those parameters that reach these outputs of a traced run.

    Layers that never ran become identities. What runs to no effect becomes a buffer: merely
    frozen, it would come back with the next `requires_grad_(True)` and stall DDP.
    """
    used = parameters_behind(outputs)
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            is_layer = any(True for _ in child.parameters(recurse=False))
            if is_layer and child not in called and used.isdisjoint(child.parameters()):
                setattr(module, name, Removed())
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in used:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())


def parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    pending = [output.grad_fn for output in outputs]
    nodes = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {node.variable for node in nodes if hasattr(node, "variable")}
