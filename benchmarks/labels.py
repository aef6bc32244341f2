"""Measure `read_table`, `stratified_split` and `cooccurrence_graph` on large data.

    python -m benchmarks.labels
    python -m benchmarks.labels --only split --coco annotations/instances_train2014.json

Times are CPU time. Without --coco, the split runs on made-up labels of the same size. The
tables' memory is measured on Linux only, and the co-occurrence needs 6 GB.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import torch

from benchmarks.measure import describe, table_head, table_row
from mlcls.labels import cooccurrence_graph, multi_hot, read_table, stratified_split

Result = TypeVar("Result")
NAMES = [f"class {number:02}" for number in range(80)]


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def made_up_labels(rows: int) -> np.ndarray:
    """About three labels for each image, with a long tail."""
    chances = (0.6 / np.arange(1, len(NAMES) + 1)).astype(np.float32)
    return np.random.default_rng(0).random((rows, len(NAMES)), dtype=np.float32) < chances


def layouts(labels: np.ndarray) -> Iterator[tuple[str, str, Iterator[str], dict[str, Any]]]:
    """Each layout's title, header, lines and options. All have as many lines as `labels`."""
    names = np.array(NAMES, dtype=object)
    lines = (f"{i:07}.jpg,{'|'.join(names[row])}" for i, row in enumerate(labels))
    yield "Tags", "image,tags", lines, {"tags": "tags", "separator": "|"}
    lines = (f'{i:07}.jpg,"{names[row].tolist()}"' for i, row in enumerate(labels))
    yield "Lists", "image,tags", lines, {"tags": "tags"}
    digits = labels.view(np.uint8) + ord("0")
    lines = (f"{i:07}.jpg,{','.join(row.tobytes().decode())}" for i, row in enumerate(digits))
    yield "Columns", ",".join(["image", *NAMES]), lines, {"columns": NAMES}
    lines = (
        f"{i // 8:07}.jpg,{NAMES[i % 80]},{row[0]:d}" for i, row in enumerate(labels.view("i1"))
    )
    yield (
        "Pairs, 8 for each id",
        "image,tag,seen",
        lines,
        {"tags": "tag", "value": "seen", "separator": "|"},
    )


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def read_once(path: Path, options: dict[str, Any]) -> tuple[float, int, int]:
    """The seconds, the targets' bytes, and by how much the process grew at its peak."""
    import pandas  # noqa: F401

    before = resident_bytes("VmRSS")
    table, seconds = timed(partial(read_table, path, **options))
    return seconds, table.targets.nbytes, resident_bytes("VmHWM") - before


def measure_tables(rows: int = 1_000_000) -> None:
    print(table_head("Layout", "Rows", "Seconds", "Targets, MB", "Peak memory ÷ targets"))
    with TemporaryDirectory() as folder:
        path = Path(folder, "labels.csv")
        for title, header, lines, options in layouts(made_up_labels(rows)):
            with path.open("w") as file:
                file.writelines(f"{line}\n" for line in chain([header], lines))
            # A fresh process has no freed memory to reuse, and no earlier peak.
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as fresh:
                seconds, size, peak = fresh.submit(read_once, path, options).result()
            cells = f"{seconds:.1f}", f"{size / 1e6:.0f}", f"{peak / size:.1f}"
            print(table_row([title, f"{rows:,}", *cells]), flush=True)


def coco_labels(path: Path) -> np.ndarray:
    if path.suffix == ".npy":
        return np.load(path).astype(bool)
    tags: dict[int, list[str]] = {}
    for annotation in json.loads(path.read_bytes())["annotations"]:
        tags.setdefault(annotation["image_id"], []).append(str(annotation["category_id"]))
    return multi_hot(tags.values(), sorted(set(chain(*tags.values())))).bool().numpy()


def measure_split(labels: np.ndarray, seeds: int = 3) -> None:
    from iterstrat.ml_stratifiers import IterativeStratification

    def ours(fractions: np.ndarray, seed: int) -> list[np.ndarray]:
        return [part.numpy() for part in stratified_split(labels, fractions, seed=seed)]

    def peer(fractions: np.ndarray, seed: int) -> list[np.ndarray]:
        part_of = IterativeStratification(labels, fractions, np.random.RandomState(seed))
        return [np.flatnonzero(part_of == part) for part in range(len(fractions))]

    def at_random(fractions: np.ndarray, seed: int) -> list[np.ndarray]:
        cuts = (fractions.cumsum()[:-1] * len(labels)).round().astype(int)
        return np.split(np.random.default_rng(seed).permutation(len(labels)), cuts)

    methods = {"`stratified_split`": ours, "iterative-stratification": peer, "Random": at_random}
    print(table_head("Parts", "Method", "Seconds", "Size", "Count, mean", "Count, worst"))
    for title, fractions in {
        "80/10/10": np.array([0.8, 0.1, 0.1]),
        "5 × 20": np.full(5, 0.2),
    }.items():
        runs: dict[str, list[list[float]]] = {name: [] for name in methods}
        for seed, (name, split) in product(range(seeds), methods.items()):
            parts, seconds = timed(partial(split, fractions, seed))
            sizes = np.array([len(part) for part in parts]) / (fractions * len(labels))
            counts = [labels[part].sum(0) for part in parts] / np.outer(fractions, labels.sum(0))
            off = np.abs(counts - 1)
            runs[name].append([seconds, np.abs(sizes - 1).max(), off.mean(), off.max()])
        for name, results in runs.items():
            seconds, *errors = np.mean(results, axis=0)
            print(table_row([title, name, f"{seconds:.2f}", *(f"{e:.2%}" for e in errors)]))


def measure_cooccurrence(rows: int = 100_000, classes: int = 9605) -> None:
    print(table_head("Targets", "Rows", "Classes", "Seconds"))
    targets = torch.zeros(rows, classes)
    cases = {"Ten labels for each row": 1, "The same, soft": 0.9, "And ten unknown": -1}
    places = torch.randint(classes, (2, rows, 10), generator=torch.Generator().manual_seed(0))
    for title, value in cases.items():
        targets.scatter_(1, places[int(value < 0)], value)
        _, seconds = timed(partial(cooccurrence_graph, targets, ignore_index=-1))
        print(table_row([title, f"{rows:,}", f"{classes:,}", f"{seconds:.1f}"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["tables", "split", "cooccurrence"])
    parser.add_argument("--coco", type=Path, help="COCO's annotations, or (N, K) labels as .npy")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(describe(torch.device("cpu")))
    if options.only in (None, "tables") and sys.platform == "linux":  # It reads /proc.
        measure_tables()
    if options.only in (None, "split"):
        measure_split(coco_labels(options.coco) if options.coco else made_up_labels(82_081))
    if options.only in (None, "cooccurrence"):
        measure_cooccurrence()


if __name__ == "__main__":
    main()
