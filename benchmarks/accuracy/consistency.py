"""Attention consistency as its paper has it: human attributes, all layers and the weighted loss."""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import mlcls
from benchmarks.accuracy.search import Result
from benchmarks.accuracy.whole_network import Trial
from examples.recipes.steps import FLIP, ConsistencyStep, PlainStep, create_loss
from examples.recipes.training import Step

# The authors' recipe, but for three times their learning rate, since an epoch here is far shorter.
RECIPE = [
    *("--backbone", "resnet18.tv_in1k", "--size", "256x128", "--batch-size", 24),
    *("--optimizer", "sgd", "--lr", 3e-3, "--backbone-lr", 3e-3, "--weight-decay", 5e-4),
    *("--epochs", 14, "--milestones", 6, 12),
]


class Study(Trial):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options, "pa100k", RECIPE)
        self.options = options
        self.plain = PlainStep(create_loss("weighted_bce", self.targets))

    def arm(self, name: str, step: Step, seeds: int = 1) -> Result:
        prior = self.targets.mean(dim=0).clamp(0.01, 0.99)
        build = partial(self.create_model, "avg_pool", detach_weight=True, prior=prior)
        return self.result(name, build, step, seeds)

    def on_maps(self, weight: float, *, scale: bool = False, seeds: int = 1) -> Result:
        views = "flip and scale" if scale else "flip"
        name = f"{views}, maps, λ = {weight:g}" if weight else f"{views}, augmentation"
        return self.arm(name, ConsistencyStep(self.plain, True, scale, weight), seeds)

    def on_level(self, level: str, weight: float) -> Result:
        """The paper's table 3: the same demand before the maps, or after them."""

        def step(model: mlcls.Classifier, images: Tensor, target: Tensor) -> Tensor:
            features = model.backbone(torch.cat([images, FLIP(images)]))
            out = model.head(features)
            if level == "features":
                gap = mlcls.losses.AttentionConsistencyLoss(FLIP)(*features.chunk(2))
            else:
                gap = F.mse_loss(*out.logits.float().chunk(2))
            return self.plain.loss(out, target.repeat(2, 1)) + weight * gap

        return self.arm(f"flip, {level}, λ = {weight:g}", step)
