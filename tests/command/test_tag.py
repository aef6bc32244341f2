"""`mlcls tag`, from a folder of photos to a table of their tags."""

import csv
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import mlcls
from mlcls.command import _output, main
from mlcls.command._inputs import names_from
from tests.backbone.tiny_towers import save_tiny_towers

OUT = Path("predicted.csv")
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
    return lambda *options: main(["tag", "model", "photos", *options])


@pytest.fixture
def model(tmp_path):
    add_photos(tmp_path / "photos", ["a.png", "b é.png", "=c.png"])
    return save_model(tmp_path / "model")


def refusal(capsys, *arguments):
    """The one line with which the command stops."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(["tag", *arguments])
    assert stop.value.code
    (line,) = (capsys.readouterr().err if stop.value.code == 2 else stop.value.code).splitlines()
    return line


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
def test_names_alone(tmp_path, run, capsys):
    backbone, names = save_tiny_towers(tmp_path / "towers"), ["dog", "park bench"]
    photos = add_photos(tmp_path / "photos", numbered(3))
    Path("names.txt").write_text("dog\n\npark bench\n")
    for given in [names, ["names.txt"], ["park bench, dog"]]:  # Each continues the same file.
        main(["tag", backbone, "photos", "--probabilities", "--names", *given])
    header, *rows = rows_of("predicted.csv")
    assert header == ["image", "tags", "p(dog)", "p(park bench)"]
    model = mlcls.create_model(backbone, "text_match", class_names=names, pretrained=True)
    logits = model.predict_logits([photos / file for file in numbered(3)], progress=False)
    written = torch.tensor([list(map(float, row[2:])) for row in rows])
    torch.testing.assert_close(written, logits.sigmoid(), rtol=0, atol=1e-4)

    negated = [backbone, "photos", "--out", "other.csv", "--names", "no dog"]
    assert "--prompts" in refusal(capsys, *negated)
    main(["tag", *negated, "--probabilities", "--prompts", "{'no dog': 'park bench'}"])
    described = torch.tensor([float(row[2]) for row in rows_of("other.csv")[1:]])
    torch.testing.assert_close(described, written[:, 1], rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("given", "text"),
    [
        (["dog", "hot dog"], ""),
        (["dog,", "hot dog"], ""),
        (["dog, hot dog"], ""),
        (["names"], "\ufeffdog \r\n\r\nhot dog"),
        (["names.txt"], "dog, hot dog\n"),
        (["names.txt"], "dog,\rhot dog,\r"),
        (["names.txt", "hot dog"], "dog\n"),
    ],
)
def test_ways_to_give_names(run, given, text):
    for file in ["names", "names.txt"]:
        Path(file).write_bytes(text.encode())
    assert names_from(given) == ["dog", "hot dog"]


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("names.txt", None, "no such file"),
        ("./names", None, "no such file"),
        ("names.txt", b" \n", "an empty file"),
        ("names.txt", "dog\n".encode("utf-16"), "save it as UTF-8"),
        ("names.txt", "dog\n".encode("utf-16-le"), "save it as UTF-8"),
        ("names.csv", b"name\ndog\n", "a table"),
        ("names.txt", b"id,name\n1,dog\n", "a table"),
        ("names.txt", b"dog; cat\n", "a table"),
        ("names.txt", b'["dog", "cat"]', "a list"),
    ],
)
def test_a_file_that_holds_no_names_is_refused(run, capsys, file, data, message):
    if data is not None:
        Path(file).write_bytes(data)
    assert message in refusal(capsys, ".", "--names", file)


def test_tiles(run, model):
    Image.effect_mandelbrot((60, 40), (-2, -1, 1, 1), 50).save("photos/a.png")
    model.thresholds = model.calibration = None
    with torch.no_grad():  # An untrained head's logits hardly differ.
        for weight in (weight for weight in model.head.parameters() if weight.ndim > 1):
            weight.mul_(100)
    model.save_pretrained("model")
    run("--probabilities", "--tiles", "2")
    written = torch.tensor(list(map(float, rows_of(OUT)[2][2:])))
    whole = next(model.predict_stream(["photos/a.png"], progress=False)).probabilities
    model.tiles = 2
    tiled = next(model.predict_stream(["photos/a.png"], progress=False)).probabilities
    assert (written - tiled).abs().max() < 1e-4 < (written - whole).abs().max()


def test_heic(run, model):
    pytest.importorskip("pillow_heif").from_pillow(colour()).save("photos/d.HEIC")
    run()
    assert rows_of(OUT)[-1][0] == "d.HEIC"


def test_system_folders_are_left_out_and_a_locked_one_is_listed(run, model, monkeypatch, capsys):
    junk = ["@eaDir/a.png/THUMB.jpg", "sub/#recycle/x.png", "$RECYCLE.BIN/y.png", "locked/z.png"]
    add_photos(Path("photos"), [*junk, "sub/z.png"])
    scandir = os.scandir

    def guarded(path):
        if str(path).endswith("locked"):
            raise PermissionError("permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    run()
    assert [row[0] for row in rows_of(OUT)[1:]] == ["'=c.png", "a.png", "b é.png", "sub/z.png"]
    assert rows_of("predicted.unreadable.csv")[1:] == [["locked", "permission denied"]]
    out, err = capsys.readouterr()
    assert "predicted.csv: 4." in out
    assert "could not be read: 1," in err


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


def saved_again(rows, encoding="utf-8", **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue().encode(encoding)


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: saved_again(rows, lineterminator="\r"),
        lambda rows: saved_again(rows, "utf-8-sig", delimiter=";"),
        lambda rows: saved_again(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
        lambda rows: saved_again(rows).rstrip(),
        lambda rows: saved_again([["Checked"], *([tags, "ok", image] for image, tags in rows)]),
        lambda rows: saved_again([[image.lstrip("'"), tags] for image, tags in rows]),
    ],
    ids=["cr", "semicolons", "tabs", "no last line end", "rearranged", "no apostrophes"],
)
def test_corrections_are_kept_however_they_were_saved(run, model, save):
    run()
    header, *rows = rows_of(OUT)
    OUT.write_bytes(corrected := save([header, *([image, "mine"] for image, _ in rows)]))
    run()
    assert OUT.read_bytes() == corrected

    add_photos(Path("photos"), ["d.png"])
    run()
    assert OUT.read_bytes().startswith(corrected)
    options = {"id": "image", "tags": "tags", "separator": "|", "class_names": [*NAMES, "mine"]}
    ids, _, targets = mlcls.labels.read_table(OUT, **options)
    assert ids == ["=c.png", "a.png", "b é.png", "d.png"]
    assert OUT.read_bytes().count(b".png") == 4
    named = dict(model.predict(["photos/d.png"], progress=False)[0])
    assert targets.tolist() == [[0, 0, 0, 0, 1]] * 3 + [[*(n in named for n in NAMES), 0]]


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: saved_again(rows, "cp1252"),
        lambda rows: saved_again(rows, "utf-16"),
        lambda rows: saved_again(rows[1:]),
        lambda rows: saved_again(rows) + b'd.png,"open',
    ],
)
def test_a_table_that_cannot_be_continued_stays_as_it_is(run, model, capsys, save):
    run()
    OUT.write_bytes(before := save(rows_of(OUT)))
    assert "save it as CSV in UTF-8" in refusal(capsys, "model", "photos")
    assert OUT.read_bytes() == before


@pytest.mark.parametrize("lost", [1, 2, 5, 30])
def test_a_write_that_a_full_disk_cut_is_made_again(run, model, capsys, monkeypatch, lost):
    run("--out", "whole.csv")

    def fail(file):
        if (size := os.fstat(file).st_size) > len("image,tags\r\n"):
            os.ftruncate(file, size - lost)
            raise OSError("no space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        assert "no space" in refusal(capsys, "model", "photos")
    run()
    assert OUT.read_bytes() == Path("whole.csv").read_bytes()


def test_a_replaced_image_is_reported_until_its_row_is_deleted(run, model, capsys):
    run()
    before = rows_of(OUT)
    Image.new("RGB", (90, 90)).save("photos/a.png")
    for _ in range(2):
        run()
        assert "keep their old rows: 1, such as a.png" in capsys.readouterr().err
    assert rows_of(OUT) == before
    assert rows_of("predicted.changed.csv")[1][0] == "a.png"
    OUT.write_bytes(saved_again(row for row in before if row[0] != "a.png"))
    run()
    assert rows_of(OUT)[-1][0] == "a.png"
    assert not Path("predicted.changed.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model photos --out tags.xlsx", "a .csv or .tsv file"),
        ("model photos --out photos", "a .csv or .tsv file"),
        ("model photos --out photos/a.png/tags.csv", "a.png"),
        ("model photos --tiles 0", "tiles"),
        ("model photos --tiles 2", "leave out --tiles"),
        ("model photos --names dog", "expected a backbone"),
        ("model photos --prompts {}", "only with --names"),
        ("photos --names dog --prompts {'dog'", "expected --prompts"),
        ("photos --names ,", "expected names"),
        ("model nowhere", "a folder of images"),
        ("model model", "expected images"),
        ("photos photos", "config.json"),
        ("photos", "a saved model"),
        ("", "folder"),
    ],
)
def test_a_mistake_is_one_line_and_writes_no_table(run, model, capsys, arguments, message):
    assert message in refusal(capsys, *arguments.split())
    assert not [*Path().glob("*.csv"), *Path().glob("*.xlsx")]


def test_a_second_run_at_once_is_refused(run, model, capsys):
    with _output.reserved(OUT):
        assert "another run is writing" in refusal(capsys, "model", "photos")


def test_a_console_that_is_not_utf8(run, model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["tag", "--help"])
    run("--out", "猫.tsv")
    console.flush()
    assert b"--names" in console.buffer.getvalue()
    assert Path("猫.tsv").read_bytes().startswith(b"image\ttags")


@pytest.mark.parametrize("change", ["own table", "weights", "thresholds", "rules", "columns"])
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
    if change == "rules":
        model = mlcls.Classifier.from_pretrained("model", implies={NAMES[0]: [NAMES[1]]})
        model.thresholds, model.calibration = model.thresholds, model.calibration
        model.save_pretrained("model")
    before = Path("predicted.csv").read_bytes()
    with pytest.raises(SystemExit, match="choose another --out"):
        run(*["--probabilities"] * (change == "columns"))
    assert Path("predicted.csv").read_bytes() == before


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it needs SIGKILL and torchrun's rendezvous")
def test_a_killed_run_that_two_ranks_finish_equals_one_process(tmp_path, run):
    save_model(tmp_path / "model")
    photos = add_photos(tmp_path / "photos", numbered(300))
    (photos / "05/0299.png").write_bytes(b"no photo")
    run("--out", "alone.csv")

    killed_in_a_write = (
        "import os, mlcls.command as command\n"
        "command._tagging.SECONDS_BETWEEN_WRITES = 0\n"
        "os.fsync = lambda file: os.fstat(file).st_size > 1000 and os.kill(os.getpid(), 9)\n"
        "command.main()"
    )
    arguments = ["tag", "model", "photos"]
    root = os.pathsep.join([str(Path(mlcls.__file__).parents[1]), os.getenv("PYTHONPATH", "")])
    options = {"env": {**os.environ, "PYTHONPATH": root, "OMP_NUM_THREADS": "1"}, "timeout": 600}
    process = subprocess.run([sys.executable, "-c", killed_in_a_write, *arguments], **options)
    assert process.returncode == -signal.SIGKILL
    assert 1 < len(rows_of(OUT)) < 300

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "-m", "mlcls", *arguments], check=True, **options)
    assert rows_of(OUT) == rows_of("alone.csv")
    assert rows_of("predicted.unreadable.csv") == rows_of("alone.unreadable.csv")
