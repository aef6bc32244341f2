"""Exchange of a training batch between ranks, without making a GPU wait for its host."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlcls._collectives import world_size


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
