"""From a table of tags and a folder of photos to a saved model that names the tags of new photos.

    python examples/table.py tags.csv photos --separator "|" --out model

A column `split` that says train, val or test is honoured. Without one, the script makes the split.
The backbone is frozen, so each photo passes through it once, and the head trains on the features.
They are kept in the folder `features` under --out, which saves a second run that work.
"""

import argparse
import copy
import csv
import math
from contextlib import suppress
from itertools import count
from pathlib import Path

import huggingface_hub as hub
import timm
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from tqdm import trange

import mlcls
from mlcls.inference import Features
from mlcls.text import has_text_tower

BACKBONE = "transformers:google/siglip2-base-patch16-224"
PARTS = ("train", "val", "test")
BATCH_SIZE = 32
EPOCHS = 8
# A small table needs more epochs than that. A head that starts from the names needs fewer steps.
LEAST_STEPS, LEAST_STEPS_FROM_NAMES = 600, 150
LEARNING_RATES = {"text_match": 1e-2, "avg_pool": 1e-2, "linear": 1e-3, "interventional": 3e-4}
VALIDATIONS = 10
FEW_PHOTOS = 10


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", type=Path, help="a CSV, Excel or Parquet file of photos and tags")
    parser.add_argument("photos", type=Path, help="the folder of the photos")
    parser.add_argument("--out", type=Path, default=Path("model"), help="the folder to save to")
    parser.add_argument("--id", help="the column of file names, by default the first")
    parser.add_argument("--suffix", default="", help="such as .jpg, if the table leaves it out")
    parser.add_argument("--tags", default="tags", help="the column of tags")
    parser.add_argument("--separator", help="what stands between the tags of a photo")
    parser.add_argument("--encoding", default="utf-8", help="such as cp1252 for Excel's CSV")
    parser.add_argument("--class-names", nargs="+", help="all the tags, exactly as they are meant")
    parser.add_argument("--groups", help="a column, such as the patient, never to be divided")
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--head", choices=mlcls.list_heads(), help="text_match, or else lse_pool")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--size", type=int, help="224 or, for text_match, the backbone's own")
    parser.add_argument("--epochs", type=int, help=f"{EPOCHS}, and more for a small table")
    parser.add_argument("--lr", type=float, help="the learning rate; the default suits the head")
    parser.add_argument("--workers", type=int, help="not needed, since all cores read photos")
    return parser.parse_args(arguments)


def split_rows(
    args: argparse.Namespace, ids: list[str], paths: list[Path], parts: list[Tensor]
) -> list[list[str]]:
    """The rows of split.csv. No photo may be in two parts, and an earlier split must stand."""
    part_of_file: dict[Path, str] = {}
    rows = [["id", "split"]]
    for name, part in zip(PARTS, parts, strict=True):
        for row in part.tolist():
            rows.append([mlcls.labels.escape_cell(ids[row]), name])
            if (other := part_of_file.setdefault(paths[row], name)) != name:
                raise SystemExit(f"{paths[row]} is in {other} and in {name}; list it only once")
    if (earlier := args.out / "split.csv").exists():
        with earlier.open(newline="", encoding="utf-8-sig") as file:
            if sorted(csv.reader(file)) != sorted(rows):
                raise SystemExit(
                    f"{earlier} holds another split, whose test photos this run might train on; "
                    "choose another --out, or delete that file"
                )
    return rows


def announce_download(backbone: str) -> None:
    """Say how large the weights are, unless they are on this machine."""
    with suppress(Exception):  # If something is amiss, create_model will say what.
        repo = backbone.removeprefix("transformers:").removeprefix("hf-hub:")
        repo = repo if repo != backbone else timm.get_pretrained_cfg(backbone).hf_hub_id
        if not (Path(repo).is_dir() or hub.try_to_load_from_cache(repo, "model.safetensors")):
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, "model.safetensors")).size
            print(f"Downloading {repo} once: {size / 1e6:,.0f} MB.", flush=True)


@torch.no_grad()
def logits_of(head: nn.Module, features: Features, rows: Tensor) -> Tensor:
    head.eval()
    return torch.cat([head(features[batch]).logits.cpu() for batch in rows.split(BATCH_SIZE)])


