"""Train and evaluate any multi-label head. `voc.py`, `coco.py` and `table.py` bring the data."""

import argparse
import importlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

import mlcls
from mlcls import labels, metrics
from mlcls.heads.registry import registration

from .batches import ScoringBatches
from .frozen import encoded
from .learning_rates import multi_label_learning_rate
from .options import new_parser, share
from .photos import Photos, Split, hold_out
from .processes import DEVICE, RANK, say
from .runs import Run
from .steps import FLIP, LOSSES, UNKNOWN, ConsistencyStep, PlainStep, create_loss, smaller_view
from .training import Step, fit, outputs_on


def multilabel_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description)
    add = parser.add_argument_group("method").add_argument
    add("--head", default="add_gcn", help=f"{', '.join(mlcls.list_heads())}, or your own")
    add("--head-file", type=Path, help="a Python file that registers your own head")
    add("--head-options", type=json.loads, default={}, help="JSON, such as '{\"width\": 512}'")
    add("--loss", choices=LOSSES, default="bce", help="the loss on the logits")
    add("--frozen", action="store_true", help="train the head alone, on cached features")
    add("--cache", default="runs/features", help="where --frozen keeps the features")
    add("--consistency", choices=["flip", "scale", "both"], help="attention consistency's views")
    add("--consistency-weight", type=float, default=1.0, help="lambda; 0 only augments")
    add("--correlation-weight", type=float, default=0.03, help="of cadm's label correlation loss")
    add("--vectors", help="a word-vector file, for mladg, ml_gcn or ml_decoder")
    add("--conceptnet", help="ConceptNet's assertions, to fuse into mladg's graph")
    add("--graph-weight", type=float, default=0.5, help="the share of co-occurrence in that graph")
    add("--hide", type=share, default=0.0, help="the share of training labels to hide")
    add("--hidden-as", choices=["unknown", "negative"], default="unknown", help="what they become")
    add(
        "--ap-variant",
        choices=["step", "envelope", "11_point"],
        default="step",
        help="scikit-learn's average precision, that of VOC 2010, or that of VOC 2007",
    )
    return parser


def run(
    args: argparse.Namespace,
    train: Split,
    test: Split,
    names: list[str],
    aliases: Mapping[str, str],
    val: Split | None = None,
) -> None:
    """Train, keep the best epoch on `val` or on held-out training photos, save and test."""
    complete_options(args)
    if val is None:
        train, val = hold_out(train, args.hold_out)
    if not all((split.targets > 0).any() for split in (train, val or train, test)):
        raise SystemExit("the training, validation or test images have no label; add more images")
    train = Split(train.paths, hide_labels(train.targets, args.hide, args.hidden_as))
    torch.manual_seed(args.seed)
    model = mlcls.create_model(
        args.backbone,
        args.head,
        num_classes=len(names),
        class_names=names,
        pretrained=args.pretrained,
        img_size=args.test_size or args.size,
        **label_options(args, train.targets, names, aliases),
        **args.head_options,
    ).to(DEVICE)
    if args.lr is None:
        args.lr = multi_label_learning_rate(args.head, transformer=model.backbone.is_transformer)
    with Run(args, train, val, test) as folder:
        train_and_test(model, args, folder, train, val, test)
        folder.finish()


def train_and_test(
    model: mlcls.Classifier,
    args: argparse.Namespace,
    folder: Run,
    train: Split,
    val: Split,
    test: Split,
) -> None:
    step = create_step(args, model, train.targets)
    if args.frozen:
        trained = mlcls.Classifier(nn.Identity(), model.head)
        train_data, val_data, test_data = (
            encoded(split, model.backbone, args) if split else [] for split in (train, val, test)
        )
    else:
        trained = model.to(memory_format=torch.channels_last)
        train_data = Photos(train, model.backbone, training=args)
        val_data, test_data = Photos(val, model.backbone), Photos(test, model.backbone)
    val_batches, test_batches = ScoringBatches(val_data, args), ScoringBatches(test_data, args)
    scoring = {"ignore_index": UNKNOWN, "variant": args.ap_variant}

    def validate(candidate: mlcls.Classifier) -> float:
        logits = outputs_on(val_batches, candidate, args)
        return metrics.mean_average_precision(logits, val.targets, **scoring)

    fit(trained, step, train_data, args, run=folder, validate=validate if val else None)
    model.eval()
    if val:
        logits = outputs_on(val_batches, trained, args)
        model.tune_decisions(logits, val.targets, ignore_index=UNKNOWN)
    if RANK == 0:
        model.save_pretrained(folder.model)

    logits = outputs_on(test_batches, trained, args)
    report = metrics.multilabel_metrics(logits, test.targets, from_logits=True, **scoring)
    say(f"\n{report.per_class_table(model.class_names)}\n\n{report}")
    if args.consistency:
        inconsistency = outputs_on(test_batches, trained, args, flip_inconsistency).mean()
        say(f"\nflip inconsistency {inconsistency:.3f}")


def complete_options(args: argparse.Namespace) -> None:
    """Register the user's head, refuse options that conflict, and add those that follow."""
    if args.head_file:
        if not args.head_file.is_file():
            raise SystemExit(f"--head-file {args.head_file} is not a file")
        sys.path.insert(0, str(args.head_file.resolve().parent))
        importlib.import_module(args.head_file.stem)
    if args.head not in mlcls.list_heads():
        raise SystemExit(
            f"expected --head to be one of {', '.join(mlcls.list_heads())}, got {args.head}; "
            "for your own, pass the file that registers it as --head-file"
        )
    if args.frozen and (args.consistency or args.test_size):
        raise SystemExit("--consistency and --test-size need a backbone that trains; drop --frozen")
    if args.consistency and "detach_weight" in registration(args.head).defaults:
        args.head_options = {"detach_weight": True} | args.head_options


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
    shrink = None if args.consistency == "flip" else smaller_view(args.size, model.backbone.stride)
    return ConsistencyStep(step, args.consistency_weight, args.consistency != "scale", shrink)


def flip_inconsistency(model: nn.Module, images: Tensor) -> Tensor:
    maps = model(torch.cat([images, FLIP(images)])).maps
    return metrics.attention_inconsistency(*maps.chunk(2), FLIP)
