"""MaxBoxAccV2 beside a loop of OpenCV contours: `python -m benchmarks.localization`."""

import statistics
import time
from collections.abc import Callable

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import describe, table_head, table_row
from mlcls.localize import refine
from mlcls.metrics import MaxBoxAccV2

SIDE, COUNT, ROUNDS = 224, 20, 3


def blobs(cells: int) -> tuple[Tensor, Tensor]:
    """Random boxes, and maps that mark them on a noisy grid of so many cells a side."""
    corners = torch.randint(SIDE // 2, (COUNT, 2))
    boxes = torch.cat([corners, corners + torch.randint(SIDE // 5, SIDE // 2, (COUNT, 2))], dim=1)
    inside = torch.zeros(COUNT, 1, SIDE, SIDE)
    for image, (x1, y1, x2, y2) in zip(inside, boxes, strict=True):
        image[:, y1:y2, x1:x2] = 1
    coarse = F.adaptive_avg_pool2d(inside, cells) + 0.25 * torch.randn(COUNT, 1, cells, cells)
    maps = F.interpolate(coarse, SIDE, mode="bilinear").relu()
    # In bytes, as the loop has them, so that both must find the same regions.
    return (255 * maps / maps.amax((2, 3), keepdim=True)).byte(), boxes


def ours(maps: Tensor, boxes: Tensor) -> float:
    accuracy = MaxBoxAccV2()
    labels = [torch.tensor([0])] * len(maps)
    accuracy.update(maps / 255, list(boxes[:, None]), labels, image_size=(SIDE, SIDE))
    return accuracy.compute()["MaxBoxAccV2"]


def contours(maps: Tensor, boxes: Tensor) -> float:
    """The usual loop, with one pass of NumPy for each map's overlaps."""
    hits = np.zeros((3, 100))
    for values, truth in zip(maps[:, 0].numpy(), boxes.numpy(), strict=True):
        found = []
        for level in range(100):
            _, mask = cv2.threshold(values, level * 255 // 100, 255, cv2.THRESH_BINARY)
            outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            found += [(level, *cv2.boundingRect(outline)) for outline in outlines]
        levels, corner, size = np.split(np.array(found), [1, 3], axis=1)
        sides = np.minimum(corner + size, truth[2:]) - np.maximum(corner, truth[:2])
        shared = sides.clip(min=0).prod(1)
        best = np.zeros(100)
        union = size.prod(1) + (truth[2:] - truth[:2]).prod() - shared
        np.maximum.at(best, levels[:, 0], shared / union)
        hits += best >= np.array([[0.3], [0.5], [0.7]])
    return hits.max(1).mean() / len(maps)


def milliseconds(*works: Callable[[], object]) -> list[float]:
    """Each work's processor time for one map. They take turns."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(ROUNDS):
        for work, record in zip(works, times, strict=True):
            start = time.process_time()
            work()
            record.append(1000 * (time.process_time() - start) / COUNT)
    return [statistics.median(record) for record in times]


def race(name: str, maps: Tensor, boxes: Tensor) -> str:
    if abs(ours(maps, boxes) - contours(maps, boxes)) > 1e-9:
        raise SystemExit(f"the two disagree on {name}")
    own, theirs = milliseconds(lambda: ours(maps, boxes), lambda: contours(maps, boxes))
    return table_row([name, f"{own:.1f}", f"{theirs:.1f}", f"{theirs / own:.1f}×"])


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    print(f"{describe(torch.device('cpu'))}, OpenCV {cv2.__version__}\n")
    print(table_head(f"A map of {SIDE} px", "`MaxBoxAccV2`, ms", "OpenCV loop, ms", "Speed-up"))
    for cells in (7, 16, 56):
        print(race(f"From {cells}×{cells} cells", *blobs(cells)), flush=True)
    maps, images = torch.rand(COUNT, 1, 3, SIDE, SIDE), torch.rand(COUNT, 1, 3, SIDE, SIDE)
    (refining,) = milliseconds(lambda: list(map(refine, maps, images)))
    print(f"\n`refine` takes {refining:.0f} ms for an image with three maps.")


if __name__ == "__main__":
    main()
