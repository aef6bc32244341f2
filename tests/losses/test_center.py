import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.losses import CenterLoss
from tests.support import no_host_reads


def warmed_up():
    criterion = CenterLoss(4, 6)
    criterion(torch.randn(4, 6), torch.arange(4))
    return criterion


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=6), min_size=1, max_size=5))
def test_matches_a_loop_over_images_and_classes(batches):
    criterion, centres = CenterLoss(4, 6, momentum=0.3), {}
    for labels in batches:
        parts, target = torch.randn(len(labels), 6), torch.tensor(labels)
        expected = sum(
            (part - centres[label] / centres[label].norm()).square().sum().item()
            for part, label in zip(parts, labels, strict=True)
            if label in centres
        )
        assert criterion(parts, target).item() == pytest.approx(expected / len(labels), rel=1e-4)
        for label in set(labels):
            mean = parts[target == label].mean(dim=0)
            centres[label] = 0.7 * centres[label] + 0.3 * mean if label in centres else mean
    expected = torch.stack([centres.get(label, torch.zeros(6)) for label in range(4)])
    assert_close(criterion.centers, expected)


def test_eval_leaves_the_centres_and_passes_gradcheck():
    criterion, target = warmed_up().eval(), torch.tensor([0, 0, 3])
    before = criterion.centers.clone()
    parts = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda parts: criterion(parts, target), parts)
    assert criterion.centers.equal(before)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_batch_moves_nothing(value):
    criterion, parts = warmed_up(), torch.randn(3, 6)
    before = criterion.centers.clone()
    parts[1, 2] = value
    criterion(parts, torch.tensor([0, 1, 2]))
    assert criterion.centers.equal(before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_centres_keep_every_float32_digit(dtype, device):
    criterion, twin = warmed_up(), CenterLoss(4, 6)
    twin.load_state_dict(criterion.state_dict())
    twin.to(device, dtype)
    parts, target = (300 * torch.randn(5, 6)).to(dtype), torch.tensor([0, 0, 1, 2, 0])
    expected = criterion(parts.float(), target)
    parts, target = parts.to(device), target.to(device)
    with torch.autocast(device.type, dtype), no_host_reads(device):
        loss = twin(parts, target)
    assert_close((loss.cpu(), twin.centers.cpu()), (expected, criterion.centers))


def test_compiles_whole_and_runs_on_meta():
    criterion, twin = CenterLoss(4, 6), CenterLoss(4, 6)
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in [(3, "default"), (7, "fail_on_recompile"), (9, "fail_on_recompile")]:
        parts, target = torch.randn(rows, 6, requires_grad=True), torch.randint(4, (rows,))
        with torch.compiler.set_stance(stance):
            gradients = [
                torch.autograd.grad(f(parts, target), parts) for f in (compiled, criterion)
            ]
        assert_close(*gradients)
    assert_close(twin.centers, criterion.centers)
    assert criterion.to("meta")(parts.to("meta"), target.to("meta")).is_meta


def test_bad_input_is_refused_and_moves_nothing():
    criterion, parts = CenterLoss(4, 6), torch.randn(2, 6)
    for target in ([0, -1], [0, 4]):
        with pytest.raises(RuntimeError, match="class indices"):
            criterion(parts, torch.tensor(target))
    with pytest.raises(TypeError, match="integers"):
        criterion(parts, torch.zeros(2))
    with pytest.raises(ValueError, match="one class index per image"):
        criterion(parts, torch.zeros(2, 4, dtype=torch.long))
    with pytest.raises(ValueError, match=r"criterion\.to\(device\)"):
        criterion(parts.to("meta"), torch.zeros(2, dtype=torch.long))
    with pytest.raises(TypeError, match="that this rank belongs to"):
        CenterLoss(4, 6, group=torch.distributed.GroupMember.NON_GROUP_MEMBER)
    assert not criterion.centers.any()
