"""A `Classifier` in the forms that other tools expect."""

from collections.abc import Callable
from inspect import signature
from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

if TYPE_CHECKING:
    from mlcls.model.classifier import Classifier


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def eager_twin(module: nn.Module) -> nn.Module:
    """The same layers and weights, with no compiled part.

    `torch.compiler.set_stance` would do that for the whole process, and threads can leave it on.
    """
    module = uncompiled(module)
    twin = object.__new__(type(module))
    parts = {
        name: None if part is None else eager_twin(part) for name, part in module._modules.items()
    }
    vars(twin).update(vars(module), _modules=parts, _compiled_call_impl=None)
    return twin


class LogitsOnly(nn.Module):
    """Images to a plain tensor. A head that takes `with_maps` is spared its maps."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        # A subclass may have a forward of its own, which passes nothing on.
        self.spares_maps = _takes(model, "head_options") and _takes(
            model.get_submodule("head"), "with_maps"
        )

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, with_maps=False) if self.spares_maps else self.model(images)
        return output if isinstance(output, Tensor) else output[0]


class WithLoss(LogitsOnly):
    """The interface of Hugging Face's `Trainer`."""

    def __init__(self, model: nn.Module, criterion: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(model)
        if isinstance(criterion, type) or not callable(criterion):
            raise TypeError(f"expected a loss, such as mlcls.losses.BCELoss(), got {criterion!r}")
        self.criterion = criterion

    def forward(  # type: ignore[override]
        self, pixel_values: Tensor, labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        logits = super().forward(pixel_values)
        if labels is None:
            return {"logits": logits}
        return {"loss": self.criterion(logits, labels), "logits": logits}

    @property
    def config(self) -> object:
        """Tells `Trainer` whether its own label smoothing, a softmax, suits these labels."""
        try:
            from transformers import PreTrainedConfig
        except ModuleNotFoundError as error:  # Other tools only look whether there is a config.
            raise AttributeError("config") from error
        if self.model.single_label:
            return PreTrainedConfig(problem_type="single_label_classification")
        return PreTrainedConfig(problem_type="multi_label_classification")

    def activation_checkpointing_enable(self, **options: object) -> None:
        cast("Classifier", self.model).set_grad_checkpointing()

    gradient_checkpointing_enable = activation_checkpointing_enable  # in transformers 5.17


def _takes(module: nn.Module, argument: str) -> bool:
    return argument in signature(type(uncompiled(module)).forward).parameters
