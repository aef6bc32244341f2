"""From photos to the features that a head takes."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from mlcls._precision import autocast_off
from mlcls.backbone import features_for_head
from mlcls.inference._batches import Batches
from mlcls.inference._cache import Cache, digest_of_photo, digest_of_trunk
from mlcls.inference._passes import Passes
from mlcls.photos import Photo

Rows = int | slice | Sequence[int] | Tensor | np.ndarray


class Features:
    """The features of photos, as `Classifier.encode` returns them.

    `features[rows]` is what the model's head takes, on the device and in the precision that the
    head had when they were made. Rows are a slice, indices or a mask. One integer gives one photo's
    features without the batch axis, as a `DataLoader` expects. In its workers they stay on the CPU.
    """

    def __init__(self, store: "Cache | _InMemory", keys: Sequence, like: Tensor) -> None:
        self._store, self._keys, self._rows = store, keys, np.arange(len(keys))
        self._device, self._dtype = like.device, like.dtype

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def readable(self) -> Tensor:
        """(N,) booleans: false for a photo that `on_error` skipped, whose row is refused."""
        return torch.tensor([key is not None for key in self._keys], device="cpu")

    def __getitem__(self, rows: Rows) -> Tensor | list[Tensor]:
        chosen = self._rows[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        if chosen.ndim > 1:
            raise IndexError(f"expected rows along one axis, got them in shape {chosen.shape}")
        keys = [self._keys[row] for row in chosen.ravel().tolist()]
        if None in keys:
            raise ValueError(
                f"expected rows of photos that were read, got row {chosen.flat[keys.index(None)]}, "
                "which was skipped; keep to the rows where features.readable is true"
            )
        device = "cpu" if get_worker_info() else self._device  # A forked worker cannot use a GPU.
        stages = [stage.to(device).to(self._dtype) for stage in self._store.read(keys)]
        stages = [stage.contiguous() if chosen.ndim else stage[0] for stage in stages]
        return stages if self._store.is_list else stages[0]


class _InMemory:
    """Row by row, since joining the batches would need their memory twice."""

    def __init__(self) -> None:
        self.rows: list[tuple[Tensor, ...]] = []
        self.is_list = False

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        stages = zip(*(self.rows[row] for row in rows or [0]), strict=True)
        with autocast_off(self.rows[0][0]):  # Under bfloat16 it refuses to stack float16.
            return [torch.stack(stage)[: len(rows)] for stage in stages]


def encode(
    trunk: nn.Module, head: nn.Module, batches: Batches, cache: str | os.PathLike[str] | None
) -> Features:
    batches.refuse_tiles("encode", "a head trains on the features of whole images")
    passes = batches.passes(trunk)
    store: Cache | _InMemory
    if cache is None:
        store = _InMemory()
        keys = _remember(store, trunk, batches, passes)
    else:
        name = digest_of_trunk(trunk, batches.preprocessing, passes.uses_float16)
        store = Cache(Path(cache, f"{name}.features").resolve())
        keys = _fill(store, trunk, batches, passes)
    if all(key is None for key in keys):
        raise ValueError(f"expected photos to encode, got none{' that can be read' * bool(keys)}")
    return Features(store, keys, next(head.parameters(), torch.empty(0)))


def _remember(memory: _InMemory, trunk: nn.Module, batches: Batches, passes: Passes) -> list:
    """Keep the features of all photos, and return the row of each."""

    def stages_of(images: Tensor) -> list[Tensor]:
        stages, memory.is_list = _stages(trunk, images)
        return stages

    def work(views: Tensor, _: object) -> Callable[[], range]:
        wait = passes.start(stages_of, views[:, 0])

        def keep() -> range:
            memory.rows += zip(*(stage.clone() for stage in wait()), strict=True)  # Unpins them.
            return range(len(memory.rows) - len(views), len(memory.rows))

        return keep

    return list(batches.run(passes, work))


def _fill(store: Cache, trunk: nn.Module, batches: Batches, passes: Passes) -> list:
    """Add the photos that the cache lacks, and return the digest of each."""
    digests, waiting, is_list = list[bytes | None](), deque[bytes](), False

    def missing() -> Iterator[Photo]:
        is_locked = False
        for photo in batches.photos:
            digests.append(digest := _digest(photo, batches))
            if digest and digest not in store.offsets and not is_locked:
                # Only now, so that a complete cache is only read. Ranks take turns, and share work.
                store.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(store.path.with_suffix(".lock")))
                store.repair()
                is_locked = True
            if digest and digest not in store.offsets:
                waiting.append(digest)
                yield photo
            else:
                bar.update()

    def stages_of(images: Tensor) -> list[Tensor]:
        nonlocal is_list
        stages, is_list = _stages(trunk, images)
        stages = [stage.half() for stage in stages]
        finite = torch.stack([stage.flatten(1).isfinite().all(dim=1) for stage in stages])
        return [finite.all(dim=0), *stages]

    def work(views: Tensor, _: object) -> Callable[[], Iterator[tuple[Tensor, ...]]]:
        wait = passes.start(stages_of, views[:, 0])
        return lambda: zip(*wait(), strict=True)

    store.scan()
    rows = replace(batches, photos=missing(), progress=False).run(passes, work)
    with ExitStack() as stack, batches.progress_bar() as bar, closing(rows):
        for row in rows:
            digest = waiting.popleft()
            if row and not row[0]:
                raise ValueError(
                    "expected features within the range of float16, in which the cache holds them, "
                    "got larger ones or NaN; check the backbone's weights, or leave out cache"
                )
            if row:
                store.append(digest, row[1:], is_list)
            bar.update()
    return [digest if digest in store.offsets else None for digest in digests]


def _digest(photo: Photo, batches: Batches) -> bytes | None:
    try:
        return digest_of_photo(photo, batches.preprocessing)
    except OSError as error:
        batches.report(photo, error)
        return None


def _stages(trunk: nn.Module, images: Tensor) -> tuple[list[Tensor], bool]:
    features = features_for_head(trunk, images, head_trains=True)
    stages = [features] if isinstance(features, Tensor) else features
    return [stage.contiguous() for stage in stages], not isinstance(features, Tensor)
