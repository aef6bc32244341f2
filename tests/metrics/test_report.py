import copy
import json
import pickle
import re

import pytest
import torch
from scipy.stats import binomtest, norm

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
    report = multilabel_metrics(2 * torch.eye(2), torch.tensor([[1, 1], [0, 1]]))
    assert report["AUROC"] == 1
    assert str(report).endswith("Classes without negatives: 1 (left out of AUROC).")


def test_the_caption_states_the_protocol_within_100_columns():
    target = torch.eye(2, 1000)
    options = {"top_k": 100, "threshold_top_k": False, "variant": "11_point"}
    table = str(multilabel_metrics(2 * target, target, threshold=torch.rand(1000), **options))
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
        "            AP           AUROC       precision          recall              F1  positives  class",  # noqa: E501
        " 50.0   (5-95)   50.0   (5-95)   33.3   (6-79)  100.0 (21-100)   50.0  (12-88)          1  猫",  # noqa: E501
        "100.0 (34-100)  100.0 (21-100)  100.0 (34-100)  100.0 (34-100)  100.0 (51-100)          2  $5_{x} %s",  # noqa: E501
        "    -               -             0.0  (0-100)    0.0  (0-100)    0.0  (0-100)          0  two\\nlines",  # noqa: E501
    ]


def test_precision_and_recall_have_wilsons_interval():
    logits, target = torch.randn(40, 1), torch.rand(40, 1) < 0.3
    intervals = multilabel_metrics(logits, target).intervals
    for key, counted in ("precision", logits > 0), ("recall", target):
        test = binomtest(int(((logits > 0) & target).sum()), int(counted.sum()))
        assert intervals[key][0].tolist() == pytest.approx(
            test.proportion_ci(method="wilson"), 1e-4
        )


@pytest.mark.parametrize("share", [0.03, 0.3])
def test_intervals_hold_the_true_values(share):
    target = torch.rand(300, 500) < share  # Each class is one trial.
    intervals = multilabel_metrics(torch.randn(300, 500) + 2 * target - 1.5, target).intervals

    def precision(cut):
        return 1 / (1 + (1 - share) * norm.sf(cut) / (share * norm.sf(cut - 2)))

    truths = {
        "AP": precision(2 + norm.ppf(torch.linspace(0.001, 0.999, 500))).mean(),
        "AUROC": norm.cdf(2**0.5),
        "F1": 2 / (1 / precision(1.5) + 1 / norm.sf(-0.5)),
    }
    for key, truth in truths.items():
        low, high = intervals[key].T
        assert ((low <= truth) & (truth <= high)).float().mean() > 0.92
        assert (high - low).nanmean() < 1.1 / (300 * share) ** 0.25


def test_per_class_table_refuses_names_that_do_not_fit(report):
    with pytest.raises(ValueError, match="3 class_names"):
        report.per_class_table(["cat"])
    with pytest.raises(TypeError, match="in class order"):
        report.per_class_table({"dog": 1, "cat": 0, "cow": 2})
    with pytest.raises(ValueError, match="sort_by"):
        report.per_class_table(sort_by="ap")
