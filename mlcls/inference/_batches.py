"""The one loop that takes photos through a model."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from operator import length_hint
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from mlcls._checks import check_choice, check_sizes
from mlcls._precision import to_device
from mlcls.inference._passes import Passes
from mlcls.inference._workers import Reading, read_ahead
from mlcls.photos import Framed, Photo, Preprocessing

T = TypeVar("T")
OnError = Literal["raise", "skip"] | Callable[[Photo, OSError], object]
# Starts on a batch's (B, V, H, W, C) uint8 views, and returns what waits for each photo's result.
Work = Callable[[Tensor, list[Framed]], Callable[[], Iterable[T]]]


@dataclass(frozen=True)
class Batches:
    """Photos, and how to bring them to a model."""

    photos: Iterable[Photo]
    preprocessing: Preprocessing
    batch_size: int | None = None
    workers: int | None = None
    amp: bool = True
    progress: bool = True
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_sizes(batch_size=self.batch_size)
        if self.workers not in (None, 0):
            check_sizes(workers=self.workers)
        if not callable(self.on_error):
            check_choice("on_error", self.on_error, ("raise", "skip"))
        if isinstance(self.photos, np.ndarray) and self.photos.dtype == np.uint8:
            if self.photos.ndim != 4:
                raise TypeError(
                    "expected a list of photos or an array of shape (N, H, W, C), got one of "
                    f"shape {self.photos.shape}; pass [photo], or list(stack)"
                )
        elif isinstance(self.photos, Photo) and not isinstance(self.photos, np.ndarray):
            raise TypeError(
                "expected a list of photos, got a single one or a folder; pass [photo], or "
                "sorted(Path(folder).glob('*.jpg'))"
            )

    def passes(self, model: torch.nn.Module) -> Passes:
        return Passes(model, self.preprocessing, self.batch_size, self.amp)

    def run(self, passes: Passes, work: Work[T]) -> Generator[T | None, None, None]:
        """What `work` makes of each photo, or None for one that is skipped.

        Workers read ahead, and a GPU is given the next batch before this one is waited for.
        """
        device, tiles = passes.device, self.preprocessing.tiles
        size = max(1, passes.size // (1 if tiles == 1 else 1 + tiles**2))
        size = min(size, len(self.photos) or 1) if isinstance(self.photos, Sequence) else size
        reader = read_ahead(
            self.photos, self.preprocessing, self.workers, size, device.type != "cpu"
        )
        started = deque[tuple[list[Reading], Callable[[], Iterable[T]]]]()

        def oldest() -> Iterator[T | None]:
            batch, wait = started.popleft()
            results = iter(wait())
            bar.update(len(batch))
            for reading in batch:
                if isinstance(reading, Framed):
                    yield next(results)
                else:
                    self.report(*reading)
                    yield None

        with self.progress_bar() as bar, closing(reader):
            while (gathered := self._gather(islice(reader, size), size, device))[0]:
                batch, views = gathered
                readable = [reading for reading in batch if isinstance(reading, Framed)]
                started.append((batch, work(views, readable) if readable else tuple))
                if len(started) > passes.in_flight:
                    yield from oldest()
            while started:
                yield from oldest()

    def progress_bar(self) -> tqdm:
        total = length_hint(self.photos) or None
        return tqdm(total=total, unit=" images", disable=not self.progress)

    def report(self, photo: Photo, error: OSError) -> None:
        """Do what `on_error` says about a photo that cannot be read."""
        if self.on_error == "raise":
            raise error
        if callable(self.on_error):
            self.on_error(photo, error)
        else:
            warnings.warn(f"skipped a photo: {error}", stacklevel=1)

    def refuse_tiles(self, method: str, reason: str) -> None:
        if self.preprocessing.tiles > 1:
            raise ValueError(
                f"expected a model without tiles, since {reason}, got tiles="
                f"{self.preprocessing.tiles}; set model.tiles = 1 for {method}, and back afterwards"
            )

    def _gather(
        self, readings: Iterator[Reading], size: int, device: torch.device
    ) -> tuple[list[Reading], Tensor]:
        """Bytes are a quarter of the size of floats, so they travel, and windows are cut there."""
        pinned = device.type == "cuda"
        parts = [
            torch.empty(size, *shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            for shape in self.preprocessing.shapes
        ]
        batch, count, arrays = [], 0, [part.numpy() for part in parts]
        for reading in readings:
            batch.append(reading)
            if isinstance(reading, Framed):
                for array, pixels in zip(arrays, reading.parts, strict=True):
                    array[count] = pixels.numpy()  # torch's copy would wake a thread on each core.
                count += 1
        whole, *enlarged = (to_device(part[:count], device) for part in parts)
        views = [whole[:, None], *map(self.preprocessing.windows, enlarged)]
        return batch, torch.cat(views, dim=1) if enlarged else views[0]
