import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from sklearn.metrics import average_precision_score, jaccard_score

from mlcls.metrics import CorLoc, MaskIoU, MaxBoxAccV2, PixelAP, _regions
from tests.localize.oracles import flood_fill, iou, small_maps
from tests.support import on_two_ranks

SIZE = (12, 27)  # two pixels down and three across for each cell of a map
THRESHOLDS = [step / 100 for step in range(100)]


def dataset():
    """Boxes and masks of three classes, and noisy maps of them. The first image is empty."""
    generator = torch.Generator().manual_seed(0)
    boxes, labels, masks = [], [], torch.full((9, *SIZE), -1)
    for image, mask in enumerate(masks):
        corner = torch.randint(6, (image % 4, 2), generator=generator) * torch.tensor([3, 1])
        sides = torch.randint(3, 7, corner.shape, generator=generator) * torch.tensor([2, 1])
        boxes.append(torch.cat([corner, corner + sides], dim=1))
        labels.append(torch.randint(3, (len(corner),), generator=generator))
        for (x1, y1, x2, y2), label in zip(boxes[-1], labels[-1], strict=True):
            mask[y1:y2, x1:x2] = label
    cover = F.avg_pool2d((masks[:, None] == torch.arange(3)[:, None, None]).float(), (2, 3))
    return 0.4 * cover + 0.6 * torch.rand(cover.shape, generator=generator), boxes, labels, masks


def overlaps(thresholds, *, top_only):
    """(pairs, thresholds): the best IoU of a found box with a true one."""
    maps, boxes, labels, _ = dataset()
    table = []
    for image_maps, corners, classes in zip(maps.numpy(), boxes, labels, strict=True):
        for k in classes.unique():
            table.append([])
            for threshold in thresholds:
                regions = flood_fill(image_maps[k], threshold)[: 1 if top_only else None]
                found = [(3 * x1, 2 * y1, 3 * x2, 2 * y2) for x1, y1, x2, y2, _ in regions]
                truth = corners[classes == k].tolist()
                table[-1].append(max((iou(a, b) for a in found for b in truth), default=0))
    return np.array(table)


def fed(rows, *, convert=lambda tensor: tensor):
    """All four measures after these images, one at a time."""
    maps, boxes, labels, masks = dataset()
    measures = CorLoc(), MaxBoxAccV2(), PixelAP(), MaskIoU(3)
    for row in rows:
        large = F.interpolate(maps[[row]], SIZE)
        truth = [convert(boxes[row])], [convert(labels[row])]
        for measure in measures[:2]:
            measure.update(convert(maps[[row]]), *truth, image_size=SIZE)
        measures[2].update(convert(large), convert(masks[[row]]))
        measures[3].update(convert(large.argmax(1)), convert(masks[[row]]))
    return measures


def results(measures, **options):
    return [repr(measure.compute(**options)) for measure in measures]


@given(values=small_maps)
def test_regions_at_all_thresholds_are_those_of_a_flood_fill(values):
    thresholds = np.array([0, 0.2, 0.25, 0.6, 0.9])
    assert sorted(
        [level, *corners, number == found.numbers.flat[found.values.argmax()]]
        for level, found in enumerate(_regions.regions(values, thresholds))
        for number, corners in enumerate(found.corners.tolist(), 1)
    ) == sorted(
        [level, *region[:4], rank == 0]
        for level, threshold in enumerate(thresholds)
        for rank, region in enumerate(flood_fill(values, threshold))
    )


def test_corloc_against_loops():
    maps, boxes, labels, _ = dataset()
    table = overlaps(THRESHOLDS, top_only=True)
    curve = (table >= 0.5).mean(0)
    assert 0 < curve.max() < 1
    assert fed(range(9))[0].compute() == {
        "CorLoc": curve.max(),
        "threshold": THRESHOLDS[curve.argmax()],
        "pairs": len(table),
    }
    fixed = CorLoc(threshold=0.45, iou=0.3)
    fixed.update(maps, boxes, labels, image_size=SIZE)
    assert fixed.compute()["CorLoc"] == (table[:, 45] >= 0.3).mean()


def test_max_box_acc_against_loops():
    table, result = overlaps(THRESHOLDS, top_only=False), fed(range(9))[1].compute()
    curves = {least: (table >= least).mean(0) for least in (0.3, 0.5, 0.7)}
    assert result["MaxBoxAccV2"] == pytest.approx(np.mean([c.max() for c in curves.values()]))
    for least, curve in curves.items():
        assert result[f"BoxAcc@{least}"] == curve.max()
        assert result[f"threshold@{least}"] == THRESHOLDS[curve.argmax()]


def test_only_max_box_acc_counts_a_lesser_region_and_an_iou_of_one_half_is_a_hit():
    maps = torch.tensor([[[[1, 0, 0.8, 0.8, 0]]]])
    truth = [torch.tensor([[2, 0, 3, 1]])], [torch.tensor([0])]
    corloc, accuracy = CorLoc(), MaxBoxAccV2()
    for measure in corloc, accuracy:
        measure.update(maps, *truth, image_size=(1, 5))
    assert (corloc.compute()["CorLoc"], accuracy.compute()["BoxAcc@0.5"]) == (0, 1)


