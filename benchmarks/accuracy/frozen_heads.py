"""Every head, ablation and loss on the frozen features of VOC."""

import argparse
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

import mlcls
from benchmarks.accuracy.search import Result, Run, search, settings
from benchmarks.accuracy.tables import map_table
from benchmarks.trainer import voc
from benchmarks.trainer.frozen import Features, cached_features
from benchmarks.trainer.multilabel import create_step, hide_labels, label_options, multilabel_parser
from benchmarks.trainer.steps import LOSSES, UNKNOWN
from benchmarks.trainer.training import autocast, batches, fit

ADD_GCN_GRAPHS = ["none", "static", "dynamic", "dynamic_static", "add", "multiply", "concat"]
MLADG_PARTS = ["multi_level", "label_guided", "dynamic_graph"]
CORNERS = ["xmin", "ymin", "xmax", "ymax"]


def tables(options: argparse.Namespace) -> Iterator[str]:
    study = Study(options)
    heads = {name: study.tune(f"`{name}`", name) for name in mlcls.list_heads()}
    baseline, target = heads["avg_pool"], study.features["test"].targets
    yield map_table("Heads", [*heads.values()], baseline, target, pointing="Pointing game")

    best = max(heads, key=lambda name: heads[name].mean("validation"))
    losses = [
        study.tune(f"`{best}`, {loss}", best, "--loss", loss) for loss in LOSSES if loss != "bce"
    ]
    yield map_table("Losses on the best head", [heads[best], *losses], baseline, target)

    hidden = [
        study.tune(
            f"`avg_pool`, hidden labels {kind}", "avg_pool", "--hide", 0.5, "--hidden-as", kind
        )
        for kind in ("negative", "unknown")
    ]
    hill = ["--hide", 0.5, "--hidden-as", "negative", "--loss", "hill"]
    hidden.insert(1, study.tune("`avg_pool`, hidden labels negative, hill", "avg_pool", *hill))
    yield map_table(
        "Half of the training labels hidden", hidden, baseline, target, f1="OF1 at logit 0"
    )

    graphs = [
        study.tune(f'`graphs="{kind}"`', "add_gcn", like=heads["add_gcn"], graphs=kind)
        for kind in ADD_GCN_GRAPHS
    ]
    yield map_table("ADD-GCN's graphs", [heads["add_gcn"], *graphs], baseline, target)

    parts = [
        study.tune(f"`{part}=False`", "mladg", like=heads["mladg"], **{part: False})
        for part in MLADG_PARTS
    ]
    yield map_table("MLADG's parts", [heads["mladg"], *parts], baseline, target)


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        args = settings(
            multilabel_parser(None), "--cache", options.out / "features", *options.common
        )
        self.backbone = mlcls.Backbone(
            args.backbone, pretrained=args.pretrained, img_size=args.size, num_stages=3
        )
        self.features = {
            name: cached_features(
                voc.read_split(options.data, name), args, num_stages=3, backbone=self.backbone
            )
            for name in ("train", "val", "test")
        }

    def tune(
        self, name: str, head: str, *words: object, like: Result | None = None, **head_options: Any
    ) -> Result:
        def train(lr: float, seed: int) -> Run:
            typed = ["--head", head, "--lr", lr, "--seed", seed, *words, *self.options.common]
            return self.train(settings(multilabel_parser(None), *typed), head_options)

        start, climb = (like.lr, self.options.search_all) if like else (3e-3, True)
        return search(name, train, self.options.out / "frozen", start, seeds=3, climb=climb)

    def train(self, args: argparse.Namespace, head_options: dict[str, Any]) -> Run:
        stages = slice(None) if args.head == "mladg" else slice(-1, None)
        train, val, test = (Features(f.stages[stages], f.targets) for f in self.features.values())
        train.targets = hide_labels(train.targets, args.hide, args.hidden_as)
        if args.head in ("mladg", "ml_gcn"):
            args.vectors = self.options.vectors
            args.conceptnet = self.options.conceptnet if args.head == "mladg" else None
        head_options = head_options | label_options(args, train.targets, voc.NAMES, voc.ALIASES)
        channels = self.backbone.channels if args.head == "mladg" else self.backbone.channels[-1]
        torch.manual_seed(args.seed)
        head = mlcls.create_head(args.head, channels, len(voc.NAMES), **head_options)
        model = mlcls.Classifier(nn.Identity(), head)
        fit(model, create_step(args, model, train.targets), train, args)

        validation, _ = predict(head, val, args)
        logits, maps = predict(head, test, args)
        return {
            "validation": mlcls.metrics.mean_average_precision(
                validation, val.targets, ignore_index=UNKNOWN
            ),
            "logits": logits,
            "pointing": 100 * pointing_score(maps, self.options.data),
            "f1": 100
            * mlcls.metrics.multilabel_metrics(logits, test.targets, ignore_index=UNKNOWN)["OF1"],
        }


@torch.no_grad()
def predict(head: Any, data: Features, args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    logits, maps = [], []
    for features, _ in batches(data, args, "testing"):
        with autocast(args):
            out = head(features)
            if hasattr(head, "attention_maps"):
                maps.append(head.attention_maps(features))
            elif hasattr(out, "maps"):
                maps.append(out.maps)
            else:  # The parts of the interventional head belong to no class, so one map serves all.
                maps.append(
                    out.attention.mean(dim=1, keepdim=True).expand(-1, head.num_classes, -1, -1)
                )
        logits.append(out.logits)
    return torch.cat(logits).float().cpu(), torch.cat(maps).float().cpu()


def pointing_score(maps: Tensor, root: Path) -> float:
    boxes, labels, sizes = test_boxes(root)
    hits = mlcls.metrics.pointing_game(maps, boxes, labels, image_size=sizes)
    return hits.nanmean(dim=0).nanmean().item()


@cache
def test_boxes(root: Path) -> tuple[list[Tensor], list[Tensor], list[tuple[int, int]]]:
    """The boxes that are not "difficult", counted from 0, their classes and the images' sizes."""
    boxes, labels, sizes = [], [], []
    for path, objects in voc.read_objects(root, "test").items():
        clear = [item for item in objects if item["difficult"] != "1"]
        corners = [[float(item["bndbox"][corner]) for corner in CORNERS] for item in clear]
        boxes.append(torch.tensor(corners).view(-1, 4) - torch.tensor([1, 1, 0, 0]))
        labels.append(torch.tensor([voc.NAMES.index(item["name"]) for item in clear]))
        with Image.open(path) as image:
            sizes.append((image.height, image.width))
    return boxes, labels, sizes
