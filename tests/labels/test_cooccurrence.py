from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from mlcls.labels import cooccurrence_graph, encoding


def test_rows_receive_and_an_unseen_label_has_no_edges(device):
    targets = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 0, 0]], device=device)
    expected = torch.tensor([[0, 1, 0], [1 / 3, 0, 0], [0, 0, 0]], device=device)
    assert torch.equal(cooccurrence_graph(targets), expected)


@given(
    arrays(
        np.float64,
        array_shapes(min_dims=2, max_dims=2, max_side=7),
        elements=st.sampled_from([1, 0, -1, 0.25]),
        fill=st.nothing(),
    )
)
def test_matches_a_loop_with_unknown_and_soft_labels(targets):
    num_classes = targets.shape[1]
    expected = torch.zeros(num_classes, num_classes, dtype=torch.float64)
    for i, j in permutations(range(num_classes), 2):
        known = [row for row in targets if row[i] != -1 and row[j] != -1]
        if with_j := sum(row[j] for row in known):
            expected[i, j] = sum(row[i] * row[j] for row in known) / with_j
    torch.testing.assert_close(cooccurrence_graph(targets, ignore_index=-1), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.bfloat16])
def test_counts_stay_exact_for_narrow_types_and_under_autocast(dtype, device):
    targets = torch.rand(70_001, 3) < torch.tensor([0.99, 0.5, 0.01])
    counts = targets.long().T @ targets.long()
    expected = (counts / counts.diagonal()).fill_diagonal_(0)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        graph = cooccurrence_graph(targets.to(device, dtype))
    torch.testing.assert_close(graph.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("positives", [0, 0.01, 0.05, 0.5])
@pytest.mark.parametrize("unknown", [0, 0.0001, 0.9])
def test_sparse_and_dense_tables_match_the_matrix_products(positives, unknown, monkeypatch):
    monkeypatch.setattr(encoding, "_CELLS_AT_ONCE", 6000)
    known = (torch.rand(50, 600) >= unknown).double()
    present = torch.rand(50, 600).double() * (torch.rand(50, 600) < positives) * known
    expected = ((present.T @ present) / (known.T @ present)).nan_to_num(0).fill_diagonal_(0)
    targets = present + known - 1
    torch.testing.assert_close(cooccurrence_graph(targets, ignore_index=-1), expected)
    with torch.autocast("cpu"):
        graph = cooccurrence_graph(targets.float(), ignore_index=-1)
    torch.testing.assert_close(graph, expected.float())


def test_an_unknown_label_late_in_a_long_table(monkeypatch):
    monkeypatch.setattr(encoding, "_CELLS_AT_ONCE", 10_000)
    targets = torch.ones(20_000, 2)
    targets[-1, 0] = 255
    assert cooccurrence_graph(targets, ignore_index=255).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("targets", "ignore_index", "message"),
    [
        (torch.tensor([[1, -1]]), None, "ignore_index=-1.*from_signed"),
        (torch.tensor([[1, 255]], dtype=torch.uint8), -1, "target of 255"),
        (torch.tensor([[1, torch.nan]]), -1, "got NaN.*nan_to_num"),
        (torch.ones(2, 2), 0, "outside"),
        (torch.ones(3), None, r"\(N, K\), got \(3,\)"),
        (torch.ones(0, 3), None, "at least one image"),
    ],
)
def test_bad_targets(targets, ignore_index, message):
    with pytest.raises(ValueError, match=message):
        cooccurrence_graph(targets, ignore_index=ignore_index)
