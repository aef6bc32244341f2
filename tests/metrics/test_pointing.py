import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mlcls.metrics import pointing_game


def play(grid, *boxes, image_size=(100, 200), **options):
    """The result for one image and one class."""
    maps, labels = torch.as_tensor(grid)[None, None], torch.zeros(len(boxes), dtype=torch.long)
    hits = pointing_game(maps, [torch.tensor(boxes)], [labels], image_size=image_size, **options)
    return hits.item()


def random_boxes(count, height, width):
    corners = torch.rand(count, 2, 2).sort(1).values * torch.tensor([width, height])
    return corners.flatten(1).round()


def test_equals_the_peak_of_the_enlarged_map_on_a_mask_of_the_boxes(device):
    # An odd enlargement puts a pixel on the centre of each cell.
    sizes = [(3 * 5, 4 * 9), (3 * 11, 4 * 3)] * 10
    maps = torch.randn(20, 3, 3, 4)
    boxes = [random_boxes(image % 7, *size) for image, size in enumerate(sizes)]
    labels = [torch.randint(3, (len(corners),)) for corners in boxes]
    expected = torch.full((20, 3), torch.nan, dtype=torch.float64)
    for image, size in enumerate(sizes):
        enlarged = F.interpolate(maps[image, None], size, mode="bilinear")[0]
        masks = torch.zeros(3, *size)
        for (x1, y1, x2, y2), k in zip(boxes[image].long(), labels[image], strict=True):
            masks[k, y1:y2, x1:x2] = 1
        for k in labels[image]:
            # At the border the enlarged map is flat, so go back to the centre of the cell.
            y, x = divmod(enlarged[k].argmax().item(), size[1])
            cell_h, cell_w = size[0] // 3, size[1] // 4
            centre = y // cell_h * cell_h + cell_h // 2, x // cell_w * cell_w + cell_w // 2
            expected[image, k] = masks[k][centre]
    assert {0, 1} <= set(expected.flatten().tolist())
    maps = maps.to(device).requires_grad_()
    hits = pointing_game(maps, [b.to(device) for b in boxes], labels, image_size=sizes)
    np.testing.assert_array_equal(hits, expected)


def test_tied_peaks_share_the_point_wherever_they_are():
    grid = torch.tensor([[torch.inf, 0], [0, torch.inf]]).half()
    first, last = [0, 0, 100, 50], [100, 50, 200, 100]
    assert play(grid, first) == play(grid, last) == play(grid, first, first) == 0.5
    assert play(grid, first, last) == 1


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 7)])
@pytest.mark.parametrize("box", [[0, 0, 60, 60], [90, 40, 110, 60], [0, 0, 200, 100]])
def test_a_constant_map_misses(shape, box):
    assert play(torch.ones(shape), box) == 0


@given(st.integers(0, 1000))
def test_mirroring_or_transposing_everything_changes_nothing(seed):
    torch.manual_seed(seed)
    grid = torch.randint(3, (5, 4))
    x1, y1, x2, y2 = random_boxes(1, 100, 200)[0].tolist()
    hit = play(grid, [x1, y1, x2, y2])
    assert play(grid.flip(1), [200 - x2, y1, 200 - x1, y2]) == hit
    assert play(grid.T, [y1, x1, y2, x2], image_size=(200, 100)) == hit


def test_tolerance_is_the_distance_to_the_box():
    grid, box = [[1, 0]], [53, 54, 90, 90]  # the peak is at (50, 50)
    assert [play(grid, box, tolerance=pixels) for pixels in (0, 4.9, 5)] == [0, 0, 1]


def test_fractions_of_the_image_work_with_a_size_of_one():
    assert play([[0, 1]], [0.6, 0.2, 0.9, 0.8], image_size=(1, 1)) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": [torch.tensor([[150, 50, 20, 20]])]}, "box_convert"),
        ({"boxes": [torch.tensor([[0.1, 0.1, 0.5, 0.5]])]}, "in pixels"),
        ({"boxes": [torch.tensor([0, 0, 9, 9])]}, r"shape \(n, 4\)"),
        ({"boxes": []}, "one tensor per image"),
        ({"image_size": (200, 100)}, "height 200 and width 100"),
        ({"image_size": 224}, "image_size"),
        ({"labels": [torch.tensor([2])]}, "from 0 to 1"),
        ({"labels": [torch.tensor([0, 1])]}, "one class per box"),
        ({"maps": torch.full((1, 2, 3, 3), torch.nan)}, "maps without NaN"),
        ({"tolerance": -1}, "tolerance"),
    ],
)
def test_bad_input(changes, message):
    arguments = {
        "maps": torch.randn(1, 2, 3, 3),
        "boxes": [torch.tensor([[0, 0, 180, 90]])],
        "labels": [torch.tensor([1])],
        "image_size": (100, 200),
    }
    with pytest.raises(ValueError, match=message):
        pointing_game(**arguments | changes)
