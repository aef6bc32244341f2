from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlcls.localize import refine
from tests.support import no_host_reads


def pixel_by_pixel(maps, image, iterations, dilations):
    _, height, width = image.shape
    steps = [(d * y, d * x) for d in dilations for y in (-1, 0, 1) for x in (-1, 0, 1)]
    around = np.array([step != (0, 0) for step in steps])
    for _ in range(iterations):
        before, maps = maps, np.empty_like(maps)
        for y, x in product(range(height), range(width)):
            rows = [min(max(y + down, 0), height - 1) for down, _ in steps]
            columns = [min(max(x + right, 0), width - 1) for _, right in steps]
            window = image[:, rows, columns]
            gaps = abs(window - image[:, y, x, None]) / (0.1 * window.std(1, ddof=1, keepdims=True))
            weights = np.exp(-gaps.mean(0)) * around
            maps[:, y, x] = before[:, rows, columns] @ weights / weights.sum()
    return maps


def test_the_formula():
    maps, images = torch.rand(2, 2, 6, 9).double(), torch.rand(2, 3, 6, 9).double()
    refined = refine(maps, images, iterations=3, dilations=(1, 4, 30))
    for got, some, image in zip(refined, maps, images, strict=True):
        averaged = pixel_by_pixel(some.numpy(), image.numpy(), 3, (1, 4, 30))
        for one, before, after in zip(got, some.numpy(), averaged, strict=True):
            ranges = [(values.min(), values.max()) for values in (after, before)]
            np.testing.assert_allclose(one, np.interp(after, *ranges))


def test_a_blob_takes_the_shape_of_its_object():
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 64)] * 2, indexing="ij")
    cross = (x.abs().minimum(y.abs()) < 0.2) & (x.abs().maximum(y.abs()) < 0.6)
    image = 0.6 * cross + 0.03 * torch.randn(1, 3, 64, 64)
    blob = (-3 * (x**2 + y**2)).exp()[None, None]

    def best_iou(maps):
        masks = maps[0] > torch.linspace(0, 1, 50)[:, None, None]
        return ((masks & cross).sum((1, 2)) / (masks | cross).sum((1, 2))).max()

    assert best_iou(blob) < 0.8
    assert best_iou(refine(blob, image)) > 0.98


@given(st.integers(4, 9), st.integers(4, 9), st.integers(1, 4), st.integers(0, 99))
def test_it_keeps_the_range_and_ignores_the_normalisation(height, width, channels, seed):
    torch.manual_seed(seed)
    maps = torch.rand(2, 3, height, width)
    images = torch.randint(256, (2, channels, height, width), dtype=torch.uint8)
    refined = refine(maps, images, iterations=2)
    for extreme in torch.amin, torch.amax:
        assert torch.equal(extreme(refined, (2, 3)), extreme(maps, (2, 3)))
    normalised = (images / 255 - torch.rand(channels, 1, 1)) / (0.2 + torch.rand(channels, 1, 1))
    torch.testing.assert_close(refine(maps, normalised, iterations=2), refined, atol=1e-3, rtol=0)


def test_flat_images_flat_maps_and_no_maps():
    assert refine(torch.rand(1, 1, 8, 8), torch.full((1, 3, 8, 8), 0.3)).isfinite().all()
    assert refine(torch.ones(1, 1, 1, 1), torch.rand(1, 3, 1, 1)).item() == 1
    assert (refine(torch.ones(1, 1, 8, 8), torch.rand(1, 3, 8, 8)) == 1).all()
    assert refine(torch.ones(2, 0, 4, 4), torch.rand(2, 3, 8, 8)).shape == (2, 0, 8, 8)


def test_it_works_in_float32_on_the_maps_device(device):
    maps, images = torch.rand(1, 2, 3, 4, device=device), torch.rand(1, 3, 12, 16, device=device)
    before = maps.clone()
    with no_host_reads(device), torch.autocast(device.type, torch.bfloat16):
        refined = refine(maps.bfloat16(), images)
    assert torch.equal(refined, refine(maps.bfloat16().float(), images.cpu()))
    assert refined.shape == (1, 2, 12, 16)
    assert torch.equal(maps, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iterations": 0}, "iterations to be a positive integer"),
        ({"dilations": []}, "list of dilations"),
        ({"dilations": 4}, "list of dilations"),
        ({"dilations": [1, 0.5]}, "dilation to be a positive integer"),
        ({"images": torch.rand(2, 3, 8, 8)}, "the maps' own images"),
        ({"images": torch.rand(1, 32, 32, 3)}, "channels-last"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        refine(torch.rand(1, 1, 8, 8), **{"images": torch.rand(1, 3, 8, 8)} | options)
