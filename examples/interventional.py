"""Interventional attention (Chen, Wang and Pan) on your own images, with one label each.

    python examples/interventional.py --photos birds

The folder holds one folder of images for each class. Every fifth image is held out.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mlcls
from mlcls.transforms import attention_crop_and_erase, mean_attention_crop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEARNING_RATE, BACKBONE_LEARNING_RATE = 3e-4, 5e-4
CENTER_WEIGHT = 2.0


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--no-pretrained", dest="pretrained", action="store_false")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--save", default="runs/interventional")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)

    folder = ImageFolder(args.photos)
    model = mlcls.create_model(
        args.backbone,
        "interventional",
        class_names=folder.classes,
        pretrained=args.pretrained,
        img_size=args.size,
        single_label=True,
        fused_attention=True,
    ).to(DEVICE)

    rows = torch.arange(len(folder))
    augment = v2.Compose([v2.RandomResizedCrop(args.size, (0.5, 1)), v2.RandomHorizontalFlip()])
    # The model's transform takes a path, and reads the image as `predict` does.
    train = Subset(ImageFolder(args.photos, loader=model.transform(augment)), rows[rows % 5 < 4])
    test = Subset(ImageFolder(args.photos, loader=model.transform()), rows[4::5])
    loader = DataLoader(
        train,
        min(args.batch_size, len(train)),
        shuffle=True,
        num_workers=4 * (DEVICE == "cuda"),
        drop_last=True,  # update_bn, below, would give a last batch of two the weight of a full one
    )

    cross_entropy = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    center_loss = mlcls.losses.CenterLoss(*model.head.weight.shape).to(DEVICE)
    groups = model.param_groups(LEARNING_RATE, backbone_lr=BACKBONE_LEARNING_RATE)
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        [group["lr"] for group in groups],
        args.epochs * len(loader),
        cycle_momentum=False,
    )
    for epoch in range(args.epochs):
        total = 0.0
        for images, target in loader:
            images, target = images.to(DEVICE), target.to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                # The logits are the effect: what the attention adds over a random one.
                out = model(images)
                cropped, erased = attention_crop_and_erase(images, out.attention)
                logits = torch.cat([out.logits, model(torch.cat([cropped, erased])).logits])
                loss = cross_entropy(logits, target.repeat(3))
                loss = loss + CENTER_WEIGHT * center_loss(out.parts, target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")

    # The extra views skew BatchNorm's running statistics away from those of whole images.
    torch.optim.swa_utils.update_bn(loader, model, DEVICE)
    model.eval()
    alone = with_crop = 0
    with torch.no_grad():
        for images, target in DataLoader(test, args.batch_size):
            images, target = images.to(DEVICE), target.to(DEVICE)
            out = model(images)
            closer = model(mean_attention_crop(images, out.attention))  # from CAL, not this paper
            alone += (out.logits.argmax(dim=1) == target).sum()
            with_crop += ((out.logits + closer.logits).argmax(dim=1) == target).sum()
    print(f"top-1 accuracy {100 * alone / len(test):.1f} on {len(test)} images")
    print(f"{100 * with_crop / len(test):.1f} with a second look at the attended region")
    model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
