"""Communication between ranks. In a single process every function is the identity."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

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
