"""The one loop that takes photos through a model."""

import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from operator import length_hint
from typing import Literal, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm.auto import tqdm

from mlcls._checks import check_choice, check_sizes
from mlcls._precision import to_device
from mlcls.backbone import Backbone
from mlcls.backbone.probing import evaluating
from mlcls.photos import Framed, Photo, Preprocessing

T = TypeVar("T")
OnError = Literal["raise", "skip"] | Callable[[Photo, OSError], object]
# A photo as the caller knows it, and its pixels or the reason why there are none.
_Reading = tuple[Photo, "Future[Framed | OSError] | Framed | OSError"]


@dataclass(frozen=True)
class Batches:
    """Photos, and how to bring them to a model."""

    photos: Iterable[Photo]
    preprocessing: Preprocessing
    batch_size: int | None
    progress: bool
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_sizes(batch_size=self.batch_size)
        if not callable(self.on_error):
            check_choice("on_error", self.on_error, ("raise", "skip"))
        if isinstance(self.photos, str | os.PathLike | Image.Image):
            raise TypeError(
                "expected a list of photos, got a single one or a folder; pass [photo], or "
                "sorted(Path(folder).glob('*.jpg'))"
            )

    def run(
        self, model: nn.Module, work: Callable[[Tensor, list[Framed]], Iterable[T]]
    ) -> list[T | None]:
        """What `work` makes of each photo in eval mode, or None for one that is skipped.

        The next batch is read while the model runs.
        """
        weight = next(model.parameters(), torch.empty(0))
        cores, on_cpu = _usable_cores(), weight.is_cpu
        # A CPU is faster on small batches, whose activations fit into memory that it can reuse.
        size = self.batch_size or (min(max(8, cores), 32) if on_cpu else 32)
        # Its convolutions are faster channels-last, which a user's own trunk may not take.
        channels_last = on_cpu and any(isinstance(part, Backbone) for part in model.modules())
        layout = torch.channels_last if channels_last else torch.contiguous_format
        remaining, results = iter(self.photos), list[T | None]()
        with (
            self.progress_bar() as bar,
            ThreadPoolExecutor(cores) as readers,
            evaluating(model),
            torch.no_grad(),
        ):

            def start_batch() -> list[_Reading]:
                return [self._start(photo, readers) for photo in islice(remaining, size)]

            reading = start_batch()
            while batch := [self._finish(*photo) for photo in reading]:
                reading = start_batch()
                readable = [photo for photo in batch if photo is not None]
                done = iter(
                    work(self._images(readable, weight, layout), readable) if readable else ()
                )
                results += [None if photo is None else next(done) for photo in batch]
                bar.update(len(batch))
        return results

    def progress_bar(self) -> tqdm:
        total = length_hint(self.photos) or None
        return tqdm(total=total, unit=" photos", disable=not self.progress)

    def _start(self, photo: Photo, readers: ThreadPoolExecutor) -> _Reading:
        if not isinstance(photo, Image.Image):
            return photo, readers.submit(self._frame, photo)
        # Now, since a generator may close the image once it moves on, and then it can be freed.
        framed = self._frame(photo)
        return photo if isinstance(framed, OSError) else "", framed

    def _frame(self, photo: Photo) -> Framed | OSError:
        try:
            return self.preprocessing.frame(photo)
        except OSError as error:
            return error

    def _finish(self, photo: Photo, reading: "Future | Framed | OSError") -> Framed | None:
        result = reading.result() if isinstance(reading, Future) else reading
        if not isinstance(result, OSError):
            return result
        if self.on_error == "raise":
            raise result
        if callable(self.on_error):
            self.on_error(photo, result)
        else:
            warnings.warn(f"skipped a photo: {result}", stacklevel=1)
        return None

    def _images(self, photos: list[Framed], weight: Tensor, layout: torch.memory_format) -> Tensor:
        """Bytes are a quarter of the size of floats, so they are normalised on arrival."""
        pixels = torch.stack([photo.pixels for photo in photos])
        pixels = to_device(pixels.pin_memory() if weight.is_cuda else pixels, weight.device)
        return self.preprocessing.normalize(pixels).to(weight.dtype, memory_format=layout)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
