"""A run's folder: its settings, a log of its epochs, and a checkpoint until it has finished."""

import argparse
import csv
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist

from .photos import Split
from .processes import RANK, WORLD_SIZE

# A run may resume with other values of these. The photos are compared, wherever they lie.
FREE = {"out", "save", "figure", "workers", "cache", "download", "root", "photos", "table"}


class Run:
    """The folder `--out`, or one in `runs/` that is named after the options and the photos."""

    def __init__(self, args: argparse.Namespace, *splits: Split) -> None:
        settings = {name: value for name, value in vars(args).items() if name not in FREE}
        settings |= {"processes": WORLD_SIZE, "photos and labels": _describe(splits)}
        text = json.dumps(settings, default=str, indent=2, sort_keys=True)
        self.folder = Path(args.out or f"runs/{args.head}-{_digest(text)}")
        self.checkpoint, self.log = self.folder / "checkpoint.pt", self.folder / "log.csv"
        self.model = Path(args.save or self.folder / "model")
        self._claim(text)

    def _claim(self, settings: str) -> None:
        file = self.folder / "settings.json"
        if file.exists():
            old, new = json.loads(file.read_bytes()), json.loads(settings)
            changed = ", ".join(name for name in new if old.get(name) != new[name])
            if changed:
                raise SystemExit(
                    f"the run in {self.folder} differs from this one in {changed}; repeat its "
                    "command to resume it, or choose another --out"
                )
        elif self.checkpoint.exists() or self.log.exists():
            raise SystemExit(f"{self.folder} holds another program's run; choose another --out")
        elif RANK == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _replacing(file, "w") as stream:
                stream.write(settings)

    def restore(self) -> dict | None:
        """What `keep` was given last, if this run was interrupted."""
        found = [None]
        if RANK == 0 and self.checkpoint.exists():
            found = [torch.load(self.checkpoint, map_location="cpu")]
        if WORLD_SIZE > 1:  # The other machines may not see the folder.
            dist.broadcast_object_list(found)
        return found[0]

    def keep(self, state: dict) -> None:
        """Write the state after an epoch, and its `"log"`, a row for each epoch so far."""
        if RANK > 0:
            return
        # The log is written whole and first, so that no kill loses or doubles a row.
        with _replacing(self.log, "w") as stream:
            writer = csv.DictWriter(stream, state["log"][0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(state["log"])
        with _replacing(self.checkpoint, "wb") as stream:
            torch.save(state, stream)

    def finish(self, saved: bool = True) -> None:
        """Call once the model is saved. The same command then trains anew."""
        if RANK == 0:
            self.checkpoint.unlink()
            print(f"The log is in {self.log}" + f", and the model in {self.model}" * saved)


@contextmanager
def _replacing(file: Path, mode: str) -> Iterator[IO]:
    """A stream whose content takes the file's place once it is whole."""
    unfinished = file.with_suffix(".tmp")
    with open(unfinished, mode) as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
    unfinished.replace(file)


def _describe(splits: tuple[Split, ...]) -> str:
    paths = [Path(path) for split in splits for path in split.paths]
    missing = [path for path in paths if not path.is_file()]
    if missing:
        raise SystemExit(f"{len(missing)} of {len(paths)} photos are missing, such as {missing[0]}")
    files = [(path.name, path.stat().st_size) for path in paths]
    return _digest(repr((files, [split.targets.tolist() for split in splits])))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
