"""Tagging from names: each patch is compared with each label's text vector."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import PureWindowsPath
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls.heads.registry import Options, recipe_of, register_head, registration
from mlcls.labels.graphs import private_label_vectors
from mlcls.layers.classifier import Prior, prior_bias
from mlcls.layers.maps import log_mean_exp, mean_positions, output_maps, score_positions, unit_rms
from mlcls.text import Encoder, Prompts, TextTower, Wording, check_text_tower

# Saved models depend on these. They were chosen on validation photos, with SigLIP 2.
_TEXT_WEIGHTS = 0.8, 0.4  # of a patch and of the whole image
_TEMPERATURE = 2.5
_CHANCE = 1.5  # what the pooling gives for a name that the photo does not show
_STEP = 0.05  # Adam moves all weights equally fast, so this sets how soon labels outweigh names.

_CLASSES_AT_ONCE = 512

# Their mean is what any name's vector has, whatever it means. Being fixed, it ties no class's
# score to the other classes.
_UNRELATED_NAMES = (
    "animal flower fish fruit bread drink basket bag tool engine cable screen guitar sign painting "
    "shelf curtain door wall roof fence bridge street shop garden forest desert sky snow smoke "
    "wood glass plastic face hair crowd jacket vehicle party stain"
)
_NEEDS_NAMES = "expected class_names, since text_match tags from the names, got none"


class TextMatchOutput(NamedTuple):
    """What `TextMatchHead` returns.

    Attributes:
        logits: (B, K).
        maps: (B, K, H, W), the scores S. Pooling them and adding the bias gives the logits.
    """

    logits: Tensor
    maps: Tensor


def _without_absolute_path(options: Options) -> Options:
    """A save may be published, and such a path says who its owner is."""
    source = options.get("source")
    # Windows's rules know the absolute paths of every system.
    if source and PureWindowsPath(source.get("encoder") or "").anchor:
        return options | {"source": {**source, "encoder": None}}
    return options


@register_head(
    "text_match",
    reads="text_space",
    class_axes={"label_vectors": 0, "weight": 0, "trust": 0, "bias": 0},
    upgrade=_without_absolute_path,
)
class TextMatchHead(nn.Module):
    """`text_match`: tags from the names alone, and improves with every label.

    This is MLADG's label-guided attention, with label vectors e from the backbone's own text
    tower. With the patches u and the whole image g each at a root mean square of 1:

        t[k]   = unit(e[k] − reference)
        S[k,n] = (0.8·a[k]·t[k] + w[k])·u[n] + (0.4·a′[k]·t[k] + w′[k])·g + w″[k]·mean_m u[m]
        z[k]   = log(mean_n exp(2.5·S[k,n])) / 2.5 + b[k]

    Training starts from a = 1 and w = 0, with b such that a logit above 0 means that the label is
    there. w is 0.05 times `weight`, so it outweighs the names only as labels accumulate. Classes
    share no weights, so none depends on which others are listed. `create_model` fills in the
    vectors, the reference and the source from `class_names`.

    Args:
        in_channels: D, the width of the features.
        num_classes: K.
        label_vectors: (K, E), as `mlcls.labels.text_vectors` gives them. A class whose vector is
            the reference learns from labels alone, as all do without vectors.
        reference: (E,), the mean vector of unrelated names: what all text has in common.
        projection: (E, D), which takes the features to the text's space, as CLIP needs.
        source: A record of the text tower and the wording, for adding names later.
        dropout: The share of the patches' channels dropped.
        prior: The share of images with a label, as one number or one per class. A higher one
            names the label more readily.
        detach_weight: Keep the classifier out of the gradient of a loss on `maps`.

    Shapes:
        [whole image (B, D, 1, 1), patches (B, D, H, W)] → `TextMatchOutput`. Given the patches
        alone, their mean stands for the whole image.

    Examples:
        >>> TextMatchHead(64, 5)(torch.randn(2, 64, 7, 9)).maps.shape
        torch.Size([2, 5, 7, 9])
    """

    independent_classes = True
    label_vectors: Tensor
    reference: Tensor
    projection: Tensor | None

    def __init__(
        self,
        in_channels: int | Sequence[int],
        num_classes: int,
        *,
        label_vectors: Tensor | None = None,
        reference: Tensor | None = None,
        projection: Tensor | None = None,
        source: Mapping[str, object] | None = None,
        dropout: float = 0.0,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels[-1] if isinstance(in_channels, Sequence) else in_channels
        check_sizes(in_channels=self.in_channels, num_classes=num_classes)
        self.num_classes = num_classes
        self.detach_weight = detach_weight
        width = self.in_channels
        if projection is not None:
            check_shape("projection", projection, "E", width)
            width = len(projection)
        named = label_vectors is not None
        if label_vectors is None:
            label_vectors = torch.randn(num_classes, width)
        label_vectors = private_label_vectors(label_vectors, num_classes)
        hint = "they must come from the backbone's own text tower"
        check_shape("label_vectors", label_vectors, num_classes, width, hint=hint)
        reference = torch.zeros(width) if reference is None else reference
        check_shape("reference", reference, width, hint=hint)
        self.register_buffer("label_vectors", label_vectors)
        for name, given in (("reference", reference), ("projection", projection)):
            kept = given if given is None else given.detach().to(label_vectors, copy=True)
            self.register_buffer(name, kept)
        self.weight = nn.Parameter(torch.zeros(num_classes, 3, width))  # w, w′ and w″
        self.trust = nn.Parameter(torch.full((num_classes, 2), 0.0 if named else -3.0))  # log a, a′
        self.bias = nn.Parameter(prior_bias(prior, num_classes).detach() - _CHANCE * named)
        self.dropout = nn.Dropout2d(dropout)

    def forward(
        self, features: Tensor | Sequence[Tensor], *, with_maps: bool = True
    ) -> TextMatchOutput:
        parts = list(features) if isinstance(features, Sequence) else [features]
        for part in parts:
            check_features(part, self.in_channels)
        views = [self._unit(mean_positions(parts[0])[:, :, None, None]), self._unit(parts[-1])]
        text = F.normalize(self.label_vectors - self.reference, dim=1)
        on_patch, on_image, on_mean = (_STEP * self.weight).unbind(dim=1)
        patch_trust, image_trust = self.trust.exp().split(1, dim=1)
        on_patch = on_patch.addcmul(patch_trust, text, value=_TEXT_WEIGHTS[0])
        on_image = on_image.addcmul(image_trust, text, value=_TEXT_WEIGHTS[1])
        weights = on_patch, on_image, on_mean
        dropped = [views[0], self.dropout(views[1])]
        if with_maps:
            maps = _score(dropped, *weights)
            pooled = _pool(maps)
        else:  # so that thousands of classes never have their maps at once
            blocks = zip(*(weight.split(_CLASSES_AT_ONCE) for weight in weights), strict=True)
            maps, pooled = None, torch.cat([_pool(_score(dropped, *block)) for block in blocks], 1)
        maps = output_maps(self, _score, views, *weights, reuse=maps, with_maps=with_maps)
        return TextMatchOutput(pooled + self.bias, maps)

    def _unit(self, features: Tensor) -> Tensor:
        if self.projection is not None:
            features = score_positions(features, self.projection)
        return unit_rms(features)


def _score(views: list[Tensor], on_patch: Tensor, on_image: Tensor, on_mean: Tensor) -> Tensor:
    image, patches = views
    context = F.linear(image.flatten(1), on_image).addmm(mean_positions(patches), on_mean.T)
    return score_positions(patches, on_patch) + context[:, :, None, None]


def _pool(maps: Tensor) -> Tensor:
    return log_mean_exp(maps.flatten(2), _TEMPERATURE)


def options_for_names(
    encoder: Encoder,
    names: Sequence[str] | None,
    prompts: Prompts,
    *,
    pretrained: bool | None,
    download: Options,
    options: Options,
) -> Options:
    """What the text tower adds to the `options` of a new head. Checks come before the download."""
    if names is None:
        raise ValueError(_NEEDS_NAMES)
    check_text_tower(encoder, **download)
    if isinstance(encoder, str) and not pretrained:
        raise ValueError(
            "expected pretrained=True, since with random weights text_match cannot read the names"
        )
    if given := sorted(options.keys() & {"label_vectors", "reference", "projection", "source"}):
        raise TypeError(f"expected the text tower to give {given}; change the wording with prompts")
    wording = Wording.parse(prompts, names)
    wording.refuse_negations(names)
    tower = TextTower(encoder, **download)
    vectors = tower.read(names, wording)
    unrelated = zip(cycle(wording.templates), _UNRELATED_NAMES.split())
    reference = tower.embed([template.replace("{}", name) for template, name in unrelated]).mean(0)
    projection = getattr(tower.model, "visual_projection", None)
    source = {"encoder": tower.name, **_place(download), "mark": _mark(tower).tolist()}
    return {
        "label_vectors": torch.stack([vectors.get(name, reference) for name in names]),
        "reference": reference,
        "projection": projection and projection.weight,
        "source": source | wording._asdict(),
    }


def source_of(head: nn.Module) -> Options | None:
    """Where the label vectors came from, if this is a head that knows its classes by name."""
    recipe = recipe_of(head)
    if recipe and registration(recipe.name).backbone_options(recipe.options)["text_space"]:
        return recipe.options.get("source")
    return None


def changes_for_names(
    head: nn.Module,
    names: Sequence[str] | None,
    rows: Sequence[int | None],
    changes: Options,
    download: Options,
) -> Options:
    """The changes, with vectors for new and reworded names in place of `prompts` and `encoder`."""
    source, changes = source_of(head) or {}, dict(changes)
    prompts, encoder = changes.pop("prompts", None), changes.pop("encoder", None)
    if None not in rows and prompts is None:
        return changes
    if names is None:
        raise ValueError(_NEEDS_NAMES)
    templates, given = Wording.parse(prompts, names, source["templates"])
    saved = {name: row for name, row in zip(names, rows, strict=True) if row is not None}
    before = {name: text for name, text in source.get("descriptions", {}).items() if name in saved}
    wording = Wording(templates, before | given)
    kept = {name: row for name, row in saved.items() if name not in given}
    if not (unread := [name for name in names if name not in kept]):
        raise ValueError(
            "expected prompts for new names, or a dict of the saved classes to reword, got no new "
            "name; to give all classes other templates, call create_model again"
        )
    wording.refuse_negations(unread)
    vectors = _tower_again(source, encoder, download).read(unread, wording, beside=list(kept))
    old, reference = (head.get_buffer(key).cpu().float() for key in ("label_vectors", "reference"))
    vectors |= {name: old[row] for name, row in kept.items()}
    return changes | {
        "label_vectors": torch.stack([vectors.get(name, reference) for name in names]),
        "source": source | {"descriptions": wording.descriptions},
    }


def _tower_again(source: Options, encoder: Encoder | None, download: Options) -> TextTower:
    if encoder is None:
        encoder, download = source["encoder"], download | _place(source)
    if encoder is None:
        raise ValueError(
            "new words need the text tower, which came from a folder whose path is not saved; "
            "pass encoder= with that folder"
        )
    try:
        tower = TextTower(encoder, **download)
    except OSError as error:
        raise OSError(
            f"new words need the text tower of {encoder}, which could not be loaded; "
            f"if it has moved, pass encoder= with its name or folder. {error}"
        ) from error
    if not torch.allclose(_mark(tower), torch.tensor(source["mark"]), rtol=0.05, atol=0.005):
        raise ValueError(
            f"expected the text tower that the model was made with, but {tower.name} has other "
            "weights; pass encoder= with a copy of it as it was then"
        )
    return tower


def _place(options: Options) -> Options:
    """The download's options that say where the weights are, and so are saved. A token is not."""
    return {key: options[key] for key in ("revision", "subfolder") if key in options}


def _mark(tower: TextTower) -> Tensor:
    """A few numbers by which to know this tower again."""
    return tower.embed(["a photo"])[0, :16]
