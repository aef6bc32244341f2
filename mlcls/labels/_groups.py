"""What a split moves as one: a group of images, or a single image."""

from collections.abc import Hashable, Iterable, Mapping, Set

import numpy as np
from torch import Tensor

from mlcls.labels._cells import is_missing
from mlcls.labels._slices import Positives, ranges


def group_numbers(
    groups: Iterable[Hashable] | None, num_images: int, rng: np.random.Generator
) -> np.ndarray:
    """Number each image's group from 0: the largest first, and else at random."""
    if groups is None:
        return rng.permutation(num_images)
    if isinstance(groups, str | Set | Mapping) or not isinstance(groups, Iterable):
        raise TypeError(f"expected groups to list the group of each image, got {groups!r:.80}")
    listed = groups.tolist() if isinstance(groups, Tensor) else groups
    keys = [key.item() if isinstance(key, Tensor) else key for key in listed]  # These hash by id.
    if len(keys) != num_images:
        raise ValueError(f"expected {num_images} groups, one for each image, got {len(keys)}")
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if any(map(is_missing, numbers)):
        row = list(map(is_missing, keys)).index(True)
        raise ValueError(
            f"expected a group for each image, got {keys[row]!r} in row {row}; give such an image "
            "a group of its own"
        )
    group_of = np.array([numbers[key] for key in keys])
    order = np.lexsort([rng.random(len(numbers)), -np.bincount(group_of)])
    return np.argsort(order)[group_of]


class Groups:
    """How many positives of each class each group has: a sparse matrix, by row and by column."""

    def __init__(self, group_of: np.ndarray, positives: Positives, num_classes: int) -> None:
        present = positives.values >= 0.5
        cells = group_of[positives.images[present]] * num_classes + positives.classes[present]
        cells, self._counts = np.unique(cells, return_counts=True)
        self._groups, self._classes = np.divmod(cells, num_classes)

        self.sizes = np.bincount(group_of)
        self.totals = np.bincount(self._classes, self._counts, minlength=num_classes)
        self.holders = np.bincount(self._classes, minlength=num_classes)
        self._lengths = np.bincount(self._groups, minlength=len(self.sizes))
        self._starts = self._lengths.cumsum() - self._lengths
        # Dealing groups in order of their number of classes keeps the parts' sizes in step too.
        by_class = np.lexsort([-self._lengths[self._groups], -self._counts, self._classes])
        self._of_class = np.split(by_class, self.holders.cumsum()[:-1])

    def holding(self, column: int | np.integer) -> tuple[np.ndarray, np.ndarray]:
        """The groups that have a class, and how often: those with the most first."""
        cells = self._of_class[column]
        return self._groups[cells], self._counts[cells]

    def add_to(self, counts: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> None:
        """Add the class counts of each of these groups to its row of `counts`."""
        lengths = self._lengths[groups]
        cells = ranges(self._starts[groups], lengths)
        amounts = self._counts[cells].astype(counts.dtype)
        np.add.at(counts, (rows.repeat(lengths), self._classes[cells]), amounts)
