"""What ADD-GCN's graph says once the head is trained, with its default options."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.accuracy.readings import partner_auc
from mlcls import create_head
from mlcls.heads import select_classes
from mlcls.metrics import mean_average_precision

CLASSES, CHANNELS = 10, 16


def variation(graphs):
    """How far an image's edges lie from their mean over images, as a share of that mean."""
    return float((graphs - graphs.mean(dim=0)).abs().mean() / graphs.abs().mean())


def scenes(count):
    """Noisy 4 × 4 maps, in which three cells each show another object."""
    looks = 4 * torch.eye(CLASSES, CHANNELS)
    objects = torch.rand(count, CLASSES).argsort(dim=1)[:, :3]
    cells = torch.rand(count, 16).argsort(dim=1)[:, :3]
    features = 0.5 * torch.randn(count, 16, CHANNELS)
    features[torch.arange(count)[:, None], cells] += looks[objects]
    return features.mT.unflatten(2, (4, 4)), F.one_hot(objects, CLASSES).sum(dim=1).float()


def trained(**options):
    torch.manual_seed(0)
    head = create_head("add_gcn", CHANNELS, CLASSES, width=16, **options)
    optimizer = torch.optim.AdamW(head.parameters(), 2e-2)
    for _ in range(80):
        features, targets = scenes(16)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(head(features).logits, targets).backward()
        optimizer.step()
    return head.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def head():
    return trained()


def test_the_graph_follows_the_scene(head):
    features, targets = scenes(100)
    graphs = head(features).adjacency
    assert variation(graphs) > 0.5
    assert partner_auc(graphs, targets) > 0.9
    assert partner_auc(graphs.roll(1, 0), targets) < 0.65


def test_without_the_gate_it_does_not():
    features, targets = scenes(100)
    assert partner_auc(trained(gated=False)(features).adjacency, targets) < 0.8


def test_an_added_class_does_not_harm_the_trained_ones(head):
    features, targets = scenes(100)
    before = head(features).logits
    after = select_classes(head, [*range(CLASSES), None])(features).logits[:, :CLASSES]
    assert mean_average_precision(after, targets) > mean_average_precision(before, targets) - 0.01
    assert ((after > 0) == (before > 0)).float().mean() > 0.99


def test_partner_auc_counts_ranks_and_ties():
    graph = torch.tensor([[9.0, 2, 1, 3], [5, 0, 5, 4], [0, 0, 0, 0], [0, 0, 0, 0]])
    # Row 0 wins one of two, and row 1 wins one and ties one.
    assert partner_auc(graph[None], torch.tensor([[1, 1, 0, 0]])) == (0.5 + 0.75) / 2
