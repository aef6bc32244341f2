import onnxruntime
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call
from torch.testing import assert_close

from benchmarks.operators import fused_attention_operators
from mlcls.layers import FusedAttention
from tests.support import no_host_reads


def trained(channels, std=0.3, **options):
    layer = FusedAttention(channels, **options)
    for kernel in layer.parameters():
        torch.nn.init.normal_(kernel, std=std)
    return layer


def literal(image, kappa, window, height_of_gate):
    """The equations for one (D, H, W) image, a channel and a position at a time."""
    channels, height, width = image.shape
    gated = torch.empty_like(image)
    for d in range(channels):
        score = 0
        for tap, weight in enumerate(kappa):
            source = d + tap - len(kappa) // 2
            if 0 <= source < channels:
                score += weight * image[source].mean() + weight * image[source].max()
        gated[d] = image[d] * height_of_gate * torch.sigmoid(score)
    summary = torch.zeros(2, height + 6, width + 6, dtype=image.dtype)
    summary[:, 3:-3, 3:-3] = torch.stack([gated.amax(0), gated.mean(0)])
    result = torch.empty_like(image)
    for y in range(height):
        for x in range(width):
            score = (window * summary[:, y : y + 7, x : x + 7]).sum()
            result[:, y, x] = gated[:, y, x] * height_of_gate * torch.sigmoid(score)
    return result


@pytest.mark.parametrize(("gate", "height"), [("2sigmoid", 2), ("sigmoid", 1)])
@torch.no_grad()
def test_matches_the_literal_equations(gate, height):
    layer = trained(32, gate=gate, dtype=torch.float64)
    features = torch.randn(2, 32, 5, 9, dtype=torch.float64)
    kernels = layer.channel_kernel[0, 0], layer.spatial_kernel[0]
    expected = torch.stack([literal(image, *kernels, height) for image in features])
    assert_close(layer(features), expected, rtol=0, atol=1e-12)


def test_gradients_match_finite_differences():
    layer = trained(8, dtype=torch.float64)

    def run(features, kappa, window):
        return functional_call(layer, {"channel_kernel": kappa, "spatial_kernel": window}, features)

    features = torch.randn(2, 8, 3, 2, dtype=torch.float64, requires_grad=True)
    inputs = features, *layer.parameters()
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(run, inputs, check_fwd_over_rev=True, **options)


def test_torch_func_gives_autograds_derivatives():
    layer = trained(8, dtype=torch.float64)
    images = torch.randn(2, 1, 8, 3, 2, dtype=torch.float64)
    expected = torch.stack([torch.autograd.functional.jacobian(layer, image) for image in images])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(torch.func.vmap(jacobian(layer))(images), expected)


def test_a_step_stays_channels_last_and_within_24_passes():
    passes = fused_attention_operators().passes
    assert 0 < len(passes) <= 24
    assert {strides[1] for strides in passes} == {1}


def test_its_output_may_be_changed_in_place():
    """timm's blocks add the shortcut so."""
    layer, features = trained(8), torch.randn(2, 8, 3, 2, requires_grad=True)
    outputs = layer(features).add_(features).relu_(), (layer(features) + features).relu()
    assert_close(*(torch.autograd.grad(output.sum(), features) for output in outputs))


@given(st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 9), st.integers(1, 9)))
def test_a_new_layer_is_exactly_the_identity(shape):
    features = torch.randn(shape) * 100
    assert torch.equal(FusedAttention(shape[1])(features), features)
    assert torch.equal(FusedAttention(shape[1], gate="sigmoid")(features), features / 4)


def test_a_new_layer_learns():
    layer = FusedAttention(16)
    layer(torch.randn(2, 16, 8, 8)).square().sum().backward()
    assert all(kernel.grad.count_nonzero() == kernel.numel() for kernel in layer.parameters())


@pytest.mark.parametrize(
    ("channels", "size"), [(1, 1), (8, 3), (64, 3), (127, 3), (128, 5), (1024, 5), (2048, 7)]
)
def test_channel_kernel_size(channels, size):
    assert FusedAttention(channels).channel_kernel.numel() == size


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_with_large_features(device, dtype, autocast):
    layer = trained(256, std=1e-3).to(device)
    features = (300 + 100 * torch.rand(2, 256, 32, 32, device=device)).to(dtype).requires_grad_()
    expected = layer.double()(features.double())
    layer.to(torch.float32 if autocast else dtype)
    with no_host_reads(device), torch.autocast(device.type, dtype, enabled=autocast):
        result = layer(features)
    result.float().mean().div(100).backward()
    assert result.dtype == dtype
    assert_close(result.double(), expected, rtol=8 * torch.finfo(dtype).eps, atol=0)
    assert all(tensor.grad.isfinite().all() for tensor in (features, *layer.parameters()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_keeps_the_memory_format(layout):
    layer, features = trained(16), torch.randn(2, 16, 5, 6)
    result = layer(features.contiguous(memory_format=layout))
    assert result.is_contiguous(memory_format=layout)
    assert_close(result, layer(features))


def test_runs_on_the_meta_device():
    layer = FusedAttention(16, device="meta")
    layer(torch.empty(2, 16, 5, 6, device="meta")).sum().backward()
    assert layer.spatial_kernel.grad.is_meta


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.slow
def test_compiles_once_for_every_batch_size(layout, device):
    torch.compiler.reset()
    layer, counter = trained(16).to(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for batch in (2, 3, 4):
        # ReLU makes ties, whose gradient must go to the same one of them.
        features = torch.randn(batch, 16, 2, 3, device=device).relu().to(memory_format=layout)
        torch._dynamo.mark_dynamic(features.requires_grad_(), 0)
        outputs = compiled(features), layer(features)
        leaves = features, *layer.parameters()
        assert_close(*([out, *torch.autograd.grad(out.sum(), leaves)] for out in outputs))
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.slow
def test_a_trace_an_export_and_onnx_match_at_other_sizes(tmp_path):
    layer, example, features = (
        trained(16).eval(),
        torch.randn(2, 16, 5, 6),
        torch.randn(3, 16, 9, 4),
    )
    torch.jit.trace(layer, example).save(tmp_path / "layer.pt")
    sizes = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    program = torch.export.export(layer, (example,), dynamic_shapes=(sizes,))
    torch.onnx.export(program, f=tmp_path / "layer.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "layer.onnx")
    (from_onnx,) = session.run(None, {"features": features.numpy()})
    assert_close(torch.jit.load(tmp_path / "layer.pt")(features), layer(features))
    assert_close(program.module()(features), layer(features))
    assert_close(torch.from_numpy(from_onnx), layer(features))


def test_is_still_the_identity_as_timms_attn_layer():
    plain = timm.create_model("test_resnet", zero_init_last=False).eval()
    options = {"zero_init_last": False, "block_args": {"attn_layer": FusedAttention}}
    model = timm.create_model("test_resnet", **options).eval()
    added = model.load_state_dict(plain.state_dict(), strict=False).missing_keys
    assert len(added) == 2 * 4
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(model(images), plain(images))


def test_refuses_bad_input():
    with pytest.raises(ValueError, match="looks channels-last"):
        FusedAttention(16)(torch.zeros(2, 7, 7, 16))
    with pytest.raises(ValueError, match="did you mean 'sigmoid'"):
        FusedAttention(16, gate="sigmod")
    with pytest.raises(ValueError, match="channels to be a positive integer"):
        FusedAttention(0)
