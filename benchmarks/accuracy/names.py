"""Tagging from names: `text_match` on a frozen SigLIP 2, from no labels to all of them."""

import argparse
import csv
import math
import random
from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Subset

import mlcls
from benchmarks.accuracy.search import kept
from benchmarks.measure import table_head, table_row

SIGLIP = "transformers:google/siglip2-base-patch16-224"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES, DRAWS = (16, 32, 64, 256), 3

# Of PA-100K's attributes, exactly one of each group holds.
GROUPS = [
    ["AgeOver60", "Age18-60", "AgeLess18"],
    ["Front", "Side", "Back"],
    ["ShortSleeve", "LongSleeve"],
    ["Trousers", "Shorts", "Skirt&Dress"],
]

# Twenty classes of COCO, model-translated, after a template in that language.
LANGUAGES = {
    "English": "a photo of a {}.|airplane|baseball bat|bench|book|bus|cat|couch|dog|fork|giraffe|"
    "kite|motorcycle|parking meter|refrigerator|sheep|snowboard|suitcase|tie|traffic light|vase",
    "German": "ein Foto von {}.|Flugzeug|Baseballschläger|Sitzbank|Buch|Bus|Katze|Sofa|Hund|Gabel|"
    "Giraffe|Drachen|Motorrad|Parkuhr|Kühlschrank|Schaf|Snowboard|Koffer|Krawatte|Ampel|Vase",
    "Spanish": "una foto de {}.|avión|bate de béisbol|banco|libro|autobús|gato|sofá|perro|tenedor|"
    "jirafa|cometa|motocicleta|parquímetro|refrigerador|oveja|tabla de snowboard|maleta|corbata|"
    "semáforo|jarrón",
    "Chinese": "一张{}的照片。|飞机|棒球棒|长椅|书|公交车|猫|沙发|狗|叉子|长颈鹿|风筝|摩托车|"
    "停车计时器|冰箱|绵羊|滑雪单板|行李箱|领带|红绿灯|花瓶",
    "Korean": "{} 사진.|비행기|야구 방망이|벤치|책|버스|고양이|소파|개|포크|기린|연|오토바이|"
    "주차 미터기|냉장고|양|스노보드|여행 가방|넥타이|신호등|꽃병",
}


class Images:
    """One data set, with its features and its untrained tagger."""

    def __init__(self, options: argparse.Namespace, name: str) -> None:
        self.name, self.cache, self.out = name, options.cache, options.out / "names" / name
        table = _read(options.data / name)
        ids, self.names, self.targets = table
        self.paths = [options.data / name / "photos" / id for id in ids]
        order, parts = list(range(len(ids))), table.column("split")
        random.Random(0).shuffle(order)
        self.train, self.test = (
            torch.tensor([row for row in order if parts[row] == part]) for part in ("train", "test")
        )

    @cached_property
    def untrained(self) -> mlcls.Classifier:
        return tagger(self.names)

    @cached_property
    def features(self) -> mlcls.inference.Features:
        return self.untrained.encode(self.paths, cache=self.cache)

    @torch.no_grad()
    def logits(self, head: nn.Module, rows: Tensor) -> Tensor:
        return torch.cat([head(self.features[batch]).logits.cpu() for batch in rows.split(32)])

    def scores(self, logits: Tensor, classes: list[int] | slice = slice(None)) -> Tensor:
        """mAP and untuned OF1 on the test images."""
        targets = self.targets[self.test][:, classes]
        report = mlcls.metrics.multilabel_metrics(logits, targets, from_logits=True)
        return 100 * torch.tensor([report["mAP"], report["OF1"]])

    def own_score(self) -> Tensor:
        """SigLIP's: the cosine of the whole image and the same sentences."""
        whole = torch.cat([self.features[rows][0].flatten(1) for rows in self.test.split(32)])
        return self.scores((F.normalize(whole) @ self.untrained.head.label_vectors.T).cpu())

    def after(self, rows: Tensor, labels: str = "all") -> Tensor:
        """The scores after training on these images, if there are any."""

        def compute() -> Tensor:
            model = mlcls.Classifier(nn.Identity(), deepcopy(self.untrained.head))
            torch.manual_seed(0)
            if len(rows):
                train(model, Subset(self.features, rows), self.known(rows, labels))
            return self.scores(self.logits(model.head, self.test))

        return kept(self.out / f"{labels} {len(rows)} {rows[:1].tolist()}.pt", compute)

    def known(self, rows: Tensor, labels: str) -> Tensor:
        """The targets of a user who gives all labels, or only judges those that were named."""
        if labels == "all":
            return self.targets[rows]
        return self.targets[rows].where(self.logits(self.untrained.head, rows) > 0, -1)

    def draws(self, size: int, labels: str = "all") -> Tensor:
        """(DRAWS, 2). The draws share no image."""
        parts = self.train.split(max(SIZES))[:DRAWS]
        return torch.stack([self.after(rows[:size], labels) for rows in parts])


