"""Tag every photo in a folder and its subfolders, with a saved model or from names alone.

    python examples/tag.py model photos --out predicted.csv
    python examples/tag.py photos --names dog frisbee "park bench" --out predicted.csv
    torchrun --nproc-per-node 2 examples/tag.py model photos --out predicted.csv

Rows are written as they are ready. Run the same command again to go on after an interruption, or
to tag the photos that have been added. Files that cannot be read are listed in a second table.
"""

import argparse
import csv
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock
from tqdm import tqdm

import mlcls
from mlcls.inference import Decisions
from mlcls.labels import escape_cell

BACKBONE = "transformers:google/siglip2-base-patch16-224"
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif")
SUFFIXES += (".heic", ".heif", ".jp2", ".ppm", ".pgm")
# The photos that a process tags between two writes.
SHARE = 512 if torch.cuda.is_available() else 64

# The rows of the photos that were tagged, and the name and the reason of each that was not.
Tagged = tuple[list[list[str]], list[list[str]]]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", help="a saved model or, with --names, a backbone")
    parser.add_argument("folder", type=Path, help="the folder of the photos")
    parser.add_argument("--out", type=Path, default="predicted.csv", help="the CSV file to write")
    parser.add_argument("--names", nargs="+", help="the tags, or a file with one on each line")
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    args = parser.parse_intermixed_args(arguments)
    if not args.folder.is_dir():
        parser.error(f"expected a folder of photos, got {args.folder}")
    if not (args.model or args.names):
        parser.error("expected a saved model before the folder, or --names")
    if args.names:
        args.model = args.model or BACKBONE
        if not args.model.startswith("transformers:"):
            parser.error(f"with --names, expected a backbone such as {BACKBONE}, or none")
        if len(args.names) == 1:  # A file of names, or names joined by commas.
            text, separator = args.names[0], ","
            if os.path.isfile(text):
                text, separator = Path(text).read_text(encoding="utf-8-sig"), "\n"
            args.names = [name.strip() for name in text.split(separator) if name.strip()]
    return args


