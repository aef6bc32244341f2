"""This process's batches, on its device, from workers that live as long as the run."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from tqdm import tqdm

from .processes import DEVICE, RANK, WORLD_SIZE

# Images, or the cached features of one stage or several.
Inputs = Tensor | list[Tensor]


class TrainingBatches:
    """Whole batches, whose order and augmentation follow from the seed and the epoch alone.

    So a resumed run sees what an unbroken one would, with any number of workers.
    """

    def __init__(self, data: Dataset, args: argparse.Namespace) -> None:
        self.order = _SeededOrder(data, WORLD_SIZE, RANK, seed=args.seed)
        if len(self.order) < args.batch_size:
            raise SystemExit(f"{len(self.order)} images do not fill a batch; lower --batch-size")
        self.loader = _loader(_SeededItems(data), args, sampler=self.order, drop_last=True)

    def __len__(self) -> int:
        return len(self.loader)

    def of_epoch(self, epoch: int, title: str) -> Iterator[list]:
        self.order.set_epoch(epoch)
        return _on_device(self.loader, title)


class ScoringBatches:
    """This process's share of the images, in their order."""

    def __init__(self, data: Dataset, args: argparse.Namespace) -> None:
        share = torch.arange(len(data)).tensor_split(WORLD_SIZE)[RANK].tolist()
        self.loader = _loader(data, args, sampler=share)

    def __iter__(self) -> Iterator[list]:
        return _on_device(self.loader, "scoring")


class _SeededOrder(DistributedSampler):
    """Sends a seed along with each index, since a living worker hears nothing else of the epoch."""

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((index, hash((self.seed, self.epoch, index))) for index in super().__iter__())


class _SeededItems(Dataset):
    def __init__(self, data: Dataset) -> None:
        self.data = data

    def __getitem__(self, key: tuple[int, int]) -> Any:
        index, seed = key
        with torch.random.fork_rng(devices=[]):  # Without workers, the model shares the generator.
            torch.default_generator.manual_seed(seed)
            return self.data[index]


def _loader(data: Dataset, args: argparse.Namespace, **options: Any) -> DataLoader:
    return DataLoader(
        data,
        args.batch_size,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=DEVICE.type == "cuda",
        generator=torch.Generator(),  # or starting the workers would draw from the model's
        **options,
    )


def _on_device(loader: DataLoader, title: str) -> Iterator[list]:
    return map(_to_device, tqdm(loader, title, leave=False, disable=None if RANK == 0 else True))


def _to_device(batch: Tensor | list) -> Tensor | list:
    if not isinstance(batch, Tensor):
        return [_to_device(part) for part in batch]
    batch = batch.to(DEVICE, non_blocking=DEVICE.type == "cuda")
    return batch.contiguous(memory_format=torch.channels_last) if batch.ndim == 4 else batch
