"""Tagging from names: `text_match` on a frozen SigLIP 2, from no labels to all of them."""

import argparse
import csv
import random
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mlcls
from benchmarks.accuracy.search import Run, kept, search
from benchmarks.measure import table_head, table_row
from examples.recipes import voc
from examples.recipes.frozen import logits_of
from examples.recipes.processes import DEVICE
from examples.recipes.steps import UNKNOWN
from mlcls.inference import Features
from mlcls.metrics import mean_average_precision, multilabel_metrics

SIGLIP = "transformers:google/siglip2-base-patch16-224"
LEARNING_RATE, BATCH, EPOCHS, LEAST_STEPS = 1e-2, 32, 8, 150
VOC_PHOTOS = 500


class Photos:
    """One data set, with its features and the heads that were trained on them."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        self.options, self.name, self.out = options, name, options.out / "names" / name
        self.encoded: dict[tuple[str, bool], Features] = {}
        if name == "VOC":
            split = voc.read_split(options.data, "test")
            self.paths, self.targets = split.paths[:VOC_PHOTOS], split.targets[:VOC_PHOTOS]
            self.names, self.test = voc.NAMES, torch.arange(len(self.paths))
            return
        table = _read(options.data / name)
        ids, self.names, self.targets = table
        self.paths = [options.data / name / "photos" / id for id in ids]
        order, parts = list(range(len(ids))), table.column("split")
        random.Random(0).shuffle(order)  # The first n training photos are the labelled ones.
        self.train, self.val, self.test = (
            torch.tensor([row for row in order if parts[row] == part])
            for part in ("train", "val", "test")
        )

    def features(self, head: nn.Module, backbone: str = SIGLIP) -> Features:
        key = backbone, isinstance(head, mlcls.heads.TextMatchHead)
        if key not in self.encoded:
            trunk = mlcls.Backbone(backbone, pretrained=True, img_size=224, text_space=key[1])
            model = mlcls.Classifier(trunk, head).to(DEVICE)
            self.encoded[key] = model.encode(self.paths, cache=self.options.cache)
        return self.encoded[key]

    @cached_property
    def untrained(self) -> nn.Module:
        return self.tagger(self.names)

    def tagger(self, names: list[str]) -> nn.Module:
        return mlcls.create_model(SIGLIP, "text_match", class_names=names, pretrained=True).head

    @torch.no_grad()
    def logits(self, head: nn.Module, rows: Tensor, backbone: str = SIGLIP) -> Tensor:
        features, head = self.features(head, backbone), head.to(DEVICE).eval()
        return torch.cat([logits_of(head, features[batch]).cpu() for batch in rows.split(BATCH)])

    def map(self, logits: Tensor, rows: Tensor) -> float:
        return 100 * mean_average_precision(logits, self.targets[rows], ignore_index=UNKNOWN)

    def fit(
        self,
        head: nn.Module,
        rows: Tensor,
        targets: Tensor,
        lr: float = LEARNING_RATE,
        backbone: str = SIGLIP,
    ) -> Run:
        """The manual's plain loop. Nothing stops it early."""
        features, criterion = self.features(head, backbone), mlcls.losses.BCELoss(ignore_index=-1)
        groups = mlcls.Classifier(nn.Identity(), head.to(DEVICE).train()).param_groups(lr)
        optimizer = torch.optim.AdamW(groups)
        batches = chain.from_iterable(torch.randperm(len(rows)).split(BATCH) for _ in count())
        for batch in islice(batches, max(LEAST_STEPS, EPOCHS * -(-len(rows) // BATCH))):
            optimizer.zero_grad()
            criterion(logits_of(head, features[rows[batch]]), targets[batch].to(DEVICE)).backward()
            optimizer.step()
        validation = self.map(self.logits(head, self.val, backbone), self.val)
        return {"validation": validation, "state": head.state_dict()}

    def trained(
        self,
        title: str,
        rows: Tensor,
        targets: Tensor | None = None,
        *,
        start: Callable[[], nn.Module] | None = None,
        lr: float = LEARNING_RATE,
        climb: bool = False,
        backbone: str = SIGLIP,
    ) -> float:
        """Test mAP after training, by default of `text_match` on the true labels."""
        start = start or (lambda: deepcopy(self.untrained))
        targets = self.targets[rows] if targets is None else targets

        def train(lr: float, seed: int) -> Run:
            torch.manual_seed(seed)
            return self.fit(start(), rows, targets, lr, backbone)

        best = search(f"{title} {len(rows)}", train, self.out, lr, climb=climb)
        return self.judge(f"{title} {len(rows)}", start, best.runs[0]["state"], backbone)

    def judge(
        self, title: str, start: Callable[[], nn.Module], state: dict[str, Tensor], backbone: str
    ) -> float:
        def compute() -> Tensor:
            (head := start()).load_state_dict(state)
            return self.logits(head, self.test, backbone)

        return self.map(kept(self.out / f"{title} test.pt", compute), self.test)

    def lse_pool(self, rows: Tensor) -> float:
        """With the learning rate that does best on validation photos."""

        def start() -> nn.Module:
            return mlcls.create_head("lse_pool", self.untrained.in_channels, len(self.names))

        return self.trained("lse_pool", rows, start=start, lr=3e-3, climb=True)

    def without_labels(self) -> dict[str, float]:
        def own_score(vectors: Tensor) -> float:
            features = self.features(self.untrained)
            whole = torch.cat([features[rows][0].flatten(1) for rows in self.test.split(BATCH)])
            return self.map(F.normalize(whole.cpu(), dim=1) @ vectors.cpu().T, self.test)

        def compute() -> dict[str, float]:
            logits = self.logits(self.untrained, self.test)
            report = multilabel_metrics(logits, self.targets[self.test], ignore_index=UNKNOWN)
            plain = mlcls.labels.text_vectors(self.names, SIGLIP, prompts="a photo of a {}.")
            return {
                "Own score, one template": own_score(plain),
                "Own score, four templates": own_score(self.untrained.label_vectors),
                "`text_match`": self.map(logits, self.test),
                "Its OF1, untuned": 100 * report["OF1"],
            }

        return kept(self.out / "no labels.pt", compute)

    def curve(self, sizes: list[int]) -> dict[int, tuple[float, float]]:
        """For each number of labelled photos, the mAP of `text_match` and of `lse_pool`."""
        subsets = (self.train[:size] for size in [*sizes, None])
        return {len(r): (self.trained("text_match", r), self.lse_pool(r)) for r in subsets}

    def with_meaningless_names(self) -> float:
        head = self.tagger([f"c{k}" for k in range(len(self.names))])
        return self.trained("meaningless", self.train, start=lambda: deepcopy(head))


def tables(options: argparse.Namespace) -> Iterator[str]:
    coco, *others = (Photos(options, name) for name in (options.coco, "ucmerced", "pa100k"))
    bare = {data.name: data.without_labels() for data in (coco, *others, Photos(options, "VOC"))}
    rows = [[name, *scores.values()] for name, scores in bare.items()]
    yield table("No labels", ["Photos", *bare[coco.name]], rows)

    curves = {coco.name: coco.curve([64, 256, 400, 1000])}
    curves |= {data.name: data.curve([64, 256, 1000]) for data in others}
    rows = [[name, size, *pair] for name, curve in curves.items() for size, pair in curve.items()]
    yield table("With labels", ["Photos", "Labelled", "`text_match`", "`lse_pool`"], rows)
    draw(bare[coco.name], curves[coco.name], options.out / "labels.png")

    rows = [[data.name, data.with_meaningless_names()] for data in (coco, *others)]
    yield table("Names such as c17, and all labels", ["Photos", "`text_match`"], rows)


def table(title: str, columns: list[str], rows: list[list]) -> str:
    cells = [[f"{c:.1f}" if isinstance(c, float) else str(c) for c in row] for row in rows]
    return "\n".join([f"### {title}\n", table_head(*columns), *map(table_row, cells)])


def draw(bare: dict[str, float], curve: dict[int, tuple[float, float]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes, sizes, (ours, theirs) = figure.subplots(), [*curve], zip(*curve.values(), strict=True)
    axes.plot([0, *sizes], [bare["`text_match`"], *ours], "o-", label="text_match", clip_on=False)
    axes.plot(sizes, theirs, "s-", label="lse_pool, tuned, on the same backbone")
    own = bare["Own score, four templates"]
    axes.axhline(own, color="grey", linestyle="--", label="SigLIP 2's own image-text score")
    axes.set_xscale("symlog", linthresh=sizes[0], linscale=0.5)
    axes.set_xticks([0, *sizes], [f"{size:,}" for size in (0, *sizes)])
    axes.set(xlabel="Labelled COCO photos", ylabel="mAP on test photos", xlim=(-8, None))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=130)


def _read(folder: Path) -> "mlcls.labels.table.LabelTable":
    if (folder / "tags.csv").exists():
        return mlcls.labels.read_table(folder / "tags.csv", tags="tags", separator="|")
    with open(folder / "attributes.csv", encoding="utf-8-sig") as file:
        columns = [name for name in next(csv.reader(file)) if name not in ("image", "split")]
    return mlcls.labels.read_table(folder / "attributes.csv", columns=columns)
