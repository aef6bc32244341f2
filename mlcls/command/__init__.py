"""The command `mlcls`: its arguments, and its errors as one line each."""

import argparse
import ast
import re
import sys
from collections.abc import Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import NoReturn

import mlcls
from mlcls.command._inputs import names_from
from mlcls.command._tagging import BACKBONE, tag

__all__ = ["main"]

_TAG = """\
Tag every image in a folder and its subfolders, with a saved model or from names alone.

    mlcls tag model images --out predicted.csv
    mlcls tag images --names dog frisbee "park bench" --out predicted.csv
    torchrun --nproc-per-node 2 -m mlcls tag model images --out predicted.csv

Rows are written as they are ready. Run the same command again to go on after an interruption, or
to tag the images that have been added. Your corrections to the table are kept.
"""
_PROMPTS = """--prompts "{'no dog': 'an empty room'}\""""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, by default with the arguments of the process."""
    if isinstance(sys.stdout, TextIOWrapper):  # A path may hold what the console cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser("mlcls", description="Multi-label image classification.")
    parser.add_argument("--version", action="version", version=mlcls.__version__)
    parser.add_argument("command", choices=["tag"], help="tag: from a folder of images to a table")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see mlcls tag --help")
    given = sys.argv[1:] if arguments is None else list(arguments)
    parser.parse_args(given[:1])  # Subparsers cannot take options between two positionals.
    try:
        tag(_parse_tag(given[1:]))
    except KeyboardInterrupt:
        print("mlcls tag: interrupted; run the same command to go on", file=sys.stderr)
        raise SystemExit(130) from None
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        hint = f". The command takes them as {_PROMPTS}" * ("prompts=" in str(error))
        raise SystemExit(f"mlcls tag: {' '.join(str(error).splitlines())}{hint}") from None


def _parse_tag(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        "mlcls tag", description=_TAG, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", help="a saved model or, with --names, a backbone")
    add("folder", type=Path, help="the folder of the images")
    add("--out", type=Path, default="predicted.csv", help="the .csv or .tsv file to write")
    add("--names", nargs="+", help="the classes, or a text file with one name on each line")
    add("--prompts", nargs="+", type=_prompt, help=f"templates with {{}}, or {_PROMPTS}")
    add("--tiles", type=int, metavar="N", help="also score N x N windows, to find small objects")
    add("--probabilities", action="store_true", help="add a column for each class")
    args = parser.parse_intermixed_args(arguments)
    if not args.folder.is_dir():
        parser.error(f"expected a folder of images, got {args.folder}")
    if args.names:
        args.model, args.names = args.model or BACKBONE, names_from(args.names)
        if not args.model.startswith("transformers:"):
            parser.error(f"with --names, expected a backbone such as {BACKBONE}, or none")
    elif not args.model or args.model.startswith("transformers:"):
        parser.error("expected a saved model before the folder, or --names")
    elif args.prompts:
        parser.error("expected --prompts only with --names, since a saved model has its wording")
    return args


def _prompt(text: str) -> object:
    """A template, or a dict of descriptions as Python writes it."""
    try:
        return ast.literal_eval(text) if re.match(r"""\s*\{\s*['"]""", text) else text
    except (SyntaxError, TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"expected {_PROMPTS}, got {text}") from None
