from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import top_k_accuracy_score

from mlcls.metrics import top_k_accuracy


@pytest.mark.parametrize("k", [1, 2, 5])
def test_equals_scikit_learn(device, k):
    scores, target = torch.randn(100, 7), torch.randint(7, (100,))
    expected = top_k_accuracy_score(target[10:], scores[10:], k=k, labels=range(7))
    target[:10] = -100
    scores = scores.to(device).requires_grad_()
    assert top_k_accuracy(scores, target, top_k=k, ignore_index=-100) == expected


@given(
    st.lists(st.sampled_from([-np.inf, 0, 1, np.inf]), min_size=1, max_size=4), st.integers(1, 5)
)
def test_a_tie_earns_the_mean_over_all_ways_to_break_it(row, k):
    orders = permutations(range(len(row)))
    expected = np.mean([0 in sorted(order, key=lambda c: -row[c])[:k] for order in orders])
    accuracy = top_k_accuracy(torch.tensor([row]).bfloat16(), torch.tensor([0]), top_k=k)
    assert accuracy == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scores", "target", "options", "message"),
    [
        ([[0, np.nan]], [0], {}, "without NaN"),
        ([[0, 1]], [[0, 1]], {}, "class indices"),
        ([[0, 1]], [2], {}, "from 0 to 1, got 2"),
        ([[0, 1]], [-1], {}, "from 0 to 1, got -1"),
        ([[0, 1]], [np.nan], {}, "got NaN.*nan_to_num"),
        ([[0, 1]], [1], {"ignore_index": np.nan}, "got NaN.*nan_to_num"),
        ([[0, 1]], [0.5], {}, "got 0.5"),
        ([[0, 1]], [1], {"ignore_index": 1}, "at least one image"),
        ([[0, 1]], [1], {"top_k": 0}, "positive integer"),
    ],
)
def test_bad_input(scores, target, options, message):
    with pytest.raises(ValueError, match=message):
        top_k_accuracy(torch.tensor(scores), torch.tensor(target), **options)
