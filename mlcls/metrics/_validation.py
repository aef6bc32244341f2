"""The validation data on which thresholds and calibrations are fitted."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from mlcls._checks import checked_class_names
from mlcls.metrics._rows import NEGATIVE, POSITIVE, Array, Block, check_any_image, to_blocks

MOST_NAMED = 20


def validation_blocks(
    scores: Array,
    target: Array,
    ignore_index: int | None,
    from_logits: bool | None,
    class_names: Sequence[str] | None,
) -> tuple[list[Block], list[str] | None]:
    """Require scores in a known unit, with labels of both kinds. Also check the names."""
    blocks = to_blocks(scores, target, ignore_index, from_logits=from_logits)
    check_any_image(len(blocks[0].scores))
    for kind, code in ("present", POSITIVE), ("absent", NEGATIVE):
        if not any((block.labels == code).any() for block in blocks):
            raise ValueError(
                f"expected both present and absent labels to tune on, got no {kind} one; check the "
                "targets and ignore_index, or tune on more images"
            )
    if class_names is None:
        return blocks, None
    return blocks, checked_class_names(class_names, blocks[0].scores.shape[1], to_show=True)


def as_logits(blocks: Sequence[Block]) -> list[Block]:
    """Probabilities as finite logits."""
    return [
        Block(torch.from_numpy(p).logit(np.finfo(p.dtype).eps.item()).numpy(), y) for p, y in blocks
    ]


def warn_of_classes(
    concerned: np.ndarray, class_names: Sequence[str] | None, problem: str, outcome: str
) -> None:
    """Warn the caller of a public function about the classes marked in a (K,) mask, if any."""
    classes = np.flatnonzero(concerned)
    if len(classes) == 0:
        return
    named = [
        f"{k}" if class_names is None else f"{k} ({class_names[k]!r})" for k in classes[:MOST_NAMED]
    ]
    rest = f" and {len(classes) - MOST_NAMED:,} more" if len(classes) > MOST_NAMED else ""
    noun = "class" if len(classes) == 1 else "classes"
    warnings.warn(f"{problem} for {noun} {', '.join(named)}{rest}; {outcome}", stacklevel=3)
