"""`from_pretrained(class_names=...)` matches classes by name."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlcls import Classifier, list_heads
from mlcls.metrics import Calibration
from tests.model.saves import FIXTURES, edit_config, tiny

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
        (["cat", "hound", "couch", "traffic_light", "tv"], [0, None, None, 3, 4]),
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
    tuned(tmp_path, dropout=0.5)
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
    for names in (["a", "c"], ["b", "a"]):
        with pytest.raises(ValueError, match="a registered head"):
            Classifier.from_pretrained(tmp_path, class_names=names, **parts)


OPTIONS = {"ml_gcn": {"graph": torch.rand(5, 5)}, "ml_decoder": {"width": 16}}
HEADS = [head for head in list_heads() if head != "text_match"]


@pytest.mark.parametrize("head", HEADS)
def test_decisions_outlast_a_class_just_where_the_other_logits_do(head, photos, tmp_path):
    model = tuned(tmp_path, head, **OPTIONS.get(head, {}))
    fewer = Classifier.from_pretrained(tmp_path, class_names=NAMES[:3])
    if fewer.predict_logits(photos).allclose(model.predict_logits(photos)[:, :3], atol=1e-5):
        assert fewer.predict(photos)
    else:
        with pytest.raises(ValueError, match="tune_decisions"):
            fewer.predict(photos)


@pytest.mark.filterwarnings("ignore:left out the saved")
@pytest.mark.parametrize("head", HEADS)
def test_as_many_new_names_start_as_afresh_as_another_number(head, tmp_path):
    trained = tuned(tmp_path, head, **OPTIONS.get(head, {})).head.state_dict()

    def kept(names):
        moved = Classifier.from_pretrained(tmp_path, class_names=list(names)).head
        return {key for key, value in moved.named_parameters() if value.equal(trained[key])}

    assert kept("vwxyz") == kept("wxyz")


def test_a_replaced_name_does_not_inherit_a_detector(tmp_path):
    model, names = tuned(tmp_path), ["cat", "dog", "radio", "Traffic Light", "tv"]
    with pytest.warns(UserWarning, match="'Traffic Light' is a new.*'traffic_light'") as caught:
        moved = Classifier.from_pretrained(tmp_path, class_names=names)
    assert caught[0].filename == __file__
    same = (moved.head.weight == model.head.weight).flatten(1).all(dim=1)
    assert same.tolist() == [True, True, False, False, True]


def test_classes_that_were_saved_without_names_can_be_named(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    named = Classifier.from_pretrained(tmp_path, class_names=NAMES)
    assert named.class_names == NAMES
    assert_close(named.state_dict(), model.state_dict())


def test_a_save_with_decomposed_names_opens_and_matches(photos, tmp_path):
    model, composed, decomposed = tuned(tmp_path), "caf\u00e9", "cafe\u0301"
    edit_config(tmp_path, "class_names", value=[decomposed, *NAMES[1:]])
    for spelling in (composed, decomposed):
        moved = Classifier.from_pretrained(tmp_path, class_names=["tv", spelling])
        assert moved.class_names == ["tv", composed]
        assert moved.head.weight.equal(model.head.weight[[4, 0]])
    edit_config(tmp_path, "class_names", value=[decomposed, composed, *NAMES[2:]])
    twice = Classifier.from_pretrained(tmp_path)
    assert twice.predict(photos[:1])
    twice.class_names = [composed, "bar", *NAMES[2:]]
