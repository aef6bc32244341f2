"""The ablations of ADD-GCN and MLADG, and what other classes do to a trained graph head."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import torch

from benchmarks.accuracy.frozen_heads import Row, Study, default_row
from benchmarks.accuracy.readings import readings_table
from benchmarks.measure import table_head, table_row
from examples.recipes.frozen import EncodedSplit, fit_head, predict
from examples.recipes.learning_rates import RESNET
from mlcls import create_head, plot
from mlcls.heads import select_classes
from mlcls.heads.registry import recipe_of
from mlcls.metrics import mean_average_precision

OTHER_WIDTHS = 256, 512  # of mladg


def variant(head: str, seeds: int = 1, **options: object) -> Row:
    name = ", ".join(f"`{key}={value!r}`".replace("'", '"') for key, value in options.items())
    return Row(f"`{head}`, {name}", head, options, seeds=seeds)


def ablation_table(study: Study, title: str, *rows: Row) -> str:
    """The other rows against the first, at the learning rate of the head's defaults."""
    whole = study.tune(default_row(rows[0].head))
    return study.table(
        title, [study.tune(row, like=whole) for row in rows], epoch="CPU s per epoch"
    )


def add_gcn_tables(study: Study) -> Iterator[str]:
    seeds = 3 if study.backbone == RESNET else 1
    whole, ungated = default_row("add_gcn", seeds), variant("add_gcn", seeds, gated=False)
    none = variant("add_gcn", seeds, graphs="none")
    yield ablation_table(study, "ADD-GCN's graphs", none, whole, ungated)
    yield readings_table(study, whole, ungated)


def draw_graph(study: Study) -> None:
    """The paper's figure 5, for the first test photo whose three labels, starred, are all found."""
    row = default_row("add_gcn")
    head, test = study.trained(row, study.tune(row))[0], study.features(row, "test")
    is_right = ((predict(head, test) > 0) == test.targets).all(dim=1)
    photo = test.select((is_right & (test.targets.sum(dim=1) == 3)).nonzero()[0])
    names = [f"★ {n}" if has else n for n, has in zip(study.names, photo.targets[0], strict=True)]
    figure = plot.label_graph(predict(head, photo, "adjacency")[0], names)
    figure.savefig(study.options.out / "add-gcn.png", dpi=80)


def bare(**options: object) -> Row:
    """MLADG without the path around its graph, which needs longer to train."""
    row = variant("mladg", map_logits=False, **options)
    return replace(row, name=f"{row.name}, 16 epochs", epochs=16)


def mladg_tables(study: Study) -> Iterator[str]:
    whole = default_row("mladg", 3)
    widths = [variant("mladg", 3, width=width) for width in OTHER_WIDTHS]
    yield ablation_table(study, "MLADG's width", whole, *widths)
    without = variant("mladg", map_logits=False), bare()
    yield ablation_table(study, "MLADG's class maps", default_row("mladg"), *without)
    yield readings_table(study, whole, bare())
    first = bare(multi_level=False, class_attention=False)
    parts = first, bare(label_guided=False), bare(dynamic_graph=False)
    yield ablation_table(study, "MLADG's parts", bare(), *parts)


def sweep_tables(options: argparse.Namespace) -> Iterator[str]:
    study, whole = Study(options, RESNET, options.coco), default_row("mladg")
    weights = [Row(f"`mladg`, λ = {w:g}", "mladg", graph_weight=w) for w in (0, 0.7, 1)]
    yield ablation_table(study, "MLADG's graph weight", whole, *weights)
    depths = [variant("mladg", depth=depth) for depth in (1, 4, 6)]
    yield ablation_table(study, "MLADG's depth", whole, *depths)


def cost_table() -> str:
    """The time of a training step does not depend on the features' values, so they are random."""
    stages = [torch.randn(32, 384, 16, 16).half() for _ in range(3)]
    batch = EncodedSplit(stages, (torch.rand(32, 80) < 0.04).float())
    rows = [default_row("add_gcn"), default_row("mladg")]
    rows += [variant("mladg", width=width) for width in OTHER_WIDTHS]
    times: list[list[float]] = [[] for _ in rows]
    for _ in range(5):
        for row, seconds in zip(rows, times, strict=True):
            data = batch if row.head == "mladg" else batch.last()
            head = create_head(row.head, data.channels, 80, **row.options)
            began = time.process_time()
            fit_head(head, data, 1e-4, epochs=2)
            seconds.append(time.process_time() - began)
    ratios = [f"{median(seconds) / median(times[0]):.1f}" for seconds in times]
    head_line = table_head(*(row.name for row in rows))
    return "\n".join(
        ["### Time of a step, at DINOv2-small's sizes\n", head_line, table_row(ratios)]
    )


def other_classes_table(study: Study, *rows: Row) -> str:
    """The mAP of the classes that stay, after `select_classes` and with no further training."""
    lines, count = [], len(study.names)
    staying = [row for row in range(count) if row % 10]
    selections = {
        "As trained": [*range(count)],
        "One added": [*range(count), None],
        "A quarter more": [*range(count), *[None] * (count // 4)],
        "A tenth dropped": staying,
    }
    for row in rows:
        head, test = study.trained(row, study.tune(row))[0], study.features(row, "test")
        vectors, cells = recipe_of(head).options.get("label_vectors"), [row.name]
        for selection in selections.values():
            torch.manual_seed(0)
            changes = {}
            if vectors is not None and None in selection:
                added = vectors.std() * torch.randn(len(selection) - count, vectors.shape[1])
                changes["label_vectors"] = torch.cat([vectors, added])
            logits = predict(select_classes(head, selection, **changes), test)
            logits = logits[:, [selection.index(row) for row in staying]]
            cells.append(f"{100 * mean_average_precision(logits, test.targets[:, staying]):.1f}")
        lines.append(table_row(cells))
    return "\n".join(["### Other classes\n", table_head("Head", *selections), *lines])


def tables(options: argparse.Namespace) -> Iterator[str]:
    for backbone in options.backbones:
        yield from add_gcn_tables(Study(options, backbone, options.coco))
    study = Study(options, RESNET, options.coco)
    draw_graph(study)
    yield from mladg_tables(study)
    yield cost_table()
    yield other_classes_table(study, *map(default_row, ["add_gcn", "mladg", "ml_gcn"]))
