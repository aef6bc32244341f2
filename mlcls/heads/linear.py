"""A linear classifier on the backbone's own embedding."""

from typing import NamedTuple

from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls.heads.registry import register_head
from mlcls.layers.classifier import Prior, prior_bias, small_weight
from mlcls.layers.maps import mean_positions


class LinearOutput(NamedTuple):
    """What `LinearHead` returns. An embedding has no positions, so there are no maps.

    Attributes:
        logits: (B, K).
    """

    logits: Tensor


@register_head(
    "linear", reads="embedding", class_axes={"classifier.weight": 0, "classifier.bias": 0}
)
class LinearHead(nn.Module):
    """`linear`: a linear classifier on the backbone's pooled vector.

        z[k] = w[k]·e + b[k]

    e is the class token, the pretrained attention pool, or the mean feature with its norm. From a
    trunk that gives only a map, it is that map's mean.

    Args:
        dropout: On the embedding.
        prior: The share of images with a label, as one number or one per class.

    Shapes:
        embedding (B, E) or features (B, E, H, W) → `LinearOutput`

    Examples:
        >>> import torch
        >>> LinearHead(64, 5)(torch.randn(2, 64)).logits.shape
        torch.Size([2, 5])
    """

    independent_classes = True

    def __init__(
        self, in_channels: int, num_classes: int, *, dropout: float = 0.0, prior: Prior = 0.05
    ) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, num_classes=num_classes)
        self.num_classes = num_classes
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(in_channels, num_classes)
        self.classifier.weight = small_weight(num_classes, in_channels)
        self.classifier.bias = prior_bias(prior, num_classes)

    def forward(self, embedding: Tensor) -> LinearOutput:
        width = self.classifier.in_features
        if getattr(embedding, "ndim", 2) != 2:
            check_features(embedding, width)
            embedding = mean_positions(embedding)
        check_shape("embedding", embedding, "B", width, hint="build it with the backbone's width")
        return LinearOutput(self.classifier(self.dropout(embedding)))
