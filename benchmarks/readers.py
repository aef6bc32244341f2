"""Measure the speed and memory of the ConceptNet and word-vector readers.

    python benchmarks/readers.py
    python benchmarks/readers.py --assertions excerpt.csv --vectors excerpt.txt

The input is written to a temporary folder by repeating sample lines: made-up ones in the real
formats, or those of the plain-text excerpts given. Speed is in CPU time, the best of three runs.
Memory is the peak that Python allocates during one read, at two file sizes.
"""

import argparse
import gzip
import json
import random
import time
import tracemalloc
import warnings
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from mlcls.labels import conceptnet_graph, word_vectors

SAMPLE_LINES = 2000
NUM_LABELS = 80


def made_up_word(rng: random.Random) -> str:
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyzé", k=rng.randint(4, 12)))


def made_up_assertions(rng: random.Random) -> list[str]:
    words = [made_up_word(rng) for _ in range(SAMPLE_LINES)]
    lines = []
    for _ in range(SAMPLE_LINES):
        start, end = (
            f"/c/{rng.choice(['en', 'en', 'fr', 'de', 'ja'])}/{word}{rng.choice(['', '/n'])}"
            for word in rng.sample(words, 2)
        )
        details = {
            "dataset": "/d/wiktionary/en",
            "license": "cc:by-sa/4.0",
            "sources": [
                {"contributor": "/s/resource/wiktionary/en", "process": "/s/process/wikiparsec/2"}
            ],
            "weight": 1.0,
        }
        uri = f"/a/[/r/RelatedTo/,{start}/,{end}/]"
        lines.append("\t".join([uri, "/r/RelatedTo", start, end, json.dumps(details)]))
    return lines


def made_up_vectors(rng: random.Random) -> list[str]:
    return [
        " ".join([made_up_word(rng), *(f"{rng.gauss(0, 0.4):.5g}" for _ in range(300))])
        for _ in range(SAMPLE_LINES)
    ]


def write(path: Path, lines: list[str], count: int, *, end: list[str]) -> Path:
    """Write `count` lines: `lines` over and over, and then `end`."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in islice(cycle(lines), count - len(end)))
        file.writelines(f"{line}\n" for line in end)
    return path


def measure(
    read: Callable[[Path, list[str]], object],
    names: list[str],
    lines: list[str],
    count: int,
    *,
    end: list[str],
) -> None:
    for suffix in (".txt", ".gz"):
        with TemporaryDirectory() as folder:
            small = write(Path(folder, f"small{suffix}"), lines, count // 10, end=end)
            large = write(Path(folder, f"large{suffix}"), lines, count, end=end)
            seconds, peaks = [], []
            for _ in range(3):
                start = time.process_time()
                read(large, names)
                seconds.append(time.process_time() - start)
            for path in (small, large):
                tracemalloc.start()
                read(path, names)
                peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
                tracemalloc.stop()
            print(
                f"| {read.__name__} | {suffix} | {count:,} | {large.stat().st_size / 1e6:.0f} "
                f"| {count / min(seconds):,.0f} | {peaks[0]:.2f} | {peaks[1]:.2f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--assertions", type=Path, help="an excerpt of ConceptNet's assertions")
    parser.add_argument("--vectors", type=Path, help="an excerpt of a vector file, with no header")
    parser.add_argument("--assertion-lines", type=int, default=1_000_000)
    parser.add_argument("--vector-lines", type=int, default=20_000)
    options = parser.parse_args()
    if min(options.assertion_lines, options.vector_lines) < 10 * NUM_LABELS:
        parser.error(f"expected at least {10 * NUM_LABELS} lines of each kind")

    def sample(path: Path | None, make_up: Callable[[random.Random], list[str]]) -> list[str]:
        if path is None:
            return make_up(random.Random(0))
        with path.open(encoding="utf-8-sig") as file:
            return [line.rstrip("\n") for line in islice(file, SAMPLE_LINES) if line.strip()]

    warnings.filterwarnings("ignore", "no assertion holds")
    print("| Reader | File | Lines | MB | Lines/s | Peak MB, a tenth | Peak MB, all |")
    print("| --- | --- | --- | --- | --- | --- | --- |")

    assertions = sample(options.assertions, made_up_assertions)
    starts = (line.split("\t")[2] for line in assertions)
    terms = dict.fromkeys(start.split("/")[3] for start in starts if start.startswith("/c/en/"))
    measure(conceptnet_graph, list(terms)[:NUM_LABELS], assertions, options.assertion_lines, end=[])

    # A real file holds each label once, so the labels stay out of the repeated lines.
    vectors = sample(options.vectors, made_up_vectors)
    names = [f"label{index}" for index in range(NUM_LABELS)]
    end = [f"{name} {vectors[0].partition(' ')[2]}" for name in names]
    measure(word_vectors, names, vectors, options.vector_lines, end=end)


if __name__ == "__main__":
    main()
