"""Missing, rare and few labels: `lse_pool` on frozen DINOv2-small, on COCO photos."""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import timm.loss
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import mlcls
from benchmarks.accuracy.search import Result, Run, kept, search
from benchmarks.accuracy.tables import map_table
from examples.recipes.frozen import (
    EncodedSplit,
    cached_features,
    fit_head,
    frozen_settings,
    predict,
)
from examples.recipes.photos import Photos, Split, read_tagged
from examples.recipes.processes import DEVICE
from examples.recipes.steps import UNKNOWN
from mlcls import losses, metrics, transforms
from mlcls.heads import LSEPoolHead

FEW = 500

# From logits, targets and the progress of training, 0 in the first epoch and 1 in the last.
Loss = Callable[[Tensor, Tensor, float], Tensor]


def assuming_absent(criterion: nn.Module) -> Loss:
    return lambda logits, target, progress: criterion(logits, target.clamp(min=0))


def rejection(last_share: float) -> Loss:
    criterion = losses.LargeLossRejection(ignore_index=UNKNOWN)
    return lambda logits, target, progress: criterion(logits, target, share=last_share * progress)


@dataclass
class Recipe:
    """One way to train the head."""

    loss: Loss = field(default_factory=lambda: assuming_absent(losses.BCELoss()))
    epochs: int = 8
    weights: Tensor | None = None
    mixed: tuple[EncodedSplit, int] | None = None  # a pool, and how many of it join each batch


@dataclass
class Case:
    """A training set, and the complete labels on which its methods are chosen and tested."""

    train: EncodedSplit
    validation: EncodedSplit
    test: EncodedSplit
    folder: Path
    seeds: int

    def on(self, train: EncodedSplit, name: str) -> "Case":
        return replace(self, train=train, folder=self.folder.with_name(name))

    def tuned(self, method: str, recipes: dict[str, Recipe]) -> Result:
        """Search the first recipe's learning rate, try the others at it, and search the best's."""

        def searched(setting: str, lr: float, **options: Any) -> Result:
            name = f"{method}, {setting}" if setting else method
            return search(name, partial(self.run, recipes[setting]), self.folder, lr, **options)

        lr = searched(next(iter(recipes)), 3e-3).lr
        best = max(recipes, key=lambda name: searched(name, lr, climb=False).mean("validation"))
        return searched(best, lr, seeds=self.seeds)

    def run(self, recipe: Recipe, lr: float, seed: int) -> Run:
        def step(head: nn.Module, features: Tensor, target: Tensor, epoch: int) -> Tensor:
            if recipe.mixed:
                pool, count = recipe.mixed
                more, their_target = next(pool.batches(torch.randperm(len(pool))[:count], count))
                features, target = torch.cat([features, more]), torch.cat([target, their_target])
            logits = head(features, with_maps=False).logits
            return recipe.loss(logits, target, epoch / (recipe.epochs - 1))

        torch.manual_seed(seed)
        head = LSEPoolHead(
            self.train.channels, self.train.targets.shape[1], context=False, dropout=0.2
        )
        fit_head(
            head, self.train, lr, step, epochs=recipe.epochs, weights=recipe.weights, seed=seed
        )
        score = metrics.mean_average_precision(
            predict(head, self.validation), self.validation.targets
        )
        return {"validation": score, "logits": predict(head, self.test)}


def tables(options: argparse.Namespace) -> Iterator[str]:
    splits, _ = read_tagged(options.data / options.coco)
    args = frozen_settings(options.backbones[0], options.cache, *options.common)
    # Three stages, since the study of the heads has cached those.
    features = [cached_features(splits[name], args, num_stages=3).last() for name in splits]
    complete = Case(*features, options.out / "imperfect" / "all", 3 if options.search_all else 1)
    bce = complete.tuned("BCE", {"": Recipe()})
    yield missing_positives(complete, replace(bce, name="BCE with all labels"))
    yield from rare_classes(complete, bce)
    yield few_photos(complete, splits["train"], args)


