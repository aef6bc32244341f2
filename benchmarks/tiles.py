"""What tiles gain without labels: `python -m benchmarks.tiles DATA/coco4k`.

It scores the validation images, and large scenes into which eight of them are pasted at a tenth of
the width. The logits of each view are kept, so that another pooling costs no pass.
"""

import argparse
import csv
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import mlcls
from benchmarks.measure import table_head, table_row
from mlcls.inference import pool_tiles

BACKBONE = "transformers:google/siglip2-base-patch16-224"
SCENE, PASTED, PER_SCENE = (4000, 3000), 400, 8
SCORES = ("mAP", "OF1", "OP", "OR")


def scene(paths: list[Path], file: Path) -> Path:
    """The images at random places on grey, none over another."""
    picture, rng, places = Image.new("RGB", SCENE, "grey"), random.Random(file.name), []
    while len(places) < len(paths):
        x, y = (rng.randrange(side - PASTED) for side in SCENE)
        if all(max(abs(x - u), abs(y - v)) >= PASTED for u, v in places):
            places.append((x, y))
    for path, place in zip(paths, places, strict=True):
        picture.paste(Image.open(path).resize((PASTED, PASTED)), place)
    picture.save(file, quality=92)
    return file


@cache
def tagger(names: tuple[str, ...]) -> mlcls.Classifier:
    model = mlcls.create_model(BACKBONE, "text_match", class_names=names, pretrained=True)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


@torch.no_grad()
def view_logits(names: tuple[str, ...], paths: list[Path], tiles: int, file: Path) -> Tensor:
    """(N, 1 + tiles², K): of each whole image, and then of its windows."""
    if not file.exists():
        model, rows = tagger(names), []
        preprocessing = replace(model.backbone.preprocessing, tiles=tiles)
        device = next(model.parameters()).device
        for framed in map(preprocessing.frame, tqdm(paths, file.stem)):
            views = torch.cat([framed.pixels[None], *preprocessing.windows(framed.enlarged[None])])
            with torch.autocast(device.type, torch.bfloat16):
                rows.append(model(preprocessing.normalize(views.to(device))).logits.float().cpu())
        torch.save(torch.stack(rows), file)
    return torch.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with photos/, and tags.csv: image, split, tags")
    parser.add_argument("--keep", type=Path, default="runs/tiles", help="for scenes and logits")
    args = parser.parse_args()
    args.keep.mkdir(parents=True, exist_ok=True)
    with (args.folder / "tags.csv").open(encoding="utf-8") as file:
        table = [row | {"tags": row["tags"].split("|")} for row in csv.DictReader(file)]
    names = tuple(sorted({name for row in table for name in row["tags"]}))
    rows = [row for row in table if row["split"] == "val"]
    paths = [args.folder / "photos" / row["image"] for row in rows]
    targets = mlcls.labels.multi_hot([row["tags"] for row in rows], names)
    groups = torch.arange(20 * PER_SCENE).view(-1, PER_SCENE)
    scenes = [scene([paths[i] for i in g], args.keep / f"{n}.jpg") for n, g in enumerate(groups)]
    print(table_head("Images", "`tiles`", *SCORES))
    for title, files, truth, tiles in [
        ("validation images", paths, targets, 2),
        ("pasted scenes", scenes, targets[groups].amax(1), 2),
        ("pasted scenes", scenes, targets[groups].amax(1), 4),
        ("the first 24 images", paths[:24], targets[:24], 4),
    ]:
        logits = view_logits(names, files, tiles, args.keep / f"{title} {tiles}.pt")
        for count, pooled in [(1, logits[:, 0]), (tiles, pool_tiles(logits))]:
            report = mlcls.metrics.multilabel_metrics(pooled, truth)
            print(table_row([title, count, *(f"{100 * report[key]:.1f}" for key in SCORES)]))


if __name__ == "__main__":
    main()
