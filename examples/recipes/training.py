"""The training loop, which can be killed and resumed, and the loop that scores."""

import argparse
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, OneCycleLR
from torch.utils.data import Dataset

import mlcls

from .batches import Inputs, ScoringBatches, TrainingBatches
from .processes import DEVICE, RANK, WORLD_SIZE, say
from .runs import Run

# From a model, a batch of inputs and its targets to the loss.
Step = Callable[[nn.Module, Inputs, Tensor], Tensor]


def fit(
    model: mlcls.Classifier,
    step: Step,
    data: Dataset,
    args: argparse.Namespace,
    *,
    run: Run | None = None,
    validate: Callable[[mlcls.Classifier], float] | None = None,
    stateful: Sequence[nn.Module] = (),
) -> None:
    """Train the model, and leave it in eval mode.

    With `run`, go on from its checkpoint, and write one after each epoch. It includes the
    `stateful` modules, such as a loss with centres. With `validate`, end in the state that scored
    highest. With `--ema`, the moving average of the weights is what is validated and kept.
    """
    batches = TrainingBatches(data, args)
    steps = len(batches)
    optimizer = create_optimizer(model.to(DEVICE), args)
    schedule = create_schedule(optimizer, steps, args)
    scaler = torch.GradScaler(DEVICE.type, enabled=args.precision == "float16")
    parts = [model, optimizer, schedule, scaler, *stateful]
    ema, kept = None, model
    if args.ema:
        # The decay after t steps is at most t / (t + 9), so a short run forgets its start too.
        ema = ModelEmaV3(model, args.ema, use_warmup=True, warmup_gamma=9, warmup_power=1)
        kept = ema.module
        parts.append(kept)

    log, best = [], None
    if run and (state := run.restore()):
        log, best = state["log"], state["best"]
        for part, saved in zip(parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        say(f"Resuming after epoch {len(log)}, from {run.checkpoint}.")
    loss_of: nn.Module = _WholeStep(model, step)
    if args.compile:
        loss_of = torch.compile(loss_of, mode=args.compile)
    if WORLD_SIZE > 1:
        loss_of = nn.parallel.DistributedDataParallel(loss_of)

    for epoch in range(len(log), args.epochs):
        # Each epoch has its own seed, so a resumed run draws what an unbroken one would.
        torch.manual_seed(hash((args.seed, epoch, RANK)))
        loss_of.train()
        title, total = f"epoch {epoch + 1}/{args.epochs}", torch.zeros((), device=DEVICE)
        began, lr = time.perf_counter(), max(schedule.get_last_lr())
        for done, (inputs, target) in enumerate(batches.of_epoch(epoch, title), epoch * steps + 1):
            optimizer.zero_grad()
            with autocast(args):
                loss = loss_of(inputs, target)
            scaler.scale(loss).backward()
            if args.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), args.clip)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            if ema:
                ema.update(model, done)
            total += loss.detach()
        if not all(weight.isfinite().all() for weight in model.parameters()):
            if run:
                run.set_aside()
            if WORLD_SIZE > 1:  # torchrun kills all processes when the first one ends.
                dist.barrier()
            raise SystemExit(f"the weights are not finite after {title}; lower --lr, or add --clip")
        if WORLD_SIZE > 1:
            dist.all_reduce(total)

        row = {"epoch": epoch + 1, "lr": lr, "loss": total.item() / steps / WORLD_SIZE}
        line = f"{title}: loss {row['loss']:.3f}"
        if validate:
            row["validation"] = score = float(validate(kept))
            line += f" validation {100 * score:.1f}"
            if best is None or score >= best["score"]:
                weights = {key: t.to("cpu", copy=True) for key, t in kept.state_dict().items()}
                best = {"epoch": epoch + 1, "score": score, "weights": weights}
        log.append(row | {"seconds": round(time.perf_counter() - began, 1)})
        if run:
            run.keep({"log": log, "best": best, "parts": [part.state_dict() for part in parts]})
        say(line)

    if best:
        model.load_state_dict(best["weights"])
        say(f"Keeping epoch {best['epoch']}, the best on validation.")
    elif ema:
        model.load_state_dict(kept.state_dict())
    model.eval()


def create_optimizer(model: mlcls.Classifier, args: argparse.Namespace) -> torch.optim.Optimizer:
    groups = model.param_groups(
        args.lr,
        backbone_lr=args.backbone_lr,
        weight_decay=args.weight_decay,
        layer_decay=args.layer_decay,
    )
    if args.decay_all:
        groups = [group | {"weight_decay": args.weight_decay} for group in groups]
    if args.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    return torch.optim.AdamW(groups, fused=True)


def create_schedule(
    optimizer: torch.optim.Optimizer, steps_per_epoch: int, args: argparse.Namespace
) -> LRScheduler:
    if not (args.milestones or args.step_every):
        if args.step_factor is not None:
            raise SystemExit("--step-factor needs --milestones or --step-every")
        return one_cycle(optimizer, args.epochs * steps_per_epoch, args.warmup)
    epochs = args.milestones or range(args.step_every, args.epochs, args.step_every)
    factor = 0.1 if args.step_factor is None else args.step_factor
    return MultiStepLR(optimizer, [epoch * steps_per_epoch for epoch in epochs], factor)


def one_cycle(optimizer: torch.optim.Optimizer, steps: int, warmup: float = 0.3) -> OneCycleLR:
    """A schedule that rises to each group's learning rate over this share of the steps."""
    peaks = [group["lr"] for group in optimizer.param_groups]
    warmup = warmup if warmup * steps > 1 else 0.0  # torch divides by zero at exactly one step
    return OneCycleLR(optimizer, peaks, steps, pct_start=warmup, cycle_momentum=False)


def logits(model: nn.Module, inputs: Inputs) -> Tensor:
    return model(inputs).logits


@torch.no_grad()
def outputs_on(
    batches: ScoringBatches,
    model: nn.Module,
    args: argparse.Namespace,
    compute: Callable[[nn.Module, Inputs], Tensor] = logits,
) -> Tensor:
    """A row for each image, in eval mode and on the CPU. All processes share the work."""
    model.eval()
    if WORLD_SIZE > 1:  # Score the BatchNorm statistics that get saved.
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)
    with autocast(args):
        own = [compute(model, inputs).float() for inputs, _ in batches]
    own = [batch.cpu() for batch in own]
    shares = [own] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(shares, own)
    return torch.cat([batch for some in shares for batch in some])


def autocast(args: argparse.Namespace) -> torch.autocast:
    dtype = torch.float16 if args.precision == "float16" else torch.bfloat16
    return torch.autocast(DEVICE.type, dtype, enabled=args.precision != "float32")


class _WholeStep(nn.Module):
    """Makes a step one forward to DDP, however many views it sends through the model."""

    def __init__(self, model: nn.Module, step: Step) -> None:
        super().__init__()
        self.model, self.step = model, step

    def forward(self, inputs: Inputs, target: Tensor) -> Tensor:
        return self.step(self.model, inputs, target)
