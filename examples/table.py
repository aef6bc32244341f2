"""From a table of tags and a folder of images to a saved model that tags new images.

    python examples/table.py tags.csv images --separator "|" --out model

A column that says train, val or test is honoured. Without one, the script makes the split. On a
GPU, the backbone's last blocks train with the head. On a CPU only the head trains, on features
that are kept under --out, which saves a second run that work.
"""

import argparse
import ast
import copy
import csv
import json
import math
import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count, islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from tqdm import tqdm

import mlcls
from mlcls.text import has_text_tower

BACKBONE = "transformers:google/siglip2-base-patch16-224"
BATCH_SIZE = 32
HEAD_RATES = {"text_match": 1e-2, "avg_pool": 1e-2, "linear": 1e-3, "interventional": 3e-4}
VALIDATIONS = 10
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("table", type=Path, help="a CSV, Excel or Parquet file of images and tags")
    add("images", type=Path, help="the folder of the images")
    add("--out", type=Path, default=Path("model"), help="the folder to save to")
    add("--id", help="the column of file names, by default the first")
    add("--suffix", default="", help="such as .jpg, if the table leaves it out")
    add("--tags", default="tags", help="the column of tags")
    add("--separator", help="what stands between the tags of an image")
    add("--encoding", default="utf-8", help="such as cp1252 for Excel's CSV")
    add("--class-names", nargs="+", help="all the classes, exactly as they are meant")
    add("--groups", help="a column, such as the patient, never to be divided")
    add("--value-range", nargs=2, type=float, help="black and white: 0 4095 for 12-bit scans")
    add("--backbone", default=BACKBONE, help="by default SigLIP 2, a download of 1.5 GB")
    add("--head", choices=mlcls.list_heads(), help="text_match, or else lse_pool")
    add("--prompts", type=ast.literal_eval, help="""as in Python: "{'No Finding': None}" """)
    add("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    add("--trainable", type=int, help="the last blocks that train: 4 on a GPU, 0 on a CPU")
    add("--tiles", type=int, default=1, help="also score so many windows along each side")
    add("--size", type=int, help="224 or, for text_match, the backbone's own")
    add("--epochs", type=int, help="8, or 5 with --trainable; more for a small table")
    add("--lr", type=float, help="the head's learning rate; the default suits the head")
    parser.set_defaults(trainable=0 if DEVICE.type == "cpu" else 4)
    args = parser.parse_args(arguments)
    if args.head is None:
        reads_names = args.pretrained and has_text_tower(args.backbone)
        args.head = "text_match" if reads_names else "lse_pool"
    return args


def check_out(out: Path, names: list[str], split: list[list[str]]) -> None:
    """Replace only a model that this script trained for these classes on this split."""
    if not any((out / name).exists() for name in ("config.json", "model.safetensors")):
        return
    try:
        is_ours = json.loads((out / "config.json").read_bytes()).get("class_names") == names
        with open(out / "split.csv", newline="", encoding="utf-8-sig") as file:
            is_ours &= sorted(csv.reader(file)) == sorted(split)
    except FileNotFoundError:
        is_ours = False
    if not is_ours:
        raise SystemExit(f"{out} holds a model of other classes or another split; change --out")


def augment(size: tuple[int, int], image: Image.Image) -> Image.Image:
    """Mild changes, since a deep crop cuts objects off while their labels stay."""
    left, top, right, bottom = (0.1 * torch.rand(4) * torch.tensor(image.size * 2)).tolist()
    image = image.resize(size, box=(left, top, image.width - right, image.height - bottom))
    # Leave out the flip if a name says left or right.
    return v2.ColorJitter(0.2, 0.2)(v2.RandomHorizontalFlip()(image))


def read_images(prepare: Callable[[Path], Tensor], paths: list[Path]) -> Tensor:
    return torch.stack([prepare(path) for path in paths])


def draw_batches(rows: Tensor, args: argparse.Namespace) -> list[Tensor]:
    """A small table needs more epochs, but fewer if the head starts from the names."""
    epochs, least = (5, 100) if args.trainable else (8, 150)
    least = least if args.head == "text_match" else 600
    per_epoch = math.ceil(len(rows) / BATCH_SIZE)
    steps = args.epochs * per_epoch if args.epochs else max(epochs * per_epoch, least)
    batches = (b for _ in count() for b in rows[torch.randperm(len(rows))].split(BATCH_SIZE))
    return list(islice(batches, steps))


def fit(
    model: mlcls.Classifier,
    inputs: Iterable[Tensor],
    batches: list[Tensor],
    loss_of: Callable[[Tensor, Tensor], Tensor],
    validate: Callable[[], tuple[float, float]],
    args: argparse.Namespace,
) -> None:
    """Train on batches of images or features, and keep the state that `validate` ranks highest."""
    network: nn.Module = model if args.trainable else model.head
    lr = args.lr or min(HEAD_RATES.get(args.head, 3e-3), 3e-3 if args.trainable else 1)
    backbone = {"backbone_lr": 3e-5, "layer_decay": 0.8} if args.trainable else {}
    optimizer = torch.optim.AdamW(groups := model.param_groups(lr, **backbone))
    steps, schedule = len(batches), None
    if args.trainable or args.head != "text_match":  # That head alone does best at a constant rate.
        schedule = OneCycleLR(optimizer, [group["lr"] for group in groups], total_steps=steps)
    amp = bool(args.trainable) and DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(False)

    best, state = validate(), copy.deepcopy(network.state_dict())
    for step, (batch, rows) in enumerate(zip(inputs, tqdm(batches, unit=" steps"), strict=True)):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=amp):
            logits = network.train()(batch.to(DEVICE) if args.trainable else batch).logits
        optimizer.zero_grad()
        loss_of(logits, rows).backward()
        optimizer.step()
        if schedule:
            schedule.step()
        is_due = (step + 1) * VALIDATIONS // steps > step * VALIDATIONS // steps
        if is_due and (score := validate()) > best:
            best, state = score, copy.deepcopy(network.state_dict())
    network.load_state_dict(state)
    model.eval()