def test_a_flat_map_and_a_class_without_a_map_miss():
    maps = torch.ones(1, 2, 4, 4)
    maps[0, 1, 0, 0] = 0
    corloc, whole = CorLoc(threshold=0.5), torch.tensor([[0, 0, 4, 4]] * 3)
    corloc.update(maps, [whole], [torch.tensor([70, 5, 2])], image_size=(4, 4), classes=[5, 70])
    assert corloc.compute() == {"CorLoc": 1 / 3, "threshold": 0.5, "pairs": 3}


@pytest.mark.parametrize("form", ["indices", "chosen", "one mask a map"])
def test_pixel_ap_against_scikit_learn(form):
    maps, _, _, masks = dataset()
    maps = F.interpolate(maps, SIZE, mode="bilinear").round(decimals=2)
    masks[:, :, 3] = 255
    positive = masks[:, None] == torch.arange(3)[:, None, None]
    counted = positive.any(3, keepdim=True).any(2, keepdim=True) & (masks != 255)[:, None]
    ap = PixelAP(ignore_index=255)
    if form == "indices":
        ap.update(maps, masks)
    elif form == "chosen":
        ap.update(maps[:, [2, 0]], masks, classes=[2, 0])
        ap.update(maps[:, [1]], masks, classes=[1])
    else:
        ap.update(maps, positive.byte().masked_fill(masks[:, None] == 255, 255))
    expected = average_precision_score(positive[counted], maps[counted])
    assert ap.compute()["PxAP"] == pytest.approx(expected, abs=1e-12)


def test_mask_iou_against_scikit_learn():
    *_, target = dataset()
    masks = torch.where(torch.rand(target.shape) < 0.7, target, torch.randint(-1, 4, target.shape))
    target[:, 5] = 255
    measure = MaskIoU(5, ignore_index=255)
    measure.update(masks, target)
    result, known = measure.compute(), target != 255
    expected = jaccard_score(target[known], masks[known], average=None)
    np.testing.assert_allclose([result["background"], *result["IoU"]], [*expected, np.nan])
    assert result["mIoU"] == pytest.approx(expected.mean())


def test_arrays_and_any_order_give_the_same():
    assert results(fed(range(8, -1, -1), convert=torch.Tensor.numpy)) == results(fed(range(9)))


def test_memory_does_not_grow_and_reset_forgets():
    for few, many in zip(fed([1]), fed(range(9)), strict=True):
        assert len(pickle.dumps(few)) == len(pickle.dumps(many))
        many.reset()
        with pytest.raises(ValueError, match="call update first"):
            many.compute()


def on_a_rank(rank):
    uneven = fed([range(2), range(2, 9)][rank])
    with pytest.raises(ValueError, match="same options on every rank"):
        MaskIoU(2 + rank).compute()
    together = [results(uneven), results(uneven), results(fed(range(9 * rank)))]
    return together, results(uneven, all_ranks=False)


@pytest.mark.slow
def test_ranks_add_up_even_if_one_is_empty(tmp_path):
    (first, alone), (second, _) = on_two_ranks(on_a_rank, tmp_path)
    assert first == second == [results(fed(range(9)))] * 3
    assert alone == results(fed(range(2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maps": 3 * torch.ones(2, 2, 4, 4)}, "class_maps scales them"),
        ({"maps": torch.full((2, 2, 4, 4), torch.nan)}, "without NaN"),
        ({"boxes": [torch.ones(1, 4), torch.tensor([[5, 5, 2, 2]])]}, "box_convert"),
        ({"labels": [torch.tensor([0]), torch.tensor([2])]}, "from 0 to 1"),
        ({"labels": [torch.tensor([0]), torch.tensor([-1])], "classes": [3, 4]}, "from 0"),
        ({"labels": []}, "for each of 2 images"),
        ({"image_size": (4, 4)}, "within an image"),
    ],
)
def test_a_bad_batch_of_boxes_adds_nothing(options, message):
    good = {"maps": torch.rand(2, 2, 4, 4), "image_size": (8, 8)}
    good |= {"boxes": [torch.tensor([[0, 0, 8, 8]])] * 2, "labels": [torch.tensor([0])] * 2}
    corloc = CorLoc()
    corloc.update(**good)
    with pytest.raises(ValueError, match=message):
        corloc.update(**good | options)
    assert corloc.compute()["pairs"] == 2


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (torch.full((1, 4, 4), 255), "need ignore_index"),
        (torch.full((1, 4, 4), 0.5), "whole numbers"),
        (torch.zeros(1, 8, 8), "nearest-exact"),
        (torch.ones(1, 4, 4, dtype=torch.bool), "class indices, got booleans"),
    ],
)
def test_bad_masks(target, message):
    with pytest.raises(ValueError, match=message):
        PixelAP().update(torch.rand(1, 2, 4, 4), target)
    with pytest.raises(ValueError, match=message):
        MaskIoU(2).update(torch.zeros(1, 4, 4), target)


def test_bad_options():
    with pytest.raises(ValueError, match="background"):
        MaskIoU(2, ignore_index=-1)
    with pytest.raises(ValueError, match="iou above 0"):
        CorLoc(iou=50)
    with pytest.raises(ValueError, match="below 1"):
        CorLoc(threshold=30)
