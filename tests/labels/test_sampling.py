import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch.utils.data import WeightedRandomSampler

from mlcls.labels import _slices, balanced_weights


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2),
        elements=st.sampled_from([1, 0, -1, 0.25]),
        fill=st.nothing(),
    )
)
def test_matches_a_loop(targets):
    present = targets.clip(min=0).astype(float)
    sizes = present.sum(0)
    weights = [sum(y / n for y, n in zip(row, sizes, strict=True) if y) for row in present]
    usual = np.mean([weight for weight in weights if weight] or [1])
    assert balanced_weights(targets).tolist() == pytest.approx([w or usual for w in weights])


def test_a_sampler_draws_each_class_equally_often(device, monkeypatch):
    monkeypatch.setattr(_slices, "_CELLS_AT_ONCE", 100)
    targets = torch.eye(4)[:, :3].repeat_interleave(torch.tensor([700, 90, 10, 200]), dim=0)
    drawn = targets[list(WeightedRandomSampler(balanced_weights(targets.to(device)), 30_000))]
    assert drawn.mean(0).tolist() == pytest.approx([0.8 / 3] * 3, abs=0.01)


def test_other_values_are_refused():
    with pytest.raises(ValueError, match="target of 255"):
        balanced_weights(torch.tensor([[1, 255]]))
    assert balanced_weights(torch.tensor([[1, 255]]), ignore_index=255).tolist() == [1]