def files_in(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths from the folder to its photos, in a fixed order. Hidden ones are left out."""
    if (real := os.path.realpath(folder)) in above:  # A link leads in a circle.
        return
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
        is_folder = os.path.isdir(path := os.path.join(folder, name))
        if is_folder and os.access(path, os.R_OK | os.X_OK):
            yield from (f"{name}/{inner}" for inner in files_in(path, (*above, real)))
        elif is_folder or name.lower().endswith(SUFFIXES):
            yield name  # A locked folder ends up among the files that cannot be read.


def tag(model: mlcls.Classifier, args: argparse.Namespace, files: list[str]) -> Tagged:
    # A row is one line of UTF-8, so that one that was cut short is easy to find.
    unfit = [file for file in files if any(c in "\r\n" or "\ud800" <= c <= "\udfff" for c in file)]
    reasons = dict.fromkeys(unfit, "its name holds a line break or is not UTF-8; rename it")
    file_of = {os.path.join(args.folder, file): file for file in files if file not in reasons}
    logits = model.predict_logits(
        file_of,
        progress=False,
        on_error=lambda path, error: reasons.setdefault(file_of[path], str(error)),
    )
    logits = logits[[file not in reasons for file in file_of.values()]]

    decisions = Decisions(
        model.class_names, model.thresholds, model.calibration, model.single_label
    )
    # A list in quotes keeps names apart that hold the separator.
    is_plain = not any(mark in name for name in model.class_names or [] for mark in "|\r\n")
    join = "|".join if is_plain else partial(json.dumps, ensure_ascii=False)
    rows = []
    for file, labels, chances in zip(
        (file for file in files if file not in reasons),
        decisions.labels(logits, top_k=None),
        decisions.probabilities(logits),
        strict=True,
    ):
        rows.append([escape_cell(file), escape_cell(join([decisions.name(k) for k, _ in labels]))])
        rows[-1] += [f"{chance:.4f}" for chance in chances.tolist()] if args.probabilities else []
    return rows, [
        [escape_cell(file), escape_cell(reasons[file])] for file in files if file in reasons
    ]


def on_all_ranks(work: Callable[[list[str]], Tagged], files: list[str]) -> list[Tagged]:
    """Share out the first rank's files, and collect the results in order. No files end the work."""
    if not dist.is_initialized():
        return [work(files)] if files else []
    dist.broadcast_object_list(message := [files])
    if not (files := message[0]):
        return []
    results = [([], [])] * dist.get_world_size()
    dist.all_gather_object(results, work(files[dist.get_rank() * SHARE :][:SHARE]))
    return results


def describe(model: mlcls.Classifier, args: argparse.Namespace) -> str:
    """All that decides the rows, so that a file is never continued with another model."""
    digest = hashlib.sha256(repr((model.class_names, model.single_label)).encode())
    if args.names:
        digest.update(args.model.encode())
    else:
        digest.update(repr(getattr(model.backbone, "preprocessing", None)).encode())
        tuned = [model.thresholds, *(vars(model.calibration).values() if model.calibration else [])]
        for tensor in chain(model.state_dict().values(), (t for t in tuned if t is not None)):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
    folder = str(args.folder.resolve())
    return json.dumps({"model": digest.hexdigest(), "folder": folder, "all": args.probabilities})


def resume(out: Path, run: str) -> set[str]:
    """The first cells of the rows that are done. A row that was cut short is removed."""
    record = out.with_name(f"{out.name}.run")
    if not out.exists() or not out.stat().st_size:
        record.write_text(run)
        return set()
    if not record.exists() or record.read_text() != run:
        raise SystemExit(
            f"{out} was not written with this model, folder and options; choose another --out"
        )
    done, size = set(), 0
    with out.open("r+b") as file:
        for line in file:
            if line.endswith(b"\n"):
                size += len(line)
                done.update(next(csv.reader([line[:10_000].decode(errors="replace")]))[:1])
        file.truncate(size)
    return done


def write(model: mlcls.Classifier, args: argparse.Namespace, ranks: int) -> None:
    done = resume(args.out, describe(model, args))
    names = model.class_names or range(model.predict_logits([], progress=False).shape[1])
    header = ["image", "tags", *(f"p({name})" for name in names if args.probabilities)]
    todo = (file for file in files_in(args.folder) if escape_cell(file) not in done)
    total = sum(escape_cell(file) not in done for file in files_in(args.folder))
    unreadable, failures = args.out.with_suffix(".unreadable.csv"), 0
    with (
        args.out.open("a", newline="", encoding="utf-8") as out,
        unreadable.open("w", newline="", encoding="utf-8", errors="backslashreplace") as failed,
        tqdm(total=total, unit=" photos") as bar,
    ):
        csv.writer(out).writerows([] if done else [[" ".join(name.split()) for name in header]])
        csv.writer(failed).writerow(["image", "reason"])
        work = partial(tag, model, args)
        while results := on_all_ranks(work, list(islice(todo, SHARE * ranks))):
            for rows, reasons in results:
                csv.writer(out).writerows(rows)
                csv.writer(failed).writerows(reasons)
                failures += len(reasons)
                bar.update(len(rows) + len(reasons))
            out.flush()
            failed.flush()
    print(f"Added {bar.n - failures:,} photos to {args.out}.")
    if failures:
        print(f"{failures:,} files could not be read; {unreadable} lists them.", file=sys.stderr)
    else:
        unreadable.unlink()


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    if not any(files_in(args.folder)):
        raise SystemExit(f"expected photos in {args.folder}, got no {', '.join(SUFFIXES)} file")
    if args.names:
        if args.model == BACKBONE:
            print("The first run downloads 1.5 GB.", file=sys.stderr)
        model = mlcls.create_model(
            args.model, "text_match", class_names=args.names, pretrained=True
        )
    else:
        model = mlcls.Classifier.from_pretrained(args.model)
    model.eval().predict([], progress=False)  # It refuses thresholds that predate the weights.
    if torch.cuda.is_available():
        model.to(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")

    # Under torchrun, the first rank lists the photos and writes the file, and all ranks tag.
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        dist.init_process_group("gloo")
    if ranks == 1 or dist.get_rank() == 0:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        # Two runs at once would double the rows.
        with FileLock(args.out.with_name(f".{args.out.name}.lock"), timeout=0):
            write(model, args, ranks)
    else:
        while on_all_ranks(partial(tag, model, args), []):
            pass
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
