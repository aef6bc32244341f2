"""A backbone joined to a head."""

import os
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from mlcls import _recipe, _saving
from mlcls._checks import check_choice, check_sizes
from mlcls._insertion import insert_fused_attention, inserted_attention
from mlcls.backbone import Backbone
from mlcls.heads import list_heads
from mlcls.heads._registry import stages_for

__all__ = ["Classifier", "create_model", "insert_fused_attention"]


class Classifier(nn.Module):
    """Any backbone followed by any head: `head(backbone(images))`.

    Args:
        backbone: A module from images to features, such as a `Backbone` or a torchvision trunk.
        head: A module from those features to logits, or to a tuple that starts with them.
        class_names: One name for each logit. They are saved with the model.

    Examples:
        >>> import torch, torchvision
        >>> from mlcls import Classifier, create_head
        >>> trunk = torchvision.models.mobilenet_v3_small().features
        >>> model = Classifier(trunk, create_head("avg_pool", 576, 20))
        >>> model(torch.rand(2, 3, 64, 64)).logits.shape
        torch.Size([2, 20])
    """

    def __init__(
        self, backbone: nn.Module, head: nn.Module, *, class_names: Iterable[str] | None = None
    ) -> None:
        super().__init__()
        for name, part in (("backbone", backbone), ("head", head)):
            if not isinstance(part, nn.Module):
                raise TypeError(
                    f"expected {name} to be a module, got {type(part).__name__}; "
                    "mlcls.create_model builds a model from names"
                )
        self.backbone: Any = backbone
        self.head: Any = head
        self.class_names = _checked_names(class_names, head)

    def forward(self, images: Tensor) -> Any:
        return self.head(self.backbone(images))

    def logits_only(self) -> nn.Module:
        """This model, with the same weights, as a module that returns a plain `(B, K)` tensor.

        Use it for export, and with tools that expect an ordinary classifier.
        """
        return _LogitsOnly(self)

    def param_groups(
        self, lr: float, *, backbone_lr: float | None = None, weight_decay: float = 0.01
    ) -> list[dict[str, Any]]:
        """Groups for an optimiser, with a lower rate for the backbone.

        Norms, biases and whatever a module lists in `no_weight_decay()`, such as a ViT's position
        embedding, get no weight decay. Frozen parameters and empty groups are left out.

        Args:
            lr: The rate of the head and of inserted attention, neither of which is pretrained.
            backbone_lr: The rate of the backbone. The default is a tenth of `lr`.
            weight_decay: The decay of the other weights. The default suits AdamW.

        Returns:
            Up to four groups, each with a `"name"`: `backbone`, `backbone_no_decay`, `head` and
            `head_no_decay`, in that order.
        """
        backbone_lr = lr / 10 if backbone_lr is None else backbone_lr
        if not all(value >= 0 for value in (lr, backbone_lr, weight_decay)):
            raise ValueError(
                f"expected no negative rate, got {lr=}, {backbone_lr=} and {weight_decay=}"
            )
        pretrained = set(self.backbone.parameters())
        for attention in inserted_attention(self.backbone):
            pretrained -= set(attention.parameters())
        undecayed = _undecayed_parameters(self)
        groups: dict[str, dict[str, Any]] = {
            part + suffix: {"name": part + suffix, "params": [], "lr": rate, "weight_decay": decay}
            for part, rate in (("backbone", backbone_lr), ("head", lr))
            for suffix, decay in (("", weight_decay), ("_no_decay", 0.0))
        }
        for parameter in self.parameters():
            if parameter.requires_grad:
                part = "backbone" if parameter in pretrained else "head"
                suffix = "_no_decay" if parameter in undecayed else ""
                groups[part + suffix]["params"].append(parameter)
        return [group for group in groups.values() if group["params"]]

    @torch.inference_mode(False)
    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors`, from which `from_pretrained` rebuilds it.

        The model is first rebuilt from its config and compared on one image, so that whatever
        would not load is refused now. A save that fails leaves the previous one as it was.

        Args:
            save_directory: The folder, which is made if need be. Its other files are kept.
        """
        names = _checked_names(self.class_names, self.head)
        _saving.save(self, names, save_directory)

    @classmethod
    @torch.inference_mode(False)
    def from_pretrained(
        cls,
        dir_or_hub_id: str | os.PathLike[str],
        *,
        num_classes: int | None = None,
        class_names: Iterable[str] | None = None,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        **head_kwargs: Any,
    ) -> "Classifier":
        """Load what `save_pretrained` wrote, in eval mode, on the CPU, in the saved precision.

        Args:
            dir_or_hub_id: A folder or, as a string, the id of a Hugging Face Hub repository.
            num_classes: Another number of classes, for transfer. The head's layers whose shapes
                depend on it start afresh, and all other weights are kept.
            class_names: Names to replace the saved ones.
            revision: For a Hub id, the branch, tag or commit.
            cache_dir: For a Hub id, where downloads are kept.
            token: For a Hub id, the access token.
            local_files_only: For a Hub id, use only what has been downloaded before.
            **head_kwargs: Options to replace the saved ones, such as a new `graph`.

        Examples:
            >>> from tempfile import TemporaryDirectory
            >>> from mlcls import Classifier, create_model
            >>> model = create_model("test_resnet", num_classes=2, class_names=["cat", "dog"])
            >>> with TemporaryDirectory() as folder:
            ...     model.save_pretrained(folder)
            ...     Classifier.from_pretrained(folder).class_names
            ['cat', 'dog']
        """
        if num_classes is not None:
            check_sizes(num_classes=num_classes)
        folder = _saving.locate(
            dir_or_hub_id,
            revision=revision,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
        )
        backbone, head, saved_names = _saving.load(folder)
        if num_classes == head.num_classes and class_names is not None:
            class_names = _checked_names(class_names, head)
            if saved_names not in (None, class_names):
                warnings.warn(
                    f"the saved model has {num_classes} classes too, so its trained classes are "
                    "only renamed. For new classes, call create_model(model.backbone, ...); to "
                    "rename them without this warning, leave out num_classes",
                    stacklevel=3,
                )
        if num_classes is None or num_classes == head.num_classes:
            num_classes = head.num_classes
            class_names = saved_names if class_names is None else class_names
        if head_kwargs or num_classes != head.num_classes:
            head = _recipe.adapt_head(head, backbone, num_classes, head_kwargs)
        return cls(backbone, head, class_names=class_names).eval()


def create_model(
    backbone: str | nn.Module,
    head: str = "avg_pool",
    *,
    num_classes: int,
    pretrained: bool = False,
    img_size: int | tuple[int, int] | None = None,
    backbone_kwargs: dict[str, Any] | None = None,
    fused_attention: bool = False,
    class_names: Iterable[str] | None = None,
    **head_kwargs: Any,
) -> Classifier:
    """Put a head on a timm backbone.

    Args:
        backbone: A timm name, a timm model or a `Backbone`. A model is copied, and the result
            takes its device and precision.
        head: One of `list_heads()`.
        num_classes: The number of logits, K.
        pretrained: Load timm's pretrained weights for the name.
        img_size: The side, or height and width, of the images. Models with a fixed input size,
            such as ViT and Swin, need it for any size but their own.
        backbone_kwargs: Options for `timm.create_model`, such as `in_chans`.
        fused_attention: Add `FusedAttention` after every residual block.
        class_names: One name for each class. They are saved with the model.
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
    check_choice("head", head, list_heads())
    check_sizes(num_classes=num_classes)
    source = backbone if isinstance(backbone, Backbone) else None
    trunk = Backbone(
        source.model if source else backbone,
        pretrained=pretrained,
        img_size=source.input_size[1:] if source and img_size is None else img_size,
        num_stages=stages_for(head, head_kwargs),
        **(backbone_kwargs or {}),
    )
    if source:
        trunk.mean, trunk.std, trunk.resizing = source.mean, source.std, dict(source.resizing)
    if fused_attention:
        insert_fused_attention(trunk)
    built_head = _recipe.build_head(head, trunk, num_classes, head_kwargs)
    return Classifier(trunk, built_head, class_names=class_names).train()


class _LogitsOnly(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images)
        return output if isinstance(output, Tensor) else output[0]


def _checked_names(class_names: Iterable[str] | None, head: nn.Module) -> list[str] | None:
    if class_names is None:
        return None
    names = list(class_names)
    if isinstance(class_names, str | set | dict) or not all(
        isinstance(name, str) for name in names
    ):
        raise TypeError(
            f"expected class_names to be a list of strings in class order, got {class_names!r:.80}"
        )
    num_classes = getattr(head, "num_classes", len(names))
    if len(names) != num_classes:
        raise ValueError(f"expected {num_classes} class_names, one per class, got {len(names)}")
    return names


def _undecayed_parameters(model: nn.Module) -> set[nn.Parameter]:
    undecayed = {
        parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim <= 1 or name.endswith(".bias")
    }
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):  # their weights may have several axes
            undecayed.update(module.parameters())
        # timm lists parameters, whole modules and wildcard patterns.
        patterns: Iterable[str] = getattr(module, "no_weight_decay", tuple)()
        for pattern in patterns:
            undecayed.update(
                parameter
                for name, parameter in module.named_parameters()
                if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
            )
    return undecayed
