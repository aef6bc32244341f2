"""CADM with and without its label correlation loss, on frozen features."""

import argparse
from collections.abc import Iterator

from benchmarks.accuracy.frozen_heads import OTHER_DATA, Row, Study, default_row
from examples.recipes.learning_rates import RESNET

BALANCED = Row("`cadm` with its loss", "cadm", correlation_weight=0.5, seeds=3)
SUMMED = Row("`cadm`, `balanced=False`", "cadm", correlation_weight=0.5, balanced=False, seeds=3)


def tables(options: argparse.Namespace) -> Iterator[str]:
    for data in (*OTHER_DATA, options.coco):
        study = Study(options, RESNET, data)
        alone = study.tune(default_row("cadm", 3))
        others = [study.tune(row, like=alone) for row in (BALANCED, SUMMED)]
        yield study.table("CADM's loss", [alone, *others])
