"""Multi-label training in several processes, with DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/ddp.py --photos photos --table tags.csv

The table has the columns `image` and `tags`, as in `a.jpg,cat|dog`.
Its column `split`, if it has one, says which images are for `train`, `val` and `test`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset
from torchvision.transforms import v2

import mlcls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEARNING_RATE = 3e-3


class Photos(Dataset):
    """Whole images, with colours varied. A crop could cut a label off."""

    def __init__(self, files: list[Path], targets: Tensor, model: mlcls.Classifier) -> None:
        self.files, self.targets = files, targets
        augment = v2.Compose([v2.ColorJitter(0.3, 0.3), v2.RandomHorizontalFlip()])
        self.transform = model.transform(augment=augment)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.files[index]), self.targets[index]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--table", type=Path, required=True)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--no-pretrained", dest="pretrained", action="store_false")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--save", default="runs/ddp")
    args = parser.parse_args(arguments)
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)  # For the augmentation. DDP gives all ranks the first one's weights.

    table = mlcls.labels.read_table(args.table, id="image", tags="tags", separator="|")
    ids, names, targets = table
    files = [args.photos / name for name in ids]
    train_rows, val_rows, test_rows = table.split(photos=files)
    model = mlcls.create_model(
        args.backbone,
        "lse_pool",
        class_names=names,
        pretrained=args.pretrained,
        img_size=args.size,
    ).to(DEVICE)
    replica = DistributedDataParallel(model)

    train = Subset(Photos(files, targets, model), train_rows)
    sampler = DistributedSampler(train)
    loader = DataLoader(train, args.batch_size, sampler=sampler, num_workers=4 * (DEVICE == "cuda"))

    criterion = mlcls.losses.BCELoss()
    groups = model.param_groups(LEARNING_RATE)
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        [group["lr"] for group in groups],
        args.epochs * len(loader),
        cycle_momentum=False,
    )
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        total = 0.0
        for images, target in loader:
            images, target = images.to(DEVICE), target.to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = criterion(replica(images).logits, target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        if rank == 0:
            print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")
    dist.destroy_process_group()

    if rank == 0:
        logits = model.predict_logits([files[row] for row in test_rows])
        print(mlcls.metrics.multilabel_metrics(logits, targets[test_rows], from_logits=True))
        logits = model.predict_logits([files[row] for row in val_rows])
        model.tune_decisions(logits, targets[val_rows])
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
