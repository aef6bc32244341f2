"""From a model to its config and weights, checked to come back as they are."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from mlcls.backbone import (
    Backbone,
    describe_backbone,
    describe_sizes,
    plain_name,
    preprocessing_of,
    probing,
    published_names,
    rebuild_backbone,
    trial_image,
)
from mlcls.heads import HeadInput
from mlcls.heads.registry import recipe_of, sample_features
from mlcls.inference import Decisions, Fingerprint, rules_of
from mlcls.layers.label_rules import Indexed
from mlcls.model._loading import rebuild_head
from mlcls.model._transfer import count_classes
from mlcls.model._weights import ZeroStart, fill, make_ready, of_part, saved_state
from mlcls.model._wrappers import eager_twin, uncompiled
from mlcls.photos import Preprocessing
from mlcls.storage import Json, Saved, Tensors, as_stored


def describe(model: nn.Module, decisions: Decisions) -> tuple[Saved, dict[str, Exception]]:
    """What to store, and for each part that is there as weights alone, the reason."""
    trunk, head = (uncompiled(model.get_submodule(part)) for part in ("backbone", "head"))
    weights, rules = saved_state(model), rules_of(model)
    _check_weights(model, weights)
    Decisions(decisions.class_names, rules=rules).check(count_classes(head))
    preprocessing, obstacles = preprocessing_of(trunk), dict[str, Exception]()
    # The class is there for the user to read. Loading never looks it up.
    parts: Json = {
        name: {"name": None, "class": type(part).__name__}
        for name, part in (("backbone", trunk), ("head", head))
    }
    with probing(model), torch.no_grad():
        features = None
        if type(trunk) is Backbone:
            try:
                features = _run(trunk, image := trial_image(trunk))
                parts["backbone"] = _backbone_config(trunk, image, features, weights)
            except (TypeError, ValueError) as error:
                obstacles["backbone"] = error
        try:
            parts["head"] = _head_config(head, trunk, features, weights) or parts["head"]
        except (TypeError, ValueError) as error:
            obstacles["head"] = error
    if published := published_names(trunk):
        parts["backbone"]["published_names"] = published
    if "maps_have_offset" in vars(head):
        parts["head"]["maps_have_offset"] = bool(head.maps_have_offset)

    packages = ["timm", "torch"]
    if any(type(module).__module__.startswith("transformers.") for module in trunk.modules()):
        packages.append("transformers")
    calibration, sizes = decisions.calibration, describe_sizes(trunk)
    # A sample in the order of the names owes nothing to the code that will load the file.
    marks = decisions.moved(model.state_dict(), dict(sorted(weights.items()))).tuned_on
    config = {
        "saved_with": {package: version(package) for package in packages},
        **parts,
        "preprocessing": preprocessing and _preprocessing_config(preprocessing),
        "training_sizes": None if sizes is None else [list(size) for size in sizes],
        "class_names": decisions.class_names and list(decisions.class_names),
        "single_label": decisions.single_label,
        "rules": _rules_config(rules.indexed if rules else Indexed()),
        "thresholds": decisions.thresholds,
        "calibration": calibration and {"scale": calibration.scale, "bias": calibration.bias},
        "tuned_on": {name: _fingerprint_config(mark) for name, mark in marks.items()},
    }
    return Saved(config, weights), obstacles


def warn_of(obstacles: dict[str, Exception]) -> None:
    """Called after the save, so that a filter that raises warnings loses no training."""
    for part, reason in obstacles.items():
        warnings.warn(
            f"the {part} cannot be rebuilt from a config: {reason}. Its weights are saved; to load "
            f"them, build it yourself and call from_pretrained(..., {part}=module)",
            stacklevel=4,  # the caller of save_pretrained, behind its decorator
        )


def _check_weights(model: nn.Module, weights: Tensors) -> None:
    if any(type(tensor) is not Tensor or tensor.is_meta for tensor in weights.values()):
        raise ValueError(
            "expected a state dict of plain tensors, but this model's are sharded, quantised or on "
            "the meta device; load its gathered state dict into a new model, and save that"
        )
    names = {plain_name(name) for name, _ in model.named_parameters()}
    # A buffer may hold infinities on purpose, as a mask does.
    if broken := [
        key for key, t in weights.items() if (~t.isfinite() if key in names else t.isnan()).any()
    ]:
        raise ValueError(
            f"expected finite weights, got NaN or infinity in {', '.join(broken[:5])}; the "
            "training has diverged, so go back to an earlier save. To keep these, use torch.save"
        )


def _preprocessing_config(preprocessing: Preprocessing) -> Json:
    """Lists, which users can edit, and no option that is unset but for timm's."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in asdict(preprocessing).items()
        if name in preprocessing.resizing or (value is not None and (name, value) != ("tiles", 1))
    }


