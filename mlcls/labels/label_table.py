"""A table that has been read, and what its other columns say about its images."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlcls.labels._sheet import Sheet, position_in
from mlcls.labels.cells import DAMAGED, key_of, name_of, text_of, unescaped
from mlcls.labels.split import stratified_split

_PARTS = [("train", "training"), ("val", "valid", "validation", "dev"), ("test", "testing")]
_PART_OF = {word: part for part, words in enumerate(_PARTS) for word in words}


class _Fields(NamedTuple):
    ids: list[str]
    class_names: list[str]
    targets: Tensor


class LabelTable(_Fields):
    """A tuple of N `ids`, K `class_names` and (N, K) `targets`, as `read_table` returns it."""

    # Plain values, so that a pickle needs no version of pandas.
    _source: str
    _header: list[str]
    _columns: dict[int, tuple[np.ndarray, list[str]]]  # Which text each row has, and the texts.
    _images: np.ndarray  # The number of each row's id.

    def _keep_columns(self, sheet: Sheet, columns: list[int], images: np.ndarray) -> None:
        self._source, self._header = sheet.name, [sheet.header[column] for column in columns]
        self._images, self._columns = images, {}
        for place, column in enumerate(columns):
            if column != sheet.id_column:
                codes, cells = sheet.distinct(column)
                codes = codes.astype(np.min_scalar_type(len(cells)))
                self._columns[place] = codes, [text_of(cell) for cell in cells]

    def column(self, name: str) -> list[str]:
        """Each id's text in a column that holds no labels, such as its patient."""
        self._check_is_whole()
        return self._texts(position_in(self._source, self._header, name_of(name)))

    def split(
        self,
        fractions: Sequence[float] = (0.7, 0.15, 0.15),
        *,
        groups: str | Iterable[Hashable] | None = None,
        photos: Iterable[str | PathLike[str]] | None = None,
        seed: int = 0,
    ) -> list[Tensor]:
        """The rows for training, validation and testing, as the table's own column has them.

        That is the column `split`, or one in which most filled cells say train, val or test. The
        parts that the table lacks are taken from its training rows, by `stratified_split`.

        Args:
            fractions: The shares of the three parts, as far as the table leaves them open.
            groups: A column's name, or a value for each id. A group must lie within one part.
            photos: The path of each id's file. Files with the same bytes must lie within one part.
            seed: The same seed gives the same split.
        """
        if len(fractions) != len(_PARTS):
            raise ValueError(f"expected fractions for train, val and test, got {fractions!r}")
        self._check_is_whole()
        part_of, keys = self._stated_parts(), None
        if groups is not None:
            groups = map(name_of, self.column(groups)) if isinstance(groups, str) else groups
            keys = self._kept_together("groups", groups, part_of, "each group")
        if photos is not None:
            originals = self._kept_together("photos", _originals(photos), part_of, "equal files")
            keys = originals if keys is None else _joined(keys, originals)
        if lacking := [part for part in (1, 2) if part not in part_of]:
            rows, shares = np.flatnonzero(part_of == 0), np.array(fractions)[[0, *lacking]]
            targets, among = (self.targets.numpy() == 1)[rows], None if keys is None else keys[rows]
            _, *taken = stratified_split(targets, shares / shares.sum(), groups=among, seed=seed)
            for part, chosen in zip(lacking, taken, strict=True):
                part_of[rows[chosen.numpy()]] = part
        return [torch.from_numpy(np.flatnonzero(part_of == part)) for part in range(len(_PARTS))]

    def _check_is_whole(self) -> None:
        if not hasattr(self, "_columns"):
            raise ValueError(
                "expected a table with its other columns, got only ids, names and targets, as in a "
                "pickle of release 0.3; call read_table again, or use stratified_split"
            )

    def _texts(self, column: int) -> list[str]:
        if column not in self._columns:
            return list(self.ids)
        (codes, texts), place = self._columns[column], f"column {self._header[column]!r}"
        found = dict[int, str]()
        for image, code in zip(self._images.tolist(), codes.tolist(), strict=True):
            if (first := found.setdefault(image, texts[code])) != texts[code]:
                raise ValueError(
                    f"{self._source}, {place}: expected one value for id {self.ids[image]!r}, "
                    f"got {first!r} and {texts[code]!r}; keep one"
                )
        for text in filter(DAMAGED.fullmatch, texts):
            if text.startswith("#"):  # A measurement may well be written as 1.5e+20.
                raise ValueError(f"{self._source}, {place}: expected text, got {text}; mend it")
        return [unescaped(text) for text in found.values()]

    def _stated_parts(self) -> np.ndarray:
        columns = [c for c, name in enumerate(self._header) if name.casefold() == "split"]
        columns = columns or [c for c, cells in self._columns.items() if _names_parts(*cells)]
        splits = [self._parts_in(column) for column in columns] or [[0] * len(self.ids)]
        if any(other != splits[0] for other in splits):
            raise ValueError(
                f"{self._source}: expected one split, got {[self._header[c] for c in columns]}, "
                "which differ; name the right one 'split', and no other"
            )
        return np.array(splits[0])

    def _parts_in(self, column: int) -> list[int]:
        texts = self._texts(column)
        parts = {text: _PART_OF.get(key_of(text), -1) for text in dict.fromkeys(texts)}
        odd = next((text for text, part in parts.items() if part < 0), None)
        if odd is not None or 0 not in parts.values():
            got = "no train" if odd is None else f"{odd!r} for id {self.ids[texts.index(odd)]!r}"
            raise ValueError(
                f"{self._source}: expected column {self._header[column]!r} to hold train, and else "
                f"val or test, got {got}; correct it or, if it is no split, use stratified_split"
            )
        return [parts[text] for text in texts]

    def _kept_together(
        self, option: str, values: Iterable[Hashable], part_of: np.ndarray, what: str
    ) -> np.ndarray:
        """One key for each id, once it is clear that the table's own split divides no key."""
        values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
        keys, first_rows = np.fromiter(values, object), dict[Hashable, int]()
        if len(keys) != len(self.ids):
            raise ValueError(f"expected {len(self.ids)} {option}, one for each id, got {len(keys)}")
        for row, key in enumerate(keys if part_of.any() else []):
            if part_of[first := first_rows.setdefault(key, row)] != part_of[row]:
                raise ValueError(
                    f"{self._source}: expected {what} within one part, got {key!r} in several, as "
                    f"the ids {self.ids[first]!r} and {self.ids[row]!r}; mend or remove the "
                    "table's split"
                )
        return keys


