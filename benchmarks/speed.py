"""Time mlcls beside its peers: `python -m benchmarks.speed [WORD ...] [--device cpu]`."""

import argparse
import copy
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import timm
import timm.loss
import torch
from timm.layers.cbam import CbamModule
from torch import Tensor

import mlcls
from benchmarks import literal
from benchmarks.measure import (
    Work,
    describe,
    forward_backward,
    interleaved_seconds,
    parser_with_device,
    peak_megabytes,
    table_head,
    table_row,
)


@dataclass
class Race:
    work: str
    peer: str
    ours: Work
    theirs: Work
    # The largest relative difference of their results, or None if they compute different things.
    tolerance: float | None = 1e-4


def add_gcn(args: argparse.Namespace) -> Iterator[Race]:
    features = torch.randn(16, 2048, 14, 14).relu()
    for classes in (20, 80):
        head = mlcls.create_head("add_gcn", 2048, classes, official=True)
        ours = forward_backward(lambda head=head: head(features).logits, features, head)
        theirs = forward_backward(partial(literal.add_gcn, head, features), features, head)
        work = f"ADD-GCN, official, 16×2048×14×14, K = {classes}"
        yield Race(work, "the literal equations", ours, theirs, tolerance=1e-2)


def mean_ap(args: argparse.Namespace) -> Iterator[Race]:
    from torchmetrics.functional.classification import multilabel_average_precision

    if args.labels:
        target, kind = torch.tensor(np.load(args.labels)["val_labels"]).long(), "given"
    else:
        target, kind = (torch.rand(40_137, 80) < 2.9 / 80).long(), "generated"
    scores = (torch.randn(target.shape) + 2 * target - 3).sigmoid()
    work = f"mAP, {len(target):,} × {target.shape[1]} {kind} labels"
    ours = partial(mlcls.metrics.mean_average_precision, scores, target)
    theirs = partial(
        multilabel_average_precision, scores, target, target.shape[1], validate_args=False
    )
    yield Race(work, "torchmetrics", ours, theirs)


def cam(args: argparse.Namespace) -> Iterator[Race]:
    model = timm.create_model("resnet18", num_classes=20).eval()
    images = torch.randn(2, 3, 224, 224)
    work, ours = "CAM, 20 classes, ResNet-18, 2×3×224×224", mlcls.CAM(model)

    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    @torch.no_grad()
    def scaled_maps() -> Tensor:
        """As grad-cam reports them: rectified, scaled to [0, 1], enlarged, and scaled again."""
        maps = _unit_range(ours(images).maps.relu())
        return _unit_range(torch.nn.functional.interpolate(maps, (224, 224), mode="bilinear"))

    hooked = copy.deepcopy(model)
    grad_cam = GradCAM(hooked, [hooked.layer4])

    def by_grad_cam() -> Tensor:
        targets = ([ClassifierOutputTarget(k)] * len(images) for k in range(20))
        return torch.tensor(np.stack([grad_cam(images, chosen) for chosen in targets], axis=1))

    yield Race(work, "grad-cam", scaled_maps, by_grad_cam, tolerance=1e-2)

    from torchcam.methods import CAM

    extractor = CAM(hooked := copy.deepcopy(model), "layer4", "fc")

    @torch.no_grad()
    def by_torchcam() -> Tensor:
        hooked(images)
        return torch.stack([extractor(k, normalized=False)[0] for k in range(20)], dim=1)

    yield Race(work, "torchcam", torch.no_grad()(lambda: ours(images).maps), by_torchcam)


def _unit_range(maps: Tensor) -> Tensor:
    maps = maps - maps.amin(dim=(2, 3), keepdim=True)
    return maps.div_(maps.amax(dim=(2, 3), keepdim=True) + 1e-7)


def fused_attention(args: argparse.Namespace) -> Iterator[Race]:
    features = torch.randn(8, 256, 56, 56).relu()
    layers = mlcls.layers.FusedAttention(256), CbamModule(256)
    works = (forward_backward(partial(layer, features), features, layer) for layer in layers)
    yield Race("FusedAttention, 8×256×56×56", "timm's CBAM", *works, tolerance=None)