def _rules_config(rules: Indexed) -> Json:
    return {name: [list(classes) for classes in part] for name, part in rules._asdict().items()}


def _fingerprint_config(mark: Fingerprint) -> Json:
    return {
        "preprocessing": mark.preprocessing and _preprocessing_config(mark.preprocessing),
        "rules": _rules_config(mark.rules),
        "weights": mark.weights,
    }


def _backbone_config(
    backbone: Backbone, image: Tensor | None, features: HeadInput, weights: Tensors
) -> Json:
    spec = as_stored(describe_backbone(backbone), "backbone")
    rebuilt = _filled("backbone", lambda: rebuild_backbone(spec, backbone.preprocessing), weights)
    _check_gives(rebuilt, image, features)
    return spec


def _head_config(
    head: nn.Module, trunk: nn.Module, features: HeadInput | None, weights: Tensors
) -> Json | None:
    if (recipe := recipe_of(head)) is None:
        return None
    recipe = recipe._replace(  # Pickles of the first release lack the sizes.
        in_channels=recipe.in_channels or getattr(trunk, "channels", None),
        num_classes=recipe.num_classes or head.num_classes,
    )
    spec = as_stored(recipe._asdict(), "head")
    rebuilt = _filled("head", lambda: rebuild_head(spec, trunk, weights), weights)
    features, expected = sample_features(recipe) if features is None else features, None
    with suppress(RuntimeError, ValueError):  # It wants other inputs, so the shapes have to do.
        expected = _run(head, features)
    if expected is not None:
        _check_gives(rebuilt, features, expected)
    return spec


def _filled(name: str, build: Callable[[], nn.Module], weights: Tensors) -> nn.Module:
    with torch.device("cpu"), ZeroStart():
        part, saved = build().eval(), of_part(weights, name)
    make_ready(name, part, saved)
    fill(part, saved)
    return part


def _check_gives(rebuilt: nn.Module, inputs: HeadInput | None, output: HeadInput) -> None:
    """Catch even the changes that leave the weights' shapes alone, such as a stride or a hook."""
    expected = tree_leaves(output)
    with probing(rebuilt.to(expected[0].device)):
        actual = tree_leaves(_run(rebuilt, inputs))
    if len(actual) != len(expected) or not all(map(_close, expected, actual)):
        raise ValueError("it was changed after it was built, and gives other outputs")


def _run(module: nn.Module, inputs: HeadInput | None) -> HeadInput:
    """A half-precision backbone may have a float32 head, which autocast reconciles in use."""
    weight = next(module.parameters(), torch.empty(0))
    return eager_twin(module)(tree_map(lambda tensor: tensor.to(weight), inputs))


def _close(expected: Tensor, actual: Tensor) -> bool:
    # Equal but for the choice of kernels, which follows the memory format and may use TF32.
    tolerance = max(10 * torch.finfo(expected.dtype).eps, 1e-2 if expected.is_cuda else 1e-4)
    expected, actual = (tensor.float().nan_to_num(0, 0, 0) for tensor in (expected, actual))
    return expected.shape == actual.shape and bool(
        (expected - actual).norm() <= tolerance * expected.norm()
    )
