"""A whole training step on a GPU, beside timm's: `python -m benchmarks.steps [NAME ...]`.

It runs in bfloat16 and channels-last with fused AdamW, eagerly and replayed as a CUDA graph.
"""

import argparse
import statistics
from collections.abc import Callable

import timm
import torch
from torch import Tensor, nn

import mlcls
from benchmarks.heads import CLASSES, documented_loss, num_stages
from benchmarks.measure import (
    Work,
    captured,
    describe,
    interleaved_seconds,
    parser_with_device,
    table_head,
    table_row,
)

# The `interventional` head on a backbone with fused attention, and with those layers compiled.
FUSED = ["fused", "fused-compiled"]


def build(name: str, backbone: str) -> nn.Module:
    head = "interventional" if name in FUSED else name
    trunk = mlcls.Backbone(backbone, num_stages=num_stages(head))
    if name in FUSED:
        mlcls.insert_fused_attention(trunk)
    if name == "fused-compiled":
        for layer in trunk.modules():
            if isinstance(layer, mlcls.layers.FusedAttention):
                layer.compile(dynamic=False)
    return mlcls.Classifier(trunk, mlcls.create_head(head, trunk.channels, CLASSES))


def training_step(model: nn.Module, loss: Callable[..., Tensor], images: Tensor) -> Work:
    model.to(images.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=images.is_cuda)
    target = (torch.rand(len(images), CLASSES, device=images.device) < 0.04).float()

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16):
            total = loss(model(images), target)
        total.backward()
        optimizer.step()

    return step


def beside(ours: Work, timms: Work, args: argparse.Namespace) -> str:
    ours(), timms()  # The optimiser makes its state in the first step.
    mine, theirs = interleaved_seconds([ours, timms], args.device, args.rounds)
    ratio = statistics.median(a / b for a, b in zip(mine, theirs, strict=True))
    return f"{ratio:.2f}× ({1000 * statistics.median(mine):.1f} ms)"


def print_table(size: int, args: argparse.Namespace) -> None:
    images = torch.randn(args.batch, 3, size, size, device=args.device)
    images = images.to(memory_format=torch.channels_last)
    print(f"\n{describe(args.device)}; {args.backbone}, {args.batch} images of {size} px\n")
    print(table_head("Step, over timm's", "Eager", "CUDA graph"))
    plain = timm.create_model(args.backbone, num_classes=CLASSES)
    timms = training_step(plain, nn.BCEWithLogitsLoss(), images)
    # timm against itself shows the noise.
    eager = beside(timms, timms, args)
    replay = captured(timms) if images.is_cuda else None
    print(table_row(["timm", eager, beside(replay, replay, args) if replay else ""]), flush=True)
    for name in args.names or [*mlcls.list_heads(), *FUSED]:
        with args.device:
            model = build(name, args.backbone)
        ours = training_step(model, documented_loss, images)
        eager = beside(ours, timms, args)
        graph = beside(captured(ours), replay, args) if replay else ""
        print(table_row([f"`{name}`", eager, graph]), flush=True)


def main() -> None:
    parser = parser_with_device(__doc__)
    parser.add_argument("names", nargs="*", help=f"of heads, or {' or '.join(FUSED)}")
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--sizes", type=int, nargs="+", default=[224, 448])
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if args.device.type != "cuda" and not args.names:
        print("Steps are timed on a GPU, since a CPU's times say nothing about it. None is in use.")
        return
    for size in args.sizes:
        print_table(size, args)


if __name__ == "__main__":
    main()
