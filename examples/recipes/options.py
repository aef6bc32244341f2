"""The options that all of the trainer's command lines share."""

import argparse
import io
import sys

import torch

from .processes import DEVICE


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument_group("model and images").add_argument
    add("--backbone", default="resnet18.a1_in1k", help="a timm name, or transformers:owner/name")
    add("--pretrained", action=argparse.BooleanOptionalAction, default=True, help="its weights")
    add("--size", type=size, default=224, help="the side of the images, or as in 256x128")
    add("--test-size", type=size, help="for testing and in the saved model, if not --size")
    add(
        "--hold-out",
        type=share,
        help="the share of the training images that chooses the best epoch; a tenth if there are "
        "200 or more",
    )

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=count, default=8, help="passes over the training images")
    add("--batch-size", type=count, default=32, help="images per step and process")
    add("--optimizer", choices=["adamw", "sgd"], default="adamw", help="SGD has momentum 0.9")
    add("--lr", type=float, help="the head's highest learning rate, if not the measured one")
    add("--backbone-lr", type=float, help="if not the default, which is safe for a transformer")
    add("--layer-decay", type=float, help="each earlier layer gets this share of the next's rate")
    add("--weight-decay", type=float, default=0.01, help="not for norms and biases")
    add("--decay-all", action="store_true", help="decay those too, as the papers' SGD recipes do")
    add("--warmup", type=share, default=0.3, help="the share of one cycle in which the rates rise")
    add("--ema", type=share, help="keep a moving average of the weights, with a decay like 0.9997")
    add("--clip", type=float, help="the largest gradient norm")
    add(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default=default_precision(),
        help="of autocast",
    )
    add(
        "--compile",
        nargs="?",
        const="default",
        choices=["default", "reduce-overhead", "max-autotune"],
        help="pass the training step through torch.compile, in this mode",
    )
    add("--workers", type=int, default=4 * (DEVICE.type == "cuda"), help="processes loading images")
    add("--seed", type=int, default=0, help="of weights, order and augmentation")

    add = parser.add_argument_group("augmentation, beside a random flip").add_argument
    add("--min-area", type=area, default=0.5, help="the least share that a random crop keeps")
    add("--jitter", type=share, default=0.0, help="how far brightness and contrast vary")
    add(
        "--rand-augment",
        type=int,
        nargs="?",
        const=9,
        choices=range(31),
        metavar="MAGNITUDE",
        help="two of RandAugment's operations, from 0 to 30 strong; alone, it means 9",
    )
    add("--cutout", type=share, default=0.0, help="erase a box with this share of each side")

    steps = parser.add_argument_group("a schedule in steps, in place of one cycle")
    add = steps.add_mutually_exclusive_group().add_argument
    add("--milestones", type=count, nargs="+", help="lower the learning rates after these epochs")
    add("--step-every", type=count, help="lower them every so many epochs")
    steps.add_argument("--step-factor", type=float, help="what multiplies them, if not 0.1")

    add = parser.add_argument_group("results").add_argument
    add("--out", help="the folder of the log and the checkpoint, if not one in runs/")
    add("--save", help="the folder of the trained model, if not model/ in --out")
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str] | None) -> argparse.Namespace:
    # Windows gives a redirected stdout a code page, which may lack the letters of a class's name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return parser.parse_args(arguments)


def default_precision() -> str:
    if DEVICE.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def size(text: str) -> int | tuple[int, int]:
    height, _, width = text.partition("x")
    return (count(height), count(width)) if width else count(height)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of at least 1, got {text}")
    return int(text)


def area(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a share above 0 and up to 1, got {text}")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a share from 0 to below 1, got {text}")
    return float(text)
