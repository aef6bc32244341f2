"""Communication between ranks. In a single process every function is the identity."""

import torch.distributed as dist


def world_size() -> int:
    """The number of ranks, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
