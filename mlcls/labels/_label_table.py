"""A table that has been read, and what its other columns say about its images."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlcls.labels._cells import key_of, name_of, text_of, unescaped
from mlcls.labels._sheet import Sheet
from mlcls.labels.split import stratified_split

_PARTS = [("train", "training"), ("val", "valid", "validation", "dev"), ("test", "testing")]
_PART_OF = {word: part for part, words in enumerate(_PARTS) for word in words}


class _Fields(NamedTuple):
    ids: list[str]
    class_names: list[str]
    targets: Tensor


class LabelTable(_Fields):
    """A tuple of N `ids`, K `class_names` and (N, K) `targets`, as `read_table` returns it."""

    _others: Sheet
    _images: np.ndarray

    def __getstate__(self) -> None:
        """A pickle holds the three fields, and nothing of the other columns."""

    def column(self, name: str) -> list[str]:
        """Each id's text in a column that holds no labels, such as its patient."""
        sheet, texts = self._others, dict[int, str]()
        column = sheet.position(name_of(name))
        for row, text in enumerate(map(text_of, sheet.cells[column].tolist())):
            if (first := texts.setdefault(self._images[row], text)) != text:
                problem = f"expected one value for id {self.ids[self._images[row]]!r}"
                raise sheet.error(row, column, f"{problem}, got {first!r} and {text!r}; keep one")
        return [unescaped(text) for text in texts.values()]

    def split(
        self,
        fractions: Sequence[float] = (0.7, 0.15, 0.15),
        *,
        groups: str | Iterable[Hashable] | None = None,
        seed: int = 0,
    ) -> list[Tensor]:
        """The rows for training, validation and testing, as the table's own column has them.

        That is the column `split`, or one that holds only words such as `train` and `test`. The
        parts that the table lacks are taken from its training rows, by `stratified_split`.

        Args:
            fractions: The shares of the three parts, as far as the table leaves them open.
            groups: A column's name, or a value for each id. A group must lie within one part.
            seed: The same seed gives the same split.
        """
        if len(fractions) != len(_PARTS):
            raise ValueError(f"expected fractions for train, val and test, got {fractions!r}")
        groups = self.column(groups) if isinstance(groups, str) else groups
        groups = groups.tolist() if isinstance(groups, Tensor | np.ndarray) else groups
        keys = None if groups is None else np.fromiter(groups, object)
        part_of, part_of_group = self._stated_parts(), dict[Hashable, int]()
        for key, part in [] if keys is None else zip(keys, part_of, strict=True):
            if part_of_group.setdefault(key, part) != part:
                raise ValueError(
                    f"{self._others.name}: expected each group within one part, got {key!r} in "
                    "several; mend or remove the table's split, or leave out the groups"
                )
        if lacking := [part for part in (1, 2) if part not in part_of]:
            rows, shares = np.flatnonzero(part_of == 0), np.array(fractions)[[0, *lacking]]
            targets, among = self.targets[rows] == 1, None if keys is None else keys[rows]
            _, *taken = stratified_split(targets, shares / shares.sum(), groups=among, seed=seed)
            for part, chosen in zip(lacking, taken, strict=True):
                part_of[rows[chosen.numpy()]] = part
        return [torch.from_numpy(np.flatnonzero(part_of == part)) for part in range(len(_PARTS))]

    def _stated_parts(self) -> np.ndarray:
        sheet = self._others
        names = [name for name in sheet.header if name.casefold() == "split"] + [
            name
            for column, name in enumerate(sheet.header)
            if all(key_of(cell) in _PART_OF for cell in sheet.distinct(column)[1])
        ]
        words = [*map(key_of, self.column(names[0]))] if names else ["train"] * len(self.ids)
        if set(words) - set(_PART_OF) or not set(words) & set(_PARTS[0]):
            raise ValueError(
                f"{sheet.name}: expected column {names[0]!r} to hold train, and else val or test, "
                f"got {sorted(set(words))[:5]}; correct it, or rename it if it is no split"
            )
        return np.array([_PART_OF[word] for word in words])
