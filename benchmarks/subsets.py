"""Build the small data sets of the accuracy studies from the official downloads.

    python -m benchmarks.subsets --out DIR --voc VOCdevkit --coco coco

Each source is an unpacked folder, and each is optional. Nothing is downloaded.

    DIR/VOCdevkit/VOC2007   2,000 + 500 photos of the official train list and 1,508 of val
    DIR/coco4k              the first 3,948 labelled photos of train2014, split 2,500 / 448 / 1,000

The result follows the recipe of the subsets behind the manual's figures, but is no copy of them.
The random draws of VOC and the split of COCO were not recorded, so --seed makes new ones.
COCO's labels come from the official annotations here, while
those subsets used lists with 2.4% fewer positives. Its photos are the first by id, which was not
quite their order: about four in five are the same. Pixels differ slightly with the resampling.
"""

import argparse
import csv
import json
import random
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image
from tqdm import tqdm

from mlcls.labels import multi_hot, stratified_split

LONGER_SIDE = 320
JPEG_QUALITY = 80
VOC_SIZES = {"train": 2000, "val": 500, "test": 1508}
COCO_SIZES = {"train": 2500, "val": 448, "test": 1000}
COCO_SIDE = 256


def shrink(source: Path, target: Path, square: int | None = None) -> tuple[float, tuple[int, int]]:
    """Save a smaller copy of a photo. Return the factor on its width, and its new size."""
    with Image.open(source) as photo:
        factor = min(1, LONGER_SIDE / max(photo.size))
        width, height = (square or max(1, round(side * factor)) for side in photo.size)
        target.parent.mkdir(parents=True, exist_ok=True)
        small = photo.convert("RGB").resize((width, height), Image.Resampling.LANCZOS)
        small.save(target, quality=JPEG_QUALITY)
        return width / photo.width, (width, height)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def first(count: int, items: list, what: str) -> list:
    if len(items) < count:
        raise ValueError(
            f"expected at least {count} {what}, got {len(items)}; pass the whole download"
        )
    return items[:count]


def build_voc(source: Path, out: Path, seed: int) -> None:
    def drawn(image_set: str, count: int) -> list[str]:
        ids = sorted((source / "ImageSets" / "Main" / f"{image_set}.txt").read_text().split())
        return first(count, random.Random(seed).sample(ids, len(ids)), f"ids in {image_set}.txt")

    trainval = drawn("train", VOC_SIZES["train"] + VOC_SIZES["val"])
    splits = {
        "train": trainval[: VOC_SIZES["train"]],
        "val": trainval[VOC_SIZES["train"] :],
        "trainval": trainval,
        "test": drawn("val", VOC_SIZES["test"]),
    }
    signs = {id: copy_voc_image(source, out, id) for id in tqdm(trainval + splits["test"], "VOC")}
    lists = out / "ImageSets" / "Main"
    for split, ids in splits.items():
        write_lines(lists / f"{split}.txt", sorted(ids))
        for name in set().union(*signs.values()):
            lines = (f"{id} {signs[id].get(name, -1):2}" for id in sorted(ids))
            write_lines(lists / f"{name}_{split}.txt", lines)


def copy_voc_image(source: Path, out: Path, id: str) -> dict[str, int]:
    """Shrink a photo and its boxes. Return 1 for each class, or 0 if it is only difficult."""
    factor, size = shrink(source / "JPEGImages" / f"{id}.jpg", out / "JPEGImages" / f"{id}.jpg")
    objects, signs = [], {}
    # Only direct children count: the parts of a person have names and boxes too.
    for item in ElementTree.parse(source / "Annotations" / f"{id}.xml").findall("object"):
        name, difficult = item.findtext("name", "").strip(), int(item.findtext("difficult", "0"))
        signs[name] = max(signs.get(name, 0), 1 - difficult)
        box = {
            edge: min(max(1, round(float(item.findtext(f"bndbox/{edge}")) * factor)), side)
            for edge, side in zip(["xmin", "ymin", "xmax", "ymax"], size * 2, strict=True)
        }
        objects.append(xml(object=xml(name=name, difficult=difficult, bndbox=xml(**box))))
    shape = xml(width=size[0], height=size[1], depth=3)
    head = xml(folder="VOC2007", filename=f"{id}.jpg", size=shape)
    write_lines(out / "Annotations" / f"{id}.xml", [xml(annotation=head + "".join(objects))])
    return signs


def xml(**elements: object) -> str:
    return "".join(f"<{tag}>{content}</{tag}>" for tag, content in elements.items())


def build_coco(source: Path, out: Path, seed: int) -> None:
    coco = json.loads((source / "annotations" / "instances_train2014.json").read_bytes())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    categories: dict[int, set[int]] = {}
    for annotation in coco["annotations"]:
        categories.setdefault(annotation["image_id"], set()).add(annotation["category_id"])

    ids = first(sum(COCO_SIZES.values()), sorted(categories), "labelled photos")
    tags = [[names[category] for category in sorted(categories[id])] for id in ids]
    fractions = [size / len(ids) for size in COCO_SIZES.values()]
    parts = stratified_split(multi_hot(tags, sorted(names.values())), fractions, seed=seed)
    split_of = {
        row: name for name, rows in zip(COCO_SIZES, parts, strict=True) for row in rows.tolist()
    }
    for id in tqdm(ids, "COCO"):
        shrink(source / "train2014" / files[id], out / "photos" / f"{id:06}.jpg", COCO_SIDE)
    with (out / "tags.csv").open("w", newline="") as file:
        rows = ([f"{id:06}.jpg", split_of[row], "|".join(tags[row])] for row, id in enumerate(ids))
        csv.writer(file).writerows([["image", "split", "tags"], *rows])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder to build in")
    parser.add_argument("--voc", type=Path, help="holds VOC2007/, from VOCtrainval_06-Nov-2007.tar")
    parser.add_argument("--coco", type=Path, help="holds train2014/ and annotations/")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)

    voc = args.voc and args.voc / "VOC2007"
    recipes = [
        (partial(build_voc, seed=args.seed), voc, "ImageSets/Main/val.txt", "VOCdevkit/VOC2007"),
        (
            partial(build_coco, seed=args.seed),
            args.coco,
            "annotations/instances_train2014.json",
            "coco4k",
        ),
    ]
    recipes = [recipe for recipe in recipes if recipe[1]]
    if not recipes:
        parser.error("expected at least one of --voc and --coco")
    for _, source, needed, folder in recipes:
        if not (source / needed).is_file():
            parser.error(f"expected {source / needed}; pass the unpacked download")
        if (args.out / folder).exists():  # It could be the download itself.
            parser.error(f"{args.out / folder} exists; delete it, or choose another --out")
    for build, source, _, folder in recipes:
        build(source, args.out / folder)


if __name__ == "__main__":
    main()
