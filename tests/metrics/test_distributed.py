import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from mlcls.metrics import MultiLabelMetrics, _rows, multilabel_metrics
from tests.support import on_two_ranks

pytestmark = pytest.mark.slow


def dataset():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(11, 3, generator=generator)
    return scores, torch.randint(-1, 2, (11, 3), generator=generator)


def one_process(rows=slice(None)):
    scores, target = dataset()
    return multilabel_metrics(scores[rows], target[rows], ignore_index=-1)


def filled(rows, *, indexed=False, dtype=torch.float32):
    scores, target = dataset()
    metrics = MultiLabelMetrics(3, ignore_index=-1)
    for row in rows:
        metrics.update(scores[[row]].to(dtype), target[[row]], indices=[row] if indexed else None)
    return metrics


def evaluate(rows, *, all_ranks=True, **options):
    metrics = filled(rows, **options)
    try:
        metrics.compute(all_ranks=all_ranks)  # a second call must not count anything twice
        return metrics.compute(all_ranks=all_ranks)
    except ValueError as error:
        return str(error)


def every_case(rank):
    _rows.SCORES_PER_BLOCK = 9  # the ranks then send different numbers of blocks
    shard = [range(2), range(2, 11)][rank]
    padded = list(DistributedSampler(range(11)))
    with torch.inference_mode():
        in_inference_mode = evaluate(shard)
    wider = MultiLabelMetrics(2 + rank)
    wider.update(torch.ones(1, 2 + rank), torch.ones(1, 2 + rank))
    with pytest.raises(ValueError, match="classes") as mismatch:
        wider.compute()
    return {
        "uneven": evaluate(shard),
        "inference mode": in_inference_mode,
        "mixed precision": evaluate(shard, dtype=[torch.float32, torch.float64][rank]),
        "first empty": evaluate(range(11 * rank), indexed=True),
        "second empty": evaluate(range(11 * (1 - rank))),
        "padded": evaluate(padded, indexed=True),
        "padded without indices": evaluate(padded),
        "gathered, padded": filled(padded, indexed=True).gathered(),
        "gathered, uneven": filled(shard).gathered(),
        "gathered, one empty": filled(range(11 * rank)).gathered(),
        "both empty": evaluate([]),
        "indices on one rank": evaluate(shard, indexed=rank == 0),
        "different classes": str(mismatch.value),
        "alone": evaluate(shard, all_ranks=False) if rank == 1 else None,
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(every_case, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "case", ["uneven", "inference mode", "mixed precision", "first empty", "second empty", "padded"]
)
def test_both_ranks_return_the_one_process_value(ranks, case):
    assert ranks[0][case] == ranks[1][case] == one_process()


@pytest.mark.parametrize("case", ["padded", "uneven", "one empty"])
def test_both_ranks_gather_the_dataset_in_its_order(ranks, case):
    for results in ranks:
        assert all(map(torch.equal, results[f"gathered, {case}"], dataset()))


def test_padding_counts_twice_without_indices(ranks):
    assert [results["padded without indices"].num_images for results in ranks] == [12, 12]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("both empty", "at least one image"),
        ("indices on one rank", "on every rank"),
        ("different classes", "same number of classes"),
    ],
)
def test_both_ranks_raise_together(ranks, case, message):
    assert all(message in results[case] for results in ranks)


def test_one_rank_may_evaluate_alone(ranks):
    assert ranks[1]["alone"] == one_process(slice(2, 11))


def over_nccl(rank):
    store = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store=dist.PrefixStore("nccl", store), rank=rank, world_size=2)
    metrics = MultiLabelMetrics(3, ignore_index=-1)
    if rank == 1:
        metrics.update(*(tensor.cuda() for tensor in dataset()))
    return metrics.compute()


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_nccl_with_an_empty_rank(tmp_path):
    assert on_two_ranks(over_nccl, tmp_path) == [one_process()] * 2