def fit(
    model: mlcls.Classifier,
    features: Features,
    targets: Tensor,
    train: Tensor,
    val: Tensor,
    args: argparse.Namespace,
) -> None:
    """Train the head, and leave it in the state that did best on the validation photos."""
    reads_names, per_epoch = args.head == "text_match", math.ceil(len(train) / BATCH_SIZE)
    least = LEAST_STEPS_FROM_NAMES if reads_names else LEAST_STEPS
    steps = args.epochs * per_epoch if args.epochs else max(EPOCHS * per_epoch, least)
    batches = (b for _ in count() for b in train[torch.randperm(len(train))].split(BATCH_SIZE))
    lr = args.lr or LEARNING_RATES.get(args.head, 3e-3)
    criterion = mlcls.losses.BCELoss()
    optimizer = torch.optim.AdamW(model.param_groups(lr))
    # text_match was tuned at a constant rate, and the other heads with one that rises and falls.
    schedule = None if reads_names else OneCycleLR(optimizer, lr, total_steps=steps)

    def validated() -> tuple[tuple[float, float], dict[str, Tensor]]:
        logits = logits_of(model.head, features, val)
        report = mlcls.metrics.multilabel_metrics(logits, targets[val], from_logits=True)
        # A few photos are soon ranked without a fault, and then the loss tells states apart.
        score = report["mAP"], -criterion(logits, targets[val]).item()
        return score, copy.deepcopy(model.head.state_dict())

    best = validated()
    for step, batch in zip(trange(1, steps + 1, unit=" steps"), batches, strict=False):
        logits = model.head.train()(features[batch]).logits
        optimizer.zero_grad()
        criterion(logits, targets[batch].to(logits.device)).backward()
        optimizer.step()
        if schedule:
            schedule.step()
        if step * VALIDATIONS // steps > (step - 1) * VALIDATIONS // steps:
            best = max(best, validated(), key=lambda state: state[0])
    model.head.load_state_dict(best[1])


def show(
    reports: dict[str, mlcls.metrics.Report], names: list[str], folder: Path, photos: list[Path]
) -> None:
    report = reports["Trained"]
    print("\nOn the test photos, in percent. Brackets hold 95% intervals.\n")
    print(report.per_class_table(names, sort_by="AP"), report, sep="\n\n", end="\n\n")
    for title, each in reports.items():
        print(f"{title:9}  {100 * each['mAP']:5.1f} mAP  {100 * each['OF1']:5.1f} OF1")
    if "No labels" in reports:
        print('"No labels" is the same model before training, which knows only the names.')
    print("mAP judges the ranking of the photos, and OF1 the decisions. See docs/metrics.md.")
    if rare := int((report.per_class["positives"] < FEW_PHOTOS).sum()):
        print(f"{rare} tags are on fewer than {FEW_PHOTOS} test photos, so their scores are rough.")

    print(f"\nThe model is saved in {folder}. Its tags for some of the test photos:")
    saved = mlcls.Classifier.from_pretrained(folder)
    for path, labels in zip(photos, saved.predict(photos, progress=False), strict=True):
        print(f"{path.name}:", ", ".join(f"{name} {chance:.0%}" for name, chance in labels))


def main(arguments: list[str] | None = None) -> mlcls.metrics.Report:
    args = parse(arguments)
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    ids, names, targets = table = mlcls.labels.read_table(
        args.table,
        id=args.id,
        tags=args.tags,
        separator=args.separator,
        class_names=args.class_names,
        encoding=args.encoding,
    )
    paths = [(args.photos / f"{id}{args.suffix}").resolve() for id in ids]
    if missing := [path for path in paths if not path.is_file()]:
        raise SystemExit(
            f"{len(missing)} photos are missing, such as {missing[0]}; check --id and --suffix"
        )
    # Two ids can name one file, as through a link, and then they stay together.
    train, val, test = parts = table.split(groups=args.groups or map(str, paths))
    split = split_rows(args, ids, paths, parts)
    print(f"{len(names)} tags; {len(train)} train, {len(val)} val and {len(test)} test photos")

    if args.pretrained:
        announce_download(args.backbone)
    if args.head is None:
        args.head = (
            "text_match" if args.pretrained and has_text_tower(args.backbone) else "lse_pool"
        )
    reads_names = args.head == "text_match"
    model = mlcls.create_model(
        args.backbone,
        args.head,
        class_names=names,
        pretrained=args.pretrained,
        img_size=args.size or (None if reads_names else 224),
    ).to(device)
    model.backbone.freeze()
    features = model.encode(paths, cache=args.out / "features")

    reports = {}
    if reads_names:
        untrained = logits_of(model.head, features, test)
        reports["No labels"] = mlcls.metrics.multilabel_metrics(
            untrained, targets[test], from_logits=True
        )
    fit(model, features, targets, train, val, args)
    model.eval().tune_decisions(logits_of(model.head, features, val), targets[val])
    report = reports["Trained"] = mlcls.metrics.multilabel_metrics(
        logits_of(model.head, features, test),
        targets[test],
        threshold=model.thresholds,
        from_logits=True,
    )
    model.save_pretrained(args.out)
    with open(args.out / "split.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(split)

    show(reports, names, args.out, [paths[row] for row in test[:3]])
    return report


if __name__ == "__main__":
    main()