def missing_positives(complete: Case, all_labels: Result) -> str:
    named = keep_one_positive(complete.train.targets)
    case = complete.on(replace(complete.train, targets=named), "one")
    methods = {
        "BCE, the rest as absent": {"": Recipe()},
        "Rejection": {f"share {s:g}": Recipe(rejection(s)) for s in (0.04, 0.02, 0.08)},
        "Hill": {"": Recipe(assuming_absent(losses.HillLoss()))},
        "Asymmetric": {"": Recipe(assuming_absent(losses.AsymmetricLoss()))},
    }
    results = [case.tuned(name, recipes) for name, recipes in methods.items()]

    # What a rejection without a single mistake would reach.
    told = replace(case.train, targets=named.where(complete.train.targets > 0, 0))
    known_only = losses.BCELoss(ignore_index=UNKNOWN)
    recipe = Recipe(lambda logits, target, progress: known_only(logits, target))
    ceiling = complete.on(told, "one").tuned("BCE, the missing positives left out", {"": recipe})
    rows = [*results, ceiling, all_labels]
    return map_table("One positive per photo", rows, results[0], case.test.targets)


def rare_classes(case: Case, bce: Result) -> Iterator[str]:
    counts = case.train.targets.sum(0)
    # As if a class were drawn evenly, and then one of its photos.
    weights = (case.train.targets.double() / counts.clamp(min=1)).sum(1)
    sampling = {f"power {power:g}": Recipe(weights=weights**power) for power in (0.5, 1, 0.25)}
    balanced = timm.loss.DistributionBalancedLoss(counts, len(case.train), reduction="batchmean")
    results = [
        bce,
        case.tuned("Balanced sampling", sampling),
        case.tuned(
            "Distribution-balanced loss", {"": Recipe(assuming_absent(balanced.to(DEVICE)))}
        ),
    ]
    yield map_table("All classes", results, bce, case.test.targets)

    rare = counts.argsort(stable=True)[: math.ceil(len(counts) / 3)]
    results = [
        replace(result, runs=[run | {"logits": run["logits"][:, rare]} for run in result.runs])
        for result in results
    ]
    yield map_table("The rarest third", results, results[0], case.test.targets[:, rare])


def few_photos(complete: Case, photos: Split, args: argparse.Namespace) -> str:
    rows = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0)) < FEW
    case = replace(complete.on(complete.train.select(rows), "few"), seeds=3)
    results = [
        case.tuned("BCE", {f"{epochs} epochs": Recipe(epochs=epochs) for epochs in (24, 48)})
    ]
    compute = partial(mixed_features, photos.select(rows), args)
    pool = EncodedSplit(**kept(case.folder.parent / "pool-mixup.pt", compute))
    recipes = {
        f"{epochs} epochs, {count} a batch": Recipe(epochs=epochs, mixed=(pool, count))
        for epochs, count in [(24, 8), (24, 32), (48, 8)]
    }
    results.append(case.tuned("mixup", recipes))
    return map_table(f"{FEW} photos", results, results[0], case.test.targets)


def keep_one_positive(targets: Tensor) -> Tensor:
    """One of each photo's labels, drawn evenly. All else is unknown."""
    draws = torch.rand(targets.shape, generator=torch.Generator().manual_seed(0))
    named = F.one_hot((draws * targets).argmax(1), targets.shape[1]) * targets
    return named.where(named > 0, UNKNOWN)


@torch.no_grad()
def mixed_features(photos: Split, args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `EncodedSplit`, for as many mixed images as there are photos."""
    backbone = mlcls.Backbone(args.backbone, pretrained=args.pretrained, img_size=args.size)
    backbone.to(DEVICE).eval()
    torch.manual_seed(0)
    loader = DataLoader(
        Photos(photos, backbone), min(20, len(photos)), shuffle=True, drop_last=True
    )
    features, targets = [], []
    while sum(map(len, targets)) < len(photos):
        for batch in loader:
            images, target = transforms.mixup(*batch, alpha=1)
            features.append(backbone(images.to(DEVICE)).half().contiguous().cpu())
            targets.append(target)
    return {"stages": [torch.cat(features)], "targets": torch.cat(targets)}
