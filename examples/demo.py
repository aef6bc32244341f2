"""Train ADD-GCN from scratch on synthetic scenes, score it, and draw where it finds each label."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from scenes import NAMES, SIZE, Scenes, make_scenes
from torch import Tensor, nn
from tqdm import trange

import mlcls
from mlcls import localize, metrics, plot

# From a model, a batch of images and their targets to the loss.
Step = Callable[[nn.Module, Tensor, Tensor], Tensor]
BCE = mlcls.losses.BCELoss()
THRESHOLD = 0.4


def small_trunk() -> nn.Module:
    """Any module from images to a feature map is a backbone. This one trains in seconds."""
    layers: list[nn.Module] = []
    for before, after, stride in [(3, 16, 2), (16, 32, 2), (32, 48, 1), (48, 48, 1)]:
        layers += [
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers)


def plain_step(model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
    return BCE(model(images).logits, targets)


def fit(model: mlcls.Classifier, step: Step, scenes: Scenes, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.param_groups(1e-2, backbone_lr=1e-2))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in trange(steps, desc="training", disable=None):
        batch = torch.randint(len(scenes.images), (32,))
        loss = step(model, scenes.images[batch], scenes.targets[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    model.eval()


def localization_scores(maps: Tensor, scenes: Scenes) -> str:
    corloc, pixel_ap = metrics.CorLoc(threshold=THRESHOLD), metrics.PixelAP()
    iou = metrics.MaskIoU(len(NAMES))
    corloc.update(maps, scenes.boxes, scenes.labels, image_size=(SIZE, SIZE))
    pixel_ap.update(maps, scenes.masks)
    iou.update(localize.masks(maps, threshold=THRESHOLD), scenes.masks)
    scores = corloc.compute() | pixel_ap.compute() | iou.compute()
    return "  ".join(f"{name} {100 * scores[name]:.1f}" for name in ("CorLoc", "PxAP", "mIoU"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="training steps of 32 scenes")
    parser.add_argument("--figure", type=Path, default=Path("runs/demo.png"))
    args = parser.parse_args(arguments)
    print("These scenes are synthetic: the scores show that the code runs, not how good it is.")
    torch.manual_seed(0)
    train, test = make_scenes(2000), make_scenes(400)

    model = mlcls.Classifier(small_trunk(), mlcls.create_head("add_gcn", 48, len(NAMES), width=32))
    fit(model, plain_step, train, args.steps)

    with torch.no_grad():
        logits = model(test.images).logits
    print(f"\n{metrics.multilabel_metrics(logits, test.targets)}\n")

    # Trained from scratch, these maps do cross 0 at the objects, so that is the better floor.
    model.head.maps_have_offset = False
    predicted = (logits > 0)[..., None, None]
    maps = localize.class_maps(model, test.images, scales=[1]) * predicted
    refined = localize.refine(maps, test.images)
    hits = metrics.pointing_game(maps, test.boxes, test.labels, image_size=(SIZE, SIZE))
    print("Training saw no box and no mask. On the predicted labels:")
    print(f"  {hits.nanmean():.0%} of the class maps peak on their object.")
    # A map marks only the telling part of an object. Refining grows it, as `locate` does.
    print(f"  Refined to the objects' edges: {localization_scores(refined, test)}")

    shown = (test.targets.sum(dim=1) == 3).nonzero()[:2, 0]
    found = localize.boxes(refined[shown], threshold=THRESHOLD, image_size=(SIZE, SIZE))
    masks = localize.masks(refined[shown], threshold=THRESHOLD)
    figure = plot.boxes(test.images[shown], found, class_names=NAMES, maps=maps[shown], masks=masks)
    args.figure.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.figure)
    print(f"\nMaps, boxes and refined masks are in {args.figure}.")


if __name__ == "__main__":
    main()
