"""Every head, with its defaults and with each option that takes another path through it."""

from typing import NamedTuple

import torch

import mlcls

CHANNELS, CLASSES = 24, 5


class Case(NamedTuple):
    name: str
    options: tuple = ()

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}" for key, value in self.options)])

    def build(self, num_classes=CLASSES):
        return mlcls.create_head(self.name, CHANNELS, num_classes, **self.arguments(num_classes))

    def arguments(self, num_classes=CLASSES):
        options = dict(self.options)
        if options.pop("given_labels", False):
            options["label_vectors"] = torch.randn(num_classes, 12)
            if self.name != "ml_decoder":
                options["graph"] = torch.rand(num_classes, num_classes).round(decimals=0)
        return options


def variants(name, *options):
    return [Case(name, tuple(chosen.items())) for chosen in options]


ABLATIONS = ["dynamic_static", "static", "dynamic", "add", "multiply", "concat", "none"]
OFFICIAL = Case("add_gcn", (("official", True), ("width", 16)))
DEFAULTS = [Case(name) for name in mlcls.list_heads()]
CASES = [
    *DEFAULTS,
    *variants("avg_pool", {"detach_weight": True}),
    *variants("add_gcn", *({"graphs": graphs, "width": 16} for graphs in ABLATIONS)),
    *variants("mladg", {"given_labels": True}, {"label_guided": False}, {"dynamic_graph": False}),
    *variants("add_gcn", {"gated": False, "width": 16}),
    *variants("mladg", {"detach_weight": True}, {"map_logits": False}, {"class_attention": False}),
    *variants("ml_gcn", {"given_labels": True}),
    *variants("interventional", *({"intervention": kind} for kind in ["shuffle", "reverse"])),
    *variants("csra", {"num_heads": 1}, {"unit_weights": True}),
    *variants("lse_pool", {"context": False, "temperature": 0.1, "dropout": 0}),
    *variants("ml_decoder", {"given_labels": True}, {"num_queries": 2}),
]


def features_for(batch=3, height=4, width=6, **factory):
    return torch.randn(batch, CHANNELS, height, width, **factory).relu()


def documented_loss(out, target=None):
    """BCE on the logits, plus the label correlation loss for a head that has label vectors."""
    if target is None:
        target = torch.arange(out.logits.numel(), device=out.logits.device) % 3 != 1
        target = target.view(out.logits.shape)
    loss = mlcls.losses.BCELoss()(out.logits, target)
    if hasattr(out, "label_vectors"):
        loss = loss + 0.5 * mlcls.losses.LabelCorrelationLoss()(out.label_vectors, target)
    return loss
