"""Collect an evaluation batch by batch, on one rank or many."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls._distributed import gather_items
from mlcls._targets import check_ignore_index
from mlcls.metrics._rows import (
    FIRST_SCORES,
    UNKNOWN,
    Array,
    Block,
    check_any_image,
    check_block,
    check_unit,
    checked_pair,
    encode,
    rows_per_block,
    to_tensor,
)
from mlcls.metrics.cuts import Threshold, per_class_thresholds
from mlcls.metrics.ranking import Variant
from mlcls.metrics.report import Report
from mlcls.metrics.summary import Options, summarize

MERGE_BATCHES, MERGE_SCORES = 256, 2**21


class _Batch(NamedTuple):
    scores: Tensor
    labels: Tensor
    indices: Tensor  # empty if none were given

    def on_host(self) -> Iterator[tuple[Block, np.ndarray]]:
        """Blocks with their indices. They are views if the batch is on the CPU."""
        scores, labels, indices = (tensor.cpu().numpy() for tensor in self)
        step = rows_per_block(scores.shape[1])
        for first in range(0, len(scores), step):
            rows = slice(first, first + step)
            yield Block(scores[rows], labels[rows]), indices[rows]


class MultiLabelMetrics:
    """`multilabel_metrics` for data that comes in batches, possibly on several ranks.

    AP needs every score, so they are all kept, on their own device: five bytes for a score with
    its label (nine in float64). This is no `nn.Module`, so it stays out of checkpoints.

    Args:
        num_classes: K. The other arguments are those of `multilabel_metrics`.

    Examples:
        >>> import torch
        >>> metrics = MultiLabelMetrics(2)
        >>> metrics.update(torch.tensor([[2.0, -1.0]]), torch.tensor([[1, 0]]))
        >>> metrics.update(torch.tensor([[0.95, 3.0]]), torch.tensor([[0, 1]]))
        >>> report = metrics.compute()
        >>> report["mAP"], report["OF1"]
        (1.0, 0.8)
    """

    def __init__(
        self,
        num_classes: int,
        *,
        ignore_index: int | None = None,
        threshold: Threshold = None,
        from_logits: bool | None = None,
        top_k: int | None = 3,
        threshold_top_k: bool = True,
        variant: Variant = "step",
        zero_division: float = 0,
    ) -> None:
        check_sizes(num_classes=num_classes)
        check_ignore_index(ignore_index)
        self.num_classes = num_classes
        self.ignore_index = ignore_index
        thresholds = per_class_thresholds(threshold, num_classes, from_logits)
        self._options = Options(
            thresholds, from_logits, top_k, threshold_top_k, variant, zero_division
        ).checked()
        self.reset()

    def reset(self) -> None:
        """Forget every batch."""
        self._merged: list[_Batch] = []
        self._recent: list[_Batch] = []
        self._recent_scores = 0

    # A compiled step would otherwise be traced again for each length of the lists.
    @torch.compiler.disable
    def update(
        self, scores: Array, target: Array, *, indices: Array | Sequence[int] | None = None
    ) -> None:
        """Add a copy of one batch.

        On a GPU nothing is read back, so NaN scores and invalid targets are reported by
        `compute`. On the CPU they are reported at once, and the batch is not added.

        Args:
            indices: (B,) positions of the images in the dataset. Each is then counted once,
                although `DistributedSampler` repeats some to even out the ranks.
        """
        scores, target = checked_pair(scores, target, self.num_classes)
        if len(scores) == 0:
            return
        is_early = not self._merged and self._recent_scores < FIRST_SCORES
        batch = _Batch(
            scores.detach().to(torch.promote_types(scores.dtype, torch.float32), copy=True),
            encode(scores, target, self.ignore_index, check_order=is_early),
            _copy_indices(indices, len(scores)),
        )
        if scores.device.type == "cpu":
            block = Block(batch.scores.numpy(), batch.labels.numpy())
            check_block(block, from_logits=self._options.from_logits)
        full = len(self._recent) == MERGE_BATCHES or self._recent_scores >= MERGE_SCORES
        if self._recent and (full or _devices(batch) != _devices(self._recent[0])):
            self._merge_recent()
        self._recent.append(batch)
        self._recent_scores += scores.numel()

    def compute(self, *, all_ranks: bool = True) -> Report:
        """Evaluate every batch since the last `reset`. The batches are kept.

        Args:
            all_ranks: In a process group, evaluate the batches of all ranks together. Every rank
                must then make this call, even one without batches, and all get the same result.
                With `False` a rank evaluates its own batches and waits for no other.
        """
        blocks, _ = self._gather(all_ranks)
        if self._options.from_logits is None:
            check_unit([block.scores for block in blocks])
        return summarize(blocks, self._options)

    def gathered(self, *, all_ranks: bool = True) -> tuple[Tensor, Tensor]:
        """A copy of the scores and targets that `compute` judges, for thresholds and the like.

        With `indices`, each image comes once, in the order of the dataset. Without them, the rows
        come as they were added, one rank after another. `all_ranks` is as in `compute`.

        Returns:
            Scores and targets, both (N, K) on the CPU. A target is 0, 1 or `ignore_index`.
        """
        blocks, indices = self._gather(all_ranks)
        scores, labels = (np.concatenate(arrays) for arrays in zip(*blocks, strict=True))
        if len(indices):
            order = indices.argsort()
            scores, labels = scores[order], labels[order]
        target = labels.astype(np.float32)
        if self.ignore_index is not None:
            target[labels == UNKNOWN] = self.ignore_index
        return torch.from_numpy(scores), torch.from_numpy(target)

    def _gather(self, all_ranks: bool) -> tuple[list[Block], np.ndarray]:
        """Every image once, checked and on the host, and their indices if any were given."""
        self._merge_recent()
        parts = [part for batch in self._merged for part in batch.on_host()]
        if all_ranks:
            device = self._merged[0].scores.device if self._merged else None
            parts = gather_items(parts, device=device)
        # Checking after the exchange makes all ranks raise together, and leaves none waiting.
        check_any_image(len(parts))
        for block, _ in parts:
            if block.scores.shape[1] != self.num_classes:
                raise ValueError(
                    f"expected the same number of classes on every rank, got {self.num_classes} "
                    f"here and {block.scores.shape[1]} on another"
                )
            check_block(block, from_logits=self._options.from_logits)
        return _drop_repeats(parts)

    def _merge_recent(self) -> None:
        """Join the latest batches, since many small tensors waste memory and fragment it."""
        if len(self._recent) > 1:
            self._recent = [_Batch(*map(torch.cat, zip(*self._recent, strict=True)))]
        self._merged += self._recent
        self._recent, self._recent_scores = [], 0


def _devices(batch: _Batch) -> list[torch.device]:
    return [tensor.device for tensor in batch]


def _copy_indices(indices: Array | Sequence[int] | None, num_rows: int) -> Tensor:
    if indices is None:
        return torch.empty(0, dtype=torch.int64)
    indices = torch.as_tensor(to_tensor("indices", indices))
    check_shape("indices", indices, num_rows, hint="pass each image's position in the dataset")
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise TypeError(f"expected integer indices, got {indices.dtype}")
    return indices.to(torch.int64, copy=True)


def _drop_repeats(parts: Sequence[tuple[Block, np.ndarray]]) -> tuple[list[Block], np.ndarray]:
    """The first row of each sample index, with those indices; or all rows, if none were given."""
    blocks = [block for block, _ in parts]
    num_indices = sum(len(indices) for _, indices in parts)
    if num_indices == 0:
        return blocks, np.empty(0, np.int64)
    ends = np.cumsum([len(block.labels) for block in blocks])
    if num_indices != ends[-1]:
        raise ValueError(
            f"expected indices for all {ends[-1]} images or for none, got {num_indices}; pass "
            "them to every update, on every rank"
        )
    indices = np.concatenate([indices for _, indices in parts])
    _, first_rows, sample, copies = np.unique(
        indices, return_index=True, return_inverse=True, return_counts=True
    )
    repeated = copies[sample] > 1
    labels = [
        block.labels[rows]
        for block, rows in zip(blocks, np.split(repeated, ends[:-1]), strict=True)
    ]
    _check_same_targets(indices[repeated], np.concatenate(labels))
    is_first = first_rows[sample] == np.arange(num_indices)
    kept = [
        block if keep.all() else Block(block.scores[keep], block.labels[keep])
        for block, keep in zip(blocks, np.split(is_first, ends[:-1]), strict=True)
    ]
    return kept, indices[is_first]


def _check_same_targets(indices: np.ndarray, labels: np.ndarray) -> None:
    """Positions within a batch or a shard would otherwise discard most images in silence."""
    _, first_rows, sample = np.unique(indices, return_index=True, return_inverse=True)
    differs = (labels != labels[first_rows[sample]]).any(1)
    if differs.any():
        raise ValueError(
            f"expected one image for each index, got different targets for {indices[differs][0]}; "
            "pass positions in the whole dataset, not in a batch or a shard"
        )
