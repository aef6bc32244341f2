from io import BytesIO

import numpy as np
import pytest
import torch

from mlcls import plot


def found(*boxes, labels=None):
    labels = torch.tensor(labels or [0] * len(boxes), dtype=torch.int64)
    scores = torch.full((len(boxes),), 0.5)
    return {"boxes": torch.tensor(boxes).view(-1, 4), "labels": labels, "scores": scores}


def corners(panel, size):
    """Where the panel's first box lies on the screen, in pixels of a photo of this size."""
    on_screen = panel.patches[0].get_window_extent().get_points()
    _, right, bottom, _ = panel.images[0].get_extent()
    (x1, y2), (x2, y1) = panel.transData.inverted().transform(on_screen) / (right, bottom)
    return np.array([x1, y1, x2, y2]) * np.tile(size[::-1], 2)


def test_boxes_lie_where_they_were_found_and_names_stay_text():
    detections = [found([10, 5, 40, 15], labels=[1]), found()]
    figure = plot.boxes(torch.rand(2, 3, 20, 50), detections, class_names=["a", r"$5 \or $10"])
    figure.savefig(BytesIO())
    first, second = figure.axes
    np.testing.assert_allclose(corners(first, (20, 50)), [10, 5, 40, 15])
    assert [text.get_text() for text in first.texts] == [r"$5 \or $10 0.50"]
    assert not second.patches


def test_a_class_has_one_colour_in_boxes_and_masks():
    masks = torch.tensor([[[7, -1], [3, -1]]])
    detections = [found([0, 0, 4, 4], [0, 4, 4, 8], labels=[7, 3])]
    figure = plot.boxes(torch.zeros(1, 1, 8, 8), detections, maps=masks[:, None], masks=masks)
    assert [panel.get_title() for panel in figure.axes] == ["maps", "boxes", "masks"]
    upper, lower = (np.array(box.get_edgecolor()[:3]) for box in figure.axes[1].patches)
    pixels = figure.axes[2].images[0].get_array()
    assert (upper != lower).any()
    np.testing.assert_allclose([pixels[3, 3], pixels[4, 3]], [0.7 * upper, 0.7 * lower], rtol=1e-6)
    assert not pixels[:, 4:].any()


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        (found(), "got one dict"),
        ([found(), found()], "list of 1 detections"),
        ([found([0, 0, 90, 90])], "within an image"),
        ([found([0, 0, 4, 4], labels=[2])], "a name for class 2"),
        ([found(*[[0, 0, 4, 4]] * 101)], "at most 100 boxes"),
    ],
)
def test_bad_detections(detections, message):
    with pytest.raises(ValueError, match=message):
        plot.boxes(torch.rand(1, 3, 8, 8), detections, class_names=["cat", "dog"])
