import copy

import onnxruntime
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close

import mlcls
from tests.heads.cases import CASES, CHANNELS, DEFAULTS, OFFICIAL, documented_loss, features_for

pytestmark = pytest.mark.slow

DYNAMIC_BATCH = ({0: Dim("batch")},)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("case", [*CASES, OFFICIAL], ids=str)
def test_compiles_whole_and_once_for_all_batch_sizes(case, device):
    head = case.build().to(device)
    twin = copy.deepcopy(head)
    # The options share their operators with the defaults, so tracing is all that they need.
    counter = CompileCounterWithBackend("eager" if case.options else "aot_eager")
    compiled = torch.compile(twin, backend=counter, fullgraph=True)
    for batch in (3, 7, 9):
        features = features_for(batch, device=device)
        torch._dynamo.mark_dynamic(features, 0)
        for module in (head, compiled):
            torch.manual_seed(batch)
            documented_loss(module(features)).backward()
    assert counter.frame_count == 1
    gradients = [[p.grad for p in module.parameters()] for module in (twin, head)]
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_inductor_gives_the_eager_gradients(device):
    # In float64, so that a small wrong term cannot hide in the rounding.
    head = mlcls.create_head("add_gcn", CHANNELS, 5, width=8, dropout=0).to(device, torch.float64)
    criterion = mlcls.losses.AsymmetricLoss(ignore_index=-1)
    features, target = features_for().to(device, float), torch.randint(-1, 2, (3, 5), device=device)

    def step(features, target):
        return criterion(head(features).logits, target)

    eager, compiled = (
        torch.autograd.grad(function(features, target), list(head.parameters()))
        for function in (step, torch.compile(step, fullgraph=True))
    )
    assert_close(compiled, eager)


def on_a_resnet(case, classes):
    if case.name == "text_match":  # for which create_model wants a text tower
        backbone = mlcls.Backbone("test_resnet")
        model = mlcls.Classifier(backbone, mlcls.create_head(case.name, backbone.channels, classes))
    else:
        options = dict(case.options)
        model = mlcls.create_model("test_resnet", case.name, num_classes=classes, **options)
    return model.logits_only().eval()


@pytest.mark.parametrize("case", [*DEFAULTS, OFFICIAL], ids=str)
def test_export_and_onnx_match_at_other_batch_sizes(case, tmp_path):
    model = on_a_resnet(case, 5)
    program = torch.export.export(model, (torch.rand(2, 3, 64, 96),), dynamic_shapes=DYNAMIC_BATCH)
    torch.export.save(program, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    torch.onnx.export(program, f=tmp_path / "model.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (1, 4):
        images = torch.rand(batch, 3, 64, 96)
        expected = model(images)
        assert_close(exported(images), expected)
        (from_onnx,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
        assert_close(torch.from_numpy(from_onnx), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", [case for case in CASES if case.options], ids=str)
def test_every_option_exports(case):
    model = mlcls.Classifier(nn.Identity(), case.build()).logits_only().eval()
    program = torch.export.export(model, (features_for(2),), dynamic_shapes=DYNAMIC_BATCH)
    features = features_for(7)
    assert_close(program.module()(features), model(features))


@pytest.mark.parametrize("case", DEFAULTS, ids=str)
def test_exports_with_a_dynamic_height_and_width(case):
    # 20 classes lie between the 49 positions at 224 px and the 16 at 128 px.
    model = on_a_resnet(case, 20)
    sides = {2: 32 * Dim("rows", min=2, max=32), 3: 32 * Dim("columns", min=2, max=32)}
    program = torch.export.export(model, (torch.rand(2, 3, 224, 224),), dynamic_shapes=(sides,))
    for size in [(128, 128), (64, 288)]:
        images = torch.rand(2, 3, *size)
        assert_close(program.module()(images), model(images))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("case", [*DEFAULTS, OFFICIAL], ids=str)
@pytest.mark.parametrize("classes", [5, 30], ids=["fewer classes than positions", "more"])
def test_a_trace_matches_at_other_batch_sizes(case, classes):
    head = case.build(classes).eval()
    traced = torch.jit.trace(head, features_for(2), check_trace=False)
    features = features_for(3)
    assert_close(tuple(traced(features)), tuple(head(features)))
