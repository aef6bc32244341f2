"""Tools that several test modules share."""

from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def golden(name):
    """The arrays of a golden file, and the authors' state dict within it."""
    with np.load(Path(__file__).parent / "golden" / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file.files}
    state = {key[6:]: value for key, value in arrays.items() if key.startswith("state/")}
    return arrays, state


@contextmanager
def no_host_reads(device):
    """On CUDA, fail on anything that waits for the device."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def on_two_ranks(function, folder):
    """Run a module-level `function(rank)` on two gloo ranks, and return both results."""
    mp.spawn(_run_rank, args=(function, folder), nprocs=2)
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def _run_rank(rank, function, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    torch.save(function(rank), folder / f"rank{rank}.pt")
    dist.destroy_process_group()


def randomised(module):
    """The module in float64, with no parameter left at a value that would hide a mistake."""
    with torch.no_grad():
        for parameter in module.double().parameters():
            fan_in = parameter[0].numel() if parameter.ndim > 1 else 4
            parameter.normal_(std=fan_in**-0.5)
    return module


def lrelu(values):
    return torch.where(values > 0, values, 0.2 * values)
