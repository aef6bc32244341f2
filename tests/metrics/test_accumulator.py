import math
import pickle
import tracemalloc

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from mlcls.metrics import MultiLabelMetrics, _rows, accumulator, multilabel_metrics
from tests.metrics.oracles import evaluations, same
from tests.support import no_host_reads


def filled(scores, target, batch_size, **options):
    metrics = MultiLabelMetrics(scores.shape[1], **options)
    for batch in zip(scores.split(batch_size), target.split(batch_size), strict=True):
        metrics.update(*batch)
    return metrics


@given(evaluations(infinite=True), st.integers(1, 8))
def test_any_batching_equals_the_function(case, batch_size):
    assume((case[1] == 1).any())
    options = {"ignore_index": -1, "threshold": -0.25, "variant": "envelope"}
    options |= {"top_k": 2, "threshold_top_k": False, "zero_division": 1}
    assert same(
        filled(*case, batch_size, **options).compute(), multilabel_metrics(*case, **options)
    )


@given(evaluations(infinite=True), st.integers(1, 8))
def test_what_is_gathered_is_a_copy_of_what_was_added(case, batch_size):
    scores, target = case[0], case[1].masked_fill(case[1] == -1, -100)
    metrics = filled(scores, target, batch_size, ignore_index=-100)
    for tensor in metrics.gathered():
        tensor.zero_()
    torch.testing.assert_close(metrics.gathered(), (scores, target.float()), rtol=0, atol=0)


def test_logits_that_look_like_probabilities_are_ranked_as_they_are():
    metrics = filled(torch.tensor([[2.0], [0.95]]), torch.tensor([[1], [0]]), 1)
    assert metrics.compute()["mAP"] == 1


def test_compute_keeps_the_batches_and_reset_forgets_them():
    scores, target = torch.randn(20, 3), torch.randint(2, (20, 3))
    metrics = filled(scores[:10], target[:10], 3)
    assert metrics.compute() == multilabel_metrics(scores[:10], target[:10])
    metrics = pickle.loads(pickle.dumps(metrics))
    metrics.update(scores[10:], target[10:])
    metrics.update(scores[:0], target[:0])
    assert metrics.compute() == multilabel_metrics(scores, target)
    metrics.reset()
    for call in metrics.compute, metrics.gathered:
        with pytest.raises(ValueError, match="at least one image"):
            call()


def test_a_batch_is_copied_so_its_buffers_may_be_reused():
    scores, target, indices = torch.randn(9, 3), torch.eye(9, 3, dtype=torch.int8), torch.arange(9)
    expected = multilabel_metrics(scores, target)
    metrics = MultiLabelMetrics(3)
    metrics.update(scores, target, indices=indices)
    for tensor in scores, target, indices:
        tensor.zero_()
    assert metrics.compute() == expected


def test_batches_of_different_precision_lose_no_digit(device):
    metrics = MultiLabelMetrics(1)
    metrics.update(torch.ones(1, 1, dtype=torch.bfloat16), torch.zeros(1, 1))
    with torch.inference_mode():
        metrics.update(torch.ones(1, 1, device=device).half(), torch.zeros(1, 1))
    higher = torch.full((1, 1), 1 + 1e-12, dtype=torch.float64, requires_grad=True)
    metrics.update(higher, torch.ones(1, 1))
    assert metrics.compute()["mAP"] == 1


@pytest.mark.parametrize(
    ("scores", "target", "indices", "error", "message"),
    [
        ([[math.nan, 0]], [[1, 0]], None, ValueError, "without NaN"),
        ([[0, 0]], [[1, -1]], None, ValueError, "class 1 has an invalid target"),
        ([[0, 0]], [[1, math.nan]], None, ValueError, "class 1 .* got NaN"),
        ([[0, 0, 0]], [[1, 0, 0]], None, ValueError, r"scores of shape \(N, 2\)"),
        ([[0, 0]], [1], None, ValueError, r"target of shape \(1, 2\)"),
        ([[0, 0]], [[1, 0]], [0, 1], ValueError, r"indices of shape \(1,\)"),
        ([[0, 0]], [[1, 0]], [0.5], TypeError, "integer indices"),
    ],
)
def test_a_bad_batch_is_refused_and_loses_nothing(scores, target, indices, error, message):
    metrics = filled(torch.randn(4, 2), torch.eye(4, 2), 2)
    before = metrics.compute()
    with pytest.raises(error, match=message):
        metrics.update(torch.tensor(scores), torch.tensor(target), indices=indices)
    assert metrics.compute() == before


