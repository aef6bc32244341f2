"""The centre loss of WS-DAN, with centres that are a true moving average over all ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls._distributed import concatenate_ranks, world_size
from mlcls._precision import assert_on_device, at_least_float32, autocast_off
from mlcls.losses._base import Loss, Reduction, checked_reduction, reduce


class CenterLoss(Loss):
    """Pull each image's parts towards the direction of its class's running mean.

    Hu et al., "See Better Before Looking Closer" (WS-DAN), 2019.

        L    = ‖f − c[y] / ‖c[y]‖‖²
        c[y] ← c[y] + momentum·(the batch's mean f of class y − c[y])       afterwards

    A class's first batch sets its centre, and costs nothing. The centres move only in training
    mode, and not on a batch with a non-finite value. They are the buffer `centers`, which is saved
    with this module and stays float32.

    With several ranks, each must call this once per training step. They exchange the batch, not
    the centres. Keep the module outside DDP, which would broadcast its buffer on every step.

    Args:
        num_classes: K.
        num_features: F, which is M·D for the `interventional` head.
        momentum: How far a centre moves towards each batch.
        group: The process group whose ranks share the centres. By default, all ranks.
        reduction: `"batchmean"` or `"mean"` average over images; also `"sum"` and `"none"`.

    Shapes:
        parts (B, F), target (B,) class indices → a scalar, or (B,) with `"none"`

    Examples:
        >>> import torch
        >>> criterion = CenterLoss(num_classes=3, num_features=2)
        >>> criterion(torch.tensor([[1.0, 0.0]]), torch.tensor([2]))
        tensor(0.)
        >>> criterion(torch.tensor([[0.0, 1.0]]), torch.tensor([2]))
        tensor(2.)
    """

    centers: Tensor

    def __init__(
        self,
        num_classes: int,
        num_features: int,
        *,
        momentum: float = 0.05,
        group: "dist.ProcessGroup | None" = None,
        reduction: Reduction = "batchmean",
    ) -> None:
        super().__init__()
        check_sizes(num_classes=num_classes, num_features=num_features)
        if not 0 <= momentum <= 1:
            raise ValueError(f"expected momentum in [0, 1], got {momentum}")
        self._group_name: str | None = None
        if group is not None:
            if not isinstance(group, dist.ProcessGroup):
                raise TypeError(
                    f"expected a process group that this rank belongs to, got {group!r}; "
                    "pass each rank its own result of dist.new_group"
                )
            self._group_name = group.group_name  # The group itself cannot be copied or pickled.
        self.momentum = momentum
        self.reduction = checked_reduction(reduction)
        self.register_buffer("centers", torch.zeros(num_classes, num_features, dtype=torch.float32))

    def forward(self, parts: Tensor, target: Tensor) -> Tensor:
        num_classes, num_features = self.centers.shape
        check_shape("parts", parts, "B", num_features, hint="for a head, num_features is M·D")
        check_shape("target", target, parts.shape[0], hint="pass one class index per image")
        if target.is_floating_point() or target.dtype == torch.bool:
            raise TypeError(f"expected class indices as integers, got {target.dtype}")
        if parts.device != self.centers.device:
            raise ValueError(
                f"expected parts on the centres' device, {self.centers.device}, got "
                f"{parts.device}; move the loss too, with criterion.to(device)"
            )
        target = target.long()
        assert_on_device(
            (target.clamp(0, num_classes - 1) == target).all(),
            "expected class indices from 0 to num_classes - 1",
        )
        parts = at_least_float32(parts)
        centers = self.centers[target].to(parts.dtype)
        distance = F.mse_loss(parts, F.normalize(centers, dim=1), reduction="none").sum(dim=1)
        if self.training:
            update = self.centers, parts.detach().float(), target, self.momentum
            if world_size() == 1:
                _move_centers(*update)
            else:
                _move_shared_centers(*update, self._group_name)
        return reduce(distance * _is_set(centers), self.reduction)


def _move_centers(centers: Tensor, parts: Tensor, target: Tensor, momentum: float) -> None:
    same_class = target[:, None] == target
    with autocast_off(parts):
        class_means = same_class.float() @ parts / same_class.sum(dim=1, keepdim=True)
    current = centers[target]
    step = class_means - current
    step = torch.where(_is_set(current)[:, None], momentum * step, step)
    # Only a class's first row moves it, so the sum is exact in any order and ranks agree.
    stays = same_class.tril(diagonal=-1).any(dim=1) | ~step.isfinite().all()
    centers.index_add_(0, target, step.masked_fill(stays[:, None], 0))


# An operator, which `torch.compile` calls as it is: the other ranks' batch sizes cannot be traced.
@torch.library.custom_op(
    "mlcls::move_shared_centers", mutates_args=["centers"], tags=[torch.Tag.cudagraph_unsafe]
)
def _move_shared_centers(
    centers: Tensor, parts: Tensor, target: Tensor, momentum: float, group_name: str | None
) -> None:
    group = None
    if group_name is not None:
        group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    parts, target = concatenate_ranks(parts, target, group=group)
    _move_centers(centers, parts, target, momentum)


def _is_set(centers: Tensor) -> Tensor:
    return centers.any(dim=1)
