"""Time and peak memory at the usual size and ten times it: `python -m benchmarks.scale [PART]`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import mlcls
from benchmarks import operators
from benchmarks.heads import documented_loss
from benchmarks.measure import (
    Work,
    describe,
    forward_backward,
    median_ms,
    parser_with_device,
    peak_megabytes,
    table_head,
    table_row,
)
from mlcls import layers

DENSE_GRAPH_HEADS = ("add_gcn", "mladg", "ml_gcn")
BATCH, CHANNELS, WIDTH = 4, 2048, 256
# Classes, and the side of the map: 44² is ten times 14².
SIZES = [(80, 14), (800, 14), (9605, 14), (80, 44)]
# The same with the batch first, for layers and losses.
TENFOLD = [(BATCH, 80, 14), (10 * BATCH, 80, 14), (BATCH, 800, 14), (BATCH, 80, 44)]


def cost(work: Work, device: torch.device) -> str:
    return f"{median_ms(work, device):,.1f} ms, {peak_megabytes(work, device):,.0f} MB"


def feature_map(batch: int, channels: int, side: int) -> torch.Tensor:
    return torch.randn(batch, side, side, channels).relu().permute(0, 3, 1, 2)


def head_cost(name: str, classes: int, side: int, device: torch.device) -> str:
    if classes > 800 and name in DENSE_GRAPH_HEADS:
        return ""
    with device:
        head = mlcls.create_head(name, CHANNELS, classes)
        features, target = feature_map(BATCH, CHANNELS, side), torch.rand(BATCH, classes) < 0.04
    step = forward_backward(lambda: documented_loss(head(features), target), features, head)
    return cost(step, device)


def layer_calls(batch: int, classes: int, side: int) -> Iterator[tuple[str, nn.Module, list]]:
    features, maps = feature_map(batch, WIDTH, side), feature_map(batch, classes, side)
    nodes, graph = torch.randn(batch, classes, WIDTH), torch.rand(classes, classes)
    stages = [feature_map(batch, WIDTH, factor * side) for factor in (2, 1)]
    names = [str(k) for k in range(classes)]
    parents = {name: [names[k // 4]] for k, name in enumerate(names) if k}
    for layer, *arguments in [
        (layers.BilinearAttentionPool(), features, feature_map(batch, 32, side)),
        (layers.ClassActivationMap(WIDTH, classes), features),
        (layers.ClassAttention(WIDTH, classes), features),
        (layers.ClassWiseLinear(WIDTH, classes), nodes),
        (layers.CrossAttention(WIDTH), nodes, features.flatten(2).mT),
        (layers.DynamicGraphConv(WIDTH, classes), nodes),
        (layers.FusedAttention(WIDTH), features),
        (layers.GraphAttention(WIDTH), nodes, graph),
        (layers.GraphConv(WIDTH, WIDTH), nodes, graph),
        (layers.InterventionalAttention(WIDTH), features),
        (layers.LabelGuidedAttention(WIDTH, 300), features, torch.randn(classes, 300)),
        (layers.LabelRules(names, implies=parents), torch.randn(batch, classes)),
        (layers.MultiLevelAttention([WIDTH, WIDTH], WIDTH), stages),
        (layers.SemanticAttention(WIDTH, WIDTH), features, maps),
        (layers.StaticGraphConv(WIDTH, classes), nodes),
    ]:
        yield type(layer).__name__, layer, arguments


def block_cost(block: nn.Module, arguments: list, device: torch.device) -> str:
    first = tree_leaves(arguments)[0]
    return cost(forward_backward(lambda: tree_leaves(block(*arguments))[0], first, block), device)


def evaluation_costs(rows: int, device: torch.device) -> list[str]:
    target = torch.rand(rows, 80, device=device) < 0.04
    logits = torch.randn(rows, 80, device=device) + 2 * target
    metrics = mlcls.metrics.MultiLabelMetrics(80)

    def update() -> None:
        metrics.reset()
        for batch in zip(logits.split(256), target.split(256), strict=True):
            metrics.update(*batch)

    bytes_per_score = 1e6 * peak_megabytes(update, device) / logits.numel()
    updates = f"{median_ms(update, device):,.0f} ms"
    return [f"{rows:,} × 80", updates, f"{bytes_per_score:.2f}", cost(metrics.compute, device)]


def heads(device: torch.device) -> None:
    print(f"B = {BATCH}, D = {CHANNELS}\n")
    print(table_head("Head", *(f"K = {classes:,}, {side}×{side}" for classes, side in SIZES)))
    for name in mlcls.list_heads():
        costs = (head_cost(name, classes, side, device) for classes, side in SIZES)
        print(table_row([f"`{name}`", *costs]), flush=True)


def blocks(device: torch.device) -> None:
    print(table_head("Layer or loss", *(f"B = {b}, K = {k}, {n}×{n}" for b, k, n in TENFOLD)))
    with device:
        columns = [[*layer_calls(*size), *operators.losses(*size)] for size in TENFOLD]
    for row in zip(*columns, strict=True):
        costs = (block_cost(block, arguments, device) for _, block, arguments in row)
        print(table_row([f"`{row[0][0]}`", *costs]), flush=True)


def metrics(device: torch.device) -> None:
    print(table_head("Scores", "All updates", "Peak bytes per score", "compute()"))
    for rows in (40_000, 400_000):
        print(table_row(evaluation_costs(rows, device)), flush=True)
    target = torch.rand(5000, 80) < 0.04
    scores, baseline = torch.randn(2, 5000, 80) + 2 * target
    bootstrap = partial(mlcls.metrics.paired_bootstrap, scores, baseline, target)
    on_cpu = cost(bootstrap, torch.device("cpu"))
    print(f"\npaired_bootstrap on the CPU, 1,000 resamples of 5,000 × 80: {on_cpu}")


def main() -> None:
    parser = parser_with_device(__doc__)
    parser.add_argument("parts", nargs="*", help="of heads, blocks and metrics")
    args = parser.parse_args()
    for part in (heads, blocks, metrics):
        if not args.parts or part.__name__ in args.parts:
            print(f"\n{describe(args.device)}; {part.__name__}\n")
            part(args.device)


if __name__ == "__main__":
    main()
