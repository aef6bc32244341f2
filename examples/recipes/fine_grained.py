"""Train interventional attention on any ImageFolder, with each part of the recipe behind a flag."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn
from torchvision.datasets import ImageFolder

import mlcls
from mlcls.transforms import attention_crop_and_erase, mean_attention_crop

from .batches import ScoringBatches, TrainingBatches
from .learning_rates import FINE_GRAINED, FINE_GRAINED_BACKBONE
from .options import new_parser, parse
from .photos import Photos, Split, hold_out
from .processes import DEVICE, RANK, process_group, say
from .runs import Run
from .training import fit, outputs_on

RECIPE = {
    "effect": "train and predict with the effect, not with the factual logits",
    "smoothing": "label smoothing of 0.1",
    "center": "the centre loss",
    "crop": "also train on a crop around one attention map",
    "erase": "also train with that map erased",
    "fused": "fused attention after every block of the backbone",
    "test-crop": "CAL's test: average each prediction with that of a crop around the attention",
}


def fine_grained_parser() -> argparse.ArgumentParser:
    parser = new_parser(__doc__)
    add = parser.add_argument_group("method").add_argument
    add("--root", type=Path, required=True, help="holds train/ and test/, or the class folders")
    add("--validate", action="store_true", help="test on a fifth of train/, not on test/")
    add("--head", choices=["interventional", "avg_pool"], default="interventional", help="the head")
    for part, meaning in RECIPE.items():
        add(f"--{part}", action=argparse.BooleanOptionalAction, default=True, help=meaning)
    add("--center-weight", type=float, default=2.0, help="of the centre loss")
    add("--freeze", nargs="*", default=[], help="backbone modules to leave as they are, by name")
    add("--figure", help="a file for a picture of attention, crops and erased views")
    parser.set_defaults(batch_size=16)
    return parser


class Recipe:
    """The paper's training step and prediction. `avg_pool` has no attention to build them on."""

    def __init__(self, model: mlcls.Classifier, args: argparse.Namespace) -> None:
        attends = args.head == "interventional"
        self.field = "factual_logits" if attends and not args.effect else "logits"
        self.cross_entropy = nn.CrossEntropyLoss(label_smoothing=0.1 * args.smoothing)
        self.views = ["crop"] * (attends and args.crop) + ["erase"] * (attends and args.erase)
        self.test_crop = attends and args.test_crop
        self.center_weight = args.center_weight * (attends and args.center)
        self.stateful = []
        if self.center_weight:
            self.center_loss = mlcls.losses.CenterLoss(*model.head.weight.shape).to(DEVICE)
            self.stateful = [self.center_loss]

    def step(self, model: nn.Module, images: Tensor, target: Tensor) -> Tensor:
        out = model(images)
        loss = self.cross_entropy(getattr(out, self.field), target)
        if self.views:
            crops, erased = attention_crop_and_erase(images, out.attention)
            extra = model(torch.cat([{"crop": crops, "erase": erased}[v] for v in self.views]))
            count = len(self.views)
            extra_loss = self.cross_entropy(getattr(extra, self.field), target.repeat(count))
            loss = (loss + count * extra_loss) / (1 + count)
        if self.center_weight:
            loss = loss + self.center_weight * self.center_loss(out.parts, target)
        return loss

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        """(B, 2, K): those of the whole image, and those with the test-time crop if it is on."""
        out = model(images)
        whole = closer = getattr(out, self.field)
        if self.test_crop:
            closer = getattr(model(mean_attention_crop(images, out.attention)), self.field)
        return torch.stack([whole, (whole + closer) / 2], dim=1)

    def predict(
        self, model: mlcls.Classifier, batches: ScoringBatches, args: argparse.Namespace
    ) -> Tensor:
        """The two sets of logits, as (2, N, K)."""
        return outputs_on(batches, model, args, self.logits).transpose(0, 1)


