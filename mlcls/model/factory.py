"""A model from the names of its backbone and its head."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from mlcls._checks import check_sizes, checked_class_names
from mlcls.backbone import DOWNLOAD_OPTIONS, Backbone, backbone_for, insert_fused_attention
from mlcls.heads.registry import create_head, registration
from mlcls.heads.text_match import options_for_names
from mlcls.inference import Decisions
from mlcls.layers.label_rules import Implies, LabelRules, OneOf
from mlcls.model._transfer import rules_for
from mlcls.model.classifier import Classifier
from mlcls.text import Prompts


def create_model(
    backbone: str | nn.Module,
    head: str | type[nn.Module] = "avg_pool",
    *,
    num_classes: int | None = None,
    pretrained: bool | None = None,
    img_size: int | tuple[int, int] | None = None,
    backbone_kwargs: dict[str, Any] | None = None,
    fused_attention: bool = False,
    class_names: Iterable[str] | None = None,
    single_label: bool = False,
    prompts: Prompts = None,
    tiles: int | None = None,
    implies: Implies | None = None,
    one_of: OneOf | None = None,
    **head_kwargs: Any,
) -> Classifier[Backbone]:
    """Put a head on a backbone of timm or transformers.

    Args:
        backbone: A timm name, `"transformers:owner/name"`, a model of either library, or a
            `Backbone`. A model is copied, and the result takes its device and precision.
        head: One of `list_heads()`, or a class that takes `(in_channels, num_classes)`. One that
            is not registered is saved as weights alone, and `from_pretrained` needs `head=`.
        num_classes: The number of logits, K. It follows from `class_names`, if those are given.
        pretrained: Load the pretrained weights for the name.
        img_size: The side, or height and width, of the images. `transform` and `predict` use it,
            and timm's ViTs and Swins need it for any size but their own.
        backbone_kwargs: Options for `timm.create_model`, such as `in_chans`, or for transformers.
        fused_attention: Add `FusedAttention` after every residual block.
        class_names: One name for each class. They are saved with the model.
        single_label: Each image has exactly one class, so `predict` uses a softmax.
        prompts: For `text_match`, which reads the names with the backbone's text tower: templates,
            descriptions of some classes, or both, as in `mlcls.labels.text_vectors`. A class that
            is described as None learns from labels alone.
        tiles: Predict from the whole image and `tiles` × `tiles` overlapping windows, which finds
            small things and costs a pass for each. The default is 1, the whole image alone.
        implies: For a class, those that hold whenever it does, as in `{"dog": ["animal"]}`.
        one_of: Groups of classes, of each of which exactly one holds. These and `implies` become
            `model.rules`, a `mlcls.layers.LabelRules` that all predicted labels obey.
        **head_kwargs: Options of the head.

    Returns:
        A model in training mode, from `(B, C, H, W)` images to the head's output.

    Examples:
        >>> import torch
        >>> from mlcls import create_model
        >>> model = create_model("resnet18", "max_pool", num_classes=20)
        >>> model(torch.rand(2, 3, 64, 64)).logits.shape
        torch.Size([2, 20])
    """
    kind, backbone_kwargs = registration(head), backbone_kwargs or {}
    kind.check_options(head_kwargs)
    download = {key: backbone_kwargs[key] for key in backbone_kwargs.keys() & DOWNLOAD_OPTIONS}
    reads = kind.backbone_options(head_kwargs)
    if prompts is not None and not reads["text_space"]:
        raise TypeError(
            f"expected prompts for text_match only, got them for {kind.name}; a head that has "
            "label_vectors takes mlcls.labels.text_vectors(class_names, encoder, prompts=...)"
        )
    if class_names is not None:
        class_names = checked_class_names(class_names, num_classes, to_look_up=True)
        num_classes = len(class_names)
    if num_classes is None:
        raise TypeError("expected num_classes or class_names, got neither")
    check_sizes(num_classes=num_classes)
    rules = rules_for(class_names, implies, one_of)
    if isinstance(rules, LabelRules):
        Decisions(single_label=bool(single_label), rules=rules).check_kind()
    if backbone_kwargs.get("global_pool") and not reads["embedding"]:
        warnings.warn(
            f"{kind.name} reads the feature map and pools it itself, whatever global_pool says; "
            'head="linear" reads what the backbone pools',
            stacklevel=2,
        )
    if reads["text_space"]:
        head_kwargs |= options_for_names(
            backbone,
            class_names,
            prompts,
            pretrained=pretrained,
            download=download,
            options=head_kwargs,
        )
    trunk = backbone_for(
        backbone, reads, pretrained=pretrained, img_size=img_size, **backbone_kwargs
    )
    if fused_attention:
        insert_fused_attention(trunk)
    built_head = create_head(head, trunk.channels, num_classes, **head_kwargs)
    built_head.to(weight := next(trunk.parameters()))
    model = Classifier(trunk, built_head, class_names=class_names, single_label=single_label)
    model.rules = rules.to(weight.device)
    if tiles is not None:
        model.tiles = tiles
    return model.train()
