"""What a model's logits mean, and whether what was tuned on them still holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32
from mlcls.backbone import preprocessing_of
from mlcls.layers import LabelRules
from mlcls.layers.label_rules import SURE, Indexed
from mlcls.metrics import Calibration
from mlcls.metrics.cuts import above, among_top, listed
from mlcls.photos import Preprocessing

TUNED = ("thresholds", "calibration")
# How many values of each tensor are kept. A change to a head may touch a few classes only.
_SAMPLES_OF_HEAD, _SAMPLES_OF_OTHERS = 4096, 32


class Fingerprint(NamedTuple):
    """All that gives a model its logits. It is taken without running the model.

    Attributes:
        preprocessing: None if the trunk states none.
        rules: The rules between its labels, by index.
        weights: As `sample_weights` gives them.
    """

    preprocessing: Preprocessing | None
    rules: Indexed
    weights: Tensor

    @classmethod
    def of(cls, model: nn.Module) -> "Fingerprint":
        rules = rules_of(model)
        return cls(
            preprocessing_of(model.get_submodule("backbone")),
            rules.indexed if rules else Indexed(),
            sample_weights(model.state_dict()),
        )

    def fits(self, now: "Fingerprint") -> bool:
        same_inputs = self.preprocessing in (None, now.preprocessing)
        return same_inputs and self.rules == now.rules and is_cast_of(self.weights, now.weights)


@dataclass(frozen=True, eq=False)
class Decisions:
    """The names of the classes, and the rule that chooses among them.

    Its methods take the head's logits, and first pass them through the `rules`.

    Attributes:
        class_names: One for each logit, in NFC.
        thresholds: (K,) on the CPU: the logit above which a class is named, before any calibration.
        calibration: From logits to those that give the probabilities.
        single_label: Each image has exactly one class.
        tuned_on: For `"thresholds"` and `"calibration"`, the model that they were set on. One
            that has a value and no entry here is stale.
        rules: On the CPU. A model keeps its own as a submodule, and fills this in to predict.
    """

    class_names: tuple[str, ...] | None = None
    thresholds: Tensor | None = None
    calibration: Calibration | None = None
    single_label: bool = False
    tuned_on: Mapping[str, Fingerprint] = field(default_factory=dict)
    rules: LabelRules | None = None

    def __post_init__(self) -> None:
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
        self.check_kind()
        sized = {
            "class_names": self.class_names,
            "thresholds": self.thresholds,
            "calibrated classes": self.calibration.scale if self.calibration else None,
            "classes in the rules": self.rules.class_names if self.rules else None,
        }
        for name, values in sized.items():
            if values is not None and len(values) != (num_classes := num_classes or len(values)):
                raise ValueError(f"expected {num_classes} {name}, one per class, got {len(values)}")
        if self.rules and self.class_names not in (None, self.rules.class_names):
            raise ValueError(
                "expected rules over the model's class_names, in their order; set model.rules = "
                "mlcls.layers.LabelRules(model.class_names, ...)"
            )

    def check_kind(self) -> None:
        if self.single_label and self.tuned:
            raise ValueError(
                "expected neither thresholds nor a calibration on a single-label model, since they "
                "judge each class alone; set them to None, or single_label to False"
            )
        if self.single_label and self.rules:
            raise ValueError(
                "expected no rules on a single-label model, which names exactly one of all its "
                "classes; leave out single_label, and put its classes into a group of one_of"
            )

    def declared_for(self, model: nn.Module, names: Sequence[str] = TUNED) -> "Decisions":
        """With these of the tuned parts taken to hold for the model as it is now."""
        tuned_on = {name: mark for name, mark in self.tuned_on.items() if name not in names}
        if present := [name for name in self.tuned if name in names]:
            tuned_on |= dict.fromkeys(present, Fingerprint.of(model))
        return replace(self, tuned_on=tuned_on)

    def holding_for(self, model: nn.Module) -> list[str]:
        """The tuned parts that still hold for this model."""
        if not self.tuned_on:
            return []
        now = Fingerprint.of(model)
        return [name for name, mark in self.tuned_on.items() if mark.fits(now)]

    def moved(self, old: Mapping[str, object], new: Mapping[str, object]) -> "Decisions":
        """What was tuned on the `old` state dict, taken over by the same weights in a new form."""
        if not self.tuned_on:
            return self
        before, after = sample_weights(old), sample_weights(new)
        tuned_on = {
            name: mark._replace(weights=after)
            for name, mark in self.tuned_on.items()
            if is_cast_of(mark.weights, before)
        }
        return replace(self, tuned_on=tuned_on)

    def for_classes(self, rows: Sequence[int | None]) -> "Decisions":
        """Undeclared and unnamed, for a head whose class i was `rows[i]`. A new one is untuned."""

        def select(values: Tensor, untuned: float) -> Tensor:
            by_row: dict[int | None, float] = dict(enumerate(values.tolist()))
            return values.new_tensor([by_row.get(row, untuned) for row in rows])

        thresholds, calibration = self.thresholds, self.calibration
        return Decisions(
            thresholds=None if thresholds is None else select(thresholds, 0),
            calibration=calibration
            and Calibration(select(calibration.scale, 1), select(calibration.bias, 0)),
            single_label=self.single_label,
        )

    def name(self, k: int) -> str:
        return self.class_names[k] if self.class_names else str(k)

    def probabilities(self, logits: Tensor) -> Tensor:
        """(B, K) from (B, K) logits."""
        return self._probabilities(self._calibrated(self._ruled(logits)))

    def chosen(self, logits: Tensor) -> Tensor:
        """(B, K) booleans. Without rules, they are exactly what `multilabel_metrics` judges."""
        return self._chosen(self._ruled(logits), None)

    def labels(self, logits: Tensor, top_k: int | None) -> list[list[tuple[int, float]]]:
        """For each image, its classes with their probabilities, the likeliest first."""
        logits = at_least_float32(logits).cpu()
        self.check(logits.shape[1])
        if logits.isnan().any():
            raise ValueError("expected logits without NaN; the training has probably diverged")
        logits = self._ruled(logits)
        scores = self._calibrated(logits.double())
        return listed(self._chosen(logits, top_k), scores, self._probabilities(scores))

    def _ruled(self, logits: Tensor) -> Tensor:
        return self.rules(logits) if self.rules else logits

    def _calibrated(self, logits: Tensor) -> Tensor:
        return self.calibration(logits) if self.calibration else logits

    def _probabilities(self, scores: Tensor) -> Tensor:
        return scores.softmax(dim=1) if self.single_label else scores.sigmoid()

    def _chosen(self, logits: Tensor, top_k: int | None) -> Tensor:
        if self.single_label:
            return among_top(logits, 1 if top_k is None else top_k)
        scores, cuts = logits, self.thresholds
        if cuts is None:
            scores, cuts = self._calibrated(logits), logits.new_zeros(())
        chosen = above(scores, cuts)
        if top_k is not None:
            chosen &= among_top(logits, top_k)
        if self.rules:  # They have the last word, so a group whose cuts are all inf gets one too.
            return self.rules.decide(scores - cuts.to(scores).clamp(-SURE / 2, SURE / 2), chosen)
        return chosen


def rules_of(model: nn.Module) -> LabelRules | None:
    rules = model.rules
    if not isinstance(rules, LabelRules | nn.Identity | None):
        raise TypeError(f"expected model.rules to be LabelRules, got {type(rules).__name__}")
    return rules if isinstance(rules, LabelRules) else None


def sample_weights(state: Mapping[str, object]) -> Tensor:
    """Evenly spaced values of each tensor of a model's state dict, in float32 on the CPU."""
    samples = []
    for name, value in state.items():
        tensor = value.to_local() if hasattr(value, "to_local") else value  # FSDP's shard
        if type(tensor) is Tensor and tensor.is_floating_point() and not tensor.is_meta:
            most = _SAMPLES_OF_HEAD if name.startswith("head.") else _SAMPLES_OF_OTHERS
            whole = tensor.numel() <= most
            sample = (
                tensor.flatten() if whole else tensor[_places(tensor.shape, most, tensor.device)]
            )
            samples.append(sample.float())
    if not samples:
        return torch.empty(0, device="cpu")
    return torch.cat([sample.to(samples[0].device) for sample in samples]).cpu().nan_to_num()


def is_cast_of(before: Tensor, now: Tensor) -> bool:
    """Exactly, so that a step of training shows, however slight it is."""
    half, brain = (before := before.cpu()).half(), before.bfloat16()
    casts = torch.stack([before, half, brain, half.bfloat16(), brain.half()]).nan_to_num()
    return before.shape == now.shape and bool((casts == now).any(dim=0).all())


@lru_cache(maxsize=1024)
def _places(shape: torch.Size, count: int, device: torch.device) -> tuple[Tensor, ...]:
    """An index for each axis, since flattening would copy a channels-last weight."""
    flat = np.arange(count, dtype=np.int64) * (shape.numel() - 1) // (count - 1)
    return tuple(torch.tensor(axis, device=device) for axis in np.unravel_index(flat, shape))
