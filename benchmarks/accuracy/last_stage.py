"""Attention consistency and CADM's loss, which need a backbone that trains: its last stage does."""

import argparse
from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import mlcls
from benchmarks.accuracy.search import Result, Run, kept, search, settings
from benchmarks.accuracy.tables import map_table
from examples.recipes import voc
from examples.recipes.learning_rates import MULTI_LABEL, RESNET
from examples.recipes.multilabel import create_step, multilabel_parser
from examples.recipes.photos import Photos
from examples.recipes.steps import FLIP, SHRINK, UNKNOWN, ConsistencyStep
from examples.recipes.training import DEVICE, autocast, batches, fit

EPOCHS = 3
WEIGHT = 0.1


def tables(options: argparse.Namespace) -> Iterator[str]:
    study = Study(options)
    target = study.splits["test"].targets
    baseline = study.tune("one view", "--head", "avg_pool")
    results = [baseline]
    for views in ("flip", "scale", "both"):
        words = ["--head", "avg_pool", "--consistency", views]
        for weight in (0, WEIGHT):
            name = f"{views}, λ = {weight}"
            results.append(study.tune(name, *words, "--consistency-weight", weight, like=baseline))
    columns = {"flip": "Flip inconsistency", "scale": "Scale inconsistency"}
    yield map_table("Attention consistency", results, baseline, target, **columns)

    without = study.tune("`cadm` without its loss", "--head", "cadm", "--correlation-weight", 0)
    with_loss = study.tune("`cadm` with its loss", "--head", "cadm", like=without)
    yield map_table("CADM", [baseline, without, with_loss], baseline, target)


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.args = settings(multilabel_parser(None), *options.common)
        self.backbone = mlcls.Backbone(
            self.args.backbone, pretrained=self.args.pretrained, img_size=self.args.size
        )
        self.splits = {
            name: voc.read_split(options.data, name) for name in ("train", "val", "test")
        }

    @cached_property
    def views(self) -> dict[str, dict[str, Tensor]]:
        """What enters the last stage, for each split and view."""
        return kept(self.options.out / "features" / "views.pt", self._extract)

    @torch.no_grad()
    def _extract(self) -> dict[str, dict[str, Tensor]]:
        resnet = self.backbone.to(DEVICE, memory_format=torch.channels_last).eval().model
        stem = resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool
        early = nn.Sequential(*stem, resnet.layer1, resnet.layer2, resnet.layer3)
        transforms = {
            "plain": nn.Identity(),
            "flip": FLIP,
            "scale": SHRINK,
            "both": nn.Sequential(FLIP, SHRINK),
        }
        needed = {"train": [*transforms], "val": ["plain"], "test": ["plain", "flip", "scale"]}
        views = {}
        for split, names in needed.items():
            chunks = []
            for images, _ in batches(
                Photos(self.splits[split], self.backbone), self.args, "caching"
            ):
                with autocast(self.args):
                    chunks.append([early(transforms[name](images)).cpu() for name in names])
            views[split] = dict(zip(names, map(torch.cat, zip(*chunks, strict=True)), strict=True))
        return views

    def tune(self, name: str, *words: object, like: Result | None = None) -> Result:
        def train(lr: float, seed: int) -> Run:
            typed = ["--lr", lr, "--seed", seed, "--epochs", EPOCHS, *words, *self.options.common]
            return self.train(settings(multilabel_parser(None), *typed))

        start, climb = (
            (like.lr, self.options.search_all) if like else (MULTI_LABEL["avg_pool"][RESNET], True)
        )
        return search(name, train, self.options.out / "last-stage", start, climb=climb)

    def train(self, args: argparse.Namespace) -> Run:
        views, targets = self.views, self.splits["train"].targets
        torch.manual_seed(args.seed)
        head = mlcls.create_head(args.head, self.backbone.channels, len(voc.NAMES))
        model = mlcls.Classifier(deepcopy(self.backbone.model.layer4), head)
        step = create_step(args, model, targets)

        def step_on_cache(model: nn.Module, rows: Tensor, target: Tensor) -> Tensor:
            def batch(*names: str) -> Tensor:
                return _channels_last(
                    torch.cat([views["train"][name][rows.cpu()] for name in names])
                )

            if not isinstance(step, ConsistencyStep):
                return step(model, batch("plain"), target)
            sizes = [("plain", "flip"), ("scale", "both")][: 1 + step.scale]
            return step.loss(model, [batch(*names[: 1 + step.flip]) for names in sizes], target)

        fit(model, step_on_cache, TensorDataset(torch.arange(len(targets)), targets), args)
        validation, _ = predict(model, views["val"]["plain"], args)
        logits, maps = predict(model, views["test"]["plain"], args)
        known = self.splits["val"].targets
        run = {
            "validation": mlcls.metrics.mean_average_precision(
                validation, known, ignore_index=UNKNOWN
            ),
            "logits": logits,
        }
        for name, transform in (("flip", FLIP), ("scale", SHRINK)):
            _, twin = predict(model, views["test"][name], args)
            run[name] = mlcls.metrics.attention_inconsistency(maps, twin, transform).mean().item()
        return run


@torch.no_grad()
def predict(model: nn.Module, inputs: Tensor, args: argparse.Namespace) -> list[Tensor]:
    with autocast(args):
        outs = [model(_channels_last(batch))[:2] for batch in inputs.split(args.batch_size)]
    return [torch.cat(field).float().cpu() for field in zip(*outs, strict=True)]


def _channels_last(batch: Tensor) -> Tensor:
    return batch.to(DEVICE, memory_format=torch.channels_last)
