"""Tagging from names: each patch is compared with each label's text vector."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls.heads.registry import register_head
from mlcls.labels.graphs import private_label_vectors
from mlcls.layers.classifier import Prior, prior_bias
from mlcls.layers.maps import log_mean_exp, output_maps, score_positions, unit_rms

# Saved models depend on these. They were chosen on validation photos, with SigLIP 2.
_TEXT_WEIGHTS = 0.8, 0.4  # of a patch and of the whole image
_TEMPERATURE = 2.5
_CHANCE = 1.5  # what the pooling gives for a name that the photo does not show
_STEP = 0.05  # Adam moves all weights equally fast, so this sets how soon labels outweigh names.

_CLASSES_AT_ONCE = 512


class TextMatchOutput(NamedTuple):
    """What `TextMatchHead` returns.

    Attributes:
        logits: (B, K).
        maps: (B, K, H, W), the scores S. Pooling them and adding the bias gives the logits.
    """

    logits: Tensor
    maps: Tensor


@register_head(
    "text_match",
    reads="text_space",
    class_axes={"label_vectors": 0, "weight": 0, "trust": 0, "bias": 0},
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
        label_vectors: (K, E), as `mlcls.labels.text_vectors` gives them. Without them the head
            learns from labels alone.
        reference: (E,), the mean vector of unrelated names: what all text has in common.
        projection: (E, D), which takes the features to the text's space, as CLIP needs.
        source: A record of the text tower and the templates, for adding names later.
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
        self.source = source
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
        views = [self._unit(parts[0].mean(dim=(2, 3), keepdim=True)), self._unit(parts[-1])]
        text = F.normalize(self.label_vectors - self.reference, dim=1)
        on_patch, on_image, on_mean = (_STEP * self.weight).unbind(dim=1)
        on_patch = on_patch + _TEXT_WEIGHTS[0] * self.trust[:, :1].exp() * text
        on_image = on_image + _TEXT_WEIGHTS[1] * self.trust[:, 1:].exp() * text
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
    context = F.linear(image.flatten(1), on_image) + F.linear(patches.mean(dim=(2, 3)), on_mean)
    return score_positions(patches, on_patch) + context[:, :, None, None]


def _pool(maps: Tensor) -> Tensor:
    return log_mean_exp(maps.flatten(2), _TEMPERATURE)
