import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlcls.localize import boxes, masks
from tests.localize.oracles import flood_fill, small_maps
from tests.support import no_host_reads


@given(small_maps, st.sampled_from([0, 0.25, 0.6, 0.9]))
def test_boxes_are_those_of_a_flood_fill(values, threshold):
    maps = torch.from_numpy(values)[None, None]
    (found,) = boxes(maps, threshold=threshold, image_size=values.shape)
    rows = torch.column_stack([found["boxes"], found["scores"]]).tolist()
    assert rows == [list(region) for region in flood_fill(values, threshold)]


def test_each_image_has_its_own_size_and_classes_and_its_best_box_first(device):
    maps = torch.zeros(2, 2, 4, 8, device=device, dtype=torch.bfloat16)
    maps[:, 0, 0, :2], maps[:, 1, 2:, 7] = 0.5, 1
    sizes, classes = [(40, 160), (8, 8)], torch.tensor([[9, 4], [0, 7]], device=device)
    first, second = boxes(maps.requires_grad_(), threshold=0.1, image_size=sizes, classes=classes)
    assert first["boxes"].tolist() == [[140, 20, 160, 40], [0, 0, 40, 10]]
    assert second["boxes"].tolist() == [[7, 4, 8, 8], [0, 0, 2, 2]]
    assert (first["labels"].tolist(), second["labels"].tolist()) == ([4, 9], [7, 0])
    assert first["scores"].tolist() == [1, 0.5]
    assert {value.device for value in first.values()} == {maps.device}


@pytest.mark.parametrize(
    "maps",
    [
        torch.zeros(1, 2, 4, 4),
        torch.ones(1, 2, 4, 4),
        -torch.arange(16.0).view(1, 1, 4, 4),
        torch.nn.functional.interpolate(torch.full((1, 1, 3, 3), 0.7), 50, mode="bilinear"),
        torch.zeros(1, 0, 4, 4),
    ],
    ids=["zero", "flat", "negative", "flat but for rounding", "no class"],
)
def test_no_box(maps):
    (found,) = boxes(maps, threshold=0, image_size=(8, 8))
    assert {key: (value.shape, value.dtype) for key, value in found.items()} == {
        "boxes": ((0, 4), torch.float32),
        "labels": ((0,), torch.int64),
        "scores": ((0,), torch.float32),
    }


def test_masks_are_an_argmax_with_a_constant_background(device):
    maps = torch.randint(5, (2, 3, 6, 7), device=device) / 4
    classes = torch.tensor([[5, 2, 8], [1, 0, 3]], device=device)
    winner = torch.cat([torch.full_like(maps[:, :1], 0.5), maps], dim=1).argmax(1)
    with no_host_reads(device):
        plain, chosen = masks(maps, threshold=0.5), masks(maps, threshold=0.5, classes=classes)
    assert torch.equal(plain, winner - 1)
    for got, labels, index in zip(chosen, classes.tolist(), winner, strict=True):
        assert torch.equal(got, torch.tensor([-1, *labels], device=device)[index])


def test_masks_of_no_class_are_background():
    assert masks(torch.zeros(1, 0, 1, 2), threshold=0.1, classes=[]).tolist() == [[[-1, -1]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1}, "below 1"),
        ({"threshold": -0.1}, "at least 0"),
        ({"threshold": float("nan")}, "at least 0"),
        ({"classes": [1]}, "one for each map"),
        ({"classes": ["cat", "dog"]}, "indices from 0, got 'cat'"),
        ({"classes": torch.tensor([True, False])}, "indices from 0"),
        ({"maps": torch.rand(2, 4, 4)}, "one map per image and class"),
        ({"maps": torch.full((1, 2, 4, 4), torch.nan)}, "without NaN"),
    ],
)
def test_bad_arguments(options, message):
    options = {"maps": torch.rand(1, 2, 4, 4), "threshold": 0.5} | options
    with pytest.raises(ValueError, match=message):
        boxes(**options, image_size=(4, 4))
    with pytest.raises((ValueError, RuntimeError), match=message):
        masks(**options)


def test_without_scipy_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(ModuleNotFoundError, match=r"mlcls\[localize\]"):
        boxes(torch.zeros(1, 1, 2, 2), threshold=0.5, image_size=(2, 2))
