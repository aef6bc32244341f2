"""The contracts of heads and of view transforms, as functions to call from your own tests."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from warnings import catch_warnings, simplefilter

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from mlcls.heads import select_classes
from mlcls.heads.registry import Recipe, create_head, list_heads, registration, sample_features
from mlcls.model import Classifier
from mlcls.transforms.base import ViewTransform, check_images, check_transform

__all__ = ["check_head", "check_view_transform"]

_BATCH, _GRID = 3, (4, 6)


def check_head(
    name: str | type[nn.Module], *, in_channels: int = 24, num_classes: int = 5, **options: Any
) -> None:
    """Run a registered head through the contract, on the CPU, in about a second.

    Args:
        name: One of `list_heads()`, or a class that is registered.
        in_channels: The width of the features to try.
        num_classes: The number of classes to try, which options such as a `graph` must suit.
        **options: The head's options.

    Raises:
        AssertionError: With the first promise that the head breaks, and how.

    Examples:
        >>> check_head("avg_pool", dropout=0.1)
    """
    kind = registration(name)
    if (name := kind.name) not in list_heads() or registration(name).cls is not kind.cls:
        raise ValueError(
            f"expected a registered head, since the contract covers saving; first call "
            f'mlcls.register_head("my_head")({kind.cls.__name__})'
        )
    kind.check_options(options)
    trial = _Trial(name, in_channels, num_classes, options)
    for promise, check in _PROMISES.items():
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            try:
                check(trial)
            except Exception as error:
                raise AssertionError(
                    f"{name} breaks the promise that {promise}: {error}"
                ) from error


@dataclass
class _Trial:
    name: str
    width: int
    num_classes: int
    options: dict[str, Any]

    def recipe(self, num_classes: int | None = None) -> Recipe:
        kind, options = registration(self.name), self.options
        if num_classes is not None:  # Options for the given classes would not suit others.
            options = {
                key: value
                for key, value in options.items()
                if key not in kind.per_class or not hasattr(value, "__len__")
            }
        stages = kind.backbone_options(options)["num_stages"]
        widths = [self.width] * stages if stages > 1 else self.width
        return Recipe(self.name, options, widths, num_classes or self.num_classes)

    def head(self, num_classes: int | None = None) -> nn.Module:
        """A head with random weights, since those of a new one are small and hide its faults."""
        recipe = self.recipe(num_classes)
        head = create_head(self.name, recipe.in_channels, recipe.num_classes, **recipe.options)
        with torch.no_grad():
            for parameter in head.parameters():
                fan_in = parameter[0].numel() if parameter.ndim > 1 else 16
                parameter.add_(torch.randn_like(parameter), alpha=fan_in**-0.5)
        return head

    def features(
        self, batch: int = _BATCH, grid: tuple[int, int] = _GRID, to: torch.dtype | str = "cpu"
    ) -> Any:
        features = sample_features(self.recipe(), batch, grid)
        return tree_map(lambda stage: stage.to(to).requires_grad_(), features)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _backward(out: tuple[Tensor, ...]) -> None:
    """Through every field, since a head's documented loss may read any of them."""
    fields = [field.float() for field in out if field.requires_grad]
    torch.autograd.backward(fields, [torch.randn_like(field) for field in fields])


def _require_finite(head: nn.Module, out: NamedTuple) -> None:
    _backward(out)
    gradients = {f"the gradient of {name}": p.grad for name, p in head.named_parameters()}
    for name, tensor in (out._asdict() | gradients).items():
        _require(tensor is None or tensor.isfinite().all(), f"{name} holds NaN or infinity")


def _gives_a_named_tuple(trial: _Trial) -> None:
    for training in (True, False):
        out = trial.head().train(training)(trial.features())
        _require(hasattr(out, "_fields"), f"got a {type(out).__name__}")
        for name, field in out._asdict().items():
            _require(isinstance(field, Tensor), f"{name} is {type(field).__name__}, not a tensor")
            _require(field.shape[:1] == (_BATCH,), f"{name} has shape {tuple(field.shape)}")


def _starts_with_logits(trial: _Trial) -> None:
    out = trial.head()(trial.features())
    _require(out._fields[0] == "logits", f"the fields are {out._fields}")
    _require(out.logits.shape == (_BATCH, trial.num_classes), f"got {tuple(out.logits.shape)}")