def main(arguments: list[str] | None = None) -> mlcls.metrics.Report:
    args = parse(arguments)
    torch.manual_seed(0)

    ids, names, targets = table = mlcls.labels.read_table(
        args.table,
        id=args.id,
        tags=args.tags,
        separator=args.separator,
        class_names=args.class_names,
        encoding=args.encoding,
    )
    paths = [args.images / f"{id}{args.suffix}" for id in ids]
    if missing := [path for path in paths if not path.is_file()]:
        raise SystemExit(
            f"{len(missing)} images are missing, such as {missing[0]}; check --id and --suffix"
        )
    train, val, test = table.split(groups=args.groups, photos=paths)
    split = [["id", "split"]]
    for part, rows in {"train": train, "val": val, "test": test}.items():
        split += [[mlcls.labels.escape_cell(ids[row]), part] for row in rows]
    check_out(args.out, names, split)
    print(f"{len(names)} classes; {len(train)} train, {len(val)} val and {len(test)} test images")

    model = mlcls.create_model(
        args.backbone,
        args.head,
        class_names=names,
        prompts=args.prompts,
        pretrained=args.pretrained,
        img_size=args.size or (None if args.head == "text_match" else 224),
    ).to(DEVICE)
    model.backbone.value_range = args.value_range
    model.backbone.freeze(trainable=args.trainable)

    batches = draw_batches(train, args)
    if args.trainable:
        prepare = model.transform(augment=partial(augment, model.backbone.input_size[:0:-1]))
        inputs = DataLoader(
            paths,
            batch_sampler=[batch.tolist() for batch in batches],
            collate_fn=partial(read_images, prepare),
            num_workers=0 if DEVICE.type == "cpu" else min(os.cpu_count() or 1, 8),
        )
    else:
        features = model.encode(paths, cache=args.out / "features")
        inputs = (features[batch] for batch in batches)

    @torch.no_grad()
    def logits_of(rows: Tensor, tiles: int = args.tiles) -> Tensor:
        model.eval().tiles = tiles
        if args.trainable or tiles > 1:
            return model.predict_logits([paths[row] for row in rows], progress=tiles > 1)
        return torch.cat([model.head(features[b]).logits.cpu() for b in rows.split(BATCH_SIZE)])

    def validate() -> tuple[float, float]:
        logits = logits_of(val, tiles=1)
        # A few images are soon ranked without a fault, and then the loss tells states apart.
        return judge(logits, targets[val])["mAP"], -criterion(logits, targets[val]).item()

    def loss_of(logits: Tensor, rows: Tensor) -> Tensor:
        pull = criterion(logits, untrained[rows].to(DEVICE))
        return criterion(logits, targets[rows].to(DEVICE)) + trust * pull

    criterion = mlcls.losses.BCELoss()
    judge = partial(mlcls.metrics.multilabel_metrics, from_logits=True)
    reports, untrained, trust = {}, torch.zeros_like(targets), 0.0
    if args.head == "text_match":
        reports["From the names alone"] = judge(logits_of(test), targets[test])
        # The untrained scores count as eight images, so that a few labels cannot undo them.
        untrained[train], trust = logits_of(train, tiles=1).sigmoid(), 8 / len(train)
    fit(model, inputs, batches, loss_of, validate, args)
    model.tune_decisions(logits_of(val), targets[val])
    report = reports["Trained"] = judge(logits_of(test), targets[test], threshold=model.thresholds)

    args.out.mkdir(parents=True, exist_ok=True)
    with open(args.out / "split.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(split)
    model.save_pretrained(args.out)

    print("\nOn the test images, in percent. Brackets hold 95% intervals.\n")
    print(report.per_class_table(names, sort_by="AP"), report, sep="\n\n", end="\n\n")
    for title, each in reports.items():
        print(f"{title:20}  {100 * each['mAP']:5.1f} mAP  {100 * each['OF1']:5.1f} OF1")
    print(f"\nSaved. To tag a folder: mlcls tag {args.out} FOLDER")
    return report


if __name__ == "__main__":
    main()
