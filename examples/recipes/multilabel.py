"""Train and evaluate any multi-label head. `voc.py` and `coco.py` bring the data."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

import mlcls
from mlcls import labels

from .frozen import cached_features
from .learning_rates import multi_label_learning_rate
from .photos import Photos, Split
from .steps import FLIP, LOSSES, UNKNOWN, ConsistencyStep, PlainStep, create_loss
from .training import (
    DEVICE,
    RANK,
    WORLD_SIZE,
    Step,
    autocast,
    batches,
    fit,
    new_parser,
    say,
)


def multilabel_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description)
    add = parser.add_argument_group("method").add_argument
    add("--head", choices=mlcls.list_heads(), default="add_gcn", help="the head")
    add("--head-options", type=json.loads, default={}, help="JSON, such as '{\"width\": 512}'")
    add("--loss", choices=LOSSES, default="bce", help="the loss on the logits")
    add("--frozen", action="store_true", help="train the head alone, on cached features")
    add("--cache", default="runs/features", help="where --frozen keeps the features")
    add("--consistency", choices=["flip", "scale", "both"], help="attention consistency's views")
    add("--consistency-weight", type=float, default=0.1, help="λ; 0 only augments")
    add("--correlation-weight", type=float, default=0.5, help="of cadm's label correlation loss")
    add("--vectors", help="a word-vector file, for mladg, ml_gcn or ml_decoder")
    add("--conceptnet", help="ConceptNet's assertions, to fuse into mladg's graph")
    add("--graph-weight", type=float, default=0.5, help="the share of co-occurrence in that graph")
    add("--hide", type=float, default=0.0, help="the share of training labels to hide")
    add("--hidden-as", choices=["unknown", "negative"], default="unknown", help="what they become")
    return parser


def run(
    args: argparse.Namespace,
    train: Split,
    test: Split,
    names: list[str],
    aliases: Mapping[str, str],
) -> None:
    if args.consistency and (
        args.frozen or args.head in ("interventional", "linear", "ml_decoder", "query2label")
    ):
        raise SystemExit("--consistency needs a head with class maps, and a backbone that trains")
    if args.lr is None:
        args.lr = multi_label_learning_rate(args.head, args.backbone)
    train = Split(train.paths, hide_labels(train.targets, args.hide, args.hidden_as))
    torch.manual_seed(args.seed)
    model = mlcls.create_model(
        args.backbone,
        args.head,
        num_classes=len(names),
        class_names=names,
        pretrained=args.pretrained,
        img_size=args.size,
        **label_options(args, train.targets, names, aliases),
        **args.head_options,
    )
    step = create_step(args, model, train.targets)
    if args.frozen:
        trained = mlcls.Classifier(nn.Identity(), model.head)
        reads = {"num_stages": model.backbone.num_stages, "embedding": model.backbone.embedding}
        train_data, test_data = (
            cached_features(split, args, backbone=model.backbone, **reads)
            for split in (train, test)
        )
    else:
        trained = model.to(memory_format=torch.channels_last)
        train_data = Photos(train, model.backbone, augment=True)
        test_data = Photos(test, model.backbone)
    torch.manual_seed(args.seed)  # Whether the cache was there must not matter.
    fit(trained, step, train_data, args)

    report = evaluate(trained, test_data, args)
    say(f"\n{report.per_class_table(names)}\n\n{report}")
    if args.consistency and RANK == 0:
        say(f"\nflip inconsistency {flip_inconsistency(trained, test_data, args):.3f}")
    if args.save and RANK == 0:
        model.to(DEVICE).save_pretrained(args.save)


def hide_labels(targets: Tensor, share: float, hidden_as: str) -> Tensor:
    hidden = torch.rand(targets.shape, generator=torch.Generator().manual_seed(0)) < share
    return targets.masked_fill(hidden, UNKNOWN if hidden_as == "unknown" else 0)


def label_options(
    args: argparse.Namespace, targets: Tensor, names: list[str], aliases: Mapping[str, str]
) -> dict[str, Tensor]:
    """The graph and the label vectors. Only training targets may go into a graph."""
    if args.conceptnet and args.head != "mladg":
        raise SystemExit("--conceptnet is for --head mladg")
    if args.vectors and args.head not in ("mladg", "ml_gcn", "ml_decoder"):
        raise SystemExit("--vectors is for --head mladg, ml_gcn or ml_decoder")
    options = {}
    if args.head in ("mladg", "ml_gcn"):
        options["graph"] = labels.cooccurrence_graph(targets, ignore_index=UNKNOWN)
    if args.conceptnet:
        known = labels.conceptnet_graph(args.conceptnet, names, aliases=aliases)
        options["graph"] = labels.fuse_graphs(options["graph"], known, args.graph_weight)
    if args.vectors:
        options["label_vectors"] = labels.word_vectors(args.vectors, names, aliases=aliases)
    return options


def create_step(args: argparse.Namespace, model: mlcls.Classifier, targets: Tensor) -> Step:
    step = PlainStep(create_loss(args.loss, targets).to(DEVICE))
    if args.head == "cadm":
        step.correlation_weight = args.correlation_weight
        model.head.embed.requires_grad_(args.correlation_weight > 0)
    if not args.consistency:
        return step
    flip, scale = args.consistency != "scale", args.consistency != "flip"
    return ConsistencyStep(step, flip, scale, args.consistency_weight)


@torch.no_grad()
def evaluate(model: mlcls.Classifier, data: Any, args: argparse.Namespace) -> mlcls.metrics.Report:
    metrics = mlcls.metrics.MultiLabelMetrics(model.head.num_classes, ignore_index=UNKNOWN)
    for inputs, target in batches(
        Subset(data, range(RANK, len(data), WORLD_SIZE)), args, "testing"
    ):
        with autocast(args):
            metrics.update(model(inputs).logits, target)
    return metrics.compute()


@torch.no_grad()
def flip_inconsistency(model: mlcls.Classifier, data: Dataset, args: argparse.Namespace) -> float:
    scores = []
    for images, _ in batches(data, args, "mirroring"):
        with autocast(args):
            maps = model(torch.cat([images, FLIP(images)])).maps
        scores.append(mlcls.metrics.attention_inconsistency(*maps.chunk(2), FLIP))
    return torch.cat(scores).mean().item()
