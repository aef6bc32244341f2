"""examples/tag.py, from a folder of photos to a table of their tags."""

import csv
import os
import runpy
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
import torch
from PIL import Image

import mlcls
from tests.backbone.tiny_towers import save_tiny_towers

SCRIPT = Path(__file__).parents[1] / "examples" / "tag.py"
MAIN = runpy.run_path(str(SCRIPT))["main"]
NAMES = ["-x", "=1+1", "'@y", "café, hot"]
ODD_FILES = ["=1+1.png", "'+a.PNG", " a.png", 'sub/deep/"b", é.png']


def save_model(folder, names=NAMES, **options):
    """A model whose thresholds are its median logits, so that each tag is on half the photos."""
    model = mlcls.create_model("test_resnet", class_names=names, img_size=32, **options).eval()
    if not model.single_label:
        logits = model.predict_logits([colour() for _ in range(20)], progress=False)
        model.thresholds = logits.quantile(0.5, dim=0)
        model.calibration = mlcls.metrics.Calibration(2 * logits.std(0), logits.mean(0))
    model.save_pretrained(folder)
    return model


def colour():
    return Image.new("RGB", (12, 8), tuple(torch.randint(256, (3,)).tolist()))


def add_photos(folder, files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        colour().save(folder / file)
    return folder


def numbered(count):
    return [f"{number // 50:02}/{number:04}.png" for number in range(count)]


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *options: MAIN(["model", "photos", *options])


@pytest.mark.parametrize(
    ("names", "options"),
    [(NAMES, {}), (["a|b", "[c]", "tags"], {}), (NAMES, {"single_label": True})],
    ids=["formulas", "separator", "single"],
)
def test_read_table_gives_back_what_predict_says(tmp_path, run, names, options):
    model, files = save_model(tmp_path / "model", names, **options), ODD_FILES + numbered(12)
    photos = add_photos(tmp_path / "photos", files)
    run("--probabilities")

    table = mlcls.labels.read_table("predicted.csv", tags="tags", separator="|", class_names=names)
    assert sorted(table.ids) == sorted(files)
    predicted = model.predict([photos / id for id in table.ids], progress=False)
    assert table.targets.tolist() == [[n in dict(labels) for n in names] for labels in predicted]
    assert 0 < table.targets.mean() < 1
    for name in names:
        for written, labels in zip(table.column(f"p({name})"), predicted, strict=True):
            assert name not in dict(labels) or abs(float(written) - dict(labels)[name]) < 1e-4
    assert not any(
        cell.startswith(tuple("=+-@")) for row in rows_of("predicted.csv") for cell in row
    )


@pytest.mark.slow
def test_names_alone(tmp_path, run):
    backbone, names = save_tiny_towers(tmp_path / "towers"), ["dog", "park bench"]
    photos = add_photos(tmp_path / "photos", numbered(3))
    Path("names.txt").write_text("dog\n\npark bench\n")
    for given in [names, ["names.txt"], ["dog, park bench"]]:  # Each continues the same file.
        MAIN([backbone, "photos", "--probabilities", "--names", *given])
    header, *rows = rows_of("predicted.csv")
    assert header == ["image", "tags", "p(dog)", "p(park bench)"]
    model = mlcls.create_model(backbone, "text_match", class_names=names, pretrained=True)
    logits = model.predict_logits([photos / file for file in numbered(3)], progress=False)
    written = torch.tensor([list(map(float, row[2:])) for row in rows])
    torch.testing.assert_close(written, logits.sigmoid(), rtol=0, atol=1e-4)
    with pytest.raises(SystemExit):
        run("--names", "dog")


def test_an_unreadable_file_is_listed_and_tried_again(tmp_path, run):
    save_model(tmp_path / "model")
    photos = add_photos(tmp_path / "photos", ["a.png", "c.png", ".hidden/d.png"])
    (photos / "=b.jpg").write_bytes(b"no photo")
    (photos / "notes.txt").touch()
    (photos / "circle").symlink_to(photos)
    run()
    assert [row[0] for row in rows_of("predicted.csv")] == ["image", "a.png", "c.png"]
    assert [row[0] for row in rows_of("predicted.unreadable.csv")] == ["image", "'=b.jpg"]

    add_photos(photos, ["=b.jpg"])
    run()
    assert [row[0] for row in rows_of("predicted.csv")] == ["image", "a.png", "c.png", "'=b.jpg"]
    assert not Path("predicted.unreadable.csv").exists()


def test_a_file_that_is_cut_anywhere_is_completed(tmp_path, run):
    save_model(tmp_path / "model")
    add_photos(tmp_path / "photos", ODD_FILES)
    run()
    whole = (out := Path("predicted.csv")).read_bytes()
    for size in [0, 4, 11, 12, whole.index("é".encode()) + 1, len(whole) - 1, len(whole)]:
        out.write_bytes(whole[:size])
        run()
        assert out.read_bytes() == whole


@pytest.mark.parametrize("change", ["own table", "weights", "thresholds", "columns"])
def test_another_run_s_file_is_left_alone(tmp_path, run, change):
    model = save_model(tmp_path / "model")
    add_photos(tmp_path / "photos", ["a.png"])
    if change == "own table":
        Path("predicted.csv").write_text("image,tags\nb.png,cat")
    else:
        run()
    if change == "weights":
        save_model(tmp_path / "model")
    if change == "thresholds":
        model.thresholds = model.thresholds + 1
        model.save_pretrained(tmp_path / "model")
    before = Path("predicted.csv").read_bytes()
    with pytest.raises(SystemExit, match="choose another --out"):
        run(*["--probabilities"] * (change == "columns"))
    assert Path("predicted.csv").read_bytes() == before


def test_stale_thresholds_and_an_empty_folder_are_refused(tmp_path, run):
    model = save_model(tmp_path / "model")
    (tmp_path / "photos").mkdir()
    with pytest.raises(SystemExit, match="expected photos"):
        run()
    with torch.no_grad():
        for parameter in model.head.parameters():
            parameter.add_(1)
    model.save_pretrained(tmp_path / "model")
    add_photos(tmp_path / "photos", ["a.png"])
    with pytest.raises(ValueError, match="tune_decisions"):
        run()
    assert not Path("predicted.csv").exists()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it needs SIGKILL and torchrun's rendezvous")
def test_a_killed_run_that_two_ranks_finish_equals_one_process(tmp_path, run):
    save_model(tmp_path / "model")
    photos = add_photos(tmp_path / "photos", numbered(300))
    (photos / "05/0299.png").write_bytes(b"no photo")
    run("--probabilities", "--out", "alone.csv")

    # Reading a pipe blocks, so the kill comes in the middle of the run.
    (blocked := photos / "01/0070.png").rename(tmp_path / "aside.png")
    os.mkfifo(blocked)
    command = [str(SCRIPT), "model", "photos", "--probabilities"]
    environment = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1]), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, *command], env=environment) as process:
        out, deadline = Path("predicted.csv"), time.monotonic() + 300
        while process.poll() is None and time.monotonic() < deadline:
            if out.exists() and out.stat().st_size:
                break
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert 1 < len(rows_of(out)) < 300

    (tmp_path / "aside.png").replace(blocked)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, *command], env=environment, check=True, timeout=600)
    assert rows_of(out) == rows_of("alone.csv")
    assert rows_of("predicted.unreadable.csv") == rows_of("alone.unreadable.csv")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_photos(tmp_path, run):
    save_model(tmp_path / "model", [f"class {k}" for k in range(200)])

    def peak(count):
        add_photos(tmp_path / "photos", numbered(count))
        tracemalloc.start()
        try:
            run("--probabilities", "--out", f"{count}.csv")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # To keep the rows of 1,300 photos would take 16 MB.
    few, many = peak(130), peak(1300)
    assert many < few + 1_000_000
    assert len(rows_of("1300.csv")) == 1301
