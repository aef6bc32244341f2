"""Attention consistency and CADM's loss on a ResNet whose last stage trains."""

import argparse
from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import mlcls
from benchmarks.accuracy.search import Result, Run, search, settings
from benchmarks.accuracy.tables import map_table
from examples.recipes import voc
from examples.recipes.learning_rates import RESNET, multi_label_learning_rate
from examples.recipes.multilabel import create_step, multilabel_parser
from examples.recipes.photos import Photos, Split, read_tagged
from examples.recipes.processes import DEVICE
from examples.recipes.steps import FLIP, SHRINK, UNKNOWN, ConsistencyStep
from examples.recipes.training import autocast, batches, fit

EPOCHS = 3
VIEWS = {"plain": nn.Identity(), "flip": FLIP, "scale": SHRINK, "both": nn.Sequential(FLIP, SHRINK)}


def consistency_tables(options: argparse.Namespace) -> Iterator[str]:
    splits = {name: voc.read_split(options.data, name) for name in ("train", "val", "test")}
    study = Study(options, "voc", splits)
    results = [study.result("one view", "--head", "avg_pool")]
    for views in ("flip", "scale", "both"):
        for weight in (0, 0.1):
            words = "--head", "avg_pool", "--consistency", views, "--consistency-weight", weight
            results.append(study.result(f"{views}, λ = {weight}", *words))
    columns = {"flip": "Flip inconsistency", "scale": "Scale inconsistency"}
    yield map_table("Attention consistency", results, results[0], splits["test"].targets, **columns)


def cadm_tables(options: argparse.Namespace) -> Iterator[str]:
    splits, _ = read_tagged(options.data / "ucmerced")
    study = Study(options, "ucmerced", splits)
    results = [
        study.result(name, "--head", "cadm", *words, seeds=options.seeds)
        for name, words in {"BCE alone": ["--correlation-weight", 0], "balanced": []}.items()
    ]
    yield map_table("CADM with the last stage", results, results[0], splits["test"].targets)


class Study:
    def __init__(self, options: argparse.Namespace, data: str, splits: dict[str, Split]) -> None:
        self.options, self.splits = options, splits
        self.args = args = settings(multilabel_parser(None), *options.common)
        self.folder = options.out / "last-stage" / f"{data}-{args.size}"
        self.backbone = mlcls.Backbone(
            args.backbone, pretrained=args.pretrained, img_size=args.size
        )
        self._inputs: dict[tuple[str, str], Tensor] = {}

    @torch.no_grad()
    def inputs(self, split: str, view: str = "plain") -> Tensor:
        """What enters the last stage. It is computed once."""
        if (split, view) not in self._inputs:
            resnet = self.backbone.to(DEVICE, memory_format=torch.channels_last).eval().model
            stem = resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool
            early = nn.Sequential(VIEWS[view], *stem, resnet.layer1, resnet.layer2, resnet.layer3)
            photos = batches(Photos(self.splits[split], self.backbone), self.args, "caching")
            with autocast(self.args):
                self._inputs[split, view] = torch.cat([early(images).cpu() for images, _ in photos])
        return self._inputs[split, view]

    def result(self, name: str, *words: object, seeds: int = 1) -> Result:
        def train(lr: float, seed: int) -> Run:
            typed = ["--lr", lr, "--seed", seed, "--epochs", EPOCHS, *words, *self.options.common]
            return self.train(settings(multilabel_parser(None), *typed))

        lr = multi_label_learning_rate(settings(multilabel_parser(None), *words).head, RESNET)
        return search(name, train, self.folder, lr, seeds=seeds, climb=self.options.search_all)

    def train(self, args: argparse.Namespace) -> Run:
        targets = self.splits["train"].targets
        for view in VIEWS if args.consistency else ["plain"]:  # not amid training's random draws
            self.inputs("train", view)
        torch.manual_seed(args.seed)
        head = mlcls.create_head(args.head, self.backbone.channels, targets.shape[1])
        model = mlcls.Classifier(deepcopy(self.backbone.model.layer4), head)
        step = create_step(args, model.to(memory_format=torch.channels_last), targets)

        def step_on_cache(model: nn.Module, rows: Tensor, target: Tensor) -> Tensor:
            def batch(*views: str) -> Tensor:
                return _channels_last(
                    torch.cat([self.inputs("train", v)[rows.cpu()] for v in views])
                )

            if not isinstance(step, ConsistencyStep):
                return step(model, batch("plain"), target)
            sizes = [("plain", "flip"), ("scale", "both")][: 1 + step.scale]
            return step.loss(model, [batch(*views[: 1 + step.flip]) for views in sizes], target)

        fit(model, step_on_cache, TensorDataset(torch.arange(len(targets)), targets), args)
        on_val, _ = predict(model, self.inputs("val"), args)
        logits, maps = predict(model, self.inputs("test"), args)
        known = self.splits["val"].targets
        score = mlcls.metrics.mean_average_precision(on_val, known, ignore_index=UNKNOWN)
        run = {"validation": score, "logits": logits}
        for view in ("flip", "scale") if args.head == "avg_pool" else ():
            _, twin = predict(model, self.inputs("test", view), args)
            run[view] = mlcls.metrics.attention_inconsistency(maps, twin, VIEWS[view]).mean().item()
        return run


@torch.no_grad()
def predict(model: nn.Module, inputs: Tensor, args: argparse.Namespace) -> list[Tensor]:
    with autocast(args):
        outs = [model(_channels_last(batch))[:2] for batch in inputs.split(args.batch_size)]
    return [torch.cat(field).float().cpu() for field in zip(*outs, strict=True)]


def _channels_last(batch: Tensor) -> Tensor:
    return batch.to(DEVICE, memory_format=torch.channels_last)
