"""CADM's label correlation embedding loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32
from mlcls.losses._base import Reduction, TargetLoss, checked_reduction, reduce


class LabelCorrelationLoss(TargetLoss):
    """Pull the vectors of an image's labels together, and push all others away from them.

    "Multi-Label Image Recognition with Joint Class-Aware Map Disentangling and Label Correlation
    Embedding", ICME 2019. The formula is **reconstructed** from the paper's prose. With S the
    image's positive labels and ā their mean vector:

        L = mean_{k∈S} ‖a[k] − ā‖² + mean_{k∉S} max(margin − ‖a[k] − ā‖², 0)

    An image without positives gives 0, and unknown labels join neither term. A soft target y counts
    as y in the first term and in ā, and as 1 − y in the second. Add 0.03·L to the BCE. That
    weight is our choice: larger ones cost accuracy on validation images.

    Args:
        margin: The squared distance beyond which an absent label costs nothing. 0 leaves out the
            push, and keeps the pull, the only objective that the paper's text gives.
        balanced: Average each term over its labels, as above. False sums them; the many absent
            labels then outweigh the few present ones.
        ignore_index: The target value that marks an unknown label.
        reduction: As for `BCELoss`.

    Shapes:
        label_vectors (B, K, E), target (B, K) → a scalar, or (B, K) with `"none"`

    Examples:
        >>> import torch
        >>> vectors = torch.tensor([[[1.0, 0], [0, 1], [0.5, 0.5]]])
        >>> LabelCorrelationLoss()(vectors, torch.tensor([[1, 1, 0]]))
        tensor(1.5000)
        >>> LabelCorrelationLoss(balanced=False)(vectors, torch.tensor([[1, 1, 0]]))
        tensor(2.)
        >>> LabelCorrelationLoss(margin=0)(vectors, torch.tensor([[1, 1, 0]]))
        tensor(0.5000)
    """

    def __init__(
        self,
        *,
        margin: float = 1.0,
        balanced: bool = True,
        ignore_index: int | None = None,
        reduction: Reduction = "batchmean",
    ) -> None:
        super().__init__(ignore_index)
        if not 0 <= margin < torch.inf:
            raise ValueError(f"expected a finite margin of at least 0, got {margin}")
        self.margin = margin
        self.balanced = balanced
        self.reduction = checked_reduction(reduction)

    def forward(self, label_vectors: Tensor, target: Tensor) -> Tensor:
        check_shape("label_vectors", label_vectors, "B", "K", "E", hint="pass out.label_vectors")
        vectors = at_least_float32(label_vectors)
        present, absent = self._read_sides(target, vectors)

        positives = present.sum(dim=1, keepdim=True)
        shares = present / positives.masked_fill(positives == 0, 1)
        centre = (shares[..., None] * vectors).sum(dim=1, keepdim=True).expand_as(vectors)
        distance = F.mse_loss(vectors, centre, reduction="none").sum(dim=-1)
        terms = self._weights(present) * distance
        if self.margin:
            push = self._weights(absent) * (positives > 0)
            terms = terms + push * (self.margin - distance).relu()
        if self.reduction == "mean":
            return terms.sum() / (present + absent).sum().clamp_min(1)
        return reduce(terms, self.reduction)

    def _weights(self, side: Tensor) -> Tensor:
        return side / side.sum(dim=1, keepdim=True).clamp_min(1) if self.balanced else side