def tagger(names: list[str], prompts: str | None = None) -> mlcls.Classifier:
    options = {"class_names": names, "prompts": prompts, "pretrained": True}
    return mlcls.create_model(SIGLIP, "text_match", **options).to(DEVICE).eval()


def train(model: mlcls.Classifier, features: Subset, targets: Tensor, lr: float = 1e-2) -> None:
    """The recipe of docs/names.md."""
    rows, criterion = torch.arange(len(targets)), mlcls.losses.BCELoss(ignore_index=-1)
    with torch.no_grad():
        before = torch.cat([model.eval().head(features[b]).logits for b in rows.split(32)])
    targets, pull = targets.to(before.device), 8 / len(rows)
    optimizer = torch.optim.AdamW(model.train().param_groups(lr))
    for _ in range(max(8, math.ceil(150 / len(rows.split(32))))):
        for batch in torch.randperm(len(rows)).split(32):
            logits = model.head(features[batch]).logits
            drift = criterion(logits, before[batch].sigmoid())
            optimizer.zero_grad()
            (criterion(logits, targets[batch]) + pull * drift).backward()
            optimizer.step()
    model.eval()


def tables(options: argparse.Namespace) -> Iterator[str]:
    sets = [Images(options, name) for name in (options.coco, "ucmerced", "pa100k")]
    bare = [data.after(data.train[:0]) for data in sets]
    columns = ["Labelled images", *(data.name for data in sets)]
    rows = [["None, SigLIP 2's own score", *(f"{data.own_score()[0]:.1f}" for data in sets)]]
    rows += [["None", *map(_cell, bare)]]
    worst = {}
    for labels, sizes in {"all": SIZES, "named": (32, 256)}.items():
        for size in sizes:
            draws = torch.stack([data.draws(size, labels) for data in sets])
            title = str(size) if labels == "all" else f"{size}, named classes only"
            rows += [[title, *map(_cell, draws.mean(dim=1))]]
            worst[title] = draws.amin(dim=1) - torch.stack(bare)
        if labels == "all":
            rows += [["All", *(_cell(data.after(data.train)) for data in sets)]]
    yield _table(f"mAP / untuned OF1, means of {DRAWS} draws", columns, rows)
    rows = [[title, *(_cell(gain, "+") for gain in gains)] for title, gains in worst.items()]
    yield _table("The least gain of any draw", columns, rows)
    yield with_rules(sets[2])
    yield languages(sets[0])


def with_rules(people: Images) -> str:
    names = [name for group in GROUPS for name in group]
    classes = [people.names.index(name) for name in names]
    rules = mlcls.layers.LabelRules(names, one_of=GROUPS)
    logits = people.logits(people.untrained.head, people.test)[:, classes]
    ruled = people.scores(rules(logits), classes)
    ruled[1] = people.scores(rules.decide(rules(logits)).float() - 0.5, classes)[1]
    row = [_cell(people.scores(logits, classes)), _cell(ruled)]
    return _table("Four groups of PA-100K, mAP / untuned OF1", ["No rules", "`one_of`"], [row])


def languages(coco: Images) -> str:
    english, *names = LANGUAGES["English"].split("|")
    classes = [coco.names.index(name) for name in names]

    def row(language: str) -> list[str]:
        own, *names = LANGUAGES[language].split("|")
        heads = (tagger(names, prompts).head for prompts in (None, english, own))
        return [_cell(coco.scores(coco.logits(head, coco.test), classes)) for head in heads]

    rows = [[key, *kept(coco.out / f"{key}.pt", partial(row, key))] for key in LANGUAGES]
    columns = ["Names", "Default templates", "One English template", "One in their language"]
    return _table(f"{len(classes)} classes of COCO, mAP / untuned OF1", columns, rows)


def _cell(scores: Tensor, sign: str = "") -> str:
    return " / ".join(f"{score:{sign}.1f}" for score in scores.tolist())


def _table(title: str, columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join([f"### {title}\n", table_head(*columns), *map(table_row, rows)])


def _read(folder: Path) -> "mlcls.labels.table.LabelTable":
    if (folder / "tags.csv").exists():
        return mlcls.labels.read_table(folder / "tags.csv", tags="tags", separator="|")
    with open(folder / "attributes.csv", encoding="utf-8-sig") as file:
        columns = [name for name in next(csv.reader(file)) if name not in ("image", "split")]
    return mlcls.labels.read_table(folder / "attributes.csv", columns=columns)
