"""Train a multi-label head on PASCAL VOC 2007, and print the papers' metrics."""

from pathlib import Path
from xml.etree import ElementTree

import torch
from torchvision.datasets import VOCDetection

import mlcls

from .multilabel import multilabel_parser, run
from .options import parse
from .photos import Split
from .processes import WORLD_SIZE, process_group
from .steps import UNKNOWN

NAMES = [
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
]
ALIASES = {
    "aeroplane": "airplane",
    "diningtable": "table",
    "motorbike": "motorcycle",
    "pottedplant": "plant",
    "tvmonitor": "tv",
}


def read_objects(root: Path, image_set: str, download: bool = False) -> dict[str, list[dict]]:
    """The annotated objects of each image file."""
    voc = VOCDetection(root, year="2007", image_set=image_set, download=download)
    trees = (voc.parse_voc_xml(ElementTree.parse(file).getroot()) for file in voc.annotations)
    return {
        path: tree["annotation"]["object"] for path, tree in zip(voc.images, trees, strict=True)
    }


def read_split(root: Path, image_set: str, download: bool = False) -> Split:
    """A class with only "difficult" objects in an image is unknown there, as VOC prescribes."""
    objects = read_objects(root, image_set, download)
    present = [[item["name"] for item in items] for items in objects.values()]
    clear = [
        [item["name"] for item in items if item["difficult"] != "1"] for items in objects.values()
    ]
    present, clear = (mlcls.labels.multi_hot(lists, NAMES) for lists in (present, clear))
    return Split(list(objects), torch.where(present > clear, UNKNOWN, clear))


def main(arguments: list[str] | None = None) -> None:
    parser = multilabel_parser(__doc__)
    parser.add_argument("--root", type=Path, required=True, help="the folder that holds VOCdevkit")
    parser.add_argument("--download", action="store_true", help="fetch the data into --root")
    parser.add_argument("--validate", action="store_true", help="use train and val, not test")
    args = parse(parser, arguments)
    if args.download and WORLD_SIZE > 1:
        parser.error("download with a single process first")
    if not args.download and not (args.root / "VOCdevkit" / "VOC2007").is_dir():
        parser.error(f"no VOCdevkit/VOC2007 in {args.root}; correct --root, or add --download")
    image_sets = ("train", "val") if args.validate else ("trainval", "test")
    train, test = (read_split(args.root, image_set, args.download) for image_set in image_sets)
    with process_group():
        run(args, train, test, NAMES, ALIASES)
