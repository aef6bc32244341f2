"""Trial runs that learn a model's shapes and live parameters, and leave no trace on it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode, then restore each module's mode and the random state."""
    modes = {module: module.training for module in model.modules()}
    try:
        # Layers draw nothing in eval mode, so the GPUs' generators need no waking.
        with torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        model.train()  # empties the caches that models such as LeViT fill in eval mode
        for module, training in modes.items():
            module.training = training


def sample_image(model: nn.Module, size: Sequence[int]) -> Tensor:
    """A batch of one image, always the same, on the model's device and in its precision."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, *size, generator=generator, device="cpu").to(next(model.parameters()))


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
    used = _parameters_behind(outputs)
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            is_layer = any(True for _ in child.parameters(recurse=False))
            if is_layer and child not in called and used.isdisjoint(child.parameters()):
                setattr(module, name, nn.Identity())
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in used:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())


def _parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    pending = [output.grad_fn for output in outputs]
    nodes = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {node.variable for node in nodes if hasattr(node, "variable")}
