import copy
import json
import pickle
import re

import pytest
import torch

from mlcls.metrics import multilabel_metrics


@pytest.fixture
def report():
    logits = torch.tensor([[2.0, 1, -1], [-1, 3, -1], [1, 4, -1]])
    return multilabel_metrics(logits, torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 0]]))


def test_loggers_get_plain_floats_under_plain_keys(report):
    assert all(type(value) is float for value in report.values())
    assert all(re.fullmatch(r"\w+", key, re.ASCII) for key in report)
    assert json.loads(json.dumps(report, allow_nan=False)) == dict(report)


def test_survives_copying(report):
    for twin in pickle.loads(pickle.dumps(report)), copy.deepcopy(report):
        assert (twin, str(twin)) == (report, str(report))
        assert twin.per_class_table() == report.per_class_table()
    assert repr(type(report)(report.items())) == repr(dict(report))


def test_prints_as_a_table(report):
    assert str(report).splitlines() == [
        "        mAP  AUROC    CP    CR   CF1  macro_F1    OP     OR   OF1",
        "  all  75.0   75.0  44.4  66.7  53.3      50.0  60.0  100.0  75.0",
        "top-3               44.4  66.7  53.3      50.0  60.0  100.0  75.0",
        "",
        "  mA  image_accuracy  image_precision  image_recall  image_F1",
        "66.7            66.7             66.7         100.0      80.0",
        "",
        "Images: 3. Classes: 3. Threshold: logit 0 (probability 0.5).",
        "Classes without positives: 1 (left out of mAP and AUROC; 0 in CP, CR and macro_F1).",
    ]
    assert report.classes_without_positives == 1


def test_classes_without_negatives_are_counted():
    report = multilabel_metrics(torch.eye(2), torch.tensor([[1, 1], [0, 1]]))
    assert report["AUROC"] == 1
    assert str(report).endswith("Classes without negatives: 1 (left out of AUROC).")


def test_the_caption_states_the_protocol_within_100_columns():
    target = torch.eye(2, 1000)
    options = {"top_k": 100, "threshold_top_k": False, "variant": "11_point"}
    table = str(multilabel_metrics(target, target, threshold=torch.rand(1000), **options))
    assert max(map(len, table.splitlines())) <= 100
    for fact in "Threshold: per class", "Top-100: no threshold", "AP: 11_point", "998":
        assert fact in table


def test_still_prints_after_a_user_edits_it(report):
    report["loss"] = 0.25
    assert "'loss': 0.25" in str(report)
    del report["mAP"]
    assert str(report) == str(dict(report))


def test_per_class_table_keeps_names_as_they_are(report):
    assert report.per_class_table(["$5_{x} %s", "猫", "two\nlines"], sort_by="AP").splitlines() == [
        "   AP  AUROC  precision  recall     F1  positives  class",
        " 50.0   50.0       33.3   100.0   50.0          1  猫",
        "100.0  100.0      100.0   100.0  100.0          2  $5_{x} %s",
        "    -      -        0.0     0.0    0.0          0  two\\nlines",
    ]


def test_per_class_table_refuses_names_that_do_not_fit(report):
    with pytest.raises(ValueError, match="3 class_names"):
        report.per_class_table(["cat"])
    with pytest.raises(TypeError, match="in class order"):
        report.per_class_table({"dog": 1, "cat": 0, "cow": 2})
    with pytest.raises(ValueError, match="sort_by"):
        report.per_class_table(sort_by="ap")
