"""Train a multi-label head on COCO through its annotation files, and print the papers' metrics."""

import json
from pathlib import Path

import mlcls

from .multilabel import multilabel_parser, run
from .photos import Split
from .processes import process_group


def read_split(root: Path, name: str) -> tuple[Split, list[str]]:
    """The images that have a label, as in the papers, and the class names by category id."""
    coco = json.loads((root / "annotations" / f"instances_{name}.json").read_bytes())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    files = {image["id"]: str(root / name / image["file_name"]) for image in coco["images"]}
    tags: dict[str, list[str]] = {}
    for annotation in coco["annotations"]:
        tags.setdefault(files[annotation["image_id"]], []).append(names[annotation["category_id"]])
    ordered = [names[category] for category in sorted(names)]
    return Split(list(tags), mlcls.labels.multi_hot(tags.values(), ordered)), ordered


def main(arguments: list[str] | None = None) -> None:
    parser = multilabel_parser(__doc__)
    parser.add_argument(
        "--root", type=Path, required=True, help="holds annotations/ and the images"
    )
    parser.add_argument("--year", default="2014", help="as in train2014 and val2014")
    args = parser.parse_args(arguments)
    train, names = read_split(args.root, f"train{args.year}")
    test, test_names = read_split(args.root, f"val{args.year}")
    if names != test_names:
        parser.error("the two annotation files list different categories")
    with process_group():
        run(args, train, test, names, aliases={})
