"""`from_pretrained(class_names=...)` matches classes by name."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from mlcls import Classifier, list_heads
from mlcls.metrics import Calibration
from mlcls.model._transfer import matched_rows
from tests.model.saves import FIXTURES, tiny

NAMES = ["cat", "dog", "sofa", "traffic_light", "tv"]


def tuned(folder, head="lse_pool", **options):
    model = tiny(head, class_names=NAMES, **options).eval()
    model.thresholds = torch.tensor([-50.0, 50, -40, 40, -30])
    model.calibration = Calibration(torch.linspace(0.5, 1, 5), torch.linspace(-1, 1, 5))
    model.save_pretrained(folder)
    return model


def labels(model, photos):
    return [pytest.approx(dict(row), abs=1e-4) for row in model.predict(photos, progress=False)]


@pytest.mark.parametrize(
    "head", [head for head in list_heads() if (FIXTURES / "format2_heads" / head).exists()]
)
def test_another_order_gives_the_same_answers(head, photos):
    model = Classifier.from_pretrained(folder := FIXTURES / "format2_heads" / head)
    moved = Classifier.from_pretrained(folder, class_names=["sofa", "cat", "dog"])
    logits = model.predict_logits(photos[:2], progress=False)[:, [2, 0, 1]]
    assert_close(moved.predict_logits(photos[:2], progress=False), logits, rtol=1e-4, atol=1e-4)
    assert labels(model, photos[:2]) == [dict(row) for row in moved.predict(photos[:2])]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["bird", *NAMES], [None, 0, 1, 2, 3, 4]),
        (["tv", "cat"], [4, 0]),
        (["dog", "bird", "sofa", "traffic_light", "tv"], [1, None, 2, 3, 4]),
        (["Traffic Light", "TV", "Cat", "Dog", "Sofa"], [3, 4, 0, 1, 2]),
        (["cat", "hound", "couch", "traffic_light", "tv"], [0, 1, 2, 3, 4]),
    ],
)
def test_the_classes_that_stay_keep_all_that_is_theirs(names, rows, photos, tmp_path):
    model, moved = tuned(tmp_path), Classifier.from_pretrained(tmp_path, class_names=names)
    moved.save_pretrained(tmp_path)
    moved = Classifier.from_pretrained(tmp_path)
    places, old = zip(*((i, row) for i, row in enumerate(rows) if row is not None), strict=True)
    logits = model.predict_logits(photos)[:, list(old)]
    assert_close(moved.predict_logits(photos)[:, list(places)], logits)
    assert moved.thresholds.tolist() == [0 if k is None else model.thresholds[k] for k in rows]
    renamed = {NAMES[row]: names[place] for place, row in zip(places, old, strict=True)}
    expected = [{renamed[n]: p for n, p in row if n in renamed} for row in model.predict(photos)]
    assert labels(moved, photos) == expected


def test_wholly_other_classes_start_afresh(tmp_path):
    tuned(tmp_path)
    moved = Classifier.from_pretrained(tmp_path, class_names=["ant", "bee"])
    assert (moved.class_names, moved.thresholds, moved.calibration) == (["ant", "bee"], None, None)


@pytest.mark.parametrize("change", [{"img_size": 64}, {"temperature": 5.0}])
def test_what_moves_the_logits_makes_the_decisions_stale(change, photos, tmp_path):
    tuned(tmp_path)
    assert Classifier.from_pretrained(tmp_path, dropout=0.5, img_size=(32, 64)).predict(photos)
    with pytest.raises(ValueError, match="tune_decisions"):
        Classifier.from_pretrained(tmp_path, **change).predict(photos)


def test_another_order_does_not_revive_stale_decisions(photos, tmp_path):
    model = tuned(tmp_path)
    model.head.bias.data += 1
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tune_decisions"):
        Classifier.from_pretrained(tmp_path, class_names=NAMES[::-1]).predict(photos)


def test_a_head_that_cannot_be_permuted_refuses(tmp_path):
    tuned(tmp_path, "ml_decoder", num_queries=2, width=16)
    with pytest.raises(ValueError, match="one query per class"):
        Classifier.from_pretrained(tmp_path, class_names=NAMES[::-1])
    Classifier(nn.Identity(), nn.Linear(4, 2), class_names=["a", "b"]).save_pretrained(tmp_path)
    parts = {"backbone": nn.Identity(), "head": nn.Linear(4, 2)}
    assert (
        Classifier.from_pretrained(tmp_path, class_names=["a", "c"], **parts).class_names[1] == "c"
    )
    with pytest.raises(ValueError, match="a registered head"):
        Classifier.from_pretrained(tmp_path, class_names=["b", "a"], **parts)


@given(*[st.lists(st.sampled_from("abcdef"), min_size=1, unique=True)] * 2)
def test_a_shared_name_never_lands_on_another_class(old, new):
    rows = matched_rows(old, new)
    assert all(rows[new.index(name)] == old.index(name) for name in set(old) & set(new))
    kept = [row for row in rows if row is not None]
    assert len(kept) == len(set(kept))
