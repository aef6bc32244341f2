"""What a step costs on a GPU, counted on any machine: `python -m benchmarks.operators [NAME ...]`.

A head or a loss costs its operators, since launching one takes longer than running it. A layer on
large maps costs its passes over them. Given names, this lists each one's operators.
"""

import argparse
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mlcls
from benchmarks.measure import table_head, table_row

BATCH, CHANNELS, SIDE, CLASSES = 4, 64, 14, 80
# These launch nothing, though their schemas do not call them views.
_FREE = {"_unsafe_view", "promote_types"}


class Operators(TorchDispatchMode):
    """Count the operators that are not views, and their reads and writes of a whole map.

    Attributes:
        counts: How often each operator ran, backward included.
        passes: The strides of each tensor of `map_size` values that was read or written.
    """

    def __init__(self, map_size: int = 0) -> None:
        super().__init__()
        self.map_size = map_size
        self.counts: Counter[str] = Counter()
        self.passes: list[tuple[int, ...]] = []

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if not operator.is_view and name not in _FREE:
            self.counts[name] += 1
            if name != "scatter_add_":  # which touches only the places that it is given
                self.passes += [t.stride() for t in tree_leaves((args, result)) if self._is_map(t)]
        return result

    def _is_map(self, value: object) -> bool:
        # A broadcast tensor has a map's shape, but little memory to read.
        return isinstance(value, Tensor) and value.numel() == self.map_size and all(value.stride())


def counted(step: Callable[[], Tensor]) -> Counter[str]:
    """The operators of `step().backward()`."""
    with Operators() as operators:
        step().backward()
    return operators.counts


def feature_map() -> Tensor:
    features = torch.randn(BATCH, CHANNELS, SIDE, SIDE)
    return features.to(memory_format=torch.channels_last).requires_grad_()


def head_operators(name: str, **options: Any) -> Counter[str]:
    stages = [feature_map() for _ in range(3)] if name == "mladg" else None
    head = mlcls.create_head(name, [CHANNELS] * 3 if stages else CHANNELS, CLASSES, **options)
    features = stages or feature_map()
    return counted(lambda: head(features).logits.sum())


def losses(
    batch: int = BATCH, classes: int = CLASSES, side: int = SIDE
) -> Iterator[tuple[str, torch.nn.Module, list[Tensor]]]:
    """Each loss's name, the loss with its defaults, and arguments, of which the first is learnt."""
    examples = {
        "positive_ratio": torch.rand(classes),
        "num_classes": classes,
        "num_features": 32 * CHANNELS,
        "transform": mlcls.transforms.HorizontalFlip(),
        "logits": torch.randn(batch, classes),
        "label_vectors": torch.randn(batch, classes, 128),
        "parts": torch.randn(batch, 32 * CHANNELS),
        "maps": torch.randn(batch, classes, side, side),
        "transformed_maps": torch.randn(batch, classes, side, side),
        "target": (torch.rand(batch, classes) < 0.04).float(),
    }

    def required(function: Callable[..., object]) -> list[Any]:
        parameters = inspect.signature(function).parameters.values()
        return [examples[p.name] for p in parameters if p.default is p.empty]

    for name in mlcls.losses.__all__:
        kind = getattr(mlcls.losses, name)
        criterion = kind(*required(kind))
        first, second = required(criterion.forward)
        if name == "CenterLoss":
            second = second.argmax(dim=1)
        yield name, criterion, [first.clone().requires_grad_(), second]


def loss_operators() -> dict[str, Counter[str]]:
    return {name: counted(partial(loss, *arguments)) for name, loss, arguments in losses()}


def view_operators() -> dict[str, Counter[str]]:
    views, counts = mlcls.transforms, {}
    images = torch.randn(BATCH, 3, 224, 224).to(memory_format=torch.channels_last)
    warp = views.RandomAffine(degrees=10).draw(images)
    others = [(views.HorizontalFlip(), SIDE), (views.Scale(192 / 224), 12), (warp, SIDE)]
    for transform, side in others:
        maps = [torch.randn(BATCH, CLASSES, n, n, requires_grad=True) for n in (SIDE, side)]
        with Operators() as operators:
            torch.autograd.grad(mlcls.losses.AttentionConsistencyLoss(transform)(*maps), maps)
        counts[f"consistency under {type(transform).__name__}"] = operators.counts
    attention = feature_map().detach().abs()
    for view in views.attention_crop, views.attention_erase, views.attention_crop_and_erase:
        with Operators() as operators:
            view(images, attention)
        counts[view.__name__] = operators.counts
    return counts


def fused_attention_operators() -> Operators:
    layer, features, upstream = mlcls.layers.FusedAttention(CHANNELS), feature_map(), feature_map()
    with Operators(features.numel()) as operators:
        layer(features).backward(upstream)
    return operators


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of heads or losses, or FusedAttention")
    names = parser.parse_args().names
    counts = {name: head_operators(name) for name in mlcls.list_heads()} | loss_operators()
    counts |= view_operators()
    fused = fused_attention_operators()
    counts["FusedAttention"] = fused.counts
    for name in names:
        listed = ", ".join(f"{operator} {count}" for operator, count in counts[name].most_common())
        print(f"{name}, {counts[name].total()}: {listed}")
    if not names:
        print(f"\nForward and backward, K = {CLASSES}, {BATCH}×{CHANNELS}×{SIDE}×{SIDE}\n")
        print(table_head("Module", "Operators"))
        for name, operators in counts.items():
            print(table_row([f"`{name}`", operators.total()]))
        print(f"\nFusedAttention makes {len(fused.passes)} passes over its input.")


if __name__ == "__main__":
    main()
