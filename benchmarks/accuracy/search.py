"""The learning-rate search that every method gets. Finished runs are kept, so it resumes."""

import argparse
import io
import re
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# What a run reports: its "validation" score, and whatever its table needs from the test split.
Run = dict[str, Any]
RATES = [3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]


@dataclass
class Result:
    name: str
    lr: float
    runs: list[Run]

    def mean(self, key: str) -> float:
        return sum(run[key] for run in self.runs) / len(self.runs)


def settings(parser: argparse.ArgumentParser, *words: object) -> argparse.Namespace:
    """The options of an example, as if these words were typed after its name."""
    return parser.parse_args([str(word) for word in words])


def kept(file: Path, compute: Callable[[], Any]) -> Any:
    """The file's content, computed first if no earlier run finished writing it."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), file.with_suffix(".tmp"))
        file.with_suffix(".tmp").replace(file)
    return torch.load(file)


def search(
    name: str,
    train: Callable[[float, int], Run],
    folder: Path,
    start: float,
    *,
    seeds: int = 1,
    climb: bool = True,
) -> Result:
    """Walk along `RATES` until no neighbour does better on validation, then run more seeds."""

    def run(lr: float, seed: int) -> Run:
        def quietly() -> Run:
            began = time.perf_counter()
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                result = train(lr, seed) | {"seconds": time.perf_counter() - began}
            print(f"{name}, lr {lr:g}, seed {seed}: {result['validation']:.4f}", flush=True)
            return result

        words = re.findall(r"[a-z0-9.]+", name.lower())
        return kept(folder / f"{'-'.join(words)}-{lr:g}-{seed}.pt", quietly)

    best = start
    while climb:
        position = RATES.index(best)
        # The present learning rate comes first, so that it wins a tie.
        candidates = [best, *RATES[max(position - 1, 0) : position + 2]]
        winner = max(candidates, key=lambda lr: run(lr, 0)["validation"])
        best, climb = winner, winner != best
    return Result(name, best, [run(best, seed) for seed in range(seeds)])
