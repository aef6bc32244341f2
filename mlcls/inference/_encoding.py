"""From photos to the features that a head takes."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from mlcls.backbone import features_for_head
from mlcls.inference._batches import Batches
from mlcls.inference._cache import Cache, digest_of_photo, digest_of_trunk
from mlcls.photos import Photo

Rows = int | slice | Sequence[int] | Tensor | np.ndarray


class Features:
    """The features of photos, as `Classifier.encode` returns them.

    `features[rows]` is what the model's head takes, on the device and in the precision that the
    head had when they were made. Rows are a slice, indices or a mask. One integer gives one photo's
    features without the batch axis, as a `DataLoader` expects.
    """

    def __init__(self, store: "Cache | _InMemory", keys: Sequence, like: Tensor) -> None:
        self._store, self._keys, self._rows = store, keys, np.arange(len(keys))
        self._device, self._dtype = like.device, like.dtype

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, rows: Rows) -> Tensor | list[Tensor]:
        chosen = self._rows[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        if chosen.ndim > 1:
            raise IndexError(f"expected rows along one axis, got them in shape {chosen.shape}")
        stages = self._store.read([self._keys[row] for row in chosen.ravel().tolist()])
        stages = [stage.to(self._device).to(self._dtype) for stage in stages]
        stages = [stage.contiguous() if chosen.ndim else stage[0] for stage in stages]
        return stages if self._store.is_list else stages[0]


class _InMemory:
    """Row by row, since joining the batches would need their memory twice."""

    def __init__(self) -> None:
        self.rows: list[tuple[Tensor, ...]] = []
        self.is_list = False

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        stages = zip(*(self.rows[row] for row in rows or [0]), strict=True)
        return [torch.stack(stage)[: len(rows)] for stage in stages]


def encode(
    trunk: nn.Module, head: nn.Module, batches: Batches, cache: str | os.PathLike[str] | None
) -> Features:
    like = next(head.parameters(), torch.empty(0))
    if cache is None:
        memory = _InMemory()

        def keep(images: Tensor, _: object) -> range:
            stages, memory.is_list = _stages(trunk, images)
            memory.rows += zip(*(stage.cpu().contiguous() for stage in stages), strict=True)
            return range(len(images))

        features = Features(memory, range(len(batches.run(trunk, keep))), like)
    else:
        Path(cache).mkdir(parents=True, exist_ok=True)
        store = Cache(
            Path(cache, f"{digest_of_trunk(trunk, batches.preprocessing)}.features").resolve()
        )
        with FileLock(store.path.with_suffix(".lock")):  # Ranks take turns, and share the work.
            features = Features(store, _fill(store, trunk, batches), like)
    if not len(features):
        raise ValueError("expected photos to encode, got none")
    return features


def _fill(store: Cache, trunk: nn.Module, batches: Batches) -> list[bytes]:
    """Add the photos that the cache lacks, and return the digests of all."""
    store.open()
    digests, known, waiting = list[bytes](), set(store.offsets), deque[bytes]()

    def missing() -> Iterator[Photo]:
        for photo in batches.photos:
            digests.append(digest := digest_of_photo(photo, batches.preprocessing))
            if digest in known:
                bar.update()
            else:
                known.add(digest)
                waiting.append(digest)
                yield photo

    def keep(images: Tensor, _: object) -> range:
        store.append([waiting.popleft() for _ in images], *_stages(trunk, images))
        bar.update(len(images))
        return range(len(images))

    with batches.progress_bar() as bar:
        replace(batches, photos=missing(), progress=False).run(trunk, keep)
    return digests


def _stages(trunk: nn.Module, images: Tensor) -> tuple[list[Tensor], bool]:
    features = features_for_head(trunk, images, head_trains=True)
    return ([features], False) if isinstance(features, Tensor) else (list(features), True)
