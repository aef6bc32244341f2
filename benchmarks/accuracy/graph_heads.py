"""The ablations of ADD-GCN and MLADG, and what other classes do to a trained graph head."""

import argparse
from collections.abc import Iterator

import torch

from benchmarks.accuracy.frozen_heads import Row, Study, default_row
from benchmarks.accuracy.readings import readings_table
from benchmarks.measure import table_head, table_row
from examples.recipes.frozen import predict
from examples.recipes.learning_rates import RESNET
from mlcls.heads import select_classes
from mlcls.heads.registry import recipe_of
from mlcls.metrics import mean_average_precision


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


def mladg_tables(study: Study) -> Iterator[str]:
    whole, bare = default_row("mladg", 3), variant("mladg", map_logits=False)
    yield ablation_table(study, "MLADG's defaults", whole, variant("mladg", width=512), bare)
    yield readings_table(study, whole, bare)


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
    yield from mladg_tables(study)
    yield other_classes_table(study, *map(default_row, ["add_gcn", "mladg", "ml_gcn"]))
