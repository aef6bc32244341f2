"""Train one step on the smallest model of each of timm's model modules, and print a table.

    python benchmarks/backbone_sweep.py [MODULE ...]

Nothing is downloaded. The command fails if fewer than 95% train, or if any fails without a reason.
"""

import argparse
import math
import sys
import warnings
from collections.abc import Callable
from operator import attrgetter
from tempfile import TemporaryDirectory

import timm
import torch
from timm.models import get_model_input_config, resolve_model_input_args
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from mlcls import Backbone, Classifier, create_model

# Small and not square where the model allows it. None is the model's own size.
SIZES = [(64, 96), (84, 126), (128, 192), (224, 448), None]


class TooLargeError(Exception):
    """A model under construction has outgrown the smallest so far."""


def count_parameters(name: str, limit: float) -> float:
    """The size of a model, built on the meta device and abandoned once it passes the limit."""
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        total += parameter.numel()
        if total >= limit:
            raise TooLargeError

    try:
        with register_module_parameter_registration_hook(count), torch.device("meta"):
            timm.create_model(name, num_classes=0)
    except TooLargeError:
        return math.inf
    return total


def smallest_model(module: str) -> str:
    names = timm.list_models(module=module, exclude_filters="test_*")
    # Likely winners first, so that the rest are abandoned early.
    hints = ("atto", "pico", "nano", "xxs", "tiny", "small", "base")
    names.sort(key=lambda name: [hint not in name for hint in hints])
    smallest, limit = names[0], math.inf
    for name in names:
        if (size := count_parameters(name, limit)) < limit:
            smallest, limit = name, size
    return smallest


def build(name: str) -> tuple[nn.Module, Classifier]:
    """timm's own model and a classifier made from it, at the first size that works."""
    original = None
    for size in SIZES:
        try:
            if original is None or get_model_input_config(original)["fixed_input_size"]:
                original = timm.create_model(**resolve_model_input_args(name, {"img_size": size}))
            return original, create_model(original, num_classes=3, img_size=size)
        except (AssertionError, ValueError):
            if size is None:
                raise
    raise AssertionError("SIZES must end with None")


def require_gradients(model: nn.Module, outputs: list[torch.Tensor]) -> None:
    sum(output.square().mean() for output in outputs).backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is None or not parameter.grad.isfinite().all():
            raise RuntimeError(f"no finite gradient for {name}")


def train_step(original: nn.Module, model: Classifier) -> str:
    optimizer = torch.optim.SGD(model.param_groups(1e-4))
    images = torch.randn(2, *model.backbone.input_size)
    # The same dropout for both, and with autograd, since attention picks its kernel by that.
    with torch.random.fork_rng(devices=[]):
        expected = original.forward_features(images)
    features = model.backbone(images)
    # PiT's features are a class token and CrossViT's a list, which hold no map to compare with.
    has_map = isinstance(expected, torch.Tensor) and expected.numel() >= features.numel()
    if has_map and not torch.isin(features, expected).all():
        raise RuntimeError("the map's values are not those of forward_features")
    require_gradients(model, [model.head(features).logits])
    optimizer.step()
    optimizer.zero_grad()
    return "×".join(map(str, features.shape[1:])) + ("" if has_map else " (last stage)")


def save(model: Classifier) -> str:
    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", "the .* cannot be rebuilt")
        model.save_pretrained(folder)  # which rebuilds the model and compares its outputs
    return "yes"


def probe(original: nn.Module, size: tuple[int, int]) -> str:
    """The width of the embedding, once it has trained with its last stage alone."""
    model = create_model(original, "linear", num_classes=3, img_size=size)
    images = torch.randn(2, *model.backbone.input_size)
    require_gradients(model, [model(images).logits])
    trains = [p.requires_grad for p in model.backbone.freeze(trainable=1).parameters()]
    if all(trains) or not any(trains):
        raise RuntimeError("freeze(trainable=1) does not divide it")
    return str(model.backbone.channels)


def grey_stages(name: str, size: tuple[int, int]) -> str:
    backbone = Backbone(name, img_size=size, in_chans=1, num_stages=3)
    maps = backbone(torch.randn(2, 1, *size))
    if [stage.shape[1] for stage in maps] != backbone.channels:
        raise RuntimeError("the stages are not those announced")
    require_gradients(backbone, maps)
    return ", ".join(map(str, backbone.channels))


def attempt(check: Callable[..., str], *args: object) -> str:
    try:
        return str(check(*args))
    except Exception as error:
        verdict = "refused" if isinstance(error, ValueError) else "FAILED"
        return f"{verdict}: {error}".splitlines()[0]


def sweep(name: str) -> list[str]:
    """The image size, and the outcomes of every check."""
    try:
        original, model = build(name)
    except ValueError as error:
        return ["", f"refused: {str(error).splitlines()[0]}", "", "", "", ""]
    size = model.backbone.input_size[1:]
    row = ["×".join(map(str, size)), attempt(train_step, original, model), attempt(save, model)]
    row += [attempt(attrgetter("backbone.stride"), model), attempt(probe, original, size)]
    del original, model
    return [*row, attempt(grey_stages, name, size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modules", nargs="*", help="timm model modules; the default is all")
    modules = parser.parse_args().modules or timm.list_modules()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(
        "| Module | Model | Image | Final map | Saves | Stride | Embedding | Three stages, grey |"
    )
    print("| --- " * 8 + "|")
    trained, failed = 0, False
    for module in modules:
        torch.manual_seed(0)
        name = smallest_model(module)
        row = sweep(name)
        print(f"| {module} | `{name}` | {' | '.join(row)} |", flush=True)
        trained += row[1][0].isdigit()
        failed |= any(cell.startswith("FAILED") for cell in row)
    print(f"\n{trained} of {len(modules)} train a step with timm {timm.__version__}.")
    sys.exit(failed or trained < 0.95 * len(modules))


if __name__ == "__main__":
    main()
