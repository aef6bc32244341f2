"""Every head, layer, loss and transform keeps CUDA's rules."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import mlcls
from mlcls import losses
from tests.cuda.rules import (
    UNFORKED_DRAW,
    CudaRules,
    fake_cuda,
    move_to_fake_cuda,
    needs_cuda_build,
    on_fake_cuda,
)
from tests.cuda.subjects import EXCEPTIONS, LOSSES, SUBJECTS

every_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=str)


@needs_cuda_build
@every_subject
@pytest.mark.parametrize(
    ("dtype", "training"), [(torch.bfloat16, True), (torch.float16, False)], ids=["train", "eval"]
)
@pytest.mark.slow
def test_forward_on_fake_tensors_under_autocast(subject, dtype, training):
    module, arguments = subject.build().train(training), subject.arguments()
    expected = tree_leaves(module(*arguments))
    with fake_cuda(autocast=dtype):
        module, arguments = (
            move_to_fake_cuda(module),
            tree_map_only(torch.Tensor, on_fake_cuda, arguments),
        )
        if subject in LOSSES:  # What a model hands to a loss is in half precision.
            arguments = [a.to(dtype) if a.is_floating_point() else a for a in arguments]
        with CudaRules() as rules:
            outputs = tree_leaves(module(*arguments))
    assert rules.broken == {}
    assert [(out.shape, out.device.type) for out in outputs] == [
        (out.shape, "cuda") for out in expected
    ]
    if subject in LOSSES:
        assert outputs[0].dtype == torch.float32


@every_subject
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_real_step(subject, layout, device):
    def prepared(tensor):
        tensor = tensor.to(device, memory_format=layout) if tensor.ndim == 4 else tensor.to(device)
        return tensor.requires_grad_(tensor.is_floating_point())

    module = subject.build().to(device, memory_format=layout)
    arguments = tree_map_only(torch.Tensor, prepared, subject.arguments())
    with CudaRules() as rules:
        outputs = tree_leaves(module(*arguments))
        if differentiable := [out.mean() for out in outputs if out.requires_grad]:
            sum(differentiable).backward()
    assert rules.broken == EXCEPTIONS.get(subject.name, {})
    assert all(out.isfinite().all() for out in outputs)
    if differentiable:
        assert tree_leaves(arguments)[0].grad.isfinite().all()


def test_every_exception_names_a_subject():
    assert set(EXCEPTIONS) <= {subject.name for subject in SUBJECTS}


@needs_cuda_build
@pytest.mark.parametrize(
    "criterion",
    [
        losses.BCELoss(pos_weight=[1, 2]),
        losses.BCELoss(pos_weight=3),
        losses.WeightedBCELoss([0, 1]),
    ],
    ids=["pos_weight", "one pos_weight", "positive_ratio"],
)
def test_weights_left_on_the_cpu_make_no_step_wait(criterion):
    with fake_cuda(), CudaRules() as rules:
        loss = criterion(*torch.empty(2, 3, 2, device="cuda").unbind())
    assert rules.broken == {}
    assert loss.is_cuda


@pytest.mark.parametrize("changes", [{}, {"num_classes": 2}, {"dropout": 0.2}], ids=str)
def test_loading_draws_nothing_on_a_default_gpu(changes, tmp_path):
    mlcls.create_model("test_resnet", num_classes=3).save_pretrained(tmp_path)
    states = []
    for default in ("cpu", "cuda"):  # Without a GPU, any tensor that is made there raises.
        torch.manual_seed(0)
        with torch.device(default), CudaRules() as rules:
            states.append(mlcls.Classifier.from_pretrained(tmp_path, **changes).state_dict())
        assert UNFORKED_DRAW not in rules.broken
    torch.testing.assert_close(*states, rtol=0, atol=0)
