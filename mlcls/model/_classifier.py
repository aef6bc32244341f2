"""A backbone joined to a head."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes, checked_class_names
from mlcls.heads.registry import recipe_of
from mlcls.metrics import Calibration
from mlcls.model import _hub, _loading, _locating, _optimizing, _predicting, _saving, _transfer
from mlcls.model._wrappers import LogitsOnly, WithLoss, uncompiled
from mlcls.photos import Photo


class Classifier(nn.Module):
    """Any backbone followed by any head: `head(backbone(images))`.

    Args:
        backbone: A module from images to features, such as a `Backbone` or a torchvision trunk.
        head: A module from those features to logits, or to a tuple that starts with them.
        class_names: One name for each logit. They are saved with the model.
        single_label: Each image has exactly one class, so `predict` uses a softmax.

    Attributes:
        calibration: What `mlcls.metrics.calibrate` returns, or `None`. It is saved with the model,
            and gives `predict` its probabilities.

    Examples:
        >>> import torch, torchvision
        >>> from mlcls import Classifier, create_head
        >>> trunk = torchvision.models.mobilenet_v3_small().features
        >>> model = Classifier(trunk, create_head("avg_pool", 576, 20))
        >>> model(torch.rand(2, 3, 64, 64)).logits.shape
        torch.Size([2, 20])
    """

    single_label = False
    calibration: Calibration | None = None
    _thresholds: Tensor | None = None

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Module,
        *,
        class_names: Iterable[str] | None = None,
        single_label: bool = False,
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
        self.class_names = self._checked_names(class_names)
        self.single_label = single_label

    def forward(self, images: Tensor, **head_options: Any) -> Any:
        return self.head(self.backbone(images), **head_options)

    @property
    def thresholds(self) -> Tensor | None:
        """The logit above which `predict` names each class: `(K,)` on the CPU, or `None`.

        Set it to what `mlcls.metrics.tune_thresholds` returns. It is saved with the model, and
        applies to the model's own logits, before any calibration.
        """
        return self._thresholds

    @thresholds.setter
    def thresholds(self, values: Tensor | Sequence[float] | None) -> None:
        if values is not None:
            values = torch.as_tensor(values, device="cpu").detach()
            values = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
            count = self._count_classes() or "K"
            check_shape("thresholds", values, count, hint="pass one logit for each class")
            if values.isnan().any():
                raise ValueError("expected thresholds without NaN; inf predicts a class never")
        self._thresholds = values

    def logits_only(self) -> nn.Module:
        """This model, with the same weights, as a module that returns a plain `(B, K)` tensor.

        Use it for export, with tools that expect an ordinary classifier, and to skip the maps
        when there are thousands of classes.
        """
        return LogitsOnly(self)

    def with_loss(self, criterion: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
        """This model, with the same weights, as a module for Hugging Face's `Trainer`.

        Its `forward(pixel_values, labels=None)` returns a dict of `"logits"` and, given labels,
        `"loss"`, which is `criterion(logits, labels)`.
        """
        return WithLoss(self, criterion)

    def param_groups(
        self,
        lr: float,
        *,
        backbone_lr: float | None = None,
        weight_decay: float = 0.01,
        layer_decay: float | None = None,
    ) -> list[dict[str, Any]]:
        """Groups for an optimiser, with a lower learning rate for the backbone.

        Norms, biases and whatever a module lists in `no_weight_decay()`, such as a ViT's position
        embedding, get no weight decay. Frozen parameters and empty groups are left out.

        Args:
            lr: The learning rate of all that is not pretrained: the head, inserted attention and
                peft's adapters.
            backbone_lr: That of the backbone. The default is a tenth of `lr`, or `lr` itself with
                `layer_decay`.
            weight_decay: The decay of the other weights. The default suits AdamW.
            layer_decay: Multiplies `backbone_lr` once for every layer below the head, as in timm.

        Returns:
            Groups, each with a `"name"`: `backbone`, `backbone_no_decay`, `head` and
            `head_no_decay`, in that order. `layer_decay` splits the first two by depth, from
            `backbone_0` on.
        """
        return _optimizing.param_groups(self, lr, backbone_lr, weight_decay, layer_decay)

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """The depth of each parameter by its name, for timm's optimiser factory."""
        depth_of, end = _optimizing.layers(self.backbone, coarse)
        return {name: depth_of.get(p, end) for name, p in self.named_parameters()}.__getitem__

    def no_weight_decay(self) -> set[str]:
        """The names of the parameters that get no weight decay, for timm's optimiser factory."""
        undecayed = _optimizing.undecayed_parameters(m for m in self.modules() if m is not self)
        return {name for name, parameter in self.named_parameters() if parameter in undecayed}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute the backbone's activations in the backward pass, to save memory."""
        if not hasattr(self.backbone, "set_grad_checkpointing"):
            raise TypeError(
                f"expected a backbone with set_grad_checkpointing, got a "
                f"{type(self.backbone).__name__}; use torch.utils.checkpoint inside it"
            )
        self.backbone.set_grad_checkpointing(enable)

    def transform(self) -> Callable[[Photo], Tensor]:
        """The preprocessing for evaluation, from a path or a PIL image to a `(C, H, W)` tensor.

        It turns the photo upright, converts its colours, and then follows the backbone's
        `input_size`, `resizing`, `mean` and `std`.
        """
        return _predicting.transform(self)

    def predict(
        self,
        photos: Iterable[Photo],
        *,
        top_k: int | None = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> list[list[tuple[str, float]]]:
        """The labels of each photo as `(name, probability)`, the likeliest first.

        A label is named if its logit is above its threshold or, without `thresholds`, if its
        probability is above one half. The model runs where it is, and keeps its mode.

        Args:
            photos: Paths or PIL images. They are read a batch at a time.
            top_k: Consider only each photo's k highest logits. A single-label model names so
                many classes, and one by default.
            batch_size: How many photos pass through the model at once.
            progress: Show a progress bar.

        Examples:
            >>> from PIL import Image
            >>> from mlcls import create_model
            >>> model = create_model(
            ...     "test_resnet", num_classes=2, class_names=["cat", "dog"], prior=[0.9, 0.1]
            ... )
            >>> model.predict([Image.new("RGB", (40, 30))], progress=False)
            [[('cat', ...)]]
        """
        return _predicting.predict(self, photos, top_k, batch_size, progress)

    def locate(
        self,
        photos: Iterable[Photo],
        *,
        threshold: float = 0.4,
        scales: Sequence[float] = (1.0, 1.5),
        flip: bool = True,
        refine: bool = True,
        top_k: int | None = None,
        batch_size: int = 8,
        progress: bool = True,
    ) -> list[dict[str, Any]]:
        """Boxes for the labels that `predict` names, in the pixels of each upright photo.

        A label can have several boxes, or none if its map is nowhere positive. It needs SciPy.

        Args:
            photos: Paths or PIL images. They are read a batch at a time.
            threshold: The share of its peak that a map exceeds inside a box. Higher is tighter.
            scales: As in `mlcls.localize.class_maps`.
            flip: As in `mlcls.localize.class_maps`.
            refine: Snap the maps to the photo's edges, with `mlcls.localize.refine`.
            top_k: As in `predict`.
            batch_size: How many photos pass through the model at once.
            progress: Show a progress bar.

        Returns:
            For each photo a dict, on the CPU and best box first: `"boxes"`, (n, 4) corners
            `x1, y1, x2, y2`; `"labels"`, (n,) class indices; their `"names"`, a list; and
            `"scores"`, (n,), the label's probability times the region's highest value.

        Examples:
            >>> from PIL import Image
            >>> from mlcls import create_model
            >>> model = create_model("test_resnet", num_classes=2, class_names=["cat", "dog"])
            >>> list(model.locate([Image.new("RGB", (40, 30))], progress=False)[0])
            ['boxes', 'labels', 'scores', 'names']
        """
        views = {"scales": scales, "flip": flip}
        return _locating.locate(self, photos, threshold, views, refine, top_k, batch_size, progress)

    @torch.inference_mode(False)
    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors`, from which `from_pretrained` rebuilds it.

        Each part is first rebuilt from its config and compared on one input. One that would not
        come back is saved as weights alone, and must be given to `from_pretrained`. A save that
        fails or is killed leaves the previous one as it was.

        Args:
            save_directory: The folder, which is made if need be. Its other files are kept.
        """
        _saving.save(self, save_directory)

    @torch.inference_mode(False)
    def push_to_hub(
        self,
        repo_id: str,
        *,
        metrics: Mapping[str, float] | None = None,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str = "Upload model",
    ) -> str:
        """Upload the model with a model card to the Hugging Face Hub, and return the commit's URL.

        Args:
            repo_id: `"owner/name"`. The repository is made if need be, and its card replaced.
            metrics: Scores in [0, 1] for the card, such as a `Report`.
            private: Whether a new repository is private.
            token: The access token, if you are not logged in.
            commit_message: Of the upload.
        """
        return _hub.push(self, repo_id, metrics, private, token, commit_message)

    @classmethod
    @torch.inference_mode(False)
    def from_pretrained(
        cls,
        dir_or_hub_id: str | os.PathLike[str],
        *,
        num_classes: int | None = None,
        class_names: Iterable[str] | None = None,
        img_size: int | tuple[int, int] | None = None,
        backbone: nn.Module | None = None,
        head: nn.Module | None = None,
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
            img_size: Another image size, for which the backbone's positions are resampled.
            backbone: A module to fill with the saved backbone's weights, all of which must fit.
                It is needed for a trunk that a config cannot describe, and stays on its device.
            head: The same, for a head that is not registered.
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
        folder = _hub.locate(
            dir_or_hub_id,
            revision=revision,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
        )
        # A default device would move the model, and draw from another random generator.
        with torch.device("cpu"):
            model = _loading.load(cls, folder, backbone, head)
            if img_size is not None:
                _transfer.resize(model, img_size)
            _transfer.adapt(model, num_classes, class_names, head_kwargs)
        return model.eval()

    def _count_classes(self) -> int | None:
        recipe = recipe_of(uncompiled(self.head))
        return getattr(self.head, "num_classes", recipe and recipe.num_classes)

    def _checked_names(self, class_names: Iterable[str] | None) -> list[str] | None:
        if class_names is None:
            return None
        return checked_class_names(class_names, self._count_classes())
