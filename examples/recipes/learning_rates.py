"""The learning rates that scored best on validation images."""

RESNET, DINOV2 = "resnet18.a1_in1k", "transformers:facebook/dinov2-small"

# Multi-label heads, on frozen features.
MULTI_LABEL = {
    "linear": {RESNET: 1e-2, DINOV2: 1e-3},
    "avg_pool": {RESNET: 1e-2, DINOV2: 3e-3},
    "max_pool": {RESNET: 1e-3, DINOV2: 1e-2},
    "lse_pool": {RESNET: 3e-3, DINOV2: 3e-3},
    "add_gcn": {RESNET: 3e-3, DINOV2: 3e-3},
    "cadm": {RESNET: 3e-3, DINOV2: 3e-3},
    "mladg": {RESNET: 3e-3, DINOV2: 3e-3},
    "interventional": {RESNET: 3e-4, DINOV2: 3e-4},
    "ml_gcn": {RESNET: 1e-3, DINOV2: 1e-3},
    "csra": {RESNET: 1e-3, DINOV2: 1e-3},
    "ml_decoder": {RESNET: 1e-3, DINOV2: 1e-3},
    "query2label": {RESNET: 3e-3, DINOV2: 3e-3},
}
# One label per image, on a ResNet-18 whose last two stages train.
FINE_GRAINED = {"avg_pool": 3e-3, "interventional": 3e-4}
FINE_GRAINED_BACKBONE = 5e-4  # for a CNN; it would ruin a pretrained transformer
UNMEASURED = 3e-3


def multi_label_learning_rate(head: str, *, transformer: bool) -> float:
    """The head's learning rate on the nearer of the two measured backbones."""
    return MULTI_LABEL.get(head, {}).get(DINOV2 if transformer else RESNET, UNMEASURED)
