"""Load the checkpoints that the papers' authors published.

Each function takes a checkpoint's path, or the dict in it, reads the widths from the shapes, and
gives a module in eval mode and in the checkpoint's precision. A file is read with
`weights_only=True`, and may hold NumPy's arrays and numbers besides tensors.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlcls.heads import ADDGCNHead, InterventionalHead
from mlcls.model import Classifier, create_model

__all__ = ["add_gcn_head", "add_gcn_model", "interventional_head"]

Checkpoint = Mapping[str, Any] | str | os.PathLike[str]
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


def add_gcn_head(state_dict: Checkpoint) -> ADDGCNHead:
    """The `official=True` head of an ADD-GCN checkpoint, which may hold a backbone too.

    The authors' COCO classes are in alphabetical order.
    """
    state = _unwrap(state_dict)
    in_channels, num_classes, options = _add_gcn_arguments(state)
    head = ADDGCNHead(in_channels, num_classes, **options)
    _load(head, state, _ADD_GCN)
    return head.eval()


def add_gcn_model(state_dict: Checkpoint, *, img_size: int | tuple[int, int] = 448) -> Classifier:
    """A whole ADD-GCN checkpoint, as a timm ResNet with an `official=True` head.

    The authors train and test at 448 px. That head sums over positions, so another `img_size`
    changes the scale of its logits.
    """
    state = _unwrap(state_dict)
    _, num_classes, options = _add_gcn_arguments(state)
    model = create_model(
        _resnet(state), "add_gcn", num_classes=num_classes, img_size=img_size, **options
    )
    model.backbone.resizing = {"interpolation": "bilinear"}  # the authors', where timm's is bicubic
    _load(model.backbone.model, state, _RESNET)
    _load(model.head, state, _ADD_GCN)
    return model.eval()


def interventional_head(state_dict: Checkpoint) -> InterventionalHead:
    """The head of a CAL checkpoint, which may hold a backbone too.

    CAL predicts with `factual_logits`. Its ResNet has a last-stage stride of 1, so feed this head
    from the same. A checkpoint of `inception_mixed_7c` is refused, since that model takes its
    attention from the features' first channels. Only the backbone's keys tell it apart.
    """
    state = _unwrap(state_dict)
    if any(".branch3x3_2a." in key for key in state):  # in Inception's last two blocks alone
        raise ValueError(
            "expected a checkpoint whose attention layer was trained, got one of "
            "inception_mixed_7c, which takes the features' first channels as its attention; "
            "use one of a ResNet or of inception_mixed_6e"
        )
    num_maps, in_channels = _shape(state, "attentions.conv.weight", "CAL")[:2]
    num_classes = _shape(state, "fc.weight", "CAL")[0]
    head = InterventionalHead(in_channels, num_classes, num_maps=num_maps, dropout=0, prior=None)
    _load(head, state, _CAL)
    return head.eval()


def _read(path: str | os.PathLike[str]) -> Any:
    """CAL keeps NumPy's arrays and numbers in `logs`, under NumPy 1's names if it ran on that."""
    builders = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhiqlefd"}]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed += [(builder, f"{module}.{name}") for name, builder in builders.items()]
    # Leaving the context withdraws its entries, even those that the user had allowed before.
    already = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in allowed if entry not in already]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _unwrap(checkpoint: Checkpoint) -> _State:
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = _read(checkpoint)
    if not isinstance(checkpoint, Mapping):
        raise TypeError(
            f"expected a checkpoint's path or its dict, got {type(checkpoint).__name__}"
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
