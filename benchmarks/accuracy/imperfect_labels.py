"""Missing positives: `lse_pool` on a frozen backbone, with one label kept of each COCO image."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.accuracy.search import Result, Run, search
from benchmarks.accuracy.tables import map_table
from examples.recipes.frozen import cached_features, fit_head, frozen_settings, logits_of, predict
from examples.recipes.learning_rates import RESNET
from examples.recipes.photos import read_tagged
from examples.recipes.steps import UNKNOWN
from mlcls import create_head, losses, metrics

EPOCHS = 8
# From logits, targets and the progress of training, 0 in the first epoch and 1 in the last.
Loss = Callable[[Tensor, Tensor, float], Tensor]


def assuming_absent(criterion: nn.Module) -> Loss:
    return lambda logits, target, progress: criterion(logits, target.clamp(min=0))


def rejection(last_share: float) -> Loss:
    criterion = losses.LargeLossRejection(ignore_index=UNKNOWN)
    return lambda logits, target, progress: criterion(logits, target, share=last_share * progress)


def keep_one_positive(targets: Tensor) -> Tensor:
    """One of each image's labels, drawn evenly. All else is unknown."""
    draws = torch.rand(targets.shape, generator=torch.Generator().manual_seed(0))
    named = F.one_hot((draws * targets).argmax(1), targets.shape[1]) * targets
    return named.where(named > 0, UNKNOWN)


def tables(options: argparse.Namespace) -> Iterator[str]:
    splits, names = read_tagged(options.data / options.coco)
    args = frozen_settings(RESNET, options.cache, *options.common)
    train, val, test = (cached_features(splits[name], args) for name in ("train", "val", "test"))

    def run(loss: Loss, targets: Tensor, lr: float, seed: int) -> Run:
        def step(head: nn.Module, features: Tensor, target: Tensor, epoch: int) -> Tensor:
            return loss(logits_of(head, features), target, epoch / (EPOCHS - 1))

        torch.manual_seed(seed)
        head = create_head("lse_pool", train.channels, len(names))
        fit_head(head, replace(train, targets=targets), lr, step, epochs=EPOCHS, seed=seed)
        score = metrics.mean_average_precision(predict(head, val), val.targets)
        return {"validation": score, "logits": predict(head, test)}

    def tuned(name: str, loss: Loss, targets: Tensor) -> Result:
        return search(name, partial(run, loss, targets), options.out / "imperfect", 3e-3, seeds=3)

    named, bce = keep_one_positive(train.targets), assuming_absent(losses.BCELoss())
    results = [
        tuned("BCE, the rest as absent", bce, named),
        tuned("Rejection, share 0.04", rejection(0.04), named),
        tuned("Hill", assuming_absent(losses.HillLoss()), named),
        tuned("BCE with all labels", bce, train.targets),
    ]
    yield map_table("One positive per image", results, results[0], test.targets)
