import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.transforms import v2

from mlcls.losses import AttentionConsistencyLoss
from mlcls.transforms import (
    Compose,
    HorizontalFlip,
    RandomAffine,
    Rotate90,
    Scale,
    Tile,
    Translate,
    VerticalFlip,
)
from tests.support import no_host_reads

FLIP = HorizontalFlip()
EVERYTHING = Compose(
    [FLIP, VerticalFlip(), Rotate90(), Translate(right=0.25, down=0.1), Scale(0.75)]
)

grids = st.tuples(st.integers(1, 9), st.integers(1, 9))
cells = st.integers(-1, 1).map(lambda n: n / 4)
exact = st.one_of(
    st.sampled_from([FLIP, VerticalFlip()]),
    st.builds(Rotate90, st.integers(-3, 3)),
    st.builds(Translate, right=cells, down=cells),
)


def test_it_is_the_papers_mean():
    maps, other = torch.randn(2, 2, 3, 4, 5).double()
    total = sum(
        (maps[b, k, h, 4 - w] - other[b, k, h, w]) ** 2
        for b in range(2)
        for k in range(3)
        for h in range(4)
        for w in range(5)
    )
    assert_close(AttentionConsistencyLoss(FLIP)(maps, other), total / (2 * 3 * 4 * 5))


@given(st.lists(exact, min_size=1, max_size=3), st.sampled_from([(16, 16), (16, 32), (48, 16)]))
def test_an_equivariant_network_has_no_loss_under_exact_transforms(transforms, size):
    weight, bias = torch.randn(5, 3, 1, 1).double(), torch.randn(5).double()

    def network(images):  # its bias makes the maps of the zero fill differ from zero
        return F.max_pool2d(F.conv2d(images, weight, bias).tanh(), 4)

    transform, images = Compose(transforms), torch.randn(2, 3, *size).double()
    criterion = AttentionConsistencyLoss(transform)
    assert criterion(network(images), network(transform(images))) < 1e-25
    assert criterion(network(images), network(transform(images.flip(0)))) > 1e-6


