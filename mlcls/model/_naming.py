"""From class names to the options of `text_match`, by way of the backbone's text tower."""

import os
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import nn

from mlcls.heads.registry import recipe_of, registration
from mlcls.labels.text import Encoder, Prompts, TextTower, phrases_for, templates_in

# Their mean is what any name's vector has, whatever it means. Being fixed, it ties no label's
# score to the other labels.
_UNRELATED_NAMES = (
    "animal flower fish fruit bread drink basket bag tool engine cable screen guitar sign painting "
    "shelf curtain door wall roof fence bridge street shop garden forest desert sky snow smoke "
    "wood glass plastic face hair crowd jacket vehicle party stain"
)


def source_of(head: nn.Module) -> dict[str, Any] | None:
    """Where the label vectors came from, if this is a head that knows its classes by name."""
    recipe = recipe_of(head)
    if recipe and registration(recipe.name).backbone_options(recipe.options)["text_space"]:
        return recipe.options.get("source")
    return None


def options_for_names(
    encoder: Encoder, names: Sequence[str], prompts: Prompts, download: dict[str, Any]
) -> dict[str, Any]:
    phrases, templates = phrases_for(names, prompts), templates_in(prompts)
    tower = TextTower(encoder, **download)
    unrelated = zip(cycle(templates), _UNRELATED_NAMES.split())
    projection = getattr(tower.model, "visual_projection", None)
    return {
        "label_vectors": tower.vectors(phrases, templates),
        "reference": tower.embed([t.replace("{}", name) for t, name in unrelated]).mean(dim=0),
        "projection": projection and projection.weight,
        "source": {
            "encoder": os.path.abspath(tower.name) if os.path.isdir(tower.name) else tower.name,
            **_place(download),
            "templates": templates,
            "mark": _mark(tower).tolist(),
        },
    }


def changes_for_names(
    head: nn.Module,
    names: Sequence[str] | None,
    rows: Sequence[int | None],
    changes: dict[str, Any],
    download: dict[str, Any],
) -> dict[str, Any]:
    """The changes, with `label_vectors` for the new names in place of `prompts` and `encoder`."""
    source, changes = source_of(head) or {}, dict(changes)
    prompts, encoder = changes.pop("prompts", None), changes.pop("encoder", None)
    if None not in rows:
        if prompts is not None:
            raise ValueError(
                "expected prompts for new class_names only, got no new name; to word the saved "
                "classes otherwise, call create_model again"
            )
        return changes
    if names is None:
        raise ValueError("expected class_names, since text_match tags from the names, got none")
    new = [name for name, row in zip(names, rows, strict=True) if row is None]
    phrases, templates = phrases_for(new, prompts), templates_in(prompts, source["templates"])
    if encoder is None:
        encoder = str(source["encoder"])
        download = download | _place(source)
    try:
        tower = TextTower(encoder, **download)
    except OSError as error:
        raise OSError(
            f"the new names {new[:5]} need the text tower of {encoder}, which could not be loaded; "
            f"if it has moved, pass encoder= with its name or folder. {error}"
        ) from error
    if not torch.allclose(_mark(tower), torch.tensor(source["mark"]), rtol=0.05, atol=0.005):
        raise ValueError(
            f"expected the text tower that the model was made with, but {tower.name} has other "
            f"weights; pass encoder= with a copy of {source['encoder']} as it was then"
        )
    old = head.get_buffer("label_vectors").cpu().float()
    added = iter(tower.vectors(phrases, templates))
    vectors = torch.stack([next(added) if row is None else old[row] for row in rows])
    return changes | {"label_vectors": vectors}


def _place(options: dict[str, Any]) -> dict[str, Any]:
    """The download's options that say where the weights are, and so are saved. A token is not."""
    return {key: options[key] for key in ("revision", "subfolder") if key in options}


def _mark(tower: TextTower) -> torch.Tensor:
    """A few numbers by which to know this tower again."""
    return tower.embed(["a photo"])[0, :16]
