"""What a model's logits mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes, checked_class_names
from mlcls._precision import at_least_float32
from mlcls.inference._fingerprint import Fingerprint
from mlcls.metrics import Calibration

TUNED = ("thresholds", "calibration")


@dataclass(frozen=True, eq=False)
class Decisions:
    """The names of the classes, and the rule that chooses among them.

    Attributes:
        class_names: One for each logit.
        thresholds: (K,) on the CPU: the logit above which a class is named, before any calibration.
        calibration: From logits to those that give the probabilities.
        single_label: Each image has exactly one class.
        tuned_on: For `"thresholds"` and `"calibration"`, the model that they were set on. One
            that has a value and no entry here is stale.
    """

    class_names: tuple[str, ...] | None = None
    thresholds: Tensor | None = None
    calibration: Calibration | None = None
    single_label: bool = False
    tuned_on: Mapping[str, Fingerprint] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.class_names is not None:
            object.__setattr__(self, "class_names", tuple(checked_class_names(self.class_names)))
        if self.thresholds is not None:
            check_shape("thresholds", self.thresholds, "K", hint="pass one logit for each class")
            if self.thresholds.isnan().any():
                raise ValueError("expected thresholds without NaN; inf predicts a class never")
        if not isinstance(self.calibration, Calibration | None):
            raise TypeError(
                "expected calibration to be what mlcls.metrics.calibrate returns, got "
                f"{type(self.calibration).__name__}"
            )
        if not isinstance(self.single_label, bool):
            raise ValueError(f"expected single_label to be true or false, got {self.single_label}")

    @property
    def tuned(self) -> list[str]:
        """Which of the thresholds and the calibration there are."""
        return [name for name in TUNED if getattr(self, name) is not None]

    def check(self, num_classes: int | None) -> None:
        """Require the parts to fit each other, and a head of so many classes."""
        self.check_rule()
        sized = {
            "class_names": self.class_names,
            "thresholds": self.thresholds,
            "calibrated classes": self.calibration.scale if self.calibration else None,
        }
        for name, values in sized.items():
            if values is not None and len(values) != (num_classes := num_classes or len(values)):
                raise ValueError(f"expected {num_classes} {name}, one per class, got {len(values)}")

    def check_rule(self) -> None:
        if self.single_label and self.tuned:
            raise ValueError(
                "expected neither thresholds nor a calibration on a single-label model, since they "
                "judge each class alone; set them to None, or single_label to False"
            )

    def declared_for(
        self, classify: nn.Module, trunk: nn.Module, names: Sequence[str] = TUNED
    ) -> "Decisions":
        """With these of the tuned parts taken to hold for the model as it is now."""
        tuned_on = {name: mark for name, mark in self.tuned_on.items() if name not in names}
        if present := [name for name in self.tuned if name in names]:
            tuned_on |= dict.fromkeys(present, Fingerprint.of(classify, trunk))
        return replace(self, tuned_on=tuned_on)

    def holding_for(self, classify: nn.Module, trunk: nn.Module) -> dict[str, Fingerprint]:
        """The entries of `tuned_on` that still describe this model."""
        distinct = {id(mark): mark for mark in self.tuned_on.values()}
        found = {key: mark.recognise(classify, trunk) for key, mark in distinct.items()}
        return {name: new for name, mark in self.tuned_on.items() if (new := found[id(mark)])}

    def for_classes(self, rows: Sequence[int | None]) -> "Decisions":
        """Without names, for a head whose class i was class `rows[i]`. A new one is untuned."""

        def select(values: Tensor, untuned: float) -> Tensor:
            by_row: dict[int | None, float] = dict(enumerate(values.tolist()))
            return values.new_tensor([by_row.get(row, untuned) for row in rows])

        thresholds, calibration = self.thresholds, self.calibration
        return Decisions(
            thresholds=None if thresholds is None else select(thresholds, 0),
            calibration=calibration
            and Calibration(select(calibration.scale, 1), select(calibration.bias, 0)),
            single_label=self.single_label,
            tuned_on={name: mark.for_classes(rows) for name, mark in self.tuned_on.items()},
        )

    def name(self, k: int) -> str:
        return self.class_names[k] if self.class_names else str(k)

    def probabilities(self, logits: Tensor) -> Tensor:
        """(B, K) from (B, K) logits."""
        return logits.softmax(dim=1) if self.single_label else self._calibrated(logits).sigmoid()

    def chosen(self, logits: Tensor) -> Tensor:
        """(B, K) booleans: exactly what `multilabel_metrics` judges at these thresholds."""
        if self.single_label:
            classes = torch.arange(logits.shape[1], device=logits.device)
            return logits.argmax(dim=1, keepdim=True) == classes
        if self.thresholds is None:
            return self._calibrated(logits) > 0
        return logits > self.thresholds.to(logits)

    def labels(self, logits: Tensor, top_k: int | None) -> list[list[tuple[int, float]]]:
        """For each image, its classes with their probabilities, the likeliest first."""
        logits = at_least_float32(logits).cpu()
        self.check(logits.shape[1])
        if logits.isnan().any():
            raise ValueError("expected logits without NaN; the training has probably diverged")
        chosen = self.chosen(logits)
        if top_k is not None:
            check_sizes(top_k=top_k)
            best = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
            among_best = torch.zeros_like(chosen).scatter(1, best, True)
            chosen = among_best if self.single_label else chosen & among_best
        wide, labels = logits.double(), []
        rows = zip(self.probabilities(wide), self._calibrated(wide), chosen, strict=True)
        for probabilities, scores, mask in rows:
            classes = mask.nonzero()[:, 0]
            classes = classes[scores[classes].argsort(descending=True, stable=True)]
            labels.append(list(zip(classes.tolist(), probabilities[classes].tolist(), strict=True)))
        return labels

    def _calibrated(self, logits: Tensor) -> Tensor:
        return logits if self.calibration is None else self.calibration(logits)
