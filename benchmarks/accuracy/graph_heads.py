"""The ablations of ADD-GCN and MLADG, and the head of `examples/own_head.py`."""

import argparse
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import nn

from benchmarks.accuracy.frozen_heads import Row, Study, default_row
from benchmarks.accuracy.readings import readings_table
from benchmarks.accuracy.search import Result, Run, search
from benchmarks.accuracy.tables import map_table
from examples.own_head import LEARNING_RATE, FusedGraphHead
from examples.recipes.frozen import EncodedSplit, fit_head, predict
from examples.recipes.learning_rates import RESNET
from mlcls import create_head, plot
from mlcls.labels import cooccurrence_graph
from mlcls.metrics import mean_average_precision

AIDS = "the prior", "the norm", "the maps in the logits", "self-loops"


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
    whole = default_row("mladg")
    without = variant("mladg", map_logits=False), bare()
    yield ablation_table(study, "MLADG's class maps", whole, *without)
    first = bare(multi_level=False, class_attention=False)
    parts = first, bare(label_guided=False), bare(dynamic_graph=False)
    yield ablation_table(study, "MLADG's parts", bare(), *parts)


def tables(options: argparse.Namespace) -> Iterator[str]:
    for backbone in options.backbones:
        yield from add_gcn_tables(Study(options, backbone, options.coco))
    study = Study(options, RESNET, options.coco)
    draw_graph(study)
    yield from mladg_tables(study)


def own_head(train: EncodedSplit, without: Collection[str] = ()) -> FusedGraphHead:
    """The example's head, less some of the `AIDS`."""
    prior = 0.5 if "the prior" in without else train.targets.float().mean(dim=0)
    graph = cooccurrence_graph(train.targets)
    head = FusedGraphHead(train.channels, len(graph), graph=graph, prior=prior)
    if "the norm" in without:
        head.norm = nn.Identity()
    if "the maps in the logits" in without:
        head.evidence = lambda maps: 0
    if "self-loops" in without:
        head.loops.zero_()
    return head


def own_head_tables(options: argparse.Namespace) -> Iterator[str]:
    """Against the `avg_pool` whose rate, dropout and epochs do best on validation images."""
    study = Study(options, RESNET, options.coco)
    maps = [study.features(default_row("avg_pool"), split) for split in study.splits]
    # `avg_pool` gives the same logits on these, far sooner.
    means = [replace(s, stages=[s.stages[0].float().mean((2, 3), keepdim=True)]) for s in maps]

    def tuned(
        name: str,
        build: Callable[[], nn.Module],
        data: list[EncodedSplit] = maps,
        epochs: int = 8,
        like: Result | None = None,
    ) -> Result:
        def run(lr: float, seed: int) -> Run:
            train, val, test = data
            torch.manual_seed(seed)
            head = fit_head(build(), train, lr, epochs=epochs, seed=seed)
            score = mean_average_precision(predict(head, val), val.targets)
            return {"validation": score, "logits": predict(head, test)}

        start, seeds = (like.lr, 1) if like else (LEARNING_RATE, 3)
        return search(name, run, options.out / "own-head", start, seeds=seeds, climb=not like)

    train, baselines = maps[0], []
    for dropout, epochs in product([0, 0.2, 0.4], [8, 16]):
        build = partial(create_head, "avg_pool", train.channels, len(study.names), dropout=dropout)
        build = partial(build, prior=train.targets.float().mean(dim=0))
        name = f"`avg_pool`, dropout {dropout}, {epochs} epochs"
        baselines.append(tuned(name, build, means, epochs))
    results = [max(baselines, key=lambda result: result.mean("validation"))]
    results.append(tuned("The example's head", partial(own_head, train)))
    for without in [*([aid] for aid in AIDS), AIDS]:
        name = f"without {', '.join(without)}"
        results.append(tuned(name, partial(own_head, train, without), like=results[1]))
    yield map_table("A head from the blocks", results, results[0], maps[2].targets)
