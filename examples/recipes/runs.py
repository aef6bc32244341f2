"""A run's folder: its settings, a log of its epochs, and a checkpoint until it has finished."""

import argparse
import csv
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from .photos import Split
from .processes import RANK, WORLD_SIZE

# A run may resume with other values of these. The images are compared, wherever they lie.
FREE = {
    "out",
    "save",
    "figure",
    "workers",
    "compile",
    "cache",
    "download",
    "root",
    "photos",
    "table",
}
DATA = "images and labels"
# The workers of a killed run hold its lock for up to five more seconds.
LOCK_SECONDS = 8


class Run:
    """The folder `--out`, or one in `runs/` that is named after the options and the images.

    Inside `with`, it belongs to this run alone. From its first whole epoch on it refuses other
    settings, so a run that failed before that can be corrected in place.
    """

    def __init__(self, args: argparse.Namespace, *splits: Split) -> None:
        settings = {name: value for name, value in vars(args).items() if name not in FREE}
        settings |= {"processes": WORLD_SIZE, DATA: _describe(splits)}
        self.settings = json.dumps(settings, default=str, indent=2, sort_keys=True)
        self.folder = Path(args.out or f"runs/{args.head}-{_digest(self.settings)}")
        self.checkpoint, self.log = self.folder / "checkpoint.pt", self.folder / "log.csv"
        self.model = Path(args.save or self.folder / "model")
        self._held = ExitStack()

    def __enter__(self) -> "Run":
        if RANK > 0:
            return self
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(self.folder / ".lock", timeout=LOCK_SECONDS))
            except Timeout:
                raise SystemExit(
                    f"another run is training in {self.folder}; wait, or choose another --out"
                ) from None
            self._claim()
            self._held = held.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def _claim(self) -> None:
        file, begun = self.folder / "settings.json", self.checkpoint.exists() or self.log.exists()
        old, new = json.loads(file.read_bytes()) if file.exists() else {}, json.loads(self.settings)
        if (begun or old) and "processes" not in old:
            raise SystemExit(f"{self.folder} holds another program's run; choose another --out")
        changed = ", ".join(name for name in new if old.get(name) != new[name])
        if begun and changed:
            raise SystemExit(
                f"the run in {self.folder} differs from this one in {changed}; repeat its "
                "command to resume it, or choose another --out"
            )
        with _replacing(file, "w") as stream:
            stream.write(self.settings)

    def set_aside(self) -> None:
        """Free the folder of a run that diverged, and lose none of its epochs."""
        if RANK == 0 and self.log.exists():
            aside = Path(tempfile.mkdtemp(prefix="diverged-", dir=self.folder))
            for file in self.checkpoint, self.model, self.log, self.folder / "settings.json":
                if file.exists() and file.parent == self.folder:
                    file.rename(aside / file.name)
            print(f"The run so far is now in {aside}.", flush=True)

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
        raise SystemExit(f"{len(missing)} of {len(paths)} images are missing, such as {missing[0]}")
    files = [(path.name, path.stat().st_size) for path in paths]
    return _digest(repr((files, [split.targets.tolist() for split in splits])))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
