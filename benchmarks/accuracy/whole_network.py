"""Runs in which every layer of the backbone trains, on photos that are held in memory."""

import argparse
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

import mlcls
from benchmarks.accuracy.search import Result, Run, search, settings
from examples.recipes.options import new_parser
from examples.recipes.photos import read_tagged
from examples.recipes.processes import DEVICE
from examples.recipes.steps import FLIP
from examples.recipes.training import Step, autocast, fit

# Small enough for a CPU to repeat every comparison, at a size that suits standing people.
SMALL_NETWORK = ["--backbone", "mobilenetv3_small_100.lamb_in1k", "--size", "192x96"]


class Trial:
    """One data set and one recipe, given as the trainer's options. Those of the user come last."""

    def __init__(self, options: argparse.Namespace, data: str, recipe: Sequence[object]) -> None:
        self.args = args = settings(new_parser(None), *recipe, *options.common)
        self.splits, self.names = read_tagged(options.data / data)
        self.targets = self.splits["train"].targets
        size = "x".join(map(str, args.size)) if isinstance(args.size, tuple) else args.size
        self.title = f"{data}, {args.backbone}, {size} px, {args.epochs} epochs"
        self.folder = options.out / f"{data}-{args.backbone}-{size}-{args.epochs}-{args.optimizer}"

    def create_model(self, head: str, **options: object) -> mlcls.Classifier:
        return mlcls.create_model(
            self.args.backbone,
            head,
            num_classes=len(self.names),
            pretrained=self.args.pretrained,
            img_size=self.args.size,
            **options,
        ).to(memory_format=torch.channels_last)

    @cached_property
    def images(self) -> dict[str, Tensor]:
        prepare = self.create_model("avg_pool").transform()
        return {
            name: torch.stack([prepare(path) for path in split.paths])
            for name, split in self.splits.items()
        }

    def result(
        self, name: str, build: Callable[[], mlcls.Classifier], step: Step, seeds: int = 1
    ) -> Result:
        def train(lr: float, seed: int) -> Run:
            data = TensorDataset(self.images["train"], self.targets)
            torch.manual_seed(seed)
            model = build()
            fit(model, step, data, argparse.Namespace(**vars(self.args) | {"seed": seed}))
            return self.score(model)

        return search(name, train, self.folder, self.args.lr, seeds=seeds, climb=False)

    @torch.no_grad()
    def score(self, model: mlcls.Classifier) -> Run:
        def outputs(images: Tensor) -> list[Tensor]:
            with autocast(self.args):
                outs = [model(batch.to(DEVICE))[:2] for batch in images.split(32)]
            return [torch.cat(field).float().cpu() for field in zip(*outs, strict=True)]

        on_val, maps = outputs(self.images["val"])
        _, mirrored = outputs(FLIP(self.images["val"]))
        return {
            "validation": mlcls.metrics.mean_average_precision(on_val, self.splits["val"].targets),
            "validation_logits": on_val,
            "logits": outputs(self.images["test"])[0],
            "flip": mlcls.metrics.attention_inconsistency(maps, mirrored, FLIP).mean().item(),
        }
