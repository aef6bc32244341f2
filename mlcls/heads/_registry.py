"""Heads by name."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from torch import nn

from mlcls._checks import check_choice
from mlcls.heads.add_gcn import ADDGCNHead
from mlcls.heads.cadm import CADMHead
from mlcls.heads.csra import CSRAHead
from mlcls.heads.interventional import InterventionalHead
from mlcls.heads.ml_decoder import MLDecoderHead
from mlcls.heads.ml_gcn import MLGCNHead
from mlcls.heads.mladg import MLADGHead
from mlcls.heads.pooling import AvgPoolHead, MaxPoolHead
from mlcls.heads.query2label import Query2LabelHead

HEADS: dict[str, type[nn.Module]] = {
    "avg_pool": AvgPoolHead,
    "max_pool": MaxPoolHead,
    "add_gcn": ADDGCNHead,
    "cadm": CADMHead,
    "mladg": MLADGHead,
    "interventional": InterventionalHead,
    "ml_gcn": MLGCNHead,
    "csra": CSRAHead,
    "ml_decoder": MLDecoderHead,
    "query2label": Query2LabelHead,
}


def list_heads() -> list[str]:
    """The names that `create_head` and `create_model` accept.

    Examples:
        >>> list_heads()[:3]
        ['avg_pool', 'max_pool', 'add_gcn']
    """
    return list(HEADS)


def create_head(
    name: str, in_channels: int | Sequence[int], num_classes: int, **kwargs: Any
) -> nn.Module:
    """Build a head by name.

    Args:
        name: One of `list_heads()`.
        in_channels: The width of the features. `mladg` also takes the widths of several stages.
        num_classes: K.
        **kwargs: The options of that head's class in `mlcls.heads`.

    Examples:
        >>> import torch
        >>> create_head("add_gcn", 64, 5, width=32)(torch.randn(2, 64, 7, 7)).logits.shape
        torch.Size([2, 5])
    """
    check_choice("head", name, HEADS)
    options = list(signature(HEADS[name]).parameters)[2:]
    if unknown := [key for key in kwargs if key not in options]:
        raise TypeError(
            f"expected options of {name} ({', '.join(options)}), got {unknown}; timm's options, "
            "such as in_chans, go in create_model's backbone_kwargs"
        )
    return HEADS[name](in_channels, num_classes, **kwargs)


def stages_for(name: str, head_kwargs: Mapping[str, Any]) -> int:
    """How many backbone stages this head reads."""
    check_choice("head", name, HEADS)
    return 3 if name == "mladg" and head_kwargs.get("multi_level", True) else 1
