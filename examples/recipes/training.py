"""The training loop, which can be killed and resumed, and the loop that scores."""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, OneCycleLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset
from tqdm import tqdm

import mlcls

from .processes import DEVICE, RANK, WORLD_SIZE, say
from .runs import Run

# Images, or the cached features of one stage or several.
Inputs = Tensor | list[Tensor]
# From a model, a batch of inputs and its targets to the loss.
Step = Callable[[nn.Module, Inputs, Tensor], Tensor]


def fit(
    model: mlcls.Classifier,
    step: Step,
    data: Dataset,
    args: argparse.Namespace,
    *,
    run: Run | None = None,
    validate: Callable[[], float] | None = None,
    stateful: Sequence[nn.Module] = (),
) -> None:
    """Train the model, and leave it in eval mode.

    With `run`, go on from its checkpoint, and write one after each epoch. It includes the
    `stateful` modules, such as a loss with centres. With `validate`, end in the state that scored
    highest.
    """
    sampler = DistributedSampler(data, WORLD_SIZE, RANK, seed=args.seed)
    steps = len(sampler) // args.batch_size
    if steps == 0:
        raise SystemExit(f"{len(sampler)} images do not fill a batch; lower --batch-size")
    optimizer = create_optimizer(model.to(DEVICE), args)
    schedule = create_schedule(optimizer, steps, args)
    scaler = torch.GradScaler(DEVICE.type, enabled=args.precision == "float16")
    parts = [model, optimizer, schedule, scaler, *stateful]

    log, best = [], None
    if run and (state := run.restore()):
        log, best = state["log"], state["best"]
        for part, saved in zip(parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        say(f"Resuming after epoch {len(log)}, from {run.checkpoint}.")
    loss_of: nn.Module = _WholeStep(model, step)
    if WORLD_SIZE > 1:
        loss_of = nn.parallel.DistributedDataParallel(loss_of)

    for epoch in range(len(log), args.epochs):
        # Each epoch has its own seed, so a resumed run draws what an unbroken one would.
        torch.manual_seed(hash((args.seed, epoch, RANK)))
        sampler.set_epoch(epoch)
        loss_of.train()
        title, total = f"epoch {epoch + 1}/{args.epochs}", torch.zeros((), device=DEVICE)
        began, lr = time.perf_counter(), max(schedule.get_last_lr())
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
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise SystemExit(f"the weights are not finite after {title}; lower --lr, or add --clip")
        if WORLD_SIZE > 1:
            dist.all_reduce(total)

        row = {"epoch": epoch + 1, "lr": lr, "loss": total.item() / steps / WORLD_SIZE}
        line = f"{title}: loss {row['loss']:.3f}"
        if validate:
            row["validation"] = score = float(validate())
            line += f" validation {100 * score:.1f}"
            if best is None or score >= best["score"]:
                weights = {key: t.to("cpu", copy=True) for key, t in model.state_dict().items()}
                best = {"epoch": epoch + 1, "score": score, "weights": weights}
        log.append(row | {"seconds": round(time.perf_counter() - began, 1)})
        if run:
            run.keep({"log": log, "best": best, "parts": [part.state_dict() for part in parts]})
        say(line)

    if best:
        model.load_state_dict(best["weights"])
        say(f"Keeping epoch {best['epoch']}, the best on validation.")
    model.eval()


def create_optimizer(model: mlcls.Classifier, args: argparse.Namespace) -> torch.optim.Optimizer:
    groups = model.param_groups(
        args.lr, backbone_lr=args.backbone_lr, weight_decay=args.weight_decay
    )
    if args.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    return torch.optim.AdamW(groups, fused=True)


def create_schedule(
    optimizer: torch.optim.Optimizer, steps_per_epoch: int, args: argparse.Namespace
) -> LRScheduler:
    if not (args.milestones or args.step_every):
        if args.step_factor is not None:
            raise SystemExit("--step-factor needs --milestones or --step-every")
        return one_cycle(optimizer, args.epochs * steps_per_epoch)
    epochs = args.milestones or range(args.step_every, args.epochs, args.step_every)
    factor = 0.1 if args.step_factor is None else args.step_factor
    return MultiStepLR(optimizer, [epoch * steps_per_epoch for epoch in epochs], factor)


def one_cycle(optimizer: torch.optim.Optimizer, steps: int) -> OneCycleLR:
    """A schedule that peaks at each group's learning rate."""
    peaks = [group["lr"] for group in optimizer.param_groups]
    return OneCycleLR(optimizer, peaks, total_steps=steps, cycle_momentum=False)


def logits(model: nn.Module, inputs: Inputs) -> Tensor:
    return model(inputs).logits


@torch.no_grad()
def outputs_on(
    data: Dataset,
    model: nn.Module,
    args: argparse.Namespace,
    compute: Callable[[nn.Module, Inputs], Tensor] = logits,
) -> Tensor:
    """A row for each image, in eval mode and on the CPU. All processes share the work."""
    model.eval()
    if WORLD_SIZE > 1:  # Score the BatchNorm statistics that get saved.
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)
    share = torch.arange(len(data)).tensor_split(WORLD_SIZE)[RANK].tolist()
    own = []
    for inputs, _ in batches(Subset(data, share), args, "scoring"):
        with autocast(args):
            own.append(compute(model, inputs).float().cpu())
    shares = [own] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(shares, own)
    return torch.cat([batch for some in shares for batch in some])


def autocast(args: argparse.Namespace) -> torch.autocast:
    dtype = torch.float16 if args.precision == "float16" else torch.bfloat16
    return torch.autocast(DEVICE.type, dtype, enabled=args.precision != "float32")


def batches(data: Dataset, args: argparse.Namespace, title: str, **options: Any) -> Iterator[list]:
    """The batches on the device, behind a progress bar."""
    loader = DataLoader(
        data, args.batch_size, num_workers=args.workers, pin_memory=DEVICE.type == "cuda", **options
    )
    for batch in tqdm(loader, title, leave=False, disable=None if RANK == 0 else True):
        yield _to_device(batch)


class _WholeStep(nn.Module):
    """Makes a step one forward to DDP, however many views it sends through the model."""

    def __init__(self, model: nn.Module, step: Step) -> None:
        super().__init__()
        self.model, self.step = model, step

    def forward(self, inputs: Inputs, target: Tensor) -> Tensor:
        return self.step(self.model, inputs, target)


def _to_device(batch: Tensor | list) -> Tensor | list:
    if isinstance(batch, Tensor):
        return batch.to(DEVICE, non_blocking=DEVICE.type == "cuda")
    return [_to_device(part) for part in batch]
