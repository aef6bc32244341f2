"""Every head, and the papers' ablations, on frozen features of COCO photos."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import mlcls
from benchmarks.accuracy.search import Result, Run, search, settings
from benchmarks.accuracy.tables import map_table
from examples.recipes.frozen import (
    Features,
    HeadStep,
    cached_features,
    fit_head,
    frozen_settings,
    logits_of,
    predict,
)
from examples.recipes.learning_rates import DINOV2, multi_label_learning_rate
from examples.recipes.multilabel import hide_labels, label_options, multilabel_parser
from examples.recipes.photos import read_tagged
from examples.recipes.steps import LOSSES, PlainStep, create_loss

EPOCHS = 8
THREE_SEEDS = ["linear", "avg_pool", "lse_pool"]
# What a CPU cannot afford to search. DINOv2 has five times the positions of a ResNet.
SLOW = ["add_gcn", "mladg", "ml_decoder", "query2label"]
SLOW_ON_DINOV2 = [*SLOW, "csra", "interventional"]
ADD_GCN_GRAPHS = ["none", "static", "dynamic"]
MLADG_PARTS = ["smooth", "multi_level", "label_guided", "dynamic_graph"]


@dataclass
class Row:
    """What one row of a table trains."""

    name: str
    head: str
    options: dict[str, Any] = field(default_factory=dict)
    loss: str = "bce"
    correlation_weight: float = 0.0
    with_mean_patch: bool = False
    hidden_as: str | None = None
    epochs: int = EPOCHS


PROBE = Row("the probe", "linear", with_mean_patch=True)


def tables(options: argparse.Namespace) -> Iterator[str]:
    for backbone in options.backbones:
        study = Study(options, backbone)
        yield study.heads_table()
        if backbone == DINOV2:
            yield from study.ablation_tables()
            yield from study.loss_tables()


def narrow(head: str) -> Row:
    return Row(f"`{head}`, narrow", head, {"width": 128}, epochs=EPOCHS // 2)


def head_rows(backbone: str, full_size: bool = False) -> list[Row]:
    """The baseline, then every other head."""
    rows = {name: Row(f"`{name}`", name) for name in ["avg_pool", *mlcls.list_heads()]}
    if backbone != DINOV2:
        return [*rows.values()]
    if not full_size:
        rows["query2label"] = narrow("query2label")
    return [PROBE, *rows.values()]


class Study:
    def __init__(self, options: argparse.Namespace, backbone: str) -> None:
        self.options, self.backbone = options, backbone
        self.splits, self.names = read_tagged(options.data / options.coco)
        self.args = frozen_settings(backbone, options.cache, *options.common)

    def heads_table(self) -> str:
        results = []
        for row in head_rows(self.backbone, self.options.search_all):
            result, cost = self.tune(row), self.cost(row)
            results.append(replace(result, runs=[run | cost for run in result.runs]))
        columns = {"millions": "Parameters, M", "seconds": "CPU s per epoch"}
        return self.table(f"Heads on {self.backbone}", results, **columns)

    def ablation_tables(self) -> Iterator[str]:
        whole = Row("`add_gcn`", "add_gcn")
        graphs = [Row(f'`graphs="{kind}"`', "add_gcn", {"graphs": kind}) for kind in ADD_GCN_GRAPHS]
        yield self.ablation_table("ADD-GCN's graphs", whole, graphs)

        whole = Row("`mladg`", "mladg") if self.options.search_all else narrow("mladg")
        parts = [
            replace(whole, name=f"`{part}=False`", options=whole.options | {part: False})
            for part in MLADG_PARTS
        ]
        yield self.ablation_table("MLADG's parts", whole, parts)

        with_loss = Row("`cadm` with its loss", "cadm", correlation_weight=0.5)
        yield self.ablation_table("CADM's loss", Row("`cadm`", "cadm"), [with_loss])

    def loss_tables(self) -> Iterator[str]:
        """On the probe, which is quick enough to search a learning rate for each loss."""
        losses = [replace(PROBE, name=loss, loss=loss) for loss in LOSSES if loss != "bce"]
        yield self.table("Losses", [self.tune(row) for row in (PROBE, *losses)])
        hidden = [
            replace(PROBE, name=f"hidden labels {kind}", hidden_as=kind)
            for kind in ("negative", "unknown")
        ]
        yield self.table("Half of the labels hidden", [self.tune(row) for row in (PROBE, *hidden)])

    def ablation_table(self, title: str, whole: Row, variants: list[Row]) -> str:
        baseline = self.tune(whole)
        return self.table(title, [baseline, *(self.tune(row, like=baseline) for row in variants)])

    def table(self, title: str, results: list[Result], **columns: str) -> str:
        return map_table(title, results, results[0], self.splits["test"].targets, **columns)

    def tune(self, row: Row, like: Result | None = None) -> Result:
        """Search the learning rate, unless the head is slow or the row takes that of another."""
        everything = self.options.search_all
        slow = row.head in (SLOW_ON_DINOV2 if self.backbone == DINOV2 else SLOW)
        return search(
            row.name,
            lambda lr, seed: self.train(row, lr, seed),
            self.options.out / "frozen" / self.backbone.rpartition("/")[2],
            like.lr if like else multi_label_learning_rate(row.head, self.backbone),
            seeds=3 if everything or (row.head in THREE_SEEDS and not like) else 1,
            climb=everything or not (like or slow),
        )

    def features(self, row: Row, split: str) -> Features:
        stages = cached_features(self.splits[split], self.args, num_stages=3)
        if row.head != "linear":
            return stages.last(3 if row.head == "mladg" else 1)
        probed = cached_features(self.splits[split], self.args, embedding=True)
        if row.with_mean_patch:
            probed.stages = [torch.cat([*probed.stages, stages.stages[-1].mean(dim=(2, 3))], dim=1)]
        return probed

    def build(self, row: Row, train: Features) -> tuple[nn.Module, HeadStep]:
        args = settings(multilabel_parser(None), "--head", row.head)
        args.vectors = self.options.vectors if row.head in ("mladg", "ml_gcn") else None
        args.conceptnet = self.options.conceptnet if row.head == "mladg" else None
        options = label_options(args, train.targets, self.names, aliases={}) | row.options
        criterion = create_loss(row.loss, train.targets)

        def step(head: nn.Module, features: Any, target: Tensor, epoch: int) -> Tensor:
            if row.correlation_weight:
                return PlainStep(criterion, row.correlation_weight)(head, features, target)
            return criterion(logits_of(head, features), target)

        return mlcls.create_head(row.head, train.channels, len(self.names), **options), step

    def train(self, row: Row, lr: float, seed: int) -> Run:
        train, val, test = (self.features(row, split) for split in self.splits)
        if row.hidden_as:
            train.targets = hide_labels(train.targets, 0.5, row.hidden_as)
        torch.manual_seed(seed)
        head, step = self.build(row, train)
        fit_head(head, train, lr, step, epochs=row.epochs, seed=seed)
        return {
            "validation": mlcls.metrics.mean_average_precision(predict(head, val), val.targets),
            "logits": predict(head, test),
        }

    def cost(self, row: Row) -> dict[str, float]:
        """The head's size, and the CPU time of an epoch, from the quickest of three short runs."""
        train = self.features(row, "train")
        head, step = self.build(row, train)
        sample, times = train.select(torch.arange(len(train))[:64]), []
        for _ in range(3):
            began = time.process_time()
            fit_head(head, sample, 1e-4, step, epochs=1)
            times.append(time.process_time() - began)
        return {
            "millions": sum(parameter.numel() for parameter in head.parameters()) / 1e6,
            "seconds": min(times) * len(train) / len(sample),
        }
