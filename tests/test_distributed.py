"""Two real gloo ranks. They start once, and each test reads its part of what they report."""

import copy
from datetime import timedelta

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
from mlcls._distributed import _cpu_twin, concatenate_ranks
from tests.heads.cases import CASES, DEFAULTS, OFFICIAL, documented_loss, features_for
from tests.support import on_two_ranks, randomised

pytestmark = pytest.mark.slow

UNEVEN_BATCHES = [(5, 2), (0, 3), (4, 4)]


def batch_norms(model):
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


WITH_BATCHNORM = [case for case in [*DEFAULTS, OFFICIAL] if batch_norms(case.build())]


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


def own_batches(rank):
    return [
        (parts.split(sizes)[rank], target.split(sizes)[rank])
        for (parts, target), sizes in zip(center_batches(), UNEVEN_BATCHES, strict=True)
    ]


def center_steps(criterion, batches):
    return [
        torch.autograd.grad(criterion(parts.requires_grad_(), target), parts)[0]
        for parts, target in ((parts.clone(), target) for parts, target in batches)
    ]


def centres(rank):
    criterion, sent = losses.CenterLoss(1000, 6), []
    all_gather = dist.all_gather
    dist.all_gather = lambda out, rows, **options: (
        sent.append(rows.numel()),
        all_gather(out, rows, **options),
    )
    center_steps(criterion, own_batches(rank))
    dist.all_gather = all_gather
    return criterion.centers, max(sent)


def compiled_centres(rank):
    criterion = losses.CenterLoss(1000, 6)
    compiled = torch.compile(criterion, backend="aot_eager", fullgraph=True)
    gradients = center_steps(compiled, own_batches(rank))
    return criterion.centers, gradients


def centres_of_own_group(rank):
    groups = [dist.new_group([member]) for member in range(2)]
    criterion = copy.deepcopy(losses.CenterLoss(1000, 6, group=groups[rank]))
    center_steps(criterion, own_batches(rank))
    return criterion.centers


def abandoned(rank):
    """The error of rank 0, when rank 1 never takes its step."""
    group, message = dist.new_group(), None
    group.set_timeout(timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(RuntimeError) as error:
            losses.CenterLoss(1000, 6, group=group)(*own_batches(rank)[0])
        message = str(error.value)
    dist.barrier()
    return message


def cpu_twin(rank):
    twin = _cpu_twin(dist.new_group(backend="cuda:gloo", timeout=timedelta(seconds=77)))
    total = torch.tensor([rank + 1])
    twin.allreduce([total]).wait()
    return total.item(), twin.options._timeout


def with_batch_statistics(case):
    """A head that draws nothing but normalises by the batch, and two images of one cell."""
    torch.manual_seed(0)
    head = randomised(case.build()).eval()
    for norm in batch_norms(head):
        norm.train()
    return head, features_for(2, 1, 1, dtype=torch.float64)


def synchronised(case, rank):
    """torch synchronises only GPUs, so each norm is given the whole batch by hand."""
    head, features = with_batch_statistics(case)
    head = nn.SyncBatchNorm.convert_sync_batchnorm(head)
    for norm in batch_norms(head):
        norm.forward = lambda rows, norm=norm: nn.modules.batchnorm._BatchNorm.forward(
            norm, *concatenate_ranks(rows)
        )[rank : rank + 1]
    with torch.no_grad():
        return tuple(head(features[rank : rank + 1])), head.state_dict()


def work(rank):
    def seeded(build):
        torch.manual_seed(0)
        return build()

    def model(head, **options):
        return seeded(lambda: mlcls.create_model("test_resnet", head, num_classes=5, **options))

    mesh = init_device_mesh("cpu", (2,))
    report = {
        "centres": centres(rank),
        "compiled centres": compiled_centres(rank),
        "centres of own group": centres_of_own_group(rank),
        "abandoned": abandoned(rank),
        "cpu twin": cpu_twin(rank),
    }
    for case in WITH_BATCHNORM:
        report[f"synchronised {case}"] = synchronised(case, rank)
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


def test_compiled_centres_equal_those_of_one_process(reports):
    criterion = losses.CenterLoss(1000, 6)
    expected = center_steps(criterion, center_batches())
    for rank, report in enumerate(reports):
        centers, gradients = report["compiled centres"]
        assert_close(centers, criterion.centers)
        for actual, whole, sizes in zip(gradients, expected, UNEVEN_BATCHES, strict=True):
            assert_close(
                actual, whole.split(sizes)[rank] * sum(sizes) / max(sizes[rank], 1), equal_nan=True
            )


def test_centres_are_shared_only_within_their_group(reports):
    for rank, report in enumerate(reports):
        criterion = losses.CenterLoss(1000, 6)
        center_steps(criterion, own_batches(rank))
        assert report["centres of own group"].equal(criterion.centers)


def test_centres_wait_no_longer_than_their_group_allows(reports):
    assert "1000ms" in reports[0]["abandoned"]


def test_sizes_reach_the_hosts_of_a_group_without_a_cpu_backend(reports):
    for report in reports:
        assert report["cpu twin"] == (3, timedelta(seconds=77))


def test_the_heads_with_batchnorm_are_found():
    assert {"add_gcn", "interventional"} <= {case.name for case in WITH_BATCHNORM}


@pytest.mark.parametrize("case", WITH_BATCHNORM, ids=str)
def test_synchronised_ranks_of_one_image_equal_one_batch(reports, case):
    head, features = with_batch_statistics(case)
    expected = head(features)
    for rank, report in enumerate(reports):
        out, state = report[f"synchronised {case}"]
        assert_close(out, tuple(field[rank : rank + 1] for field in expected))
        assert_close(state, head.state_dict())


@pytest.mark.parametrize("case", WITH_BATCHNORM, ids=str)
def test_sync_batchnorm_conversion_changes_no_training_step(case, device):
    head = randomised(case.build()).to(device)
    features = features_for(dtype=torch.float64, device=device)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(head))
    results = []
    for module in (head, converted):
        torch.manual_seed(0)
        out = module(features)
        documented_loss(out).backward()
        results.append((out, gradients(module), module.state_dict(), module.eval()(features)))
    assert_close(*results)
    for norm in batch_norms(converted):
        assert isinstance(norm, nn.SyncBatchNorm)
        assert norm.running_mean.all()