def graph_attention(args: argparse.Namespace) -> Iterator[Race]:
    from torch_geometric.nn import DenseGATConv, GATConv

    nodes, graph = torch.randn(16, 80, 1024), (torch.rand(80, 80) < 0.3).float().fill_diagonal_(1)
    layer = mlcls.layers.GraphAttention(1024, num_heads=4)
    sparse, dense = GATConv(1024, 256, 4, add_self_loops=False), DenseGATConv(1024, 256, 4)
    with torch.no_grad():
        for peer in (sparse, dense):
            peer.lin.weight.copy_(layer.transform.weight)
            peer.att_dst.copy_(layer.score[:, 0])
            peer.att_src.copy_(layer.score[:, 1])
    edges = torch.block_diag(*[graph] * 16).nonzero().T.flip(0)
    work = "GraphAttention, 16×80×1024, 4 heads, 30% of edges"
    ours = forward_backward(lambda: layer(nodes, graph)[0], nodes, layer)
    theirs = forward_backward(
        lambda: sparse(nodes.flatten(0, 1), edges).view_as(nodes), nodes, sparse
    )
    yield Race(work, "PyG's GATConv", ours, theirs)
    theirs = forward_backward(lambda: dense(nodes, graph, add_loop=False), nodes, dense)
    yield Race(work, "PyG's DenseGATConv", ours, theirs)


def losses(args: argparse.Namespace) -> Iterator[Race]:
    logits, target = 2 * torch.randn(256, 9605) - 2, (torch.rand(256, 9605) < 0.01).float()
    for name, peer in [
        ("AsymmetricLoss", timm.loss.AsymmetricLossMultiLabel(gamma_pos=0)),
        ("TwoWayLoss", timm.loss.TwoWayLoss()),
    ]:
        criteria = getattr(mlcls.losses, name)(), peer
        works = (forward_backward(partial(loss, logits, target), logits) for loss in criteria)
        yield Race(f"{name}, 256×9,605", "timm's", *works)


def crop_and_erase(args: argparse.Namespace) -> Iterator[Race]:
    images, steps = torch.rand(16, 3, 448, 448), torch.arange(14.0)
    row, column = 3 + 8 * torch.rand(2, 16, 1, 1, 1)
    maps = (-((steps[:, None] - row) ** 2 + (steps - column) ** 2) / 8).exp()
    views = mlcls.transforms.attention_crop, mlcls.transforms.attention_erase

    def ours() -> tuple[Tensor, ...]:
        return tuple(view(images, maps, threshold=0.5) for view in views)

    theirs = partial(literal.crop_and_erase, images, maps, 0.5)
    yield Race("Crop and erase, 16×3×448×448", "a per-image loop", ours, theirs, tolerance=1e-2)


GROUPS = [
    add_gcn,
    mean_ap,
    cam,
    fused_attention,
    graph_attention,
    losses,
    crop_and_erase,
]


def check_same(race: Race) -> None:
    results = [work() for work in (race.ours, race.theirs)]
    for pair in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        ours, theirs = (torch.as_tensor(value).detach().double().cpu() for value in pair)
        error = (ours - theirs).norm() / theirs.norm()
        if not error <= race.tolerance:
            raise SystemExit(f"{race.work} differs from {race.peer} by {error:.1e}")


def report(race: Race, device: torch.device, rounds: int) -> str:
    if race.tolerance is not None:
        check_same(race)
    ours, theirs = interleaved_seconds([race.ours, race.theirs], device, rounds)
    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    times = " / ".join(f"{1000 * statistics.median(each):.1f}" for each in (ours, theirs))
    memory = " / ".join(f"{peak_megabytes(work, device):.0f}" for work in (race.ours, race.theirs))
    return table_row([race.work, race.peer, f"{ratio:.2f}×", times, memory])


def main() -> None:
    parser = parser_with_device(__doc__)
    parser.add_argument("words", nargs="*", help=f"of {', '.join(g.__name__ for g in GROUPS)}")
    parser.add_argument("--labels", help="an .npz file with multi-hot `val_labels`, for mAP")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    # TF32 would keep the two sides from agreeing.
    torch.backends.cudnn.allow_tf32 = False
    print(f"\n{describe(args.device)}\n")
    print(table_head("Work", "Peer", "Speed-up", "ms, ours / peer", "Peak MB, ours / peer"))
    for group in GROUPS:
        if args.words and group.__name__ not in args.words:
            continue
        torch.manual_seed(0)
        races = group(args)
        try:
            while race := _next_on(args.device, races):
                print(report(race, args.device, args.rounds), flush=True)
        except ModuleNotFoundError as error:
            print(table_row([group.__name__, f"needs {error.name}", "not run", "", ""]))


def _next_on(device: torch.device, races: Iterator[Race]) -> Race | None:
    """Build a race's tensors on the device, without timing it inside that context."""
    with device:
        return next(races, None)


if __name__ == "__main__":
    main()
