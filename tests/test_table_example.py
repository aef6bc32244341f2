"""examples/table.py, from a small table to a saved model."""

import csv
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

import mlcls
from tests.backbone.tiny_towers import save_tiny_towers

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "table.py"))
NAMES = ["blue", "green", "red"]
TINY = ["--backbone", "test_resnet", "--no-pretrained", "--size", "32", "--trainable", "0"]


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


def run(folder, *options, model=(*TINY, "--epochs", "2")):
    table = [str(folder / "tags.csv"), str(folder), "--tags", "labels", "--separator", " "]
    out = ["--suffix", ".png", "--out", str(folder / "model")]
    return EXAMPLE["main"]([*table, *model, *out, *options])


def add_column(folder, name, values):
    lines = (folder / "tags.csv").read_text().splitlines()
    rows = [f"{line};{value}" for line, value in zip(lines, [name, *values], strict=True)]
    (folder / "tags.csv").write_text("\n".join(rows))


def split_of(folder):
    with open(folder / "model" / "split.csv", newline="") as file:
        return {row["id"]: row["split"] for row in csv.DictReader(file)}


@pytest.mark.parametrize("tiles", [1, 2])
def test_the_saved_model_makes_the_decisions_that_the_report_judged(folder, tiles):
    report = run(folder, "--epochs", "30", "--lr", "0.3", "--tiles", str(tiles))
    assert report["mAP"] > 0.75

    ids = [id for id, part in split_of(folder).items() if part == "test"]
    table = mlcls.labels.read_table(folder / "tags.csv", tags="labels", separator=" ")
    model = mlcls.Classifier.from_pretrained(folder / "model")
    assert type(model.head) is type(mlcls.create_head("lse_pool", 1, 1))
    assert model.thresholds.ne(0).all()
    assert model.calibration is not None
    assert model.tiles == tiles
    predicted = model.predict([folder / f"{id}.png" for id in ids], progress=False)
    decisions = [[name in dict(labels) for name in NAMES] for labels in predicted]
    truth = table.targets[[int(id) for id in ids]]
    precision, recall, _, _ = precision_recall_fscore_support(truth, decisions, zero_division=0)
    assert report.num_images == len(ids) == 12
    assert report.per_class["precision"].tolist() == pytest.approx(precision)
    assert report.per_class["recall"].tolist() == pytest.approx(recall)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["0", "1"])
def test_a_backbone_with_a_text_tower_starts_from_the_names(folder, capsys, trainable):
    towers = save_tiny_towers(folder / "towers")
    report = run(folder, model=["--backbone", towers, "--trainable", trainable, "--epochs", "15"])
    scores = dict(re.findall(r"(names alone|Trained) +([\d.]+) mAP", capsys.readouterr().out))
    assert float(scores["Trained"]) == pytest.approx(100 * report["mAP"], abs=0.06)
    assert float(scores["Trained"]) > float(scores["names alone"])
    trained = mlcls.Classifier.from_pretrained(folder / "model").backbone
    first = mlcls.create_model(towers, "text_match", class_names=NAMES, pretrained=True).backbone
    pairs = zip(first.parameters(), trained.parameters(), strict=True)
    moved = [not torch.equal(*pair) for pair in pairs]
    assert any(moved) == (trainable == "1")
    assert not moved[0]


def test_the_table_s_own_split_is_honoured(folder):
    parts = ["test", "train", "val", "train"] * 20
    add_column(folder, "split", parts)
    assert run(folder, "--head", "avg_pool").num_images == 20
    assert split_of(folder) == {f"{row:03}": part for row, part in enumerate(parts)}


def test_groups_stay_whole_and_a_second_run_keeps_the_split(folder):
    add_column(folder, "patient", [row // 4 for row in range(80)])
    run(folder, "--groups", "patient")
    first = split_of(folder)
    assert len({(int(id) // 4, part) for id, part in first.items()}) == 20
    run(folder, "--groups", "patient")
    with pytest.raises(SystemExit, match="another split"):
        run(folder)
    assert split_of(folder) == first


def test_an_unrelated_model_is_not_overwritten(folder):
    mlcls.create_model("test_resnet", class_names=NAMES).save_pretrained(folder / "model")
    before = (folder / "model" / "model.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="change --out"):
        run(folder)
    assert (folder / "model" / "model.safetensors").read_bytes() == before


def test_the_range_of_12_bit_scans(folder):
    for row in range(80):
        Image.fromarray(np.full((8, 8), 50 * row + 9, np.uint16)).save(folder / f"{row:03}.png")
    run(folder, "--value-range", "0", "4095")
    assert mlcls.Classifier.from_pretrained(folder / "model").backbone.value_range == (0, 4095)


def test_one_photo_under_several_names_is_in_one_part(folder):
    for row in range(20):
        (folder / f"={row}.png").write_bytes((folder / f"{row:03}.png").read_bytes())
    with open(folder / "tags.csv", "a") as file:
        file.writelines(f"\n./{row:03};red\n={row};red" for row in range(20))
    run(folder)
    split = split_of(folder)
    assert len(split) == 100
    assert all(split[f"'={row}"] == split[f"{row:03}"] for row in range(20))
    assert "=0" in mlcls.labels.read_table(folder / "model" / "split.csv", tags="split").ids


def test_the_best_state_on_validation_is_kept():
    model = mlcls.Classifier(torch.nn.Identity(), mlcls.create_head("avg_pool", 4, 4))
    features = torch.randn(8, 4, 1, 1, device=EXAMPLE["DEVICE"])
    seen = []

    def validate():
        seen.append(model.head(features).logits.detach())
        return -abs(len(seen) - 4), 0

    args = SimpleNamespace(lr=0.3, head="avg_pool", trainable=0)
    steps = [features] * 20, [None] * 20, lambda logits, _: logits.sum()
    EXAMPLE["fit"](model.to(features), *steps, validate, args)
    assert [torch.equal(model.head(features).logits, z) for z in seen].index(True) == 3


def test_missing_photos_stop_it_before_any_work(folder):
    with pytest.raises(SystemExit, match=r"80 images are missing.*--suffix"):
        run(folder, "--suffix", "")
    assert not (folder / "model").exists()
