"""Train a multi-label head on COCO through its annotation files, and print the papers' metrics."""

import json
from pathlib import Path

import mlcls

from .multilabel import multilabel_parser, run
from .options import parse
from .photos import Split
from .processes import process_group


def read_split(root: Path, name: str, all_images: bool = False) -> tuple[Split, list[str]]:
    """The images that have a label, or all of them, and the class names by category id."""
    coco = json.loads((root / "annotations" / f"instances_{name}.json").read_bytes())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    files = {image["id"]: str(root / name / image["file_name"]) for image in coco["images"]}
    tags: dict[str, list[str]] = {}
    for annotation in coco["annotations"]:
        tags.setdefault(files[annotation["image_id"]], []).append(names[annotation["category_id"]])
    if all_images:
        tags |= {file: [] for file in files.values() if file not in tags}
    ordered = [names[category] for category in sorted(names)]
    return Split(list(tags), mlcls.labels.multi_hot(tags.values(), ordered)), ordered


def main(arguments: list[str] | None = None) -> None:
    parser = multilabel_parser(__doc__)
    parser.add_argument(
        "--root", type=Path, required=True, help="holds annotations/ and the images"
    )
    parser.add_argument("--year", default="2014", help="as in train2014 and val2014")
    parser.add_argument(
        "--all-images",
        action="store_true",
        help="keep images without labels, as the consistency paper does and ADD-GCN's does not",
    )
    args = parse(parser, arguments)
    train, names = read_split(args.root, f"train{args.year}", args.all_images)
    test, test_names = read_split(args.root, f"val{args.year}", args.all_images)
    if names != test_names:
        parser.error("the two annotation files list different categories")
    with process_group():
        run(args, train, test, names, aliases={})
