"""Whether ADD-GCN's graph follows the image, once the head is trained."""

from copy import deepcopy
from statistics import fmean
from unittest import mock

import torch
from torch import Tensor

from benchmarks.accuracy.frozen_heads import Row, Study
from benchmarks.measure import table_head, table_row
from examples.recipes.frozen import EncodedSplit, predict
from mlcls.heads import ADDGCNHead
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


def swap_loss(head: ADDGCNHead, data: EncodedSplit) -> float:
    """The points of mAP that are lost when each image gets the graph of another."""
    swapped = deepcopy(head)
    graph = swapped.dynamic.graph
    mock.patch.object(swapped.dynamic, "graph", lambda *args: graph(*args).roll(1, 0)).start()
    # Neighbours in a table may show the same scene.
    data = data.select(torch.randperm(len(data), generator=torch.Generator().manual_seed(0)))
    own, other = (mean_average_precision(predict(h, data), data.targets) for h in (head, swapped))
    return 100 * (own - other)


def readings_table(study: Study, *rows: Row) -> str:
    """Both readings on the test images, as means over the seeds."""
    lines, first = [], study.tune(rows[0])
    for row in rows:
        heads, data = study.trained(row, study.tune(row, like=first)), study.features(row, "test")
        auc = fmean(partner_auc(predict(head, data, "adjacency"), data.targets) for head in heads)
        swap = fmean(swap_loss(head, data) for head in heads)
        lines.append(table_row([row.name, f"{auc:.2f}", f"{swap:.2f}"]))
    title = f"### Whether the graph follows the image: {study.data}, {study.backbone}\n"
    return "\n".join([title, table_head("Method", "Partner AUC", "Swap"), *lines])