def _has_maps_second(trial: _Trial) -> None:
    out = trial.head()(trial.features())
    if "maps" in out._fields:
        _require(out._fields[1] == "maps", f"the fields are {out._fields}")
        expected = (_BATCH, trial.num_classes, *_GRID)
        _require(out.maps.shape == expected, f"expected {expected}, got {tuple(out.maps.shape)}")


def _is_alike_in_both_modes(trial: _Trial) -> None:
    head = trial.head()
    trained, evaluated = (
        {name: tuple(field.shape) for name, field in out._asdict().items()}
        for out in (head.train()(trial.features()), head.eval()(trial.features()))
    )
    _require(trained == evaluated, f"got {trained} in training and {evaluated} in eval")


def _trains_everything(trial: _Trial) -> None:
    head, features = trial.head(), trial.features()
    out = head(features)
    reached = torch.autograd.grad(
        out.logits.sum(), tree_leaves(features), retain_graph=True, allow_unused=True
    )
    _require(reached[-1] is not None, "the logits send none to the features")
    _require_finite(head, out)
    idle = [name for name, p in head.named_parameters() if p.requires_grad and p.grad is None]
    _require(not idle, f"{', '.join(idle)} got none, which stalls DDP")


def _calls_its_linear_layers(trial: _Trial) -> None:
    head, called = trial.head(), set()
    # torch's own attention reads the weights of a subclass, which adapters know to leave alone.
    layers = {layer: name for name, layer in head.named_modules() if type(layer) is nn.Linear}
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    head(trial.features())
    bypassed = [name for layer, name in layers.items() if layer not in called]
    _require(not bypassed, f"hooks and LoRA on {', '.join(bypassed)} would be bypassed")


def _leaves_the_features(trial: _Trial) -> None:
    features = tree_map(torch.clone, trial.features())
    trial.head()(features)
    assert_close(features, trial.features(), rtol=0, atol=0)


def _is_deterministic_in_eval(trial: _Trial) -> None:
    head = trial.head().eval()
    assert_close(head(trial.features()), head(trial.features()), rtol=0, atol=0)


def _follows_the_seed(trial: _Trial) -> None:
    head, outs = trial.head(), []
    for twin in (head, deepcopy(head)):
        torch.default_generator.manual_seed(1)
        outs.append([twin(trial.features()) for _ in range(8)])
    assert_close(outs[0], outs[1], rtol=0, atol=0)


def _ignores_the_batch(trial: _Trial) -> None:
    head, features = trial.head().eval(), trial.features()
    alone = head(tree_map(lambda stage: stage[1:2], features))
    assert_close(list(alone), [field[1:2] for field in head(features)], rtol=1e-3, atol=1e-3)


def _trains_at(batch: int, classes: int | None, grid: tuple[int, int]) -> Callable[[_Trial], None]:
    def check(trial: _Trial) -> None:
        head = trial.head(classes)
        out = head(trial.features(batch, grid))
        expected = (batch, classes or trial.num_classes)
        _require(out.logits.shape == expected, f"got logits of shape {tuple(out.logits.shape)}")
        _require_finite(head, out)

    return check


def _follows_precision(trial: _Trial) -> None:
    out = trial.head().double()(trial.features(to=torch.float64))
    _require(out.logits.dtype == torch.float64, f"got {out.logits.dtype} after .double()")
    head = trial.head()
    with torch.autocast("cpu", torch.bfloat16):
        out = head(trial.features(to=torch.bfloat16))
    _require_finite(head, out)


def _follows_channels_last(trial: _Trial) -> None:
    def reordered(stage: Tensor) -> Tensor:
        return stage.contiguous(memory_format=torch.channels_last) if stage.ndim == 4 else stage

    head = trial.head().double().eval()
    features = trial.features(to=torch.float64)
    expected = head(features)
    actual = head.to(memory_format=torch.channels_last)(tree_map(reordered, features))
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


class _Calls(TorchFunctionMode):
    """Counts torch's functions, and refuses one that mixes devices, as a GPU would."""

    count = 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self.count += 1
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func.__name__ not in ("to", "type_as", "__getitem__", "expand_as", "view_as"):
            devices = {tensor.device for tensor in tensors if tensor.ndim}
            _require(len(devices) < 2, f"{func.__name__} got a tensor that stayed on the CPU")
        return func(*args, **kwargs or {})