def read_splits(root: Path, validate: bool) -> tuple[Split, Split, list[str]]:
    """The training and test images. Without test/, every fifth training image is held out."""
    train, names = _read_folder(root / "train" if (root / "train").is_dir() else root)
    if validate or not (root / "train").is_dir() or not (root / "test").is_dir():
        held_out = torch.arange(len(train)) % 5 == 4
        say(f"Testing on {int(held_out.sum())} images held out from the training folder.")
        return train.select(~held_out), train.select(held_out), names
    test, test_names = _read_folder(root / "test")
    if names != test_names:
        raise SystemExit(f"only one of train/ and test/ has {sorted({*names} ^ {*test_names})}")
    return train, test, names


def _read_folder(path: Path) -> tuple[Split, list[str]]:
    folder = ImageFolder(path)
    return Split([file for file, _ in folder.samples], torch.tensor(folder.targets)), folder.classes


def train_model(
    args: argparse.Namespace,
    train: Split,
    names: list[str],
    val: Split,
    run: Run,
) -> tuple[mlcls.Classifier, Recipe]:
    torch.manual_seed(args.seed)
    model = mlcls.create_model(
        args.backbone,
        args.head,
        num_classes=len(names),
        class_names=names,
        pretrained=args.pretrained,
        img_size=args.test_size or args.size,
        single_label=True,
        fused_attention=args.fused and args.head == "interventional",
    ).to(memory_format=torch.channels_last)
    for name in args.freeze:
        model.backbone.model.get_submodule(name).requires_grad_(False)
    if args.backbone_lr is None and not model.backbone.is_transformer:
        args.backbone_lr = FINE_GRAINED_BACKBONE
    recipe = Recipe(model, args)
    photos = Photos(train, model.backbone, training=args)
    whole = TrainingBatches(photos, args)
    val_batches = ScoringBatches(Photos(val, model.backbone), args)

    def renew_batch_norm(model: mlcls.Classifier) -> None:
        if recipe.views:  # They skew its running statistics away from those of whole images.
            torch.manual_seed(args.seed)
            update_bn(whole.of_epoch(0, "renewing BatchNorm"), model)

    def validate(candidate: mlcls.Classifier) -> float:
        renew_batch_norm(candidate)
        logits = recipe.predict(candidate, val_batches, args)[0]
        return mlcls.metrics.top_k_accuracy(logits, val.targets)

    options = {"run": run, "validate": validate if val else None, "stateful": recipe.stateful}
    fit(model, recipe.step, photos, args, **options)
    if not val:
        renew_batch_norm(model)
    return model, recipe


def save_figure(model: mlcls.Classifier, data: Photos, file: str) -> None:
    from mlcls import plot

    images = torch.stack([data[i][0] for i in range(0, len(data), len(data) // 6 + 1)]).to(DEVICE)
    statistics = {"mean": model.backbone.mean, "std": model.backbone.std}
    plot.attention_views(images, model(images).attention, **statistics).savefig(file)


def main(arguments: list[str] | None = None) -> None:
    parser = fine_grained_parser()
    args = parse(parser, arguments)
    if not args.root.is_dir():
        parser.error(f"{args.root} is not a folder")
    if args.figure and args.head != "interventional":
        parser.error("--figure shows the attention of --head interventional")
    if args.save and args.head == "interventional" and not args.effect:
        parser.error("a saved model predicts with the effect; drop --no-effect or --save")
    if args.lr is None:
        args.lr = FINE_GRAINED[args.head]
    train, test, names = read_splits(args.root, args.validate)
    train, val = hold_out(train, args.hold_out)
    with process_group(), Run(args, train, val, test) as run:
        model, recipe = train_model(args, train, names, val, run)
        # `predict` reads the effect, so a model that never trained it is of no use when saved.
        usable = recipe.field == "logits"
        if RANK == 0 and usable:
            model.save_pretrained(run.model)
        photos = Photos(test, model.backbone)
        whole, cropped = (
            100 * mlcls.metrics.top_k_accuracy(logits, test.targets)
            for logits in recipe.predict(model, ScoringBatches(photos, args), args)
        )
        say(f"top-1 accuracy {cropped:.1f} on {len(test)} images")
        if recipe.test_crop:
            say(f"{whole:.1f} without the test-time crop, which model.predict does not take")
        if RANK == 0 and args.figure:
            save_figure(model, photos, args.figure)
        run.finish(saved=usable)
