"""Count each image once, although a distributed sampler repeats some as padding."""

from collections.abc import Sequence

import numpy as np

from mlcls.metrics.rows import Block


def drop_repeats(parts: Sequence[tuple[Block, np.ndarray]]) -> tuple[list[Block], np.ndarray]:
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
