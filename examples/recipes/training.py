"""The training loop on photos, on a CPU, on a GPU or under torchrun."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from tqdm import tqdm

import mlcls

# From a model, a batch of inputs and its targets to the loss.
Step = Callable[[nn.Module, Any, Tensor], Tensor]

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device("cpu")
if torch.cuda.is_available():
    DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """A command line with the options that `fit` and `batches` read."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument_group("training").add_argument
    add("--backbone", default="resnet18.a1_in1k", help="a timm name, or transformers:owner/name")
    add("--pretrained", action=argparse.BooleanOptionalAction, default=True, help="its weights")
    add("--size", type=size, default=224, help="the side of the images, or as in 256x128")
    add("--epochs", type=int, default=8, help="passes over the training images")
    add("--batch-size", type=int, default=32, help="images per step and process")
    add("--optimizer", choices=["adamw", "sgd"], default="adamw", help="SGD has momentum 0.9")
    add(
        "--lr",
        type=float,
        help="the peak of the head's one-cycle schedule, if not the measured one",
    )
    add("--milestones", type=int, nargs="+", help="epochs after which the learning rate falls")
    add("--backbone-lr", type=float, help="if not a tenth of --lr")
    add("--weight-decay", type=float, default=0.01, help="not for norms and biases")
    add("--clip", type=float, help="the largest gradient norm")
    add(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default="float16" if DEVICE.type == "cuda" else "float32",
        help="of autocast",
    )
    add("--workers", type=int, default=4 * (DEVICE.type == "cuda"), help="processes loading images")
    add("--seed", type=int, default=0, help="of weights, order and augmentation")
    add("--save", help="a folder for the trained model")
    return parser


def size(text: str) -> int | tuple[int, int]:
    height, _, width = text.partition("x")
    return (int(height), int(width)) if width else int(height)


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


def autocast(args: argparse.Namespace) -> torch.autocast:
    dtype = torch.float16 if args.precision == "float16" else torch.bfloat16
    return torch.autocast(DEVICE.type, dtype, enabled=args.precision != "float32")


def batches(data: Dataset, args: argparse.Namespace, title: str, **options: Any) -> Iterator[Any]:
    """The batches on the device, behind a progress bar."""
    loader = DataLoader(
        data, args.batch_size, num_workers=args.workers, pin_memory=DEVICE.type == "cuda", **options
    )
    for batch in tqdm(loader, title, leave=False, disable=None if RANK == 0 else True):
        yield _to_device(batch)


def one_cycle(optimizer: torch.optim.Optimizer, steps: int) -> OneCycleLR:
    """A schedule that peaks at each group's learning rate."""
    peaks = [group["lr"] for group in optimizer.param_groups]
    return OneCycleLR(optimizer, peaks, total_steps=steps, cycle_momentum=False)


def fit(model: mlcls.Classifier, step: Step, data: Dataset, args: argparse.Namespace) -> None:
    """Train the model, and leave it in eval mode."""
    sampler = DistributedSampler(data, WORLD_SIZE, RANK, seed=args.seed)
    steps = len(sampler) // args.batch_size
    if steps == 0:
        raise SystemExit(f"{len(sampler)} images do not fill a batch; lower --batch-size")
    groups = model.to(DEVICE).param_groups(
        args.lr, backbone_lr=args.backbone_lr, weight_decay=args.weight_decay
    )
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(groups, fused=True)
    if args.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.9)
    if args.milestones:
        schedule = torch.optim.lr_scheduler.MultiStepLR(
            optimizer, [m * steps for m in args.milestones]
        )
    else:
        schedule = one_cycle(optimizer, args.epochs * steps)
    scaler = torch.GradScaler(DEVICE.type, enabled=args.precision == "float16")
    loss_of: nn.Module = _WholeStep(model, step).train()
    if WORLD_SIZE > 1:
        loss_of = nn.parallel.DistributedDataParallel(loss_of)
        torch.manual_seed(args.seed + RANK)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        title, total = f"epoch {epoch + 1}/{args.epochs}", torch.zeros((), device=DEVICE)
        for inputs, target in batches(data, args, title, sampler=sampler, drop_last=True):
            with autocast(args):
                loss = loss_of(inputs, target)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if args.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), args.clip)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            total += loss.detach()
        say(f"{title}: loss {total / steps:.3f}")
    model.eval()


class _WholeStep(nn.Module):
    """Makes a step one forward to DDP, however many views it sends through the model."""

    def __init__(self, model: nn.Module, step: Step) -> None:
        super().__init__()
        self.model, self.step = model, step

    def forward(self, inputs: Any, target: Tensor) -> Tensor:
        return self.step(self.model, inputs, target)


def _to_device(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(DEVICE, non_blocking=True)
    return [_to_device(part) for part in batch]
