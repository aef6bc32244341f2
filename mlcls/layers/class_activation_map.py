"""A linear classifier applied at every position."""

from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes
from mlcls.layers.classifier import small_weight
from mlcls.layers.maps import output_maps, score_positions


class ClassActivationMap(nn.Module):
    """One differentiable map per class, with no ReLU and no normalisation.

    Zhou et al., "Learning Deep Features for Discriminative Localization", CVPR 2016.

        M[k,n] = w[k]·x[n]

    Args:
        detach_weight: Send the maps' gradient to the features only, as the authors of attention
            consistency do. `weight` must then be trained through some other path.

    Shapes:
        features (B, D, H, W) → maps (B, K, H, W)

    Examples:
        >>> import torch
        >>> ClassActivationMap(64, 5)(torch.randn(2, 64, 7, 9)).shape
        torch.Size([2, 5, 7, 9])
    """

    def __init__(self, channels: int, num_classes: int, *, detach_weight: bool = False) -> None:
        super().__init__()
        check_sizes(channels=channels, num_classes=num_classes)
        self.channels = channels
        self.detach_weight = detach_weight
        self.weight = small_weight(num_classes, channels)

    def forward(self, features: Tensor, *, with_maps: bool = True) -> Tensor:
        check_features(features, self.channels)
        return output_maps(self, score_positions, features, self.weight, with_maps=with_maps)

    def extra_repr(self) -> str:
        return f"{self.channels}, {len(self.weight)}"
