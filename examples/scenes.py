"""Small synthetic scenes, whose objects, boxes and masks are known."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SIZE = 64
# Whether a point lies in each shape, in units of its radius from its centre.
SHAPES = {
    "disc": lambda x, y: x.hypot(y) < 1,
    "ring": lambda x, y: (x.hypot(y) - 0.8).abs() < 0.2,
    "square": lambda x, y: x.abs().maximum(y.abs()) < 0.9,
    "triangle": lambda x, y: (y < 1) & (2 * x.abs() < y + 1),
    "cross": lambda x, y: (x.abs().minimum(y.abs()) < 0.25) & (x.abs().maximum(y.abs()) < 1),
    "stripes": lambda x, y: (x.abs().maximum(y.abs()) < 1) & ((y + 1) % 0.8 < 0.4),
}
NAMES = list(SHAPES)


class Scenes(NamedTuple):
    images: Tensor
    targets: Tensor
    boxes: list[Tensor]
    labels: list[Tensor]
    masks: Tensor  # each pixel's class, or −1 for the ground


def make_scenes(count: int) -> Scenes:
    """One to three shapes of any colour on a noisy ground, each in a quarter of its own."""
    ground = F.interpolate(0.4 * torch.rand(count, 3, 4, 4), (SIZE, SIZE), mode="bilinear")
    masks = torch.full((count, SIZE, SIZE), -1)
    scenes = Scenes(ground, torch.zeros(count, len(NAMES)), [], [], masks)
    pixels = torch.arange(SIZE) + 0.5
    for image, target, mask in zip(scenes.images, scenes.targets, masks, strict=True):
        labels = torch.randperm(len(NAMES))[: int(torch.randint(1, 4, ()))]
        quarters = torch.randperm(4)[: len(labels)]
        radii = 7 + 4 * torch.rand(len(labels), 1)
        centres = SIZE / 4 + SIZE / 2 * torch.stack([quarters % 2, quarters // 2], dim=1)
        centres += (SIZE / 4 - radii) * (2 * torch.rand(len(labels), 2) - 1)
        for label, (x, y), radius in zip(labels, centres, radii, strict=True):
            inside = SHAPES[NAMES[label]]((pixels - x) / radius, (pixels[:, None] - y) / radius)
            image[:, inside] = 0.4 + 0.6 * torch.rand(3, 1)
            mask[inside] = label
        target[labels] = 1
        scenes.boxes.append(torch.cat([centres - radii, centres + radii], dim=1))
        scenes.labels.append(labels)
    scenes.images.add_(0.04 * torch.randn_like(ground)).clamp_(0, 1)
    return scenes
