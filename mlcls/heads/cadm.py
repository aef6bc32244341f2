"""CADM: class-aware disentangled maps and their label vectors."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes
from mlcls._precision import at_least_float32
from mlcls.heads.registry import register_head
from mlcls.layers import ClassActivationMap
from mlcls.layers.classifier import Prior, prior_bias
from mlcls.layers.maps import max_positions, output_maps, score_positions


class CADMOutput(NamedTuple):
    """What `CADMHead` returns.

    Attributes:
        logits: (B, K), the mean of the two streams.
        maps: (B, K, H, W), the class-aware maps A, without dropout.
        label_vectors: (B, K, E), unit vectors for `LabelCorrelationLoss`.
    """

    logits: Tensor
    maps: Tensor
    label_vectors: Tensor


@register_head("cadm", class_axes={"class_maps.weight": 0, "bias": 0})
class CADMHead(nn.Module):
    """`cadm`: two max-pooled streams that share a classifier, and an embedding of each class map.

    "Multi-Label Image Recognition with Joint Class-Aware Map Disentangling and Label Correlation
    Embedding", ICME 2019.

        A[k,n] = θ[k]·x[n]
        z[k]   = (θ[k]·max_n x[n] + max_n A[k,n]) / 2 + b[k]
        a[k]   = normalise(FC₂(ReLU(FC₁(A[k] resampled to grid × grid))))

    Only `LabelCorrelationLoss` trains `embed`. Without that loss, call
    `head.embed.requires_grad_(False)` before wrapping the model in DDP.

    Args:
        grid: The side to which maps are resampled, so that any input size works.
        hidden: The width between FC₁ and FC₂.
        vector_size: E, the width of the label vectors.
        dropout: On the features.
        prior: The share of images with a label, as one number or one per class.
        detach_weight: Keep the classifier out of the gradient of a loss on `maps`.

    Shapes:
        features (B, D, H, W) → `CADMOutput`

    Examples:
        >>> import torch
        >>> CADMHead(64, 5)(torch.randn(2, 64, 7, 9)).label_vectors.shape
        torch.Size([2, 5, 128])
    """

    independent_classes = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        grid: int = 14,
        hidden: int = 256,
        vector_size: int = 128,
        dropout: float = 0.0,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(grid=grid, hidden=hidden, vector_size=vector_size)
        self.num_classes = num_classes
        self.detach_weight = detach_weight
        self.grid = grid
        self.dropout = nn.Dropout(dropout)
        self.class_maps = ClassActivationMap(in_channels, num_classes)
        self.bias = prior_bias(prior, num_classes)
        self.embed = nn.Sequential(
            nn.Linear(grid * grid, hidden), nn.ReLU(), nn.Linear(hidden, vector_size)
        )

    def forward(self, features: Tensor) -> CADMOutput:
        check_features(features, self.class_maps.channels)
        dropped = self.dropout(features)
        maps = self.class_maps(dropped)
        pooled_logits = F.linear(max_positions(dropped), self.class_maps.weight)
        logits = (pooled_logits + max_positions(maps)) / 2 + self.bias

        resampled = F.interpolate(maps, (self.grid, self.grid), mode="bilinear")
        label_vectors = F.normalize(at_least_float32(self.embed(resampled.flatten(2))), dim=-1)
        maps = output_maps(self, score_positions, features, self.class_maps.weight, reuse=maps)
        return CADMOutput(logits, maps, label_vectors)
