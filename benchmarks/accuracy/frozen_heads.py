"""Every head on frozen features of COCO photos, and the main ones on two other kinds of photo."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import mlcls
from benchmarks.accuracy.search import Result, Run, search, settings
from benchmarks.accuracy.tables import map_table
from examples.recipes.frozen import (
    EncodedSplit,
    HeadStep,
    Inputs,
    cached_features,
    fit_head,
    frozen_settings,
    logits_of,
    predict,
)
from examples.recipes.learning_rates import DINOV2, MULTI_LABEL, RESNET, UNMEASURED
from examples.recipes.multilabel import hide_labels, label_options, multilabel_parser
from examples.recipes.photos import read_tagged
from examples.recipes.processes import DEVICE
from examples.recipes.steps import LOSSES, create_loss

MAIN_HEADS = ["avg_pool", "lse_pool", "cadm", "add_gcn", "mladg"]
OTHER_DATA = ["ucmerced", "pa100k"]
# What a CPU cannot afford to search on COCO. DINOv2 has five times the positions of a ResNet.
SLOW = ["add_gcn", "mladg", "ml_decoder", "query2label"]
SLOW_ON_DINOV2 = [*SLOW, "csra", "interventional"]


@dataclass
class Row:
    """What one row of a table trains."""

    name: str
    head: str
    options: dict[str, Any] = field(default_factory=dict)
    loss: str = "bce"
    with_mean_patch: bool = False
    hidden_as: str | None = None
    epochs: int = 8
    seeds: int = 1


PROBE = Row("the linear probe", "linear", with_mean_patch=True, seeds=3)


def default_row(head: str, seeds: int = 1) -> Row:
    return Row(f"`{head}`", head, seeds=seeds)


def tables(options: argparse.Namespace) -> Iterator[str]:
    for backbone in options.backbones:
        study = Study(options, backbone, options.coco)
        yield study.heads_table(head_rows(backbone))
        if backbone == DINOV2:
            yield from study.loss_tables()
    for data in OTHER_DATA:
        yield Study(options, RESNET, data).heads_table([default_row(h, 3) for h in MAIN_HEADS])


def head_rows(backbone: str) -> list[Row]:
    """The baseline, then every other head that starts from random weights."""
    heads = [head for head in ["avg_pool", *mlcls.list_heads()] if head != "text_match"]
    repeated = ["linear", "avg_pool", "lse_pool"] if backbone == DINOV2 else MAIN_HEADS
    rows = [default_row(head, 3 if head in repeated else 1) for head in dict.fromkeys(heads)]
    return [PROBE, *rows] if backbone == DINOV2 else rows


class Study:
    """Trains rows on one backbone's features of one data set, and keeps each run."""

    def __init__(self, options: argparse.Namespace, backbone: str, data: str) -> None:
        self.options, self.backbone, self.data = options, backbone, data
        self.splits, self.names = read_tagged(options.data / data)
        args = frozen_settings(backbone, options.cache, *options.common)
        self.cached = cache(lambda name, **reads: cached_features(self.splits[name], args, **reads))

    def heads_table(self, rows: list[Row]) -> str:
        results = [self.tune(row) for row in rows]
        for row, result in zip(rows, results, strict=True):
            size = sum(parameter.numel() for parameter in self.trained(row, result)[0].parameters())
            result.runs = [run | {"millions": size / 1e6} for run in result.runs]
        return self.table("Heads", results, millions="Parameters, M", epoch="CPU s per epoch")

    def loss_tables(self) -> Iterator[str]:
        """On the probe, which is quick enough to search a learning rate for each loss."""
        losses = [replace(PROBE, name=loss, loss=loss) for loss in LOSSES if loss != "bce"]
        yield self.table("Losses", [self.tune(row) for row in (PROBE, *losses)])
        hidden = [
            replace(PROBE, name=f"hidden labels {kind}", hidden_as=kind)
            for kind in ("negative", "unknown")
        ]
        yield self.table("Half of the labels hidden", [self.tune(row) for row in (PROBE, *hidden)])

    def table(self, title: str, results: list[Result], **columns: str) -> str:
        title = f"{title}: {self.data}, {self.backbone}"
        return map_table(title, results, results[0], self.splits["test"].targets, **columns)

    def tune(self, row: Row, like: Result | None = None) -> Result:
        """Search the learning rate, unless the head is slow or the row takes that of another."""
        everything = self.options.search_all
        slow = row.head in (SLOW_ON_DINOV2 if self.backbone == DINOV2 else SLOW)
        return search(
            row.name,
            lambda lr, seed: self.train(row, lr, seed),
            self.options.out / "frozen" / self.data / self.backbone.rpartition("/")[2],
            like.lr if like else MULTI_LABEL[row.head].get(self.backbone, UNMEASURED),
            seeds=3 if everything else row.seeds,
            climb=everything or not (like or slow),
        )

    def trained(self, row: Row, result: Result) -> list[nn.Module]:
        """The head of each seed."""
        heads = [self.build(row, self.features(row, "train"))[0].eval() for _ in result.runs]
        for head, run in zip(heads, result.runs, strict=True):
            head.load_state_dict(run["weights"])
        return [head.to(DEVICE) for head in heads]

    def features(self, row: Row, split: str) -> EncodedSplit:
        stages = self.cached(split, num_stages=3)
        if row.head != "linear":
            return stages.last(3 if row.head == "mladg" else 1)
        vectors = self.cached(split, embedding=True).stages
        if row.with_mean_patch:
            vectors = [torch.cat([*vectors, stages.stages[-1].mean(dim=(2, 3))], dim=1)]
        return replace(stages, stages=vectors)

    def build(self, row: Row, train: EncodedSplit) -> tuple[nn.Module, HeadStep]:
        args = settings(multilabel_parser(None), "--head", row.head)
        if self.data == self.options.coco:  # The files hold COCO's labels.
            args.vectors = self.options.vectors if row.head in ("mladg", "ml_gcn") else None
            args.conceptnet = self.options.conceptnet if row.head == "mladg" else None
        options = label_options(args, train.targets, self.names, aliases={}) | row.options
        criterion = create_loss(row.loss, train.targets)

        def step(head: nn.Module, features: Inputs, target: Tensor, epoch: int) -> Tensor:
            return criterion(logits_of(head, features), target)

        return mlcls.create_head(row.head, train.channels, len(self.names), **options), step

    def train(self, row: Row, lr: float, seed: int) -> Run:
        train, val, test = (self.features(row, split) for split in self.splits)
        if row.hidden_as:
            train.targets = hide_labels(train.targets, 0.5, row.hidden_as)
        torch.manual_seed(seed)
        head, step = self.build(row, train)
        began = time.process_time()
        fit_head(head, train, lr, step, epochs=row.epochs, seed=seed)
        return {
            "epoch": (time.process_time() - began) / row.epochs,
            "validation": mlcls.metrics.mean_average_precision(predict(head, val), val.targets),
            "logits": predict(head, test),
            "weights": {key: value.cpu() for key, value in head.state_dict().items()},
        }
