"""Where this process runs: on a CPU, on a GPU, or as one of torchrun's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device("cpu")
if torch.cuda.is_available():
    DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other processes if torchrun started this one."""
    if WORLD_SIZE > 1:
        if DEVICE.type == "cuda":
            torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    yield
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


def say(message: object) -> None:
    if RANK == 0:
        print(message, flush=True)
