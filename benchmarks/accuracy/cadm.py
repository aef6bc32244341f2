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

ALONE = default_row("cadm", 3)
BALANCED = Row("`cadm` with its loss", "cadm", correlation_weight=0.5, seeds=3)
SUMMED = Row("`cadm`, `balanced=False`", "cadm", correlation_weight=0.5, balanced=False, seeds=3)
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
        for row in (ALONE, BALANCED, SUMMED)
    ]
    target = trial.splits["test"].targets
    yield map_table(f"CADM's loss: {trial.title}", results, results[0], target)


def frozen_tables(options: argparse.Namespace) -> Iterator[str]:
    for data in ("ucmerced", options.coco):
        study = Study(options, RESNET, data)
        alone = study.tune(ALONE)
        others = [study.tune(row, like=alone) for row in (BALANCED, SUMMED)]
        yield study.table("CADM's loss", [alone, *others])