@given(grids, grids)
def test_across_sizes_it_equals_the_least_common_multiple_form(first, second):
    maps, other = torch.randn(2, 3, *first).double(), torch.randn(2, 3, *second).double()
    height, width = map(math.lcm, first, second)

    def enlarge(m):
        m = m.repeat_interleave(height // m.shape[2], 2)
        return m.repeat_interleave(width // m.shape[3], 3)

    criterion = AttentionConsistencyLoss(Compose([Scale(0.5), FLIP]))
    assert_close(criterion(maps, other), F.mse_loss(enlarge(maps).flip(-1), enlarge(other)))


def by_its_peak(maps):
    return maps.relu() / maps.amax((2, 3), keepdim=True).clamp_min(1e-5)


def joined(tiles, rows, columns):
    images = [
        torch.cat([torch.cat(list(row), dim=2) for row in image.split(columns)], dim=1)
        for image in tiles.split(rows * columns)
    ]
    return torch.stack(images)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("distance", "oracle"), [("squared", F.mse_loss), ("absolute", F.l1_loss)])
@given(grids, grids, st.integers(1, 3), st.integers(1, 3))
def test_every_form_equals_the_distance_of_the_joined_and_enlarged_maps(
    distance, oracle, normalize, first, second, rows, columns
):
    maps = torch.randn(2, 3, *first).double()
    tiles = torch.randn(2 * rows * columns, 3, *second).double()
    pair = [maps.flip(-1), joined(tiles, rows, columns)]
    size = list(map(math.lcm, *(m.shape[2:] for m in pair)))
    pair = [F.interpolate(by_its_peak(m) if normalize else m, size, mode="area") for m in pair]
    transform = Compose([FLIP, Tile(rows, columns)])
    criterion = AttentionConsistencyLoss(transform, distance=distance, normalize=normalize)
    target = torch.tensor([[1, 0, 1], [0, 1, 0]]).bool()
    assert_close(criterion(maps, tiles), oracle(*pair))
    assert_close(criterion(maps, tiles, target), oracle(pair[0][target], pair[1][target]))


@pytest.mark.parametrize("transform", [Tile(2, 3), Compose([Tile(), FLIP])], ids=["plain", "flip"])
def test_only_a_network_that_looks_beyond_a_tile_pays_for_tiles(transform):
    images = torch.randn(2, 3, 16, 24)
    criterion = AttentionConsistencyLoss(transform, distance="absolute")
    local = [F.max_pool2d(view, 4) for view in (images, transform(images))]
    assert criterion(*local) == 0
    assert criterion(*(maps - maps.mean((2, 3), keepdim=True) for maps in local)) > 0.01


def test_normalized_maps_ignore_their_scale_and_a_peak_that_left_the_frame():
    maps, shift = torch.rand(2, 3, 4, 4), Translate(right=1 / 4)
    maps[..., 3] = 50
    other = 7 * shift(maps)
    other[..., 0] = 900
    assert AttentionConsistencyLoss(shift, distance="absolute", normalize=True)(maps, other) < 1e-6


@pytest.mark.parametrize("value", [0.0, -3.0, 1e-30])
def test_normalized_maps_without_evidence_have_a_finite_gradient(value):
    maps = torch.full((1, 2, 3, 3), value, requires_grad=True)
    criterion = AttentionConsistencyLoss(Scale(1), distance="absolute", normalize=True)
    loss = criterion(maps, torch.ones(1, 2, 1, 1))
    assert loss.item() == pytest.approx(1)
    assert torch.autograd.grad(loss, maps)[0].isfinite().all()


def test_the_later_forms_pass_gradcheck_and_take_an_empty_batch():
    maps = torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    tiles = torch.randn(4, 2, 2, 2, dtype=torch.float64, requires_grad=True)
    criterion = AttentionConsistencyLoss(Tile(), distance="absolute", normalize=True)
    assert torch.autograd.gradcheck(criterion, (maps, tiles))
    assert criterion(maps[:0], tiles[:0]) == 0


def test_the_least_common_multiple_is_never_built():
    saved = []
    maps, other = torch.randn(1, 1, 31, 31, requires_grad=True), torch.randn(1, 1, 32, 32)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        AttentionConsistencyLoss(Scale(32 / 31))(maps, other)
    assert max(saved) == (31 + 32 - 1) ** 2


def test_a_shift_of_one_cell_is_compared_on_the_twelve_that_overlap():
    maps, other = torch.randn(2, 2, 3, 4, 4)
    loss = AttentionConsistencyLoss(Translate(right=1 / 4))(maps, other)
    assert_close(loss, F.mse_loss(maps[..., :3], other[..., 1:]))


def test_the_mask_holds_across_sizes():
    maps, other = torch.randn(2, 3, 4, 4), torch.randn(2, 3, 6, 6)
    loss = AttentionConsistencyLoss(Compose([Translate(down=1 / 4), Scale(1.5)]))(maps, other)
    maps, other = F.interpolate(maps, 12), F.interpolate(other, 12)
    assert_close(loss, F.mse_loss(maps[:, :, :9], other[:, :, 3:]))


def test_views_without_a_common_cell_give_zero_and_a_finite_gradient():
    maps = torch.randn(2, 3, 1, 1, requires_grad=True)
    loss = AttentionConsistencyLoss(Translate(right=0.5))(maps, torch.randn(2, 3, 1, 1))
    loss.backward()
    assert loss == 0
    assert maps.grad.eq(0).all()


@pytest.mark.parametrize("ignore_index", [-1, 255])
def test_reductions_and_positive_labels(ignore_index):
    maps, other = torch.randn(2, 2, 3, 4, 4)
    error = (maps.flip(-1) - other).square().mean((2, 3))
    target = torch.tensor([[1, 0, ignore_index], [0.5, 1, 0]])
    positives = torch.tensor([[1, 0, 0], [0.5, 1, 0]])
    for given_target, weight in ((None, torch.ones(2, 3)), (target, positives)):
        total = (weight * error).sum()
        expected = {"none": weight * error, "sum": total, "batchmean": total / 2}
        for reduction, value in (expected | {"mean": total / weight.sum()}).items():
            loss = AttentionConsistencyLoss(FLIP, reduction=reduction, ignore_index=ignore_index)
            assert_close(loss(maps, other, given_target), value)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_targets_of_any_type(dtype):
    maps, other = torch.randn(2, 2, 2, 4, 4)
    loss = AttentionConsistencyLoss(FLIP, ignore_index=-1)(maps, other, torch.eye(2).to(dtype))
    assert_close(loss, F.mse_loss(maps.flip(-1).diagonal(), other.diagonal()))


@pytest.mark.parametrize("value", [0, -1])
def test_no_positive_gives_zero_and_a_gradient(value):
    maps = torch.randn(2, 3, 4, 4, requires_grad=True)
    loss = AttentionConsistencyLoss(FLIP, ignore_index=-1)(maps, maps, torch.full((2, 3), value))
    loss.backward()
    assert loss == 0
    assert maps.grad.eq(0).all()


def test_gradients_reach_both_views():
    maps = torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    other = torch.randn(1, 2, 4, 3, dtype=torch.float64, requires_grad=True)
    warp = RandomAffine(degrees=10, scale=(1.1, 1.3)).draw(maps)
    for transform in (EVERYTHING, warp):
        criterion = AttentionConsistencyLoss(transform)
        assert torch.autograd.gradcheck(criterion, (maps, other))
        assert all(g.any() for g in torch.autograd.grad(criterion(maps, other), (maps, other)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_finite_and_close_to_float64(dtype, device):
    maps = (300 * torch.randn(2, 3, 32, 32, device=device)).to(dtype).requires_grad_()
    other = (300 * torch.randn(2, 3, 31, 31, device=device)).to(dtype)
    target = torch.ones(2, 3, device=device)
    with torch.autocast(device.type, dtype), no_host_reads(device):
        warp = RandomAffine(degrees=20, translate=0.1).draw(maps)
        criterion = AttentionConsistencyLoss(Compose([warp, EVERYTHING])).to(dtype)
        loss = criterion(maps, other, target)
    loss.backward()
    assert maps.grad.isfinite().all()
    assert_close(loss, criterion(maps.double(), other.double()).float(), rtol=1e-5, atol=0)


def test_channels_last_meta_copies_and_pickles():
    maps, other = torch.randn(2, 3, 8, 4), torch.randn(2, 3, 3, 6)
    criterion = AttentionConsistencyLoss(EVERYTHING)
    expected = criterion(maps, other)
    assert_close(criterion(maps.to(memory_format=torch.channels_last), other), expected)
    assert copy.deepcopy(criterion)(maps, other) == expected
    assert pickle.loads(pickle.dumps(criterion))(maps, other) == expected
    assert criterion(maps.to("meta"), other.to("meta"), torch.ones(2, 3, device="meta")).is_meta


@pytest.mark.slow
def test_one_compiled_graph_serves_every_batch_size_and_draw():
    criterion = AttentionConsistencyLoss(EVERYTHING, ignore_index=-1)
    random_affine = RandomAffine(degrees=20, translate=0.1, scale=(0.9, 1.1))

    def step(maps, other, target):
        warped = AttentionConsistencyLoss(random_affine.draw(maps))(maps, other)
        tiled = AttentionConsistencyLoss(Tile(), distance="absolute", normalize=True)
        return criterion(maps, other, target) + warped + tiled(maps, other.repeat(4, 1, 1, 1))

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for batch in (2, 5, 7):
        maps = torch.randn(batch, 3, 8, 4, requires_grad=True)
        inputs = maps, torch.randn(batch, 3, 3, 6), torch.randint(-1, 2, (batch, 3))
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        results = []
        for function in (step, compiled):
            torch.manual_seed(batch)
            with torch._dynamo.config.patch(error_on_recompile=True):
                loss = function(*inputs)
            results.append((loss, *torch.autograd.grad(loss, maps)))
        assert_close(*results)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (RandomAffine(degrees=10), r"draw\(images\)"),
        (HorizontalFlip, "create an instance"),
        (v2.RandomAffine(10), r"got torchvision.*AffineWarp.from_boxes"),
    ],
)
def test_only_view_transforms_are_accepted(transform, message):
    with pytest.raises(TypeError, match=message):
        AttentionConsistencyLoss(transform)


def test_bad_input_is_explained():
    criterion, maps = AttentionConsistencyLoss(FLIP), torch.randn(2, 2, 4, 4)
    with pytest.raises(ValueError, match="same images and classes"):
        criterion(maps, maps[:1])
    with pytest.raises(ValueError, match="`maps` of a head"):
        criterion(maps.mean((2, 3)), maps)
    with pytest.raises(ValueError, match=r"target of shape \(2, 2\)"):
        criterion(maps, maps, torch.ones(2))
    with pytest.raises(RuntimeError, match="ignore_index=-1"):
        criterion(maps, maps, -torch.ones(2, 2))
    with pytest.raises(ValueError, match="did you mean 'mean'"):
        AttentionConsistencyLoss(FLIP, reduction="means")
    with pytest.raises(ValueError, match="'squared', 'absolute', got 'l1'"):
        AttentionConsistencyLoss(FLIP, distance="l1")
    with pytest.raises(ValueError, match=r"transformed_maps of shape \(8, 2, H, W\)"):
        AttentionConsistencyLoss(Tile())(maps, maps)
    with pytest.raises(ValueError, match="outside"):
        AttentionConsistencyLoss(FLIP, ignore_index=0)


def test_a_subclass_of_a_flip_that_fills_is_masked():
    class FlipAndShift(HorizontalFlip):
        def forward(self, images):
            return F.pad(super().forward(images), (1, -1))

    maps, other = torch.randn(2, 2, 3, 4, 4)
    for transform in FlipAndShift(), Compose([FlipAndShift(), Scale(1)]):
        loss = AttentionConsistencyLoss(transform)(maps, other)
        assert_close(loss, F.mse_loss(maps.flip(-1)[..., :3], other[..., 1:]))
