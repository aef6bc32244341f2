"""A backbone joined to a head."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Compose

from mlcls import inference, storage
from mlcls._checks import check_sizes
from mlcls.backbone import (
    SIZE_NOTE,
    Backbone,
    as_trunk,
    features_for_head,
    preprocessing_of,
    set_preprocessing,
    settled_preprocessing,
)
from mlcls.inference import Batches, Decisions, OnError
from mlcls.layers.label_rules import Implies, OneOf
from mlcls.metrics import Calibration
from mlcls.model import _deciding, _loading, _optimizing, _saving, _transfer
from mlcls.model._wrappers import LogitsOnly, WithLoss, eager_twin
from mlcls.photos import Photo

Trunk = TypeVar("Trunk", bound=nn.Module)


class Classifier(nn.Module, Generic[Trunk]):
    """Any backbone followed by any head: `head(backbone(images))`.

    Args:
        backbone: A module from images to features, such as a `Backbone` or a torchvision trunk.
            It is not copied. Under a registered head, a timm model is put into a `Backbone`, which
            takes its classifier out.
        head: A module from those features to logits, or to a tuple that starts with them.
        class_names: One name for each logit. They are saved with the model.
        single_label: Each image has exactly one class, so `predict` uses a softmax.

    Attributes:
        rules: A `mlcls.layers.LabelRules`, or an identity. Predicting applies it to the logits and
            `forward` does not, so call `model.rules(logits)` in a loop of your own.

    Examples:
        >>> import torch, torchvision
        >>> from mlcls import Classifier, create_head
        >>> trunk = torchvision.models.mobilenet_v3_small().features
        >>> model = Classifier(trunk, create_head("avg_pool", 576, 20))
        >>> model(torch.rand(2, 3, 64, 64)).logits.shape
        torch.Size([2, 20])
    """

    # Each rank keeps its own note, so a model without other buffers needs no broadcast.
    _ddp_params_and_buffers_to_ignore = (f"backbone.{SIZE_NOTE}",)

    def __init__(
        self,
        backbone: Trunk,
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
        self.backbone = cast(Trunk, as_trunk(backbone, head))
        self.head: nn.Module = head
        self.rules: nn.Module = nn.Identity()
        self._decisions = Decisions()
        self._decide(class_names=class_names, single_label=bool(single_label))

    def forward(self, images: Tensor, **head_options: Any) -> Any:
        features = features_for_head(self.backbone, images, self.head.training)
        return self.head(features, **head_options)

    @property
    def class_names(self) -> list[str] | None:
        """A copy of the names, one for each logit, or `None`. Set it to rename the classes."""
        names = self._decisions.class_names
        return None if names is None else list(names)

    @class_names.setter
    def class_names(self, names: Iterable[str] | None) -> None:
        self._decide(class_names=names)

    @property
    def single_label(self) -> bool:
        """Whether each image has exactly one class."""
        return self._decisions.single_label

    @single_label.setter
    def single_label(self, value: bool) -> None:
        self._decide(single_label=bool(value))

    @property
    def tiles(self) -> int:
        """Above 1, predicting also scores `tiles` × `tiles` overlapping windows of each image."""
        return _deciding.tiles_of(self)

    @tiles.setter
    def tiles(self, count: int) -> None:
        _deciding.check_tiles(count, self.single_label)
        stated = preprocessing_of(self.backbone) or settled_preprocessing(self.backbone)
        set_preprocessing(self.backbone, replace(stated, tiles=count))

    @property
    def thresholds(self) -> Tensor | None:
        """The logit above which `predict` names each class: `(K,)` on the CPU, or `None`.

        They apply to what `predict_logits` gives, before any calibration. Setting them declares
        that they hold for the model as it is now.
        """
        return self._decisions.thresholds

    @thresholds.setter
    def thresholds(self, values: Tensor | Sequence[float] | None) -> None:
        self._decide(thresholds=values)

    @property
    def calibration(self) -> Calibration | None:
        """What gives `predict` its probabilities, as from `mlcls.metrics.calibrate`, or `None`.

        Setting it declares that it holds for the model as it is now.
        """
        return self._decisions.calibration

    @calibration.setter
    def calibration(self, value: Calibration | None) -> None:
        self._decide(calibration=value)

    def tune_decisions(
        self,
        logits: Tensor,
        targets: Tensor,
        *,
        min_precision: float | None = None,
        confidence: float | None = None,
        ignore_index: int | None = None,
    ) -> None:
        """Set `thresholds` and `calibration` from validation photos, once training is over.

        Both belong to the weights, preprocessing and rules that the model has now. After any of
        those changes, `predict` refuses them until you call this again.

        Args:
            logits: (N, K), this model's logits on validation photos, as from `predict_logits`.
                Rows of NaN, which stand for skipped images, are left out.
            targets: (N, K) in [0, 1]. The rules first `complete` them.
            min_precision: Seek the best recall at this precision, instead of the best F1.
            confidence: With `min_precision`, guarantee it for each class at this confidence.
            ignore_index: The target value that marks an unknown label.
        """
        goal = {"min_precision": min_precision, "confidence": confidence}
        self._decisions = _deciding.tuned(
            self._decisions, self, logits, targets, ignore_index, **goal
        )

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
                `layer_decay`, and at most 3e-5 for a pretrained transformer.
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
        if (switch := getattr(self.backbone, "set_grad_checkpointing", None)) is None:
            raise TypeError(
                f"expected a backbone with set_grad_checkpointing, got a "
                f"{type(self.backbone).__name__}; use torch.utils.checkpoint inside it"
            )
        switch(enable)

    def transform(self, augment: Callable[[Image.Image], Image.Image] | None = None) -> Compose:
        """The preprocessing, from a path or a PIL image to a `(C, H, W)` tensor.

        It turns the photo upright, converts its colours, and then follows the backbone's
        `input_size`, `resizing`, `mean` and `std`.

        Args:
            augment: For training, a change of the PIL image, which comes before the resizing.
        """
        return settled_preprocessing(self.backbone, to_train=augment is not None).transform(augment)

    def encode(
        self,
        photos: Iterable[Photo],
        *,
        cache: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
        amp: bool = True,
        progress: bool = True,
        on_error: OnError = "raise",
    ) -> inference.Features:
        """Run the backbone once, so that the head can train on `features[rows]`.

        Args:
            photos: As in `predict`.
            cache: A folder that keeps the features in float16, in place of memory. A later call
                computes only what is missing for this backbone, size, preprocessing and photo.
            batch_size: As in `predict`.
            workers: As in `predict`.
            amp: As in `predict`.
            progress: Show a progress bar.
            on_error: As in `predict`. A skipped image keeps its row, which is an error to read;
                `features.readable` marks the others.
        """
        batches = self._batches(photos, batch_size, workers, amp, progress, on_error)
        return inference.encode(self.backbone, self.head, batches, cache)

    def predict_logits(
        self,
        photos: Iterable[Photo],
        *,
        batch_size: int | None = None,
        workers: int | None = None,
        amp: bool = True,
        progress: bool = True,
        on_error: OnError = "raise",
    ) -> Tensor:
        """The logits after the `rules`, `(N, K)` on the CPU. The arguments are those of `predict`.

        A photo that is skipped gets a row of NaN.
        """
        batches = self._batches(photos, batch_size, workers, amp, progress, on_error)
        count = _transfer.count_classes(self.head)
        rules = _deciding.rules_on_cpu(self._decisions, self)
        logits = inference.predict_logits(self.logits_only(), batches, count)
        return torch.cat([*map(rules, logits.split(1024))]) if rules and len(logits) else logits

    def predict(
        self,
        photos: Iterable[Photo],
        *,
        top_k: int | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
        amp: bool = True,
        progress: bool = True,
        on_error: OnError = "raise",
    ) -> list[list[tuple[str, float]] | None]:
        """The labels of each photo as `(name, probability)`, the likeliest first.

        A label is named if its logit is above its threshold or, without `thresholds`, if its
        probability is above one half. The model runs where it is, and keeps its mode.

        Args:
            photos: Paths, the bytes of files, PIL images or `(H, W, C)` uint8 arrays in RGB, from
                a list or a generator.
            top_k: Consider only each photo's k highest logits. A single-label model names so
                many classes, and one by default.
            batch_size: How many images or tiles pass through the model at once. The default suits
                the device and the image size. It is halved if a GPU runs out of memory.
            workers: How many read the files: processes on Linux's main thread, and otherwise
                threads. 0 reads them in the calling thread. The default is one for each core,
                and starts processes only for a long list on a GPU.
            amp: On CUDA, run in float16 autocast, unless yours is on. A batch that overflows is
                done again in float32.
            progress: Show a progress bar.
            on_error: `"skip"` puts `None` in the place of a photo that cannot be read, and warns
                of its name and the reason. A function skips it too, and is called with the photo
                and the error.

        Examples:
            >>> from PIL import Image
            >>> from mlcls import create_model
            >>> model = create_model(
            ...     "test_resnet", num_classes=2, class_names=["cat", "dog"], prior=[0.9, 0.1]
            ... )
            >>> model.predict([Image.new("RGB", (40, 30))], progress=False)
            [[('cat', ...)]]
        """
        stream = self.predict_stream(
            photos,
            top_k=top_k,
            batch_size=batch_size,
            workers=workers,
            amp=amp,
            progress=progress,
            on_error=on_error,
        )
        return [None if prediction is None else prediction.labels for prediction in stream]

    def predict_stream(
        self,
        photos: Iterable[Photo],
        *,
        top_k: int | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
        amp: bool = True,
        progress: bool = True,
        on_error: OnError = "raise",
    ) -> Generator[inference.Prediction | None, None, None]:
        """Each image's `labels` and all its `probabilities`, in order and in flat memory.

        The arguments are those of `predict`, and a skipped image gives `None`. One set of workers
        reads ahead until the stream ends or is closed.
        """
        batches = self._batches(photos, batch_size, workers, amp, progress, on_error)
        decisions = self._current_decisions()
        return inference.predict_stream(self.logits_only(), decisions, batches, top_k)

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
        workers: int | None = None,
        amp: bool = True,
        progress: bool = True,
        on_error: OnError = "raise",
    ) -> list[dict[str, Any] | None]:
        """Boxes for the labels that `predict` names, in the pixels of each upright photo.

        A label can have several boxes, or none if its map is nowhere positive. It needs SciPy.

        Args:
            photos: As in `predict`.
            threshold: The share of its peak that a map exceeds inside a box. Higher is tighter.
            scales: As in `mlcls.localize.class_maps`.
            flip: As in `mlcls.localize.class_maps`.
            refine: Snap the maps to the photo's edges, with `mlcls.localize.refine`.
            top_k: As in `predict`.
            batch_size: How many photos pass through the model at once.
            workers: As in `predict`.
            amp: As in `predict`.
            progress: Show a progress bar.
            on_error: As in `predict`.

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
        batches = self._batches(photos, batch_size, workers, amp, progress, on_error)
        return inference.locate(
            self,
            self.logits_only(),
            self._current_decisions(),
            batches,
            threshold=threshold,
            scales=scales,
            flip=flip,
            refine=refine,
            top_k=top_k,
        )

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one ONNX file that decides as `predict` does. It needs the `onnx` extra.

        Its input `pixels` is `(B, H, W, C)` uint8 at the model's size, and its outputs are
        `probabilities` and boolean `labels`, both `(B, K)`. Its metadata holds `class_names` and
        the `resizing`, as JSON. If the export fails, an earlier file at the path stays whole.
        """
        preprocessing = settled_preprocessing(self.backbone)
        classify = eager_twin(self.logits_only())
        inference.export_onnx(classify, preprocessing, self._current_decisions(), path)

    @torch.inference_mode(False)
    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors`, from which `from_pretrained` rebuilds it.

        Each part is first rebuilt from its config and compared on one input. One that would not
        come back is saved as weights alone, and must be given to `from_pretrained`. A save that
        fails or is killed leaves the previous one as it was.

        Args:
            save_directory: The folder, which is made if need be. Its other files are kept.
        """
        saved, obstacles = _saving.describe(self, self._decisions)
        storage.write(Path(save_directory), saved)
        _saving.warn_of(obstacles)

    @torch.inference_mode(False)
    def push_to_hub(
        self,
        repo_id: str,
        *,
        metrics: Mapping[str, float] | None = None,
        private: bool = True,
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
        saved, obstacles = _saving.describe(self, self._decisions)
        url = storage.upload(saved, repo_id, metrics, private is not False, token, commit_message)
        _saving.warn_of(obstacles)
        return url

    @classmethod
    @torch.inference_mode(False)
    def from_pretrained(
        cls,
        dir_or_hub_id: str | os.PathLike[str],
        *,
        num_classes: int | None = None,
        class_names: Iterable[str] | None = None,
        img_size: int | tuple[int, int] | None = None,
        tiles: int | None = None,
        implies: Implies | None = None,
        one_of: OneOf | None = None,
        backbone: nn.Module | None = None,
        head: nn.Module | None = None,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        **head_kwargs: Any,
    ) -> "Classifier[Backbone]":
        """Load what `save_pretrained` wrote, in eval mode, on the CPU, in the saved precision.

        Args:
            dir_or_hub_id: A folder or, as a string, the id of a Hugging Face Hub repository.
            num_classes: Another number of classes, for transfer. The head's layers whose shapes
                depend on it start afresh, and all other weights are kept.
            class_names: The classes that you want. A saved name keeps what it has learnt, and any
                other is a new class, for which `text_match` fetches the text tower. To rename a
                class, set `class_names` on the loaded model.
            img_size: Another image size, for which the backbone's positions are resampled.
            tiles: As in `create_model`, in place of the saved number.
            implies: As in `create_model`, in place of the saved implications. `{}` removes them.
            one_of: The same for the groups, which `[]` removes.
            backbone: A module to fill with the saved backbone's weights, all of which must fit.
                It is needed for a trunk that a config cannot describe, and stays on its device.
            head: The same, for a head that is not registered.
            revision: For a Hub id, the branch, tag or commit.
            cache_dir: For a Hub id, where downloads are kept.
            token: For a Hub id, the access token.
            local_files_only: For a Hub id, use only what has been downloaded before.
            **head_kwargs: Options to replace the saved ones, such as a new `graph`. On
                `text_match`, `prompts` words new names and rewords saved ones, and `encoder` gives
                the text tower if that came from an absolute path or has moved.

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
        download: dict[str, Any] = {
            "cache_dir": cache_dir,
            "token": token,
            "local_files_only": local_files_only,
        }
        folder = storage.download(dir_or_hub_id, revision=revision, **download)
        # A default device would move the model, and draw from another random generator.
        with torch.device("cpu"):
            model, decisions = _loading.load(cls, folder, backbone, head)
            if img_size is not None:
                model.backbone = cast(Trunk, _transfer.resized(model.backbone, img_size))
            model._decisions = _transfer.adapt(
                model, decisions, num_classes, class_names, head_kwargs, download
            )
            if implies is not None or one_of is not None:
                model.rules = _transfer.restated_rules(model, model.class_names, implies, one_of)
                _deciding.rules_on_cpu(model._decisions, model)  # which checks them
        if tiles is not None:
            model.tiles = tiles
        model.rules.to(next(model.head.parameters(), torch.empty(0, device="cpu")).device)
        return cast("Classifier[Backbone]", model.eval())

    def _batches(self, photos: Iterable[Photo], *options: Any) -> Batches:
        return Batches(photos, settled_preprocessing(self.backbone), *options)

    def _decide(self, **changes: Any) -> None:
        self._decisions = _deciding.changed(self._decisions, self, changes)

    def _current_decisions(self) -> Decisions:
        return _deciding.current(self._decisions, self)