def _stays_on_its_device(trial: _Trial) -> None:
    """The meta device has no values, so reading one back fails."""
    head, features = trial.head().to("meta"), trial.features(to="meta")
    with _Calls():
        out = head(features)
    _require(all(field.is_meta for field in out), "a field was made on the CPU")
    _backward(out)


def _has_no_loop(trial: _Trial) -> None:
    def calls(batch: int, classes: int) -> int:
        head, features = trial.head(classes), trial.features(batch)
        with _Calls() as counter:
            head(features)
        return counter.count

    # Less than one call for each is a choice between two forms, and no loop.
    few = calls(2, 2)
    _require(calls(22, 2) < few + 20, "it makes more calls for more images")
    _require(calls(2, 22) < few + 20, "it makes more calls for more classes")


def _saves(trial: _Trial) -> None:
    model = Classifier(nn.Identity(), trial.head()).eval()
    with TemporaryDirectory() as folder, catch_warnings():
        simplefilter("error", UserWarning)
        model.save_pretrained(folder)
        loaded = Classifier.from_pretrained(folder, backbone=nn.Identity())
    assert_close(loaded(trial.features()), model(trial.features()), rtol=0, atol=0)


def _transfers(trial: _Trial) -> None:
    classes = trial.num_classes + 2
    with TemporaryDirectory() as folder, catch_warnings():
        simplefilter("ignore")  # that per-class options are left behind
        Classifier(nn.Identity(), trial.head()).save_pretrained(folder)
        moved = Classifier.from_pretrained(folder, backbone=nn.Identity(), num_classes=classes)
    shape = moved(trial.features()).logits.shape
    _require(
        shape == (_BATCH, classes), f"got logits of shape {tuple(shape)} for {classes} classes"
    )


def _declares_its_class_axes(trial: _Trial) -> None:
    head, features = trial.head().double().eval(), trial.features(to=torch.float64)
    axes = registration(trial.name).class_axes
    with suppress(ValueError):  # how a head refuses for some of its options
        axes = axes(head) if callable(axes) else axes
    if axes is not None and not callable(axes):
        order = [*range(1, trial.num_classes), 0]
        assert_close(select_classes(head, order)(features).logits, head(features).logits[:, order])
        select_classes(head, order[1:] or order)


_PROMISES: dict[str, Callable[[_Trial], object]] = {
    "it builds from its two sizes and the given options": _Trial.head,
    "it runs on non-square features": lambda trial: trial.head()(
        tree_map(torch.clone, trial.features())
    ),
    "it leaves its input unchanged": _leaves_the_features,
    "its output is a named tuple of batch-first tensors, never None": _gives_a_named_tuple,
    "logits, of shape (B, K), come first": _starts_with_logits,
    "maps, if any, come second and have shape (B, K, H, W)": _has_maps_second,
    "its fields are the same in train and eval": _is_alike_in_both_modes,
    "every parameter gets a finite gradient": _trains_everything,
    "every nn.Linear is called": _calls_its_linear_layers,
    "eval is deterministic": _is_deterministic_in_eval,
    "its random numbers come from torch": _follows_the_seed,
    "eval is independent of the rest of the batch": _ignores_the_batch,
    "it trains on one image": _trains_at(1, None, _GRID),
    "it trains on one class": _trains_at(2, 1, _GRID),
    "it trains on a 1×1 map": _trains_at(2, None, (1, 1)),
    "it trains on maps of any size": _trains_at(2, None, (7, 7)),
    "it follows the dtype of .to(), and autocast": _follows_precision,
    "channels_last gives the same result": _follows_channels_last,
    "it stays on its device, and reads no value back to the host": _stays_on_its_device,
    "it loops over neither images nor classes": _has_no_loop,
    "it saves and loads": _saves,
    "it transfers to other classes": _transfers,
    "its class_axes, if any, reorder its classes": _declares_its_class_axes,
}


