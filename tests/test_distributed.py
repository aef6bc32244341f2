"""Two real gloo ranks. They start once, and each test reads its part of what they report."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import mlcls
from mlcls import losses, transforms
from tests.heads.cases import CASES, DEFAULTS, OFFICIAL, documented_loss, features_for
from tests.support import on_two_ranks

UNEVEN_BATCHES = [(5, 2), (0, 3), (4, 4)]


def gradients(model):
    return [p.grad for p in model.parameters() if p.requires_grad]


def compare(model, step, rank, wrap=DDP):
    """This rank's gradients under `wrap`, and the gradients that it computes alone."""
    alone = copy.deepcopy(model)
    wrapped = wrap(model)
    # DDP reports an unused parameter on the second step.
    for module in (wrapped, alone):
        for seed in (rank, rank + 2):
            torch.manual_seed(seed)
            module.zero_grad()
            step(module).backward()
    whole = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients(model)]
    return whole, gradients(alone)


def head_step(head):
    return documented_loss(head(features_for()))


def first_forward(model, images):
    """Older torch needs `no_sync` around all but the last of several forwards."""
    if not isinstance(model, DDP):
        return model(images)
    with model.no_sync():
        return model(images)


def four_view_step(model):
    flip, shrink = transforms.HorizontalFlip(), transforms.Scale(0.75)
    images = torch.rand(2, 3, 128, 128)
    views = torch.cat([images, flip(images)])
    large, small = first_forward(model, views), model(shrink(views))
    loss = losses.AttentionConsistencyLoss(shrink)(large.maps, small.maps)
    for out in (large, small):
        loss = (
            loss + documented_loss(out) + losses.AttentionConsistencyLoss(flip)(*out.maps.chunk(2))
        )
    return loss


def fine_grained_step(model):
    images, target = torch.rand(2, 3, 64, 64), torch.tensor([0, 3])
    out = first_forward(model, images)
    views = [
        view(images, out.attention)
        for view in (transforms.attention_crop, transforms.attention_erase)
    ]
    logits = torch.cat([out.logits, model(torch.cat(views)).logits])
    center_loss = losses.CenterLoss(5, out.parts.shape[1])
    center_loss.centers.normal_()
    return nn.functional.cross_entropy(logits, target.repeat(3)) + center_loss(out.parts, target)


def center_batches():
    torch.manual_seed(5)
    batches = [(torch.randn(sum(n), 6), torch.randint(4, (sum(n),))) for n in UNEVEN_BATCHES]
    batches[-1][0][-1, 0] = torch.inf
    return batches


def centres(rank):
    criterion, sent = losses.CenterLoss(1000, 6), []
    all_gather = dist.all_gather
    dist.all_gather = lambda out, rows, **options: (
        sent.append(rows.numel()),
        all_gather(out, rows, **options),
    )
    for (parts, target), sizes in zip(center_batches(), UNEVEN_BATCHES, strict=True):
        criterion(parts.split(sizes)[rank], target.split(sizes)[rank])
    dist.all_gather = all_gather
    return criterion.centers, max(sent)


def work(rank):
    def seeded(build):
        torch.manual_seed(0)
        return build()

    def model(head, **options):
        return seeded(lambda: mlcls.create_model("test_resnet", head, num_classes=5, **options))

    mesh = init_device_mesh("cpu", (2,))
    report = {"centres": centres(rank)}
    for case in [*CASES, OFFICIAL]:
        report[f"ddp {case}"] = compare(seeded(case.build), head_step, rank)
    for case in DEFAULTS:
        report[f"fsdp {case}"] = compare(
            seeded(case.build), head_step, rank, lambda head: fully_shard(head, mesh=mesh)
        )
    report["four views"] = compare(model("avg_pool", detach_weight=True), four_view_step, rank)
    report["fine-grained"] = compare(
        model("interventional", fused_attention=True), fine_grained_step, rank
    )
    cadm = model("cadm")
    cadm.head.embed.requires_grad_(False)
    report["cadm without its loss"] = compare(
        cadm, lambda m: m(torch.rand(2, 3, 64, 64)).logits.sum(), rank
    )
    report["compiled"] = compare(
        seeded(OFFICIAL.build),
        head_step,
        rank,
        lambda head: DDP(torch.compile(head, backend="aot_eager", fullgraph=True)),
    )
    return report


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return on_two_ranks(work, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "name",
    [
        *(f"ddp {case}" for case in [*CASES, OFFICIAL]),
        *(f"fsdp {case}" for case in DEFAULTS),
        *("four views", "fine-grained", "cadm without its loss", "compiled"),
    ],
)
def test_both_ranks_get_the_mean_of_their_gradients(reports, name):
    (first, first_alone), (second, second_alone) = (report[name] for report in reports)
    assert_close(first, second, rtol=0, atol=0)
    mean = [(a + b) / 2 for a, b in zip(first_alone, second_alone, strict=True)]
    assert_close(first, mean, rtol=1e-3, atol=1e-4)


def test_centres_equal_those_of_one_process_and_are_never_sent(reports):
    criterion = losses.CenterLoss(1000, 6)
    for parts, target in center_batches():
        criterion(parts, target)
    for report in reports:
        centers, most_sent = report["centres"]
        assert centers.equal(criterion.centers)
        assert most_sent == 5 * 6


@pytest.mark.parametrize("case", [*DEFAULTS, OFFICIAL], ids=str)
def test_sync_batchnorm_conversion_changes_no_result(case, device):
    head, features = case.build().to(device), features_for(device=device)
    head(features)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(head))
    assert not any(isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d) for m in converted.modules())
    assert_close(converted.eval()(features), head.eval()(features))
