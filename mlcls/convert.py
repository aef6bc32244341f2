"""Load the checkpoints that the papers' authors published.

Each function takes what `torch.load(path, map_location="cpu")` returns, reads the widths from the
shapes, and gives a module in eval mode and in the checkpoint's precision.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from mlcls.heads import ADDGCNHead, InterventionalHead
from mlcls.model import Classifier, create_model

__all__ = ["add_gcn_head", "add_gcn_model", "interventional_head"]

_State = dict[str, Tensor]

# The authors' names and ours, for a tensor or a whole module.
_ADD_GCN = {
    "fc.weight": "class_maps.weight",
    "conv_transform": "attention.transform",
    "gcn.static_adj.0.weight": "static.adjacency",
    "gcn.static_weight.0": "static.transform",
    "gcn.conv_global": "dynamic.context",
    "gcn.bn_global": "dynamic.norm",
    "gcn.conv_create_co_mat": "dynamic.edges",
    "gcn.dynamic_weight": "dynamic.transform",
    "last_linear": "classifier",
}
_CAL = {
    "attentions.conv": "attention.conv",
    "attentions.bn": "attention.norm",
    "fc.weight": "weight",
}
_RESNET = {
    "features.0": "conv1",
    "features.1": "bn1",
    **{f"features.{stage + 3}": f"layer{stage}" for stage in (1, 2, 3, 4)},
}
_RESNET_BY_THIRD_STAGE = {6: "resnet50", 23: "resnet101", 36: "resnet152"}


def add_gcn_head(state_dict: Mapping[str, Any]) -> ADDGCNHead:
    """The `official=True` head of an ADD-GCN checkpoint, which may hold a backbone too.

    The authors' COCO classes are in alphabetical order.
    """
    state = _unwrap(state_dict)
    in_channels, num_classes, options = _add_gcn_arguments(state)
    head = ADDGCNHead(in_channels, num_classes, **options)
    _load(head, state, _ADD_GCN)
    return head.eval()


def add_gcn_model(state_dict: Mapping[str, Any]) -> Classifier:
    """A whole ADD-GCN checkpoint, as a timm ResNet with an `official=True` head."""
    state = _unwrap(state_dict)
    _, num_classes, options = _add_gcn_arguments(state)
    model = create_model(_resnet(state), "add_gcn", num_classes=num_classes, **options)
    _load(model.backbone.model, state, _RESNET)
    _load(model.head, state, _ADD_GCN)
    return model.eval()


def interventional_head(state_dict: Mapping[str, Any]) -> InterventionalHead:
    """The head of a CAL checkpoint, which may hold a backbone too.

    CAL predicts with `factual_logits`. Its ResNet has a last-stage stride of 1, so feed this head
    from the same.
    """
    state = _unwrap(state_dict)
    num_maps, in_channels = _shape(state, "attentions.conv.weight", "CAL")[:2]
    num_classes = _shape(state, "fc.weight", "CAL")[0]
    head = InterventionalHead(in_channels, num_classes, num_maps=num_maps, dropout=0, prior=None)
    _load(head, state, _CAL)
    return head.eval()


def _unwrap(checkpoint: Mapping[str, Any]) -> _State:
    if not isinstance(checkpoint, Mapping):
        raise TypeError(
            f"expected a state dict, got {type(checkpoint).__name__}; "
            'pass torch.load(path, map_location="cpu")'
        )
    state = checkpoint.get("state_dict", checkpoint)
    return {key.removeprefix("module."): value for key, value in state.items()}


def _shape(state: _State, key: str, project: str) -> tuple[int, ...]:
    if key not in state:
        raise ValueError(f"expected a checkpoint of {project}, with {key!r}, got {list(state)[:5]}")
    return tuple(state[key].shape)


def _add_gcn_arguments(state: _State) -> tuple[int, int, dict[str, Any]]:
    width, in_channels = _shape(state, "conv_transform.weight", "ADD-GCN")[:2]
    num_classes = _shape(state, "fc.weight", "ADD-GCN")[0]
    return in_channels, num_classes, {"width": width, "official": True}


def _resnet(state: _State) -> str:
    depth = sum(key.startswith("features.6.") and key.endswith(".conv3.weight") for key in state)
    if depth not in _RESNET_BY_THIRD_STAGE:
        raise ValueError(
            f"expected a ResNet-50, -101 or -152 under 'features', got {depth} bottlenecks in its "
            "third stage; add_gcn_head loads the head alone"
        )
    return _RESNET_BY_THIRD_STAGE[depth]


def _load(module: nn.Module, state: _State, names: Mapping[str, str]) -> None:
    """Fill every tensor of `module`, which the authors may store with trailing axes of size 1."""
    their_prefixes = {ours: theirs for theirs, ours in names.items()}
    renamed = {}
    for key, wanted in module.state_dict().items():
        prefix = next(ours for ours in their_prefixes if f"{key}.".startswith(f"{ours}."))
        their_key = their_prefixes[prefix] + key.removeprefix(prefix)
        if key.endswith("num_batches_tracked"):  # Checkpoints of early PyTorch lack it.
            renamed[key] = state.get(their_key, wanted)
            continue
        if their_key not in state:
            raise ValueError(f"expected {their_key!r} in the checkpoint; it seems incomplete")
        value = state[their_key]
        if value.shape[: wanted.ndim] != wanted.shape or value.numel() != wanted.numel():
            raise ValueError(
                f"expected {their_key!r} of shape {tuple(wanted.shape)} to fit the other weights, "
                f"got {tuple(value.shape)}"
            )
        renamed[key] = value.reshape(wanted.shape)
    module.to(next(iter(renamed.values())).dtype).load_state_dict(renamed)
