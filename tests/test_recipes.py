"""The trainer survives a real run: kills, resuming, the best epoch, schedules and own heads."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import mlcls
from examples.recipes import coco, fine_grained, runs, table, training
from examples.recipes.batches import TrainingBatches
from examples.recipes.options import new_parser
from examples.recipes.photos import Photos, Split, hold_out
from examples.recipes.runs import Run
from examples.recipes.steps import smaller_view
from mlcls.heads import registry
from tests.backbone.tiny_towers import save_tiny_towers

ROOT = Path(__file__).parents[1]
TINY = "--backbone test_resnet --no-pretrained --size 32 --batch-size 4 --workers 0 --epochs 3"
OWN_HEAD = """
import os, signal
from typing import NamedTuple

import torch

import mlcls

sizes = set()


class Output(NamedTuple):
    logits: torch.Tensor


@mlcls.register_head("mine")
class Mine(torch.nn.Module):
    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.num_classes, self.steps = num_classes, 0
        self.dropout, self.linear = torch.nn.Dropout(), torch.nn.Linear(in_channels, num_classes)

    def forward(self, features):
        sizes.add((self.training, features.shape[-1]))
        self.steps += self.training
        if str(self.steps) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return Output(self.linear(self.dropout(features.mean((2, 3)))))
"""


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """Sixteen photos of noise, so that every crop differs, as COCO and as an ImageFolder."""
    monkeypatch.chdir(tmp_path)
    for number in range(16):
        photo = Image.fromarray(torch.randint(256, (40, 40, 3), dtype=torch.uint8).numpy())
        for folder in "coco/train2014", "coco/val2014", f"birds/{'ab'[number % 2]}":
            Path(folder).mkdir(parents=True, exist_ok=True)
            photo.save(f"{folder}/{number}.jpg")
    annotations = {
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(16)],
        "annotations": [{"image_id": n, "category_id": n % 2} for n in range(16)],
    }
    Path("coco/annotations").mkdir()
    for split in "train2014", "val2014":
        Path(f"coco/annotations/instances_{split}.json").write_text(json.dumps(annotations))


@pytest.fixture
def own_head(monkeypatch):
    Path("my_head.py").write_text(OWN_HEAD)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(registry, "_HEADS", dict(registry._HEADS))
    yield "--head mine --head-file my_head.py"
    sys.modules.pop("my_head", None)


def train(words, script=coco):
    root = "coco" if script is coco else "birds"
    script.main(f"--root {root} {TINY} {words}".split())


def log_of(folder):
    with open(Path(folder, "log.csv")) as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


def assert_same_runs(first, second):
    weights = (load_file(Path(run, "model", "model.safetensors")) for run in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert log_of(first) == log_of(second)
    assert [row["epoch"] for row in log_of(second)] == ["1", "2", "3"]
    assert not Path(second, "checkpoint.pt").exists()


def interrupt(monkeypatch, owner, name, call, action):
    """Stop `action` where it calls `owner.name` for this time."""
    original, calls = getattr(owner, name), []

    def dying(*args, **options):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, dying)
        with pytest.raises(KeyboardInterrupt):
            action()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums vary from run to run")
@pytest.mark.parametrize(
    ("script", "words", "dies_in"),
    [
        (
            coco,
            "--head lse_pool --hold-out 0.25 --ema 0.9 --rand-augment --workers 1",
            (torch.Tensor, "backward", 5),
        ),
        (coco, "--head cadm --frozen --optimizer sgd --milestones 2", (torch, "save", 2)),
        (coco, "--head avg_pool --hold-out 0.25", (mlcls.Classifier, "save_pretrained", 1)),
        (fine_grained, "--hold-out 0.25 --ema 0.9 --cutout 0.5", (torch.Tensor, "backward", 4)),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_result(script, words, dies_in, monkeypatch, capsys):
    train(f"{words} --out whole", script)
    interrupt(monkeypatch, *dies_in, lambda: train(f"{words} --out broken", script))
    capsys.readouterr()
    train(f"{words} --out broken", script)
    assert "Resuming after epoch" in capsys.readouterr().out
    assert_same_runs("whole", "broken")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums vary from run to run")
def test_the_same_command_resumes_after_a_kill(own_head, monkeypatch, capsys):
    command = [sys.executable, ROOT / "examples/coco.py", *f"--root coco {TINY} {own_head}".split()]
    with monkeypatch.context() as patch:
        patch.setenv("DIE_AT", "7")
        patch.setenv("OMP_NUM_THREADS", "1")
        assert subprocess.run(command, timeout=300).returncode == -signal.SIGKILL
    (killed,) = Path("runs").iterdir()
    train(own_head)
    assert "Resuming after epoch 1" in capsys.readouterr().out
    train(f"{own_head} --out whole")
    assert_same_runs("whole", killed)


def test_a_folder_refuses_other_options_photos_and_labels():
    def claim(words="", paths=("birds/a/0.jpg",), label=0):
        args = new_parser(None).parse_args(f"--out run {words}".split())
        with Run(args, Split(paths, torch.tensor([label]))) as run:
            run.keep({"log": [{"epoch": 1}]})

    claim()
    claim("--workers 3 --save elsewhere", ["coco/val2014/0.jpg"])
    with pytest.raises(SystemExit, match="differs from this one in epochs"):
        claim("--epochs 9")
    for change in {"paths": ["birds/a/2.jpg"]}, {"label": 1}:
        with pytest.raises(SystemExit, match="in images and labels"):
            claim(**change)
    with pytest.raises(SystemExit, match="1 of 1 images are missing"):
        claim(paths=["gone.jpg"])
    Path("log.csv").write_text("mine")
    with pytest.raises(SystemExit, match="another program's run"):
        claim("--out .")
    Path("coco/settings.json").write_text('{"theme": "dark"}')
    with pytest.raises(SystemExit, match="another program's run"):
        claim("--out coco")


def test_a_folder_serves_one_run_at_a_time(monkeypatch):
    monkeypatch.setattr(runs, "LOCK_SECONDS", 0)
    args = new_parser(None).parse_args(["--out", "run"])
    with Run(args), pytest.raises(SystemExit, match="another run is training"), Run(args):
        pass
    with Run(args):
        pass


def settings(words):
    fixed = "--lr 1 --batch-size 2 --workers 0 --precision float32 --out run"
    return new_parser(None).parse_args(f"{fixed} {words}".split())


def small_logits(model, features, target):
    return model(features).logits.square().mean()


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def fit_a_head(words, step=small_logits, validate=None):
    torch.manual_seed(0)
    args = settings(words)
    model = mlcls.Classifier(torch.nn.Identity(), mlcls.create_head("avg_pool", 3, 2))
    data = TensorDataset(torch.randn(4, 3, 1, 1), torch.eye(4, 2))
    with Run(args) as run:
        training.fit(model, step, data, args, run=run, validate=validate)
    return model


def test_training_ends_in_the_state_that_was_best_on_validation():
    scores, states = [0.2, 0.7, 0.5, 0.6], []

    def validate(model):
        states.append(weights_of(model))
        return scores[len(states) - 1]

    final = weights_of(fit_a_head("--epochs 4", validate=validate))
    assert [final.equal(state) for state in states] == [False, True, False, False]


@pytest.mark.parametrize(
    ("words", "rates"),
    [
        ("--milestones 2 3", [1, 1, 0.1, 0.01, 0.01]),
        ("--step-every 2 --step-factor 0.9", [1, 1, 0.9, 0.9, 0.81]),
    ],
)
def test_the_log_shows_the_schedule_in_steps(words, rates):
    fit_a_head(f"--epochs 5 {words}")
    assert [float(row["lr"]) for row in log_of("run")] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("mistake", "advice", "whole_epochs"),
    [
        ("--batch-size 5", "lower --batch-size", False),
        ("--optimizer sgd --lr 1e30", "epoch 1/8; lower --lr", False),
        ("--optimizer sgd --lr 1e5", "epoch [2-8]/8; lower --lr", True),
    ],
)
def test_the_folder_accepts_the_change_that_a_run_asks_for(mistake, advice, whole_epochs):
    with pytest.raises(SystemExit, match=advice):
        fit_a_head(mistake)
    fit_a_head("--optimizer sgd --lr 0.1")
    assert max(float(row["lr"]) for row in log_of("run")) <= 0.1
    assert json.loads(Path("run/settings.json").read_bytes())["lr"] == 0.1
    assert len([*Path("run").glob("diverged-*/checkpoint.pt")]) == whole_epochs


def test_the_moving_average_is_what_is_validated_and_kept():
    before_each_step, validated = [], []

    def step(model, *batch):
        before_each_step.append(weights_of(model))
        return small_logits(model, *batch)

    def validate(model):
        validated.append(weights_of(model))
        return len(validated)

    last = weights_of(fit_a_head("--epochs 6 --out plain", step))
    average, *later = [*before_each_step[1:], last]
    for steps, weights in enumerate(later, 1):
        decay = min(0.4, steps / (steps + 9))
        average = decay * average + (1 - decay) * weights
    assert not average.allclose(last, atol=1e-3)
    for out, check in ("last", None), ("best", validate):
        model = fit_a_head(f"--epochs 6 --ema 0.4 --out {out}", validate=check)
        torch.testing.assert_close(weights_of(model), average)
    torch.testing.assert_close(validated[-1], average)


class Draws(TensorDataset):
    def __getitem__(self, index):
        return torch.tensor(index), torch.rand(()), torch.tensor(os.getpid())


def test_workers_stay_between_epochs_and_draw_by_the_epoch_alone():
    def epochs(workers, *numbers):
        batches = TrainingBatches(Draws(torch.empty(6)), settings(f"--workers {workers}"))
        state = torch.get_rng_state()
        found = [[*map(torch.cat, zip(*batches.of_epoch(n, ""), strict=True))] for n in numbers]
        assert state.equal(torch.get_rng_state())
        return found

    (*first, workers), (*second, later_workers) = epochs(2, 0, 1)
    assert workers.equal(later_workers)
    assert len({*workers.tolist()} - {os.getpid()}) == 2
    assert not first[0].equal(second[0])
    assert len({*first[1].tolist(), *second[1].tolist()}) == 12
    torch.testing.assert_close(epochs(0, 1)[0][:2], second, rtol=0, atol=0)


def test_cutout_erases_its_share_and_rand_augment_changes_the_colours():
    Image.new("RGB", (90, 90), (200, 40, 40)).save("red.png")
    backbone, split = mlcls.Backbone("test_resnet"), Split(["red.png"] * 20, torch.zeros(20))

    def views(words):
        photos = Photos(split, backbone, training=settings(f"--size 64x32 {words}"))
        return torch.stack([image for image, _ in map(photos.__getitem__, range(20))])

    assert (views("--cutout 0.5") == 0).all(1).sum((1, 2)).tolist() == [32 * 16] * 20
    colours = [len(views(w)[:, 0, 32, 16].unique()) for w in ("", "--rand-augment", "--jitter 0.2")]
    assert colours[0] == 1 < min(colours[1:])


@pytest.mark.parametrize(
    ("size", "stride", "small"), [(224, 32, 192), (288, 32, 256), (224, 14, 196), (64, 32, 32)]
)
def test_the_smaller_view_has_the_papers_sizes(size, stride, small):
    assert smaller_view(size, stride)(torch.empty(1, 1, size, size)).shape[2:] == (small, small)


def test_decay_all_reaches_norms_and_biases():
    model = mlcls.create_model("test_resnet", num_classes=2)
    for words, decays in ("", {0, 0.01}), ("--decay-all", {0.01}):
        optimizer = training.create_optimizer(model, settings(f"--optimizer sgd {words}"))
        assert {group["weight_decay"] for group in optimizer.param_groups} == decays


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["", "--layer-decay 0.8"])
@pytest.mark.parametrize(("script", "head"), [(coco, "lse_pool"), (fine_grained, "avg_pool")])
def test_a_pretrained_transformer_gets_a_safe_rate(script, head, decay, tmp_path, monkeypatch):
    def rates(optimizer, *_):
        groups = [group for group in optimizer.param_groups if "backbone" in group["name"]]
        raise SystemExit(max(group["lr"] for group in groups))

    monkeypatch.setattr(training, "create_schedule", rates)
    words = f"--head {head} --pretrained --backbone {save_tiny_towers(tmp_path / 't')} {decay}"
    with pytest.raises(SystemExit) as default:
        train(words, script)
    assert 1e-5 <= default.value.code <= 3e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "words"),
    [(coco, "--head cadm --consistency both --size 64"), (fine_grained, "--no-fused --ema 0.9")],
)
def test_a_step_compiles_to_one_graph_with_the_eager_result(script, words, monkeypatch):
    compile, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda step, mode: compile(step, backend=backend))
    words += " --epochs 2 --batch-size 8 --precision float32"
    train(f"{words} --out eager", script)
    train(f"{words} --out compiled --compile", script)
    assert len(graphs) == 1
    eager, compiled = ([float(row["loss"]) for row in log_of(run)] for run in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, rel=0.02)  # A GPU's sums vary from run to run.


@pytest.mark.parametrize(("count", "share", "held"), [(199, None, 0), (200, None, 20), (200, 0, 0)])
def test_held_out_photos_are_never_trained_on(count, share, held):
    whole = Split([f"{number}.jpg" for number in range(count)], torch.arange(count) % 4)
    kept, val = hold_out(whole, share)
    assert len(val) == held
    assert sorted([*kept.paths, *val.paths]) == sorted(whole.paths)


@pytest.mark.slow
def test_an_own_head_trains_at_one_size_and_is_tested_and_saved_at_another(own_head):
    with pytest.raises(SystemExit, match="--head-file"):
        train("--head mine")
    train(f"{own_head} --size 64 --test-size 96 --hold-out 0.25 --epochs 1 --save model")
    assert sys.modules["my_head"].sizes == {(True, 2), (False, 3)}
    model = mlcls.Classifier.from_pretrained("model")
    assert model.backbone.input_size == (3, 96, 96)
    assert model.thresholds is not None
    assert len(model.predict(["birds/a/0.jpg"], progress=False)) == 1


@pytest.mark.slow
def test_the_printed_map_is_the_saved_models_in_the_variant_asked_for(capsys):
    train("--head avg_pool --epochs 1 --precision float32 --ap-variant 11_point --save model")
    titles, values = re.search(r"(.*mAP.*)\n *all(.*)", capsys.readouterr().out).groups()
    printed = float(values.split()[titles.split().index("mAP")])
    test, _ = coco.read_split(Path("coco"), "val2014")
    logits = mlcls.Classifier.from_pretrained("model").predict_logits(test.paths, progress=False)
    eleven, step = (
        100 * mlcls.metrics.mean_average_precision(logits, test.targets, variant=variant)
        for variant in ("11_point", "step")
    )
    assert printed == pytest.approx(eleven, abs=0.06)
    assert printed != pytest.approx(step, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "--columns cat dog"])
def test_a_table_trains_only_on_its_training_rows(layout, monkeypatch):
    parts = ["train"] * 8 + ["val"] * 4 + ["test"] * 4
    cells = ["cat,1,0", "dog,0,1"]
    rows = [f"{number}.jpg,{part},{cells[number % 2]}" for number, part in enumerate(parts)]
    Path("tags.csv").write_text("\n".join(["image,split,tags,cat,dog", *rows]))
    read, seen = Photos.__getitem__, {True: set(), False: set()}

    def spy(photos, index):
        seen[torch.is_grad_enabled()].add(int(Path(photos.split.paths[index]).stem))
        return read(photos, index)

    monkeypatch.setattr(Photos, "__getitem__", spy)
    table.main(f"--photos coco/val2014 --table tags.csv {TINY} {layout} --save model".split())
    assert seen == {True: set(range(8)), False: set(range(8, 16))}
    assert mlcls.Classifier.from_pretrained("model").class_names == ["cat", "dog"]


def test_a_table_with_another_separator_is_refused_until_it_is_stated():
    Path("tags.csv").write_text("image,tags\n0.jpg,cat dog\n1.jpg,dog\n2.jpg,cat")
    with pytest.raises(ValueError, match="separator"):
        table.main(f"--photos coco/val2014 --table tags.csv {TINY}".split())


@pytest.mark.slow
def test_class_names_print_to_a_windows_code_page(monkeypatch):
    for file in Path("coco/annotations").iterdir():
        file.write_text(file.read_text().replace('"cat"', json.dumps("猫")))
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    train("--head avg_pool --epochs 1")
    assert b"mAP" in stdout.buffer.getvalue()


@pytest.mark.slow
def test_text_match_trains_on_frozen_features(tmp_path):
    backbone = save_tiny_towers(tmp_path / "towers", "siglip")
    train(f"--head text_match --frozen --pretrained --backbone {backbone} --out run")
    first, *_, last = (float(row["loss"]) for row in log_of("run"))
    assert last < first


def full_size_commands():
    pages = ROOT / "examples/README.md", ROOT / "docs/methods/attention-consistency.md"
    readme, page = (page.read_text(encoding="utf-8") for page in pages)
    section = readme.split("# The papers' recipes")[1] + page
    return re.findall(r"^python examples/(\w+)\.py (.*)", section.replace("\\\n", ""), re.M)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "words"), full_size_commands())
def test_the_manuals_full_size_commands_run_on_a_small_backbone(script, words, capsys):
    Path("birds").rename("cub")
    shutil.copytree("coco/val2014", "photos")
    rows = [f"{number}.jpg,{('cat', 'dog')[number % 2]}" for number in range(16)]
    Path("tags.csv").write_text("\n".join(["image,tags", *rows]))
    Path("glove.6B.300d.txt").write_text("dog 3 4\ncat 1 2\n")
    Path("assertions.csv").write_text("/a/x\t/r/RelatedTo\t/c/en/cat\t/c/en/dog\t{}\n")
    words = shlex.split(f"{words.replace('.csv.gz', '.csv')} {TINY} --size 64 --test-size 96")
    {"coco": coco, "train": table, "fine_grained": fine_grained}[script].main(
        [*words, "--epochs=1", "--save=model"]
    )
    assert re.search("mAP|top-1", capsys.readouterr().out)
    assert mlcls.Classifier.from_pretrained("model").class_names in (["cat", "dog"], ["a", "b"])
