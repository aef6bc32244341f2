"""The wrapper that gives a classifier's logits together with its maps."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, cast

import torch
from timm.models import get_model_input_config
from torch import Tensor, nn

from mlcls._checks import check_shape
from mlcls._precision import assert_on_device, to_device
from mlcls.backbone import (
    TimmModel,
    deterministic_resampling,
    empty_caches,
    is_shuffled,
    probing,
    sample_image,
    to_nchw,
)
from mlcls.cam._halves import can_be_halved, features_of, has_auxiliary_output, logits_of
from mlcls.cam._head_probe import forward_ends_in_head, maps_are_exact, modules_of_head
from mlcls.cam._linear_head import CLASSIFIERS, head_layers, maps_through, modules_named


class CAMOutput(NamedTuple):
    """The model's own `logits`, `(B, K)`, and the `maps`, `(B, K, H, W)`, that explain them."""

    logits: Tensor
    maps: Tensor


class CAM(nn.Module):
    """A classifier's logits and the maps of all its classes, from one forward pass.

    Zhou et al., "Learning Deep Features for Discriminative Localization", CVPR 2016.

        M[k,n] = w_k·x_n            z_k = mean_n M[k,n] + b_k

    A norm after the pooling is applied to each x_n with the statistics of the pooled vector, so the
    second equation still holds. The maps are differentiable, and in at least float32. The model is
    neither copied nor changed, and runs in the mode it is in: call `eval()` before looking at maps.

    Args:
        model: A model of timm or torchvision with its classifier.
        detach_weight: Keep the classifier, and any norm after the pooling, out of the gradient of
            a loss on `maps`. A loss on `logits` trains them as usual.

    Raises:
        ValueError: If the model has no exact CAM, as with a class token, max pooling or a hidden
            layer after the pooling.
        RuntimeError: When called while dropout in the head is active.

    Examples:
        >>> import timm, torch
        >>> from mlcls.cam import CAM
        >>> model = timm.create_model("convnext_atto", num_classes=20).eval()
        >>> logits, maps = CAM(model)(torch.rand(2, 3, 64, 96))
        >>> maps.shape
        torch.Size([2, 20, 2, 3])
        >>> torch.allclose(maps.mean((2, 3)) + model.get_classifier().bias, logits, atol=1e-5)
        True
    """

    def __init__(self, model: nn.Module, *, detach_weight: bool = False) -> None:
        super().__init__()
        if not can_be_halved(model):
            raise TypeError(
                f"expected a classifier of timm or torchvision, got {type(model).__name__}. Pass "
                "the whole model, without features_only and before wrapping it in DDP. "
                "A model from mlcls.create_model needs no CAM: its head gives out.maps, "
                "out.attention or attention_maps()"
            )
        self.model = model
        self.detach_weight = detach_weight
        self.training = model.training
        with probing(model), torch.no_grad():
            self._fit_to_model()
        empty_caches(model)

    def forward(self, images: Tensor, classes: Sequence[int] | Tensor | None = None) -> CAMOutput:
        """Classify the images and map the evidence.

        Args:
            images: `(B, C, H, W)`.
            classes: The indices of the classes to map, in order: a list, a tensor, or a `(B, C)`
                tensor that gives each image its own. By default, all. The logits always have all.
        """
        check_shape("images", images, "B", "C", "H", "W", hint="pass a batch, such as image[None]")
        self._check_still_exact()
        layers = head_layers(self.model, self._head)
        chosen = None if classes is None else class_indices(classes, images, len(layers[-1].weight))
        with deterministic_resampling():
            features, grid = self._features(images)
        logits = logits_of(self.model, features)
        nchw = to_nchw(self.model, features, grid)
        maps = maps_through(nchw, layers, classes=chosen, detach_weight=self.detach_weight)
        return CAMOutput(logits, maps)

    def _features(self, images: Tensor) -> tuple[Tensor, Sequence[int]]:
        """What the head takes, and the grid that it lies on."""
        if self._has_tokens:
            tokens, stages = self._intermediates(images)
            return tokens, stages[-1].shape[2:]
        features = features_of(self.model, images)
        return features, to_nchw(self.model, features, ()).shape[2:]

    def _intermediates(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        return cast(TimmModel, self.model).forward_intermediates(images, indices=1)

    def _fit_to_model(self) -> None:
        model = self.model
        channels, *size = get_model_input_config(model)["input_size"]
        if not hasattr(model, "pretrained_cfg"):
            convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
            channels = next((layer.in_channels for layer in convolutions), channels)
        image = sample_image(model, (channels, *size))
        try:
            features = features_of(model, image)
            if not isinstance(features, Tensor) or features.ndim not in (3, 4):
                self._refuse("its final features are not one map or one sequence of tokens")
            self._head = modules_of_head(model, features)
        except (AssertionError, RuntimeError) as error:
            model(image)  # An error that remains is the model's own.
            self._refuse("it does not pool a final map and then classify that", error)
        self._has_tokens = features.ndim == 3
        if not any(isinstance(layer, CLASSIFIERS) for layer in head_layers(model, self._head)):
            self._refuse("it has no linear classifier; was it built with num_classes=0?")
        if self._has_tokens and not hasattr(model, "forward_intermediates"):
            self._refuse("it has no forward_intermediates to tell where its tokens lie")
        features, grid = self._features(image)
        if not maps_are_exact(model, self._head, features, grid, training=False):
            self._refuse(
                "its logits are not linear in the average of its final map, as happens with a "
                "class token, max or attention pooling, or a hidden layer after the pooling"
            )
        if not image.is_meta:  # where there are no values to compare
            if not forward_ends_in_head(model, self._head, image, features):
                self._refuse("its forward differs from forward_head(forward_features(images))")
            if self._has_tokens and is_shuffled(model, *self._intermediates(image)):
                self._refuse("its final tokens are not in the order of their grid")
        self._exact_in_training = maps_are_exact(model, self._head, features, grid, training=True)
        self._exact_in_training &= not has_auxiliary_output(model)
        self._probed = self._structure()

    def _structure(self) -> list[object]:
        """What `reset_classifier` and its like can change, and the probe's verdict rests on."""
        modules = modules_named(self.model, self._head)
        options = ("global_pool", "pool_type", "drop_rate", "distilled_training")
        values = [getattr(m, option, None) for m in (self.model, *modules) for option in options]
        return [*map(type, modules), *(v for v in values if not isinstance(v, nn.Module))]

    def _check_still_exact(self) -> None:
        if self._structure() != self._probed:
            raise RuntimeError("the model's head has changed since it was wrapped; build a new CAM")
        modules = modules_named(self.model, self._head)
        drops = any(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in modules)
        if drops or (self.model.training and not self._exact_in_training):
            raise RuntimeError(
                "in training mode this head has dropout or a second output, so no map gives its "
                "logits. Call eval() to look at maps; to train on them, build the model with "
                "drop_rate=0 (torchvision: dropout=0 and aux_logits=False), or use "
                "mlcls.create_model(..., dropout=...)"
            )
        patch_drop_rate = getattr(getattr(self.model, "patch_drop", None), "prob", 0)
        if self.model.training and patch_drop_rate:
            raise RuntimeError(
                "expected patch_drop_rate=0 in training mode: dropped patches leave holes in maps"
            )
        if any(isinstance(m, nn.SyncBatchNorm) and m.training for m in modules):
            raise RuntimeError(
                "a SyncBatchNorm after the pooling trains on other ranks' images, which the maps "
                "cannot follow; put that layer in eval mode, or leave it a plain BatchNorm"
            )

    def _refuse(self, reason: str, cause: Exception | None = None) -> NoReturn:
        raise ValueError(
            f"found no exact CAM for this {type(self.model).__name__}: {reason}. For approximate "
            "maps use Grad-CAM (the grad-cam package). For exact ones, train a new head on its "
            "final map, with mlcls.create_model or, for torchvision's, mlcls.Classifier"
        ) from cause


def class_indices(classes: Sequence[int] | Tensor, images: Tensor, count: int) -> Tensor:
    """Class indices on the images' device. Only those that come as a tensor are checked there."""
    rule = f"expected classes to be indices from 0 to {count - 1}"
    if not isinstance(classes, Tensor):
        if isinstance(classes, (int, str)) or not all(k in range(count) for k in classes):
            raise ValueError(f"{rule}, in a list or a tensor, got {classes!r}")
        classes = torch.tensor(classes, device="cpu")
    if classes.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{rule}, got {classes.dtype}; for a mask, pass mask.nonzero()[:, 0]")
    if classes.ndim != 1:
        check_shape("classes", classes, images.shape[0], "C", hint="or (C,) for all images alike")
    assert_on_device(((classes >= 0) & (classes < count)).all(), rule)
    return to_device(classes, images.device)
