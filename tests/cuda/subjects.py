"""Every head, layer, loss and transform, with arguments to call it on.

Heads come from `tests/heads/cases.py` and layers from their own table, and both are complete.
Losses and transforms come from `__all__`, and get their arguments by name. So a new module joins
by itself. One with an argument of a new name fails until `EXAMPLES` has it.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch
from torch import nn

import mlcls
from mlcls import losses, transforms
from tests.cuda.rules import NONDETERMINISTIC
from tests.heads.cases import CASES, OFFICIAL, features_for
from tests.layers import test_guarantees as layer_table

# All that may break a rule, since torch has no other kernel. The manual lists them.
EXCEPTIONS = {
    **{
        prefix + warp: {NONDETERMINISTIC: {"grid_sampler_2d_backward"}}
        for prefix in ("", "consistency under ")
        for warp in ("AffineWarp", "RandomAffine", "RandomAffine with options")
    },
    # Only for a gradient that is to reach the images, which training does not ask for.
    "Scale": {NONDETERMINISTIC: {"_upsample_bilinear2d_aa_backward"}},
}

BATCH, CLASSES = 4, 5
EXAMPLES = {
    "logits": lambda: torch.randn(BATCH, CLASSES),
    "target": lambda: torch.randint(2, (BATCH, CLASSES)),
    "targets": lambda: torch.randint(2, (BATCH, CLASSES)),
    "label_vectors": lambda: torch.randn(BATCH, CLASSES, 6),
    "parts": lambda: torch.randn(BATCH, 6),
    "maps": lambda: torch.randn(BATCH, CLASSES, 5, 7),
    "transformed_maps": lambda: torch.randn(BATCH, CLASSES, 4, 6),
    "images": lambda: torch.randn(BATCH, 3, 24, 36),
    "attention": lambda: torch.rand(BATCH, 3, 4, 6),
    "num_classes": lambda: CLASSES,
    "num_features": lambda: 6,
    "positive_ratio": lambda: torch.rand(CLASSES),
    "transform": transforms.HorizontalFlip,
    "transforms": lambda: [transforms.VerticalFlip(), transforms.Rotate90()],
    "theta": lambda: torch.tensor([[0.8, 0.1, 0.05], [-0.1, 0.9, 0]]),
    "factor": lambda: 0.75,
    "share": lambda: torch.tensor(0.1),
}
# Options that take another path, beside the defaults and `ignore_index`.
OPTIONS = {
    "BCELoss": {"pos_weight": torch.ones(CLASSES), "label_smoothing": 0.1, "reduction": "mean"},
    "AsymmetricLoss": {"gamma_pos": 1, "gamma_neg": 0.5, "detach_focus": True},
    "AttentionConsistencyLoss": {"distance": "absolute", "normalize": True},
    "LabelCorrelationLoss": {"reduction": "mean"},
    "RandomAffine": {"degrees": 10, "crop": (0.5, 1), "flip": 0.5},
    "Translate": {"right": 0.3, "down": 0.25},
}


class Subject(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    arguments: Callable[[], list]

    def __str__(self):
        return self.name


class Call(nn.Module):
    """A function as a module, whose first arguments are modules that move with it."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *arguments):
        return self.function(*self.parts, *arguments)


def required(function, *, but=("self",)):
    parameters = inspect.signature(function).parameters.values()
    wanted = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_KEYWORD]
    return [p.name for p in wanted if p.name not in but and p.kind != p.VAR_POSITIONAL]


def examples(names):
    return [EXAMPLES[name]() for name in names]


def create(kind, **options):
    names = required(kind)
    return kind(**dict(zip(names, examples(names), strict=True)), **options)


def variants(name, kind):
    yield name, {}
    options = dict(OPTIONS.get(name, {}))
    if "ignore_index" in inspect.signature(kind).parameters:
        options["ignore_index"] = -1
    if options:
        yield f"{name} with options", options


def by_name(names, function, *arguments):
    return function(**dict(zip(names, arguments, strict=True)))


def heads():
    for case in [*CASES, OFFICIAL]:
        yield Subject(str(case), case.build, lambda: [features_for()])


def text_tagger():
    from tests.backbone.tiny_transformers import tiny_model

    backbone = mlcls.Backbone(tiny_model("siglip"), text_space=True)
    return mlcls.Classifier(backbone, mlcls.create_head("text_match", backbone.channels, CLASSES))


def models():
    def images():
        return [torch.randn(2, 3, 64, 96)]

    def cam(name):
        return mlcls.CAM(timm.create_model(name, num_classes=CLASSES))

    create_model = partial(mlcls.create_model, "test_resnet", num_classes=CLASSES, pretrained=False)
    for head in mlcls.list_heads():
        if head != "text_match":
            yield Subject(f"{head} on a backbone", partial(create_model, head), images)
    yield Subject("text_match on SigLIP", text_tagger, lambda: [torch.randn(2, 3, 32, 32)])
    yield Subject("fused attention", partial(create_model, fused_attention=True), images)
    for name in ("test_resnet", "test_convnext"):
        yield Subject(
            f"CAM of {name}", partial(cam, name), lambda: [*images(), torch.ones(2, 1).long()]
        )


def layers():
    for name in layer_table.LAYERS:
        yield Subject(name, partial(layer_table.build, name), partial(layer_table.inputs, name, 2))


def loss_functions():
    def build(kind, names, options):
        return Call(partial(by_name, names), create(kind, **options))

    def with_class_indices():
        return [EXAMPLES["parts"](), torch.randint(CLASSES, (BATCH,))]

    for name in losses.__all__:
        kind = getattr(losses, name)
        accepted = inspect.signature(kind.forward).parameters
        for title, options in variants(name, kind):
            optional = EXAMPLES.keys() & accepted if options else ()
            names = [key for key in accepted if key in {*required(kind.forward), *optional}]
            arguments = (
                with_class_indices if kind is losses.CenterLoss else partial(examples, names)
            )
            yield Subject(title, partial(build, kind, names, options), arguments)


def drawn(transform, images):
    return transform.draw(images) if hasattr(transform, "draw") else transform


def views():
    def build(function, kind, options):
        return Call(partial(function, create(kind, **options)))

    def view(transform, images):
        return drawn(transform, images)(images)

    def consistency(transform, maps, images):
        warp = drawn(transform, images)
        other = warp(images.detach())[:, :, ::4, ::4]
        return losses.AttentionConsistencyLoss(warp)(maps[:, :3], other)

    for name in sorted(set(transforms.__all__) - {"ViewTransform"}):
        kind = getattr(transforms, name)
        for title, options in variants(name, kind):
            if inspect.isclass(kind):
                on_images, on_maps = (partial(build, f, kind, options) for f in (view, consistency))
                yield Subject(title, on_images, partial(examples, ["images"]))
                arguments = partial(examples, ["maps", "images"])
                yield Subject(f"consistency under {title}", on_maps, arguments)
            else:
                build_function = partial(Call, partial(kind, **options))
                yield Subject(title, build_function, partial(examples, required(kind)))


LOSSES = [*loss_functions()]
SUBJECTS = [*heads(), *models(), *layers(), *LOSSES, *views()]
