"""What new users get wrong, and whether the message leads them on."""

import pytest
import torch

from mlcls import create_head, create_model, losses, metrics

LOGITS = torch.linspace(-3, 3, 12).view(4, 3)
TARGETS = (LOGITS > 1).float()


def tiny(head="avg_pool", **options):
    return create_model("test_resnet", head, num_classes=3, img_size=32, **options)


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: tiny("ADD-GCN"), "did you mean 'add_gcn'"),
        (lambda: create_model("lab/dinov2", num_classes=3), "'transformers:lab/dinov2'"),
        (lambda: tiny(drop_path_rate=0.1), "backbone_kwargs"),
        (lambda: tiny()(torch.zeros(1, 3, 32, 32, dtype=torch.uint8)), "uint8; scale them"),
        (lambda: losses.BCELoss()(TARGETS, LOGITS), "targets come second"),
        (lambda: metrics.multilabel_metrics(TARGETS, LOGITS), "targets come second"),
        (lambda: losses.BCELoss()(LOGITS.numpy(), TARGETS), "torch.from_numpy"),
        (lambda: metrics.predict_labels(LOGITS, None), "class_names to be a list"),
        (
            lambda: metrics.MultiLabelMetrics(3).update(
                create_head("avg_pool", 8, 3)(torch.zeros(4, 8, 2, 2)), TARGETS
            ),
            "one of its fields: logits, maps",
        ),
    ],
)
def test_the_error_names_the_fix(mistake, fix):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=fix):
        mistake()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", [metrics.average_precision, metrics.multilabel_metrics])
def test_scikit_learns_argument_order_is_refused(metric):
    with pytest.raises(ValueError, match="swap the arguments"):
        metric(TARGETS, LOGITS.sigmoid())
    metric(LOGITS, TARGETS)
