"""Part attention, its counterfactual, and bilinear pooling."""

from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_choice, check_features, check_shape, check_sizes
from mlcls._precision import at_least_float32, autocast_off
from mlcls.layers.maps import pool_positions

Intervention = Literal["random", "constant", "shuffle", "reverse"]


class InterventionalAttention(nn.Module):
    """Predict part attention, together with the attention that an intervention puts in its place.

    Chen, Wang and Pan, "Fine-grained image recognition based on interventional attention"; Rao et
    al., "Counterfactual Attention Learning", ICCV 2021.

        A = ReLU(BatchNorm(conv1×1(X)))

    | Intervention | Ā in training | Ā in eval |
    | --- | --- | --- |
    | `"random"` | U(0, 2) for each element | 1 |
    | `"constant"` | 1 | 1 |
    | `"shuffle"` | Another image's A, or 1 for a lone image | 1 |
    | `"reverse"` | max_n A − A | the same |

    Ā carries no gradient, since an intervention cuts its link to the image.

    Args:
        num_maps: M, the number of parts.
        intervention: See the table.

    Shapes:
        features (B, D, H, W) → attention (B, M, H, W), counterfactual (B, M, H, W)

    Examples:
        >>> import torch
        >>> layer = InterventionalAttention(64, 8).eval()
        >>> attention, counterfactual = layer(torch.randn(2, 64, 7, 7))
        >>> counterfactual.unique()
        tensor([1.])
    """

    def __init__(
        self, channels: int, num_maps: int = 32, *, intervention: Intervention = "random"
    ) -> None:
        super().__init__()
        check_sizes(channels=channels, num_maps=num_maps)
        check_choice("intervention", intervention, get_args(Intervention))
        self.intervention = intervention
        self.conv = nn.Conv2d(channels, num_maps, 1, bias=False)
        # The norm hides the weights' size, so small ones turn faster at the classifier's low rate.
        nn.init.normal_(self.conv.weight, std=0.15 / channels**0.5)
        self.norm = nn.BatchNorm2d(num_maps, eps=1e-3)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        check_features(features, self.conv.in_channels)
        attention = self._normalise(self.conv(features)).relu()
        return attention, self._intervene(attention.detach())

    def _normalise(self, scores: Tensor) -> Tensor:
        norm = self.norm
        if isinstance(norm, nn.BatchNorm2d) and scores.numel() == norm.num_features:
            # One image with a 1×1 map has no batch statistics.
            statistics = norm.running_mean, norm.running_var
            return F.batch_norm(scores, *statistics, norm.weight, norm.bias, eps=norm.eps)
        return norm(scores)

    def _intervene(self, attention: Tensor) -> Tensor:
        if self.intervention == "reverse":
            return attention.amax(dim=(2, 3), keepdim=True) - attention
        if self.training and self.intervention == "random":
            return 2 * torch.rand_like(attention)
        if self.training and self.intervention == "shuffle" and attention.shape[0] > 1:
            # One random cycle through the batch, so that no image keeps its own attention.
            order = torch.rand(attention.shape[0], device=attention.device).argsort()
            return attention[order.roll(1)[order.argsort()]]
        return torch.ones_like(attention)


class BilinearAttentionPool(nn.Module):
    """Pool the features under each attention map, into one unit vector per image.

    Hu et al., "See Better Before Looking Closer" (WS-DAN), 2019.

        G[m,d] = (1/N) Σ_n A[m,n]·X[d,n]
        f      = sign(G)·sqrt(|G| + 1e-6), flattened with m slowest, then divided by its L2 norm

    It works and answers in at least float32, as the root's slope near zero is 500.

    Shapes:
        features (B, D, H, W), attention (B, M, H, W) → parts (B, M·D). Several sets of maps,
        (B, S, M, H, W), are pooled at once into (B, S, M·D).

    Examples:
        >>> import torch
        >>> parts = BilinearAttentionPool()(torch.randn(2, 64, 7, 7), torch.rand(2, 8, 7, 7))
        >>> parts.shape
        torch.Size([2, 512])
    """

    def forward(self, features: Tensor, attention: Tensor) -> Tensor:
        check_shape("features", features, "B", "D", "H", "W")
        batch, _, height, width = features.shape
        sets = ["S"] if getattr(attention, "ndim", 4) == 5 else []
        check_shape("attention", attention, batch, *sets, "M", height, width)
        with autocast_off(features):
            pooled = pool_positions(
                at_least_float32(features), attention.flatten(-2).flatten(1, -2)
            )
            pooled = torch.unflatten(pooled, 1, attention.shape[1:-2]) / (height * width)
            pooled = pooled.flatten(-2)
            return F.normalize(pooled.detach().sign() * (pooled.abs() + 1e-6).sqrt(), dim=-1)
