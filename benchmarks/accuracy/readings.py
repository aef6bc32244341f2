"""Whether the outputs that are offered for reading follow the photo, once a head is trained."""

import argparse
from collections.abc import Iterator
from copy import deepcopy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.accuracy.frozen_heads import Row, Study, default_row
from benchmarks.measure import table_head, table_row
from examples.recipes.frozen import EncodedSplit, predict
from examples.recipes.learning_rates import RESNET
from mlcls.heads import ADDGCNHead, InterventionalHead
from mlcls.metrics import mean_average_precision


def partner_auc(graphs: Tensor, targets: Tensor) -> float:
    """How often a present label's row ranks another present label above an absent one."""
    wins = []
    for graph, present in zip(graphs, targets > 0, strict=True):
        rows = graph[present]
        partners = rows[:, present][~torch.eye(len(rows), dtype=torch.bool)]
        if partners.numel() and not present.all():
            lead = partners.view(len(rows), -1, 1) - rows[:, None, ~present]
            wins.append((lead.sign() + 1).mean(dim=(1, 2)) / 2)
    return float(torch.cat(wins).mean())


def variation(values: Tensor) -> float:
    """How far a photo's values lie from their mean over photos, as a share of that mean."""
    return float((values - values.mean(dim=0)).abs().mean() / values.abs().mean())


def swap_loss(head: nn.Module, data: EncodedSplit) -> float:
    """The points of mAP that are lost when each photo gets the graph or attention of another."""
    swapped = deepcopy(head)
    if isinstance(swapped, ADDGCNHead):
        graph = swapped.dynamic.graph
        mock.patch.object(swapped.dynamic, "graph", lambda *args: graph(*args).roll(1, 0)).start()
    elif isinstance(swapped, InterventionalHead):
        swapped.attention.norm.register_forward_hook(lambda _, __, scores: scores.roll(1, 0))
    else:
        for layer in swapped.graph_layers:
            layer.dropout.register_forward_hook(lambda _, __, attention: attention.roll(1, 1))
    # Neighbours in a table may show the same scene.
    data = data.select(torch.randperm(len(data), generator=torch.Generator().manual_seed(0)))
    own, other = (mean_average_precision(predict(h, data), data.targets) for h in (head, swapped))
    return 100 * (own - other)


def graph_readings(head: nn.Module, data: EncodedSplit) -> dict[str, float]:
    graphs = predict(head, data, "adjacency")
    return {
        "Variation": variation(graphs),
        "Partner AUC": partner_auc(graphs, data.targets),
        "AUC of the mean graph": partner_auc(graphs.mean(dim=0).expand_as(graphs), data.targets),
        "Swap": swap_loss(head, data),
    }


def mladg_readings(head: nn.Module, data: EncodedSplit) -> dict[str, float]:
    peaks = predict(head, data, "maps").amax(dim=(2, 3))
    scores: list[list[Tensor]] = [[] for _ in head.levels.gates]
    hooked = deepcopy(head)
    for gate, kept in zip(hooked.levels.gates, scores, strict=True):
        gate.register_forward_hook(lambda _, __, out, kept=kept: kept.append(out.cpu()))
    predict(hooked, data)
    levels = torch.stack([torch.cat(kept) for kept in scores], dim=1).softmax(dim=1)
    return graph_readings(head, data) | {
        "mAP of the maps' peaks": 100 * mean_average_precision(peaks, data.targets),
        "Variation of the level weights": variation(levels),
        **{f"Weight of stage {i + 1}": float(w) for i, w in enumerate(levels.mean(dim=(0, 2)))},
    }


def label_vector_readings(head: nn.Module, data: EncodedSplit) -> dict[str, float]:
    vectors = predict(head, data, "label_vectors")
    return {
        "Variation": variation(vectors),
        "Partner AUC": partner_auc(vectors @ vectors.mT, data.targets),
    }


def part_readings(head: nn.Module, data: EncodedSplit) -> dict[str, float]:
    attention = predict(head, data, "attention").flatten(2)
    unit = F.normalize(attention, dim=2)
    others = ~torch.eye(attention.shape[1], dtype=torch.bool)
    return {
        "Variation of the attention": variation(attention),
        "Variation of the parts": variation(predict(head, data, "parts")),
        "Cosine between two maps": float((unit @ unit.mT)[:, others].mean()),
        "Share of empty maps": float((attention.amax(dim=2) == 0).float().mean()),
        "Swap": swap_loss(head, data),
    }


@torch.no_grad()
def query_readings(head: nn.Module, data: EncodedSplit) -> dict[str, float]:
    batches = data.batches(torch.arange(len(data)), 32)
    maps = torch.cat([head.attention_maps(features).cpu() for features, _ in batches]).flatten(2)
    return {
        "Variation": variation(maps),
        "Variation between classes": variation(maps.transpose(0, 1)),
        "Peak over mean": float(maps.amax(dim=2).mean() * maps.shape[2]),
    }


READINGS = {
    "add_gcn": graph_readings,
    "mladg": mladg_readings,
    "cadm": label_vector_readings,
    "interventional": part_readings,
    "ml_decoder": query_readings,
    "query2label": query_readings,
}


def readings_table(study: Study, *rows: Row) -> str:
    """Each reading on the test photos, as the mean over the seeds. The rows share one head."""
    lines, first = [], study.tune(rows[0])
    for row in rows:
        heads = study.trained(row, study.tune(row, like=first))
        seeds = [READINGS[row.head](head, study.features(row, "test")) for head in heads]
        means = {name: sum(seed[name] for seed in seeds) / len(seeds) for name in seeds[0]}
        lines.append(table_row([row.name, *(f"{mean:.2f}" for mean in means.values())]))
    title = f"### What `{rows[0].head}` offers for reading: {study.data}, {study.backbone}\n"
    return "\n".join([title, table_head("Method", *means), *lines])


def tables(options: argparse.Namespace) -> Iterator[str]:
    study = Study(options, RESNET, "ucmerced")
    with_loss = Row("`cadm`, weight 0.03", "cadm", correlation_weight=0.03, seeds=3)
    yield readings_table(study, default_row("cadm", 3), with_loss)
    for head in ("interventional", "ml_decoder", "query2label"):
        yield readings_table(study, default_row(head))