def _names_parts(codes: np.ndarray, texts: list[str]) -> bool:
    """Whether most of the filled cells say train, val or test."""
    counts = zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True)
    return sum(n if text.casefold() in _PART_OF else -n for text, n in counts if text) > 0


def _originals(photos: Iterable[str | PathLike[str]]) -> list[str]:
    """For each file, the first with the same bytes. One with a size of its own is not read."""
    paths = [Path(photo) for photo in photos]
    sizes = [path.stat().st_size for path in paths]
    counts, firsts = Counter(sizes), dict[Hashable, str]()
    contents = (
        hashlib.sha256(path.read_bytes()).digest() if counts[size] > 1 else size
        for path, size in zip(paths, sizes, strict=True)
    )
    return [firsts.setdefault(key, str(path)) for key, path in zip(contents, paths, strict=True)]


def _joined(groups: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Groups that share a file become one."""
    parent, group_of_file = dict[Hashable, Hashable](), dict[str, Hashable]()

    def root(group: Hashable) -> Hashable:
        while group in parent:
            group = parent[group]
        return group

    for group, original in zip(groups, originals, strict=True):
        ours, theirs = root(group), root(group_of_file.setdefault(original, group))
        if len({ours, theirs}) > 1:
            parent[ours] = theirs
    return np.fromiter(map(root, groups), object)
