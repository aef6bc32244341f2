"""examples/table.py, from a small table to a saved model."""

import csv
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

import mlcls
from examples.recipes.learning_rates import multi_label_learning_rate

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "table.py"))
NAMES = ["blue", "green", "red"]


@pytest.fixture
def folder(tmp_path):
    """Plain photos that are tagged with their bright channels, and one tag in ten wrong."""
    bright = torch.rand(80, 3) < 0.5
    tagged = bright ^ (torch.rand(80, 3) < 0.1)
    lines = ["image;labels"]
    for row, channels in enumerate(bright * 150 + torch.randint(100, (80, 3))):
        Image.new("RGB", (50, 30), tuple(channels.tolist()[::-1])).save(tmp_path / f"{row:03}.png")
        lines.append(f"{row:03};{' '.join(NAMES[k] for k in tagged[row].nonzero())}")
    (tmp_path / "tags.csv").write_text("\n".join(lines))
    return tmp_path


def run(folder, *options):
    tiny = ["--backbone", "test_resnet", "--no-pretrained", "--size", "32", "--workers", "0"]
    tiny += ["--epochs", "30", "--lr", "0.3"]
    table = [str(folder / "tags.csv"), str(folder), "--tags", "labels", "--separator", " "]
    return EXAMPLE["main"]([*table, *tiny, "--out", str(folder / "model"), *options])


def test_the_saved_model_makes_the_decisions_that_the_report_judged(folder):
    report = run(folder, "--suffix", ".png")
    assert report["mAP"] > 0.75

    with open(folder / "model" / "split.csv", newline="") as file:
        ids = [row["id"] for row in csv.DictReader(file) if row["split"] == "test"]
    table = mlcls.labels.read_table(folder / "tags.csv", tags="labels", separator=" ")
    model = mlcls.Classifier.from_pretrained(folder / "model")
    assert model.thresholds.ne(0).all()
    predicted = model.predict([folder / f"{id}.png" for id in ids], progress=False)
    decisions = [[name in dict(labels) for name in NAMES] for labels in predicted]
    truth = table.targets[[int(id) for id in ids]]
    precision, recall, _, _ = precision_recall_fscore_support(truth, decisions, zero_division=0)
    assert report.num_images == len(ids) == 12
    assert report.per_class["precision"].tolist() == pytest.approx(precision)
    assert report.per_class["recall"].tolist() == pytest.approx(recall)


def test_the_default_learning_rate_is_the_measured_one():
    args = EXAMPLE["parse"](["tags.csv", "photos"])
    assert args.lr == multi_label_learning_rate("avg_pool", args.backbone)


def test_missing_photos_stop_it_before_any_work(folder):
    with pytest.raises(SystemExit, match=r"80 photos are missing.*--suffix"):
        run(folder)
    assert not (folder / "model").exists()