def test_each_index_counts_once_across_blocks(monkeypatch):
    monkeypatch.setattr(_rows, "SCORES_PER_BLOCK", 9)
    monkeypatch.setattr(accumulator, "MERGE_BATCHES", 2)
    scores, target = torch.randn(20, 3), torch.randint(2, (20, 3))
    metrics = MultiLabelMetrics(3)
    for batch in torch.cat([torch.randperm(20), torch.randperm(20)[:11]]).split(4):
        metrics.update(scores[batch], target[batch], indices=batch.tolist())
    report = metrics.compute()
    assert (report, report.num_images) == (multilabel_metrics(scores, target), 20)
    torch.testing.assert_close(metrics.gathered(), (scores, target.float()), rtol=0, atol=0)


@pytest.mark.parametrize(("second", "message"), [([0], "whole dataset"), (None, "every update")])
def test_indices_that_cannot_be_right_are_refused(second, message):
    metrics = MultiLabelMetrics(1)
    metrics.update(torch.ones(1, 1), torch.ones(1, 1), indices=[0])
    metrics.update(torch.ones(1, 1), torch.zeros(1, 1), indices=second)
    with pytest.raises(ValueError, match=message):
        metrics.compute()


def held_tensors(metrics):
    return [tensor for batch in metrics._merged + metrics._recent for tensor in batch]


def test_holds_five_bytes_a_score_in_few_tensors():
    tensors = held_tensors(filled(torch.randn(3000, 80), torch.ones(3000, 80).long(), 4))
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) == 5 * 3000 * 80
    assert len(tensors) <= 3 * (accumulator.MERGE_BATCHES + 3)


def test_compute_makes_no_copy_of_all_the_scores(monkeypatch):
    monkeypatch.setattr(_rows, "SCORES_PER_BLOCK", 2**14)
    monkeypatch.setattr(_rows, "SCORES_PER_TRANSPOSE", 2**16)
    scores = torch.randn(20_000, 80)
    metrics = filled(scores, torch.rand(20_000, 80) < 0.04, 20_000)
    tracemalloc.start()
    metrics.compute()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < scores.nbytes / 2


def test_update_runs_on_the_meta_device_so_it_reads_nothing(monkeypatch):
    monkeypatch.setattr(accumulator, "MERGE_BATCHES", 2)
    metrics = MultiLabelMetrics(3, ignore_index=-1)
    batch = torch.empty(4, 3, device="meta")
    for _ in range(5):
        metrics.update(batch, batch, indices=torch.arange(4, device="meta"))
    assert all(tensor.is_meta for tensor in held_tensors(metrics))


def test_update_does_not_wait_for_the_device(device):
    scores, target = torch.randn(8, 3), torch.randint(-1, 2, (8, 3))
    metrics = MultiLabelMetrics(3, ignore_index=-1)
    scores_there, target_there = scores.to(device), target.to(device)
    with no_host_reads(device):
        metrics.update(scores_there[:4], target_there[:4], indices=range(4))
        metrics.update(scores_there[4:], target[4:], indices=torch.arange(4, 8, device=device))
    assert metrics.compute() == multilabel_metrics(scores, target, ignore_index=-1)


@pytest.mark.parametrize(("score", "label"), [(math.nan, 1), (0.0, -1)])
def test_bad_values_on_any_device_never_reach_a_result(device, score, label):
    batch = torch.tensor([[score]], device=device), torch.tensor([[label]], device=device)
    with pytest.raises(ValueError, match=r"without NaN|invalid target"):
        filled(*batch, 1).compute()


def test_a_compiled_step_may_call_update_without_being_traced_again():
    metrics = MultiLabelMetrics(3)

    @torch.compile(backend="eager")
    def step(scores, target):
        metrics.update(2 * scores, target)

    scores, target = torch.randn(3, 4, 3), torch.eye(4, 3).repeat(3, 1, 1)
    step(scores[0], target[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        step(scores[1], target[1])
        step(scores[2], target[2])
    assert metrics.compute() == multilabel_metrics(2 * scores.flatten(0, 1), target.flatten(0, 1))
