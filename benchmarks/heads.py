"""Each head's size, FLOPs and share of a training step: `python -m benchmarks.heads`."""

import statistics
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import mlcls
from benchmarks.measure import (
    DEVICES,
    Work,
    describe,
    forward_backward,
    interleaved_seconds,
    table_head,
    table_row,
)
from mlcls.heads.registry import registration

BATCH, SIZE, CLASSES = 8, 448, 80


def head_step(head: torch.nn.Module, stages: list[Tensor]) -> Work:
    """Forward and backward through the head and the loss that trains it."""
    target = torch.rand(len(stages[0]), head.num_classes, device=stages[0].device) < 0.04

    def loss() -> Tensor:
        out = head(stages if len(stages) > 1 else stages[0])
        total = mlcls.losses.BCELoss()(out.logits, target)
        if hasattr(out, "label_vectors"):
            total = total + mlcls.losses.LabelCorrelationLoss()(out.label_vectors, target)
        return total

    return forward_backward(loss, *stages, head)


def forward_gigaflops(head: torch.nn.Module, stages: list[Tensor]) -> float:
    # The counter does not see inside the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        deepcopy(head).eval()(stages if len(stages) > 1 else stages[0])
    return counter.get_total_flops() / len(stages[0]) / 1e9


def main() -> None:
    for device in DEVICES:
        backbone = mlcls.Backbone("resnet50", num_stages=3).to(device)
        images = torch.randn(BATCH, 3, SIZE, SIZE, device=device)
        with torch.no_grad():
            stages = backbone(images)
        works, costs = [forward_backward(lambda b=backbone, x=images: b(x)[-1], backbone)], []
        for name in mlcls.list_heads():
            inputs = stages[-registration(name).backbone_options({})["num_stages"] :]
            widths = [stage.shape[1] for stage in inputs]
            head = mlcls.create_head(name, widths if widths[1:] else widths[0], CLASSES).to(device)
            works.append(head_step(head, inputs))
            parameters = sum(parameter.numel() for parameter in head.parameters())
            costs.append(
                [f"`{name}`", f"{parameters / 1e6:.2f}", f"{forward_gigaflops(head, inputs):.2f}"]
            )
        trunk, *heads = map(statistics.median, interleaved_seconds(works, device, rounds=3))
        print(f"\n{describe(device)}; ResNet-50, {BATCH} images of {SIZE} px, K = {CLASSES}\n")
        print(table_head("Head", "Parameters, M", "GFLOPs per image", "Share of a step"))
        for cost, seconds in zip(costs, heads, strict=True):
            print(table_row([*cost, f"{seconds / (trunk + seconds):.1%}"]))


if __name__ == "__main__":
    main()
