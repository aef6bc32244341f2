"""The learning rates that benchmarks.accuracy chose, for the examples and the manual."""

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
# One label per photo, on a ResNet-18 whose last two stages train.
FINE_GRAINED = {"avg_pool": 3e-3, "interventional": 3e-4}
FINE_GRAINED_BACKBONE = 5e-4
UNMEASURED = 3e-3


def multi_label_learning_rate(head: str, backbone: str) -> float:
    """The head's learning rate on the nearer of the two measured backbones."""
    is_transformer = any(word in backbone.lower() for word in ("vit", "dino", "clip", "siglip"))
    return MULTI_LABEL.get(head, {}).get(DINOV2 if is_transformer else RESNET, UNMEASURED)
