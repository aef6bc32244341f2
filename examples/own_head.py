"""A new head from the blocks, in your own module on a bare timm CNN.

    python examples/own_head.py --photos photos --table tags.csv

The table has the columns `image` and `tags`, as in `a.jpg,cat|dog`.
Its column `split`, if it has one, says which images are for `train`, `val` and `test`.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset, Subset

import mlcls
from mlcls import labels, layers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEARNING_RATE = 3e-3


class FusedGraphOutput(NamedTuple):
    logits: Tensor
    maps: Tensor


class FusedGraphHead(nn.Module):
    """Class vectors that attend to each other, along a known graph fused with the image's own."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        graph: Tensor | None = None,
        prior: float | Tensor = 0.05,
        width: int = 64,
    ) -> None:
        super().__init__()
        graph = torch.zeros(num_classes, num_classes) if graph is None else graph
        self.register_buffer("graph", graph.clone())
        self.register_buffer("loops", torch.eye(num_classes), persistent=False)
        self.dropout = nn.Dropout2d(0.2)
        self.class_maps = layers.ClassActivationMap(in_channels, num_classes)
        self.gather = layers.SemanticAttention(in_channels, width)
        self.norm = nn.LayerNorm(width)
        self.dynamic = layers.DynamicGraphConv(width, num_classes)
        self.attend = layers.GraphAttention(width)
        self.classifier = layers.ClassWiseLinear(width, num_classes, prior)

    def forward(self, features: Tensor) -> FusedGraphOutput:
        dropped = self.dropout(features)
        maps = self.class_maps(dropped)
        evidence = self.evidence(maps)
        nodes = self.norm(self.gather(dropped, maps))
        first_guess = (evidence + self.classifier(nodes)).detach()
        update, own_graph = self.dynamic(nodes, first_guess)
        graph = labels.fuse_graphs(self.graph, own_graph) + self.loops
        update, _ = self.attend(nodes + update, graph)
        logits = evidence + self.classifier(nodes + F.elu(update))
        # Maps without dropout, so that those of two views can agree.
        return FusedGraphOutput(logits, self.class_maps(features))

    def evidence(self, maps: Tensor) -> Tensor:
        """The maps' own share of the logits, which is what trains them to find their class."""
        return maps.mean(dim=(2, 3)) + maps.amax(dim=(2, 3)) / 2


class Network(nn.Module):
    def __init__(self, name: str, targets: Tensor, *, pretrained: bool = True) -> None:
        super().__init__()
        self.backbone = timm.create_model(name, pretrained=pretrained, num_classes=0)
        self.head = FusedGraphHead(
            self.backbone.num_features,
            targets.shape[1],
            graph=labels.cooccurrence_graph(targets),
            prior=targets.float().mean(dim=0),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone.forward_features(images)).logits


class Images:
    """Whole images, since a crop could cut a label off."""

    def __init__(self, files: list[Path], size: int, backbone: nn.Module) -> None:
        config = timm.data.resolve_model_data_config(backbone)
        self.files = files
        config |= {"input_size": (3, size, size), "crop_pct": 1.0, "crop_mode": "squash"}
        self.transform = timm.data.create_transform(**config)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self.files[index]) as image:
            return self.transform(ImageOps.exif_transpose(image).convert("RGB"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--table", type=Path, required=True)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--no-pretrained", dest="pretrained", action="store_false")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args(arguments)
    torch.manual_seed(0)

    table = labels.read_table(args.table, id="image", tags="tags", separator="|")
    ids, _, targets = table
    train_rows, _, test_rows = table.split()
    model = Network(args.backbone, targets[train_rows], pretrained=args.pretrained).to(DEVICE)
    # To train the backbone too, leave it in training mode and give it a rate of its own.
    model.backbone.requires_grad_(False).eval()

    images = Images([args.photos / name for name in ids], args.size, model.backbone)
    data, workers = StackDataset(images, targets), 4 * (DEVICE == "cuda")
    loader = DataLoader(Subset(data, train_rows), args.batch_size, True, num_workers=workers)
    criterion = mlcls.losses.BCELoss()
    optimizer = torch.optim.AdamW(model.head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, args.epochs * len(loader), cycle_momentum=False
    )
    for epoch in range(args.epochs):
        total = 0.0
        for batch, target in loader:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = criterion(model(batch.to(DEVICE)), target.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")

    model.eval()
    loader = DataLoader(Subset(images, test_rows), args.batch_size, num_workers=workers)
    with torch.no_grad():
        logits = torch.cat([model(batch.to(DEVICE)).cpu() for batch in loader])
    print(mlcls.metrics.multilabel_metrics(logits, targets[test_rows], from_logits=True))


if __name__ == "__main__":
    main()
