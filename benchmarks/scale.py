"""Time and peak memory at the usual size and ten times it: `python -m benchmarks.scale`."""

from functools import partial

import torch

import mlcls
from benchmarks.heads import head_step
from benchmarks.measure import (
    DEVICES,
    Work,
    describe,
    median_ms,
    peak_megabytes,
    table_head,
    table_row,
)

DENSE_GRAPH_HEADS = ("add_gcn", "mladg", "ml_gcn")
BATCH, CHANNELS = 4, 2048
# Classes, and the side of the map: 44² is ten times 14².
SIZES = [(80, 14), (800, 14), (9605, 14), (80, 44)]


def cost(work: Work, device: torch.device) -> str:
    return f"{median_ms(work, device):,.0f} ms, {peak_megabytes(work, device):,.0f} MB"


def head_cost(name: str, classes: int, side: int, device: torch.device) -> str:
    if classes > 800 and name in DENSE_GRAPH_HEADS:
        return ""
    head = mlcls.create_head(name, CHANNELS, classes).to(device)
    features = torch.randn(BATCH, CHANNELS, side, side, device=device).relu()
    return cost(head_step(head, [features]), device)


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


def main() -> None:
    for device in DEVICES:
        print(f"\n{describe(device)}; forward and backward, B = {BATCH}, D = {CHANNELS}\n")
        print(table_head("Head", *(f"K = {classes:,}, {side}×{side}" for classes, side in SIZES)))
        for name in mlcls.list_heads():
            costs = (head_cost(name, classes, side, device) for classes, side in SIZES)
            print(table_row([f"`{name}`", *costs]), flush=True)
        print("\n" + table_head("Scores", "All updates", "Peak bytes per score", "compute()"))
        for rows in (40_000, 400_000):
            print(table_row(evaluation_costs(rows, device)), flush=True)

    target = torch.rand(5000, 80) < 0.04
    scores, baseline = torch.randn(2, 5000, 80) + 2 * target
    bootstrap = partial(mlcls.metrics.paired_bootstrap, scores, baseline, target)
    print(f"\npaired_bootstrap, 1,000 resamples of 5,000 × 80: {cost(bootstrap, DEVICES[0])}")


if __name__ == "__main__":
    main()
