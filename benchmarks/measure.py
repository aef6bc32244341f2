"""Time and peak memory of a piece of work, and Markdown tables of them."""

import argparse
import os
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor, nn

# The profiler would log two lines for every measurement.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

Work = Callable[[], object]
DEVICES = [torch.device(name) for name in ["cpu"] + ["cuda"] * torch.cuda.is_available()]


def parser_with_device(description: str | None) -> argparse.ArgumentParser:
    """A parser whose `device` is the GPU where there is one, since that is what users wait for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default=DEVICES[-1], help="cpu or cuda")
    return parser


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def forward_backward(forward: Callable[[], Tensor], *leaves: Tensor | nn.Module) -> Work:
    """Work that gives the output of `forward`, and its gradients for tensors and modules."""
    inputs = [
        tensor.requires_grad_()
        for leaf in leaves
        for tensor in (leaf.parameters() if isinstance(leaf, nn.Module) else [leaf])
    ]
    with torch.no_grad():
        upstream = torch.ones_like(forward())

    def work() -> tuple[Tensor, Tensor]:
        output = forward()
        return output, torch.autograd.grad(output, inputs, upstream, allow_unused=True)[0]

    return work


def captured(step: Work) -> Work:
    """Run the step twice, then record it as a CUDA graph. A replay gives the step's result."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> object:
        graph.replay()
        return result

    return replay


def interleaved_seconds(
    works: Sequence[Work], device: torch.device, rounds: int
) -> list[list[float]]:
    """Each work's times. They take turns, so that a busy machine slows them all alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, record in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize()
            record.append(time.perf_counter() - start)
    return [record[1:] for record in times]


def median_ms(work: Work, device: torch.device, rounds: int = 3) -> float:
    return 1000 * statistics.median(interleaved_seconds([work], device, rounds)[0])


def peak_megabytes(work: Work, device: torch.device) -> float:
    """What the work allocates at its peak: on a CPU, torch's peak plus NumPy's and Python's."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as run:
        tracemalloc.start()
        work()
        outside_torch = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return (max(accumulate(changes), default=0) + outside_torch) / 1e6


def table_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table_head(*titles: str) -> str:
    return f"{table_row(titles)}\n{table_row(['---'] * len(titles))}"
