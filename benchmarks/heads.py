"""Each head's parameters and FLOPs on a ResNet-50: `python -m benchmarks.heads`."""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import mlcls
from benchmarks.measure import table_head, table_row
from mlcls.heads.registry import registration

BATCH, SIZE, CLASSES = 8, 448, 80
RESNET_STAGES = {512: 8, 1024: 16, 2048: 32}  # Each width, and its stride.


def num_stages(head: str) -> int:
    return registration(head).backbone_options({})["num_stages"]


def documented_loss(out: tuple, target: Tensor) -> Tensor:
    """The loss that trains all of a head."""
    loss = mlcls.losses.BCELoss()(out.logits, target)
    if isinstance(out, mlcls.heads.CADMOutput):
        loss = loss + 0.03 * mlcls.losses.LabelCorrelationLoss()(out.label_vectors, target)
    return loss


def forward_gigaflops(head: nn.Module, features: Tensor | list[Tensor]) -> float:
    # The counter does not see inside the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        head.eval()(features)
    return counter.get_total_flops() / BATCH / 1e9


def main() -> None:
    stages = [torch.randn(BATCH, d, SIZE // s, SIZE // s) for d, s in RESNET_STAGES.items()]
    print(f"\nResNet-50, {BATCH} images of {SIZE} px, K = {CLASSES}\n")
    print(table_head("Head", "Parameters, M", "GFLOPs per image"))
    for name in mlcls.list_heads():
        read = slice(-num_stages(name), None) if num_stages(name) > 1 else -1
        head = mlcls.create_head(name, list(RESNET_STAGES)[read], CLASSES)
        millions = sum(parameter.numel() for parameter in head.parameters()) / 1e6
        flops = forward_gigaflops(head, stages[read])
        print(table_row([f"`{name}`", f"{millions:.2f}", f"{flops:.2f}"]))


if __name__ == "__main__":
    main()
