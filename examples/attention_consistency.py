"""Attention consistency (Guo et al., CVPR 2019) on your own images.

    python examples/attention_consistency.py --photos photos --table tags.csv

The table has the columns `image` and `tags`, as in `a.jpg,cat|dog`.
Its column `split`, if it has one, says which images are for `train`, `val` and `test`.
For standing people, pass `--size 256 128`.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.transforms import v2

import mlcls
from mlcls.losses import AttentionConsistencyLoss, WeightedBCELoss
from mlcls.transforms import HorizontalFlip

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEARNING_RATE, CNN_LEARNING_RATE, WEIGHT_DECAY = 1e-3, 2e-4, 0.05
CONSISTENCY_WEIGHT = 1.0  # for a network that trains as a whole


class Photos(Dataset):
    """Mild crops of the images, with colours varied."""

    def __init__(self, files: list[Path], targets: Tensor, model: mlcls.Classifier) -> None:
        self.files, self.targets = files, targets
        _, height, width = model.backbone.input_size
        ratios = (width / height * 3 / 4, width / height * 4 / 3)
        crop = v2.RandomResizedCrop((height, width), (0.8, 1), ratios)
        self.transform = model.transform(augment=v2.Compose([crop, v2.ColorJitter(0.2, 0.2)]))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.files[index]), self.targets[index]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--table", type=Path, required=True)
    parser.add_argument("--backbone", default="resnet50.tv_in1k")
    parser.add_argument("--no-pretrained", dest="pretrained", action="store_false")
    parser.add_argument("--size", type=int, nargs="+", default=[224], help="or height and width")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--save", default="runs/attention_consistency")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)

    table = mlcls.labels.read_table(args.table, id="image", tags="tags", separator="|")
    ids, names, targets = table
    files = [args.photos / name for name in ids]
    train_rows, val_rows, test_rows = table.split(photos=files)
    model = mlcls.create_model(
        args.backbone,
        "avg_pool",
        class_names=names,
        pretrained=args.pretrained,
        img_size=(args.size[0], args.size[-1]),
        detach_weight=True,  # or the loss could fall by shrinking the classifier's weights
    ).to(DEVICE)

    train = Subset(Photos(files, targets, model), train_rows)
    loader = DataLoader(train, args.batch_size, shuffle=True, num_workers=4 * (DEVICE == "cuda"))

    flip = HorizontalFlip()
    consistency = AttentionConsistencyLoss(flip)
    criterion = WeightedBCELoss(targets[train_rows].mean(dim=0)).to(DEVICE)
    # A pretrained transformer needs the far lower rate that it gets by default.
    backbone_lr = None if model.backbone.is_transformer else CNN_LEARNING_RATE
    groups = model.param_groups(LEARNING_RATE, backbone_lr=backbone_lr, weight_decay=WEIGHT_DECAY)
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        [group["lr"] for group in groups],
        args.epochs * len(loader),
        pct_start=0.15,
        cycle_momentum=False,
    )
    for epoch in range(args.epochs):
        total = 0.0
        for images, target in loader:
            images, target = images.to(DEVICE), target.to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                out = model(torch.cat([images, flip(images)]))
                loss = criterion(out.logits, target.repeat(2, 1))
                loss = loss + CONSISTENCY_WEIGHT * consistency(*out.maps.chunk(2))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")

    logits = model.predict_logits([files[row] for row in test_rows])
    print(mlcls.metrics.multilabel_metrics(logits, targets[test_rows], from_logits=True))
    logits = model.predict_logits([files[row] for row in val_rows])
    model.tune_decisions(logits, targets[val_rows])
    model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
