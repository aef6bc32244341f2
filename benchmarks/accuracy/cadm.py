"""CADM with and without its label correlation loss, on a backbone that trains and a frozen one."""

import argparse
from collections.abc import Iterator
from functools import partial

from benchmarks.accuracy.frozen_heads import Row, Study, default_row
from benchmarks.accuracy.tables import map_table
from benchmarks.accuracy.whole_network import SMALL_NETWORK, Trial
from examples.recipes.learning_rates import MULTI_LABEL, RESNET
from examples.recipes.steps import PlainStep
from mlcls.losses import BCELoss


def with_loss(weight: float, balanced: bool = True) -> Row:
    name = f"`cadm`, weight {weight:g}" + ("" if balanced else ", `balanced=False`")
    return Row(name, "cadm", correlation_weight=weight, balanced=balanced, seeds=3)


ALONE, RECOMMENDED = default_row("cadm", 3), with_loss(0.03)
WITH_LOSS = RECOMMENDED, with_loss(0.1), with_loss(0.5), with_loss(0.5, balanced=False)
# The manual's recipe: AdamW and one cycle, with a tenth of the rate for the backbone.
RECIPE = [*SMALL_NETWORK, "--lr", MULTI_LABEL["cadm"][RESNET]]


def tables(options: argparse.Namespace) -> Iterator[str]:
    trial = Trial(options, "pa100k", RECIPE)
    results = [
        trial.result(
            row.name,
            partial(trial.create_model, "cadm"),
            PlainStep(BCELoss(), row.correlation_weight, row.balanced),
            options.seeds,
        )
        for row in (ALONE, *WITH_LOSS)
    ]
    target = trial.splits["test"].targets
    yield map_table(f"CADM's loss: {trial.title}", results, results[0], target)


def frozen_tables(options: argparse.Namespace) -> Iterator[str]:
    for data in ("ucmerced", options.coco):
        study = Study(options, RESNET, data)
        alone = study.tune(ALONE)
        others = [study.tune(row, like=alone) for row in WITH_LOSS]
        yield study.table("CADM's loss", [alone, *others])
