"""Communication between ranks. In a single process every function is the identity."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def world_size() -> int:
    """The number of ranks, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather_items(items: Sequence[T], *, device: torch.device | None = None) -> list[T]:
    """The host objects of every rank, in rank order. Ranks may hold any number, or none.

    NCCL sends through a GPU: `device` if that is one, and the current one otherwise.
    """
    if world_size() == 1:
        return list(items)
    on_gpu = torch.cuda.device(device) if device and device.type == "cuda" else nullcontext()
    by_rank: list[list[T]] = [[] for _ in range(world_size())]
    # Gloo fills the buffers from its own thread, which may not write to inference tensors.
    with on_gpu, torch.inference_mode(False):
        # One item at a time, since serialising makes several copies.
        for turn in range(max(_all_gather(len(items)))):
            sent = _all_gather(list(items[turn : turn + 1]))
            for received, item in zip(by_rank, sent, strict=True):
                received.extend(item)
    return [item for received in by_rank for item in received]


def _all_gather(value: T) -> list[T]:
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def concatenate_ranks(*tensors: Tensor) -> list[Tensor]:
    """Each tensor's rows from all ranks, in rank order. Ranks may hold different numbers."""
    if world_size() == 1:
        return list(tensors)
    sizes = [torch.zeros(1, dtype=torch.long, device="cpu") for _ in range(world_size())]
    own_size = torch.tensor([len(tensors[0])], device="cpu")
    dist.all_gather(sizes, own_size, group=_host_group(dist.group.WORLD))
    return [_concatenate(tensor, [int(size) for size in sizes]) for tensor in tensors]


def _concatenate(rows: Tensor, sizes: list[int]) -> Tensor:
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    shards = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(shards, padded)
    return torch.cat([shard[:size] for shard, size in zip(shards, sizes, strict=True)])


@cache
def _host_group(world: "dist.ProcessGroup") -> Any:
    """A CPU twin of each default group, since sizes sent through NCCL would need reading back."""
    return dist.new_group(backend="gloo")
