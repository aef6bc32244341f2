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


def concatenate_ranks(*tensors: Tensor, group: "dist.ProcessGroup | None" = None) -> list[Tensor]:
    """Each tensor's rows from all ranks, in rank order. Ranks may hold different numbers."""
    if world_size() == 1:
        return list(tensors)
    group = group or dist.distributed_c10d._get_default_group()
    # Sizes travel between the hosts, since those sent through NCCL would need reading back.
    hosts = group if "cpu" in dist.get_backend_config(group) else _cpu_twin(group)
    sizes = [torch.zeros(1, dtype=torch.long, device="cpu") for _ in range(group.size())]
    hosts.allgather([sizes], [torch.tensor([len(tensors[0])], device="cpu")]).wait()
    return [_concatenate(tensor, [int(size) for size in sizes], group) for tensor in tensors]


def _concatenate(rows: Tensor, sizes: list[int], group: "dist.ProcessGroup") -> Tensor:
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    shards = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(shards, padded, group=group)
    return torch.cat([shard[:size] for shard, size in zip(shards, sizes, strict=True)])


@cache
def _cpu_twin(group: "dist.ProcessGroup") -> Any:
    """Gloo between the same ranks, with the same timeout.

    `dist.new_group` would need the ranks outside the group to call it too.
    """
    timeout = group._get_backend(group._device_types[0]).options._timeout
    store = dist.PrefixStore("mlcls", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