def check_view_transform(transform: ViewTransform, images: Tensor | None = None) -> None:
    """Check that a transform moves maps as it moves images, which the consistency loss relies on.

    Args:
        transform: An instance of your subclass.
        images: A batch like yours, of which only the shape and the device count. By default, two
            images of 96 × 144 pixels on the CPU. Maps get an eighth of each side.

    Raises:
        AssertionError: With the first promise that the transform breaks, and how.

    Examples:
        >>> from mlcls.transforms import ViewTransform
        >>> class Brighter(ViewTransform):
        ...     def forward(self, images):
        ...         return 1.2 * images
        >>> check_view_transform(Brighter())
        Traceback (most recent call last):
        AssertionError: Brighter breaks the promise that it moves the values of maps, and ...
    """
    check_transform(transform)
    images = torch.empty(2, 3, 96, 144, device="cpu") if images is None else images
    check_images(images)
    batch, _, height, width = images.shape
    draws = torch.Generator().manual_seed(0)
    image, maps = (
        torch.rand(batch, 3, *sides, generator=draws, device="cpu").to(images.device)
        for sides in ((height, width), (max(height // 8, 1), max(width // 8, 1)))
    )
    for promise, check in _VIEW_PROMISES.items():
        try:
            with torch.inference_mode(False), torch.enable_grad():
                check(transform, image.clone(), maps.clone())
        except Exception as error:
            name = type(transform).__name__
            raise AssertionError(f"{name} breaks the promise that {promise}: {error}") from error


def _leaves_its_input(transform: ViewTransform, images: Tensor, maps: Tensor) -> None:
    for apply, given in ((transform, images), (transform.on_maps, maps)):
        apply(copy := given.clone())
        _require(copy.equal(given), "it works in place")


def _draws_nothing(transform: ViewTransform, images: Tensor, maps: Tensor) -> None:
    fix = "draw once for each batch, outside forward, as RandomAffine.draw and AffineWarp do"
    state, view, moved = torch.get_rng_state(), transform(images), transform.on_maps(maps)
    _require(state.equal(torch.get_rng_state()), f"it draws random numbers; {fix}")
    for _ in range(30):  # for other generators, and effects that are applied only now and then
        same = transform(images).equal(view) and transform.on_maps(maps).equal(moved)
        _require(same, f"two calls differ; {fix}")


def _only_moves_values(transform: ViewTransform, images: Tensor, maps: Tensor) -> None:
    fix = "change colours on the images alone, outside the transform"
    _require(
        not transform.on_maps(0 * maps).any(), f"zeros do not stay zeros; fill with 0, and {fix}"
    )
    shown = transform.mask(maps)
    _require(shown.any(), f"no cell keeps its whole value, so the loss would always be 0; {fix}")
    # Maps are logits of any size and sign, for any number of classes.
    levels = maps.new_tensor([-20, -1, 0.5, 3, 20])[:, None, None]
    moved = transform.on_maps(levels + 10 * maps[:, :1])
    gap = (moved - levels - 10 * transform.on_maps(maps[:, :1])) * shown
    _require(gap.abs().max() < 0.05, f"a value changes by {gap.abs().max():.2g}; {fix}")


def _moves_maps_with_images(transform: ViewTransform, images: Tensor, maps: Tensor) -> None:
    # An image that holds each pixel's own position shows where the transform took it from.
    y, x = (torch.linspace(0, 1, side, device=images.device) for side in images.shape[2:])
    places = torch.stack(torch.broadcast_tensors(y[:, None], x, x.new_ones(1))).expand_as(images)
    small = F.adaptive_avg_pool2d(places, (maps.shape[2], maps.shape[3]))
    moved = transform.on_maps(small)
    seen = F.adaptive_avg_pool2d(transform(places.clone()), (moved.shape[2], moved.shape[3]))
    shown = transform.mask(small)[:, 0] & ((seen[:, 2] - 1).abs() < 0.01)
    _require(shown.any(), "it changes the images' colours, or shows other regions than on maps")
    cells = (moved - seen).movedim(1, -1)[shown][:, :2].abs().mean(0) * x.new_tensor(maps.shape[2:])
    _require(
        cells.max() < 0.5,
        f"they end {cells.max():.1f} cells apart; measure lengths as fractions of the sides, not "
        "in pixels, and change colours outside the transform",
    )


def _passes_gradients(transform: ViewTransform, images: Tensor, maps: Tensor) -> None:
    _require(transform.on_maps(maps.requires_grad_()).requires_grad, "it detaches the maps")


_VIEW_PROMISES = {
    "it leaves its input unchanged": _leaves_its_input,
    "it does the same on every call": _draws_nothing,
    "it moves the values of maps, and changes none": _only_moves_values,
    "it moves an image and its maps alike": _moves_maps_with_images,
    "gradients pass through it": _passes_gradients,
}
