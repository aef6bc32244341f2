"""The examples run from their command lines, on a few generated photos."""

import importlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import mlcls
from examples.recipes import coco, voc

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = ["--backbone", "test_resnet", "--no-pretrained", "--size", "64", "--batch-size", "4"]
TINY = [*SMALL, "--epochs", "2", "--workers", "0"]
TAGGED = ["--photos", "train2014", "--table", "tags.csv", *SMALL]
PAPERS = ["add_gcn", "attention_consistency", "cadm", "mladg"]
COLOURS = {"cat": "red", "dog": "blue"}
HEADS = [head for head in mlcls.list_heads() if head != "text_match"]  # which needs a text tower
LOSSES = ["bce", "weighted_bce", "asymmetric", "focal", "hill", "zlpr", "two_way"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same twelve photos, red cats and blue dogs, as VOC, as COCO and as an ImageFolder."""
    root = tmp_path_factory.mktemp("photos")
    voc, pets = root / "VOCdevkit" / "VOC2007", [*COLOURS] * 6

    def place(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    for number, pet in enumerate(pets):
        photo = Image.new("RGB", (80 + number, 60), COLOURS[pet])  # Equal files share a split.
        for folder in (voc / "JPEGImages", root / "train2014", root / "val2014"):
            photo.save(place(folder / f"{number}.jpg"))
        for split in ("train", "test"):
            photo.save(place(root / "pets" / split / pet / f"{number}.jpg"))
        objects = "".join(
            f"<object><name>{name}</name><difficult>{difficult}</difficult></object>"
            for name, difficult in [(pet, 0), (pet, 1), ("sofa", 1)]
        )
        place(voc / "Annotations" / f"{number}.xml").write_text(
            f"<annotation>{objects}</annotation>"
        )
    rows = [f"{number}.jpg,{pet}" for number, pet in enumerate(pets)]
    (root / "tags.csv").write_text("\n".join(["image,tags", *rows]))
    for split in ("trainval", "test"):
        place(voc / "ImageSets" / "Main" / f"{split}.txt").write_text(
            "\n".join(map(str, range(12)))
        )
    coco = {
        "categories": [{"id": 18, "name": "dog"}, {"id": 17, "name": "cat"}],
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(13)],
        "annotations": [{"image_id": n, "category_id": 17 + n % 2} for n in range(12)],
    }
    for split in ("train2014", "val2014"):
        place(root / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco))
    return root


@pytest.fixture
def run(root, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(root)

    def run(script, *words):
        importlib.import_module(script).main([str(word) for word in words])
        return capsys.readouterr().out

    return run


def assert_learnt(printed):
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first


def test_voc_marks_a_class_with_only_difficult_objects_unknown(run):
    first = dict(zip(voc.NAMES, voc.read_split(Path(), "test").targets[0].tolist(), strict=True))
    assert {name: value for name, value in first.items() if value} == {"cat": 1, "sofa": -1}


@pytest.mark.parametrize(
    "choice",
    [*(f"--head={head}" for head in HEADS), *(f"--loss={loss}" for loss in LOSSES)],
)
def test_voc_trains_every_head_and_loss_by_name(run, choice):
    printed = run("voc", "--root", ".", *TINY, "--frozen", "--epochs", 6, choice)
    assert_learnt(printed)
    assert "mAP" in printed


def test_voc_trains_with_consistency_and_saves(run, tmp_path):
    printed = run("voc", "--root", ".", *TINY, "--consistency", "both", "--save", tmp_path)
    assert "flip inconsistency" in printed
    model = mlcls.Classifier.from_pretrained(tmp_path)
    assert model.class_names[7] == "cat"
    model.head(
        torch.randn(1, model.backbone.channels, 2, 2, requires_grad=True)
    ).maps.sum().backward()
    assert not any(p.grad is not None and p.ndim > 1 for p in model.head.parameters())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--consistency", "flip", "--frozen"], "a backbone that trains"),
        (["--consistency", "flip", "--head", "linear"], "a head with class maps"),
        (["--step-factor", 0.5], "needs --milestones"),
        (["--vectors", "glove.txt"], "--vectors is for"),
        (["--batch-size", 13], "lower --batch-size"),
    ],
)
def test_voc_explains_options_that_conflict(run, words, message):
    with pytest.raises(SystemExit, match=message):
        run("voc", "--root", ".", *TINY, *words)


def test_coco_orders_classes_by_id_and_keeps_images_without_labels_on_request(run):
    split, names = coco.read_split(Path(), "val2014")
    assert names == ["cat", "dog"]
    assert split.targets.equal(torch.eye(2).repeat(6, 1))
    everything, _ = coco.read_split(Path(), "val2014", all_images=True)
    assert (everything.paths[12:], everything.targets[12:].tolist()) == (
        [str(Path("val2014/12.jpg"))],
        [[0, 0]],
    )
    assert_learnt(run("coco", "--root", ".", *TINY, "--epochs", 4))


def test_fine_grained_learns_with_the_whole_recipe(run, tmp_path):
    words = ["--root", "pets", *TINY, "--epochs", 6, "--figure", tmp_path / "views.png"]
    assert "top-1 accuracy 100.0 on 12 images" in run("fine_grained", *words)
    assert Image.open(tmp_path / "views.png").width > 100


def assert_tells_the_pets_apart(folder):
    model = mlcls.Classifier.from_pretrained(folder)
    mean, std = torch.tensor([model.backbone.mean, model.backbone.std])
    red_and_blue = (torch.eye(3)[::2] - mean) / std
    logits = model(red_and_blue[:, :, None, None].repeat(1, 1, 64, 64)).logits
    assert model.class_names == ["cat", "dog"]
    assert logits.argmax(dim=0).tolist() == [0, 1]


@pytest.mark.parametrize("script", PAPERS)
def test_a_papers_script_learns_and_saves(run, script, tmp_path):
    printed = run(script, *TAGGED, "--save", tmp_path)
    assert_learnt(printed)
    assert "mAP" in printed
    assert_tells_the_pets_apart(tmp_path)


def test_the_interventional_script_learns_and_saves(run, tmp_path):
    # Every batch has both classes, or BatchNorm's variances are those of one plain colour.
    words = [*SMALL, "--batch-size", 8, "--epochs", 12]
    printed = run("interventional", "--photos", "pets/train", *words, "--save", tmp_path)
    assert "top-1 accuracy 100.0 on 2 images" in printed
    assert_tells_the_pets_apart(tmp_path)
    assert mlcls.Classifier.from_pretrained(tmp_path).single_label


def test_the_mladg_script_reads_vectors_and_conceptnet(run, tmp_path):
    (tmp_path / "glove.txt").write_text("dog 3 4\ncat 1 2\n")
    edge = "/a/x\t/r/RelatedTo\t/c/en/cat\t/c/en/dog\t{}\n"
    (tmp_path / "assertions.csv").write_text(edge)
    files = ["--vectors", tmp_path / "glove.txt", "--conceptnet", tmp_path / "assertions.csv"]
    run("mladg", *TAGGED, *files, "--epochs", 1, "--save", tmp_path)
    labels = mlcls.Classifier.from_pretrained(tmp_path).head.label_gcn
    assert labels.vectors.tolist() == [[1, 2], [3, 4]]
    assert labels.adjacency[0, 1] > 0  # although no photo has both


@pytest.mark.parametrize(
    "script", [*PAPERS, "interventional", "train", "voc", "coco", "fine_grained"]
)
def test_help_prints_to_a_windows_code_page(run, script, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        run(script, "--help")
    stdout.flush()
    assert b"--backbone" in stdout.buffer.getvalue()
    assert b"\\u" not in stdout.buffer.getvalue()


def test_demo_prints_metrics_and_draws(run, tmp_path):
    printed = run("demo", "--steps", 10, "--figure", tmp_path / "demo.png")
    assert "synthetic" in printed
    assert "mAP" in printed
    assert Image.open(tmp_path / "demo.png").width > 100


@pytest.mark.parametrize(
    ("script", "words", "result"),
    [
        ("voc", ["--root", ".", *TINY, "--consistency", "both"], "flip inconsistency"),
        ("fine_grained", ["--root", "pets", *TINY], "top-1 accuracy"),
        ("ddp", [*TAGGED, "--epochs", "2"], "epoch 2"),
    ],
)
def test_examples_run_under_torchrun(root, script, words, result, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent), prepend=os.pathsep)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", EXAMPLES / f"{script}.py", *words]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(result) == 1
