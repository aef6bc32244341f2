"""From a table of tags and a folder of photos to a saved model that names the tags of new photos.

    python examples/table.py tags.csv photos --separator "|" --out model

The backbone is frozen, so each photo passes through it once, and the head trains on the features.
They are kept in memory: 100 kB for each photo with the default backbone and size.
"""

import argparse
import csv
import math
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import mlcls

FRACTIONS = {"train": 0.7, "val": 0.15, "test": 0.15}
BATCH_SIZE = 32


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", type=Path, help="a CSV file with a row for each photo")
    parser.add_argument("photos", type=Path, help="the folder of the photos")
    parser.add_argument("--out", type=Path, default=Path("model"), help="the folder to save to")
    parser.add_argument("--id", help="the column of file names, by default the first")
    parser.add_argument("--suffix", default="", help="such as .jpg, if the table leaves it out")
    parser.add_argument("--tags", default="tags", help="the column of tags")
    parser.add_argument("--separator", help="what stands between the tags of a photo")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-2, help="at its peak; 1e-2 suits ResNet-18")
    parser.add_argument("--workers", type=int, default=4, help="processes that read photos")
    return parser.parse_args(arguments)


class Photos(torch.utils.data.Dataset):
    """Photos prepared exactly as `predict` will prepare them."""

    def __init__(self, paths: list[Path], model: mlcls.Classifier) -> None:
        self.paths, self.transform = paths, model.transform()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(self.paths[index])


@torch.no_grad()
def features_of(model: mlcls.Classifier, paths: list[Path], workers: int) -> Tensor:
    device = next(model.parameters()).device
    photos = DataLoader(Photos(paths, model), BATCH_SIZE, num_workers=workers)
    return torch.cat([model.backbone(images.to(device)).cpu() for images in tqdm(photos)])


def main(arguments: list[str] | None = None) -> mlcls.metrics.Report:
    args = parse(arguments)
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    table = mlcls.labels.read_table(
        args.table, id=args.id, tags=args.tags, separator=args.separator
    )
    paths = [args.photos / f"{id}{args.suffix}" for id in table.ids]
    if missing := [path for path in paths if not path.is_file()]:
        raise SystemExit(
            f"{len(missing)} photos are missing, such as {missing[0]}; check --id and --suffix"
        )
    # If photos share a patient, a place or a video, pass groups= too.
    train, val, test = parts = mlcls.labels.stratified_split(table.targets, [*FRACTIONS.values()])
    args.out.mkdir(parents=True, exist_ok=True)
    with open(args.out / "split.csv", "w", newline="", encoding="utf-8") as file:
        rows = [
            (table.ids[i], name) for name, part in zip(FRACTIONS, parts, strict=True) for i in part
        ]
        csv.writer(file).writerows([("id", "split"), *rows])

    model = mlcls.create_model(
        args.backbone,
        num_classes=len(table.class_names),
        class_names=table.class_names,
        pretrained=args.pretrained,
        img_size=args.size,
    ).to(device)
    model.backbone.freeze()
    features = features_of(model, paths, args.workers)

    criterion = mlcls.losses.BCELoss()
    optimizer = torch.optim.AdamW(model.param_groups(args.lr))
    steps = args.epochs * math.ceil(len(train) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=steps)
    for _ in tqdm(range(args.epochs), unit="epoch"):
        for batch in train[torch.randperm(len(train))].split(BATCH_SIZE):
            logits = model.head(features[batch].to(device)).logits
            optimizer.zero_grad()
            criterion(logits, table.targets[batch].to(device)).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.no_grad():
        batches = features.split(BATCH_SIZE)
        logits = torch.cat([model.head(batch.to(device)).logits.cpu() for batch in batches])
    # A class needs many positives for a threshold of its own, or that is fitted to noise.
    per_class = bool(table.targets[val].sum(0).min() >= 20)
    model.thresholds = mlcls.metrics.tune_thresholds(
        logits[val], table.targets[val], per_class=per_class
    )
    report = mlcls.metrics.multilabel_metrics(
        logits[test], table.targets[test], threshold=model.thresholds
    )
    model.save_pretrained(args.out)
    print(report.per_class_table(table.class_names, sort_by="AP"), report, sep="\n\n")

    shown = [paths[i] for i in test[:3]]
    saved = mlcls.Classifier.from_pretrained(args.out)
    for path, labels in zip(shown, saved.predict(shown, progress=False), strict=True):
        print(f"{path.name}:", ", ".join(f"{name} {chance:.0%}" for name, chance in labels))
    return report


if __name__ == "__main__":
    main()
