"""Attention consistency as its paper has it: human attributes, all layers and the weighted loss."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import mlcls
from benchmarks.accuracy.search import Result
from benchmarks.accuracy.whole_network import SMALL_NETWORK, Trial
from benchmarks.measure import table_head, table_row
from examples.recipes.steps import FLIP, ConsistencyStep, PlainStep, create_loss
from examples.recipes.training import Step
from mlcls import metrics
from mlcls.transforms import Scale

AUTHORS_RECIPE = [
    *SMALL_NETWORK,
    *("--optimizer", "sgd", "--lr", 1e-3, "--backbone-lr", 1e-3, "--weight-decay", 5e-4),
    *("--epochs", 14, "--milestones", 6, 12, "--batch-size", 24),
]
# That of examples/attention_consistency.py: AdamW and one cycle, with a tenth for the backbone.
EXAMPLE_RECIPE = [*SMALL_NETWORK, "--lr", 1e-2]
# Whole cells, so that both maps cover the photo exactly, as the paper's 224 and 192 px do.
SHRINK = Scale(192 / 224, multiple_of=32)


def tables(options: argparse.Namespace) -> Iterator[str]:
    """The main pair with several seeds, the other values of λ, and the figure of the labels."""
    from mlcls import plot

    study = Study(options)
    results, target = study.weight_trial(), study.splits["test"].targets
    yield study.table("Attention consistency", *results)
    baseline, ours = (
        torch.stack([metrics.average_precision(run["logits"], target) for run in result.runs])
        for result in results[:2]
    )
    figure = plot.average_precision(ours.mean(0), study.names, baseline=baseline.mean(0))
    figure.savefig(options.out / "consistency-gains.png")


def adamw_tables(options: argparse.Namespace) -> Iterator[str]:
    study = Study(options, EXAMPLE_RECIPE)
    yield study.table("Attention consistency", *study.weight_trial())


def level_tables(options: argparse.Namespace) -> Iterator[str]:
    study = Study(options)
    weight = study.best_weight()
    rows = [study.on_maps(0), study.arm("one view", study.plain), study.on_maps(weight)]
    rows += [study.on_level(level, weight) for level in ("features", "labels")]
    yield study.table("What must agree", *rows)


def scale_tables(options: argparse.Namespace) -> Iterator[str]:
    study = Study(options)
    pair = [study.on_maps(weight, scale=True) for weight in (0, study.best_weight())]
    yield study.table("Four views", *pair)


class Study(Trial):
    def __init__(self, options: argparse.Namespace, recipe: list = AUTHORS_RECIPE) -> None:
        super().__init__(options, "pa100k", recipe)
        self.options = options
        self.plain = PlainStep(create_loss("weighted_bce", self.targets))

    def arm(self, name: str, step: Step, seeds: int = 1) -> Result:
        prior = self.targets.mean(dim=0).clamp(0.01, 0.99)
        build = partial(self.create_model, "avg_pool", detach_weight=True, prior=prior)
        return self.result(name, build, step, seeds)

    def on_maps(self, weight: float, *, scale: bool = False, seeds: int = 1) -> Result:
        views = "flip and scale" if scale else "flip"
        name = f"{views}, maps, λ = {weight:g}" if weight else f"{views}, augmentation"
        return self.arm(name, ConsistencyStep(self.plain, True, scale, weight, SHRINK), seeds)

    def weight_trial(self) -> list[Result]:
        """Augmentation and the best λ with several seeds, then the other values with one."""
        best = self.best_weight()
        pair = [self.on_maps(weight, seeds=self.options.seeds) for weight in (0, best)]
        return pair + [self.on_maps(other) for other in self.options.weights if other != best]

    def best_weight(self) -> float:
        return max(self.options.weights, key=lambda weight: self.on_maps(weight).mean("validation"))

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

    def table(self, title: str, baseline: Result, *others: Result) -> str:
        """Test scores, each with its gain over the baseline's runs of the same seeds."""
        target = self.splits["test"].targets
        columns = "Seeds", "Validation mAP", "Test mAP", "Gain", "Test mA", "Gain", "Inconsistency"
        lines = [f"### {title}: {self.title}\n", table_head("Training", *columns)]
        for result in baseline, *others:
            ours = [run["logits"] for run in result.runs]
            theirs = [run["logits"] for run in baseline.runs[: len(ours)]]
            reports = [metrics.multilabel_metrics(logits, target) for logits in ours]
            cells = [result.name, str(len(ours)), f"{100 * result.mean('validation'):.1f}"]
            for metric in "mAP", "mA":
                score, gain = sum(report[metric] for report in reports) / len(ours), ""
                if result is not baseline:
                    ends = metrics.paired_bootstrap(ours, theirs, target, metric=metric)
                    gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * end for end in ends))
                cells += [f"{100 * score:.1f}", gain.replace("-", "−")]
            lines.append(table_row([*cells, f"{result.mean('flip'):.2f}"]))
        return "\n".join(lines)
