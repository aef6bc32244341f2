"""What every head promises. A head joins these tests by being registered."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mlcls
from mlcls.testing import check_head
from tests.heads.cases import (
    CASES,
    CHANNELS,
    CLASSES,
    DEFAULTS,
    OFFICIAL,
    documented_loss,
    features_for,
)
from tests.support import no_host_reads, randomised

every_case = pytest.mark.parametrize("case", [*CASES, OFFICIAL], ids=str)
every_head = pytest.mark.parametrize("case", DEFAULTS, ids=str)


def gradients(head):
    return {name: p.grad for name, p in head.named_parameters()}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_keeps_the_contract(case):
    check_head(case.name, in_channels=CHANNELS, num_classes=CLASSES, **case.arguments())


def test_official_add_gcn_keeps_it_up_to_a_batch_of_one():
    with pytest.raises(AssertionError, match="it trains on one image: expected at least 2"):
        check_head(OFFICIAL.name, **OFFICIAL.arguments())


@every_case
def test_every_parameter_learns_without_a_host_read(case, device):
    head, features = case.build().to(device), features_for(device=device).requires_grad_()
    with no_host_reads(device):
        documented_loss(head(features)).backward()
    for name, gradient in {**gradients(head), "features": features.grad}.items():
        assert gradient is not None, name
        assert gradient.isfinite().all(), name
        # BatchNorm cancels the authors' bias before it.
        assert gradient.any() or (case, name) == (OFFICIAL, "dynamic.context.bias"), name


@every_case
def test_eval_is_deterministic_and_independent_of_the_batch(case, device):
    head = randomised(case.build()).to(device).eval()
    features = features_for(device=device, dtype=torch.float64)
    together = head(features)
    assert_close(head(features), together, rtol=0, atol=0)
    assert_close(tuple(head(features[1:2])), tuple(field[1:2] for field in together))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_trains_with_every_size_at_one(case, device):
    head = case.build(1).to(device)
    out = head(features_for(1, 1, 1, device=device))
    documented_loss(out).backward()
    assert out.logits.shape == (1, 1)
    assert all(tensor.isfinite().all() for tensor in (*out, *gradients(head).values()))


@every_case
def test_all_zero_features_stay_finite(case, device):
    head = case.build().to(device)
    features = torch.zeros(2, CHANNELS, 3, 3, device=device, requires_grad=True)
    documented_loss(head(features)).backward()
    assert all(tensor.isfinite().all() for tensor in (features.grad, *gradients(head).values()))


@every_head
def test_overfits_a_small_batch(case, device):
    head, features = case.build().to(device), features_for(6, 2, 2, device=device)
    target = (torch.rand(6, CLASSES) < 0.4).to(device)
    optimizer = torch.optim.Adam(
        head.parameters(), 1e-1 if case.name.endswith(("pool", "linear", "match")) else 3e-3
    )
    first = documented_loss(head(features), target).item()
    for _ in range(40):
        optimizer.zero_grad()
        loss = documented_loss(head(features), target)
        loss.backward()
        optimizer.step()
    assert loss < 0.8 * first


@every_head
def test_starts_at_the_prior(case):
    prior = torch.tensor([0.01, 0.1, 0.3, 0.5, 0.9])
    head = mlcls.create_head(case.name, CHANNELS, CLASSES, prior=prior).eval()
    # The priors' logits lie 0.85 or more apart, and torch's default bias is near 0.
    assert_close(head(features_for(16)).logits.mean(0), prior.logit(), atol=0.5, rtol=0)


WITH_MAPS = [case for case in DEFAULTS if "maps" in case.build()(features_for())._fields]


@pytest.mark.parametrize("case", WITH_MAPS, ids=str)
def test_mirrored_features_give_mirrored_maps_despite_dropout(case):
    head = randomised(mlcls.create_head(case.name, CHANNELS, CLASSES, dropout=0.3))
    features, flip = features_for(dtype=torch.float64), mlcls.transforms.HorizontalFlip()
    out = head(torch.cat([features, flip(features)]))
    assert_close(out.maps[:3], head.eval()(features).maps)
    assert not torch.allclose(out.logits[:3], head(features).logits)
    assert mlcls.losses.AttentionConsistencyLoss(flip)(*out.maps.chunk(2)) < 1e-20


@pytest.mark.parametrize("case", WITH_MAPS, ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_detach_weight_changes_only_the_gradient_of_the_maps(case, training):
    plain = randomised(case.build()).train(training)
    detached = mlcls.create_head(case.name, CHANNELS, CLASSES, detach_weight=True).double()
    detached.train(training).load_state_dict(plain.state_dict())
    results = []
    for head in (plain, detached):
        torch.manual_seed(1)
        features = features_for(dtype=torch.float64).requires_grad_()
        out = head(features)
        out.maps.square().sum().backward(retain_graph=True)
        assert any(p.grad is not None for p in head.parameters()) == (head is plain)
        from_maps = features.grad.clone()
        head.zero_grad()
        documented_loss(out).backward()
        results.append((out, from_maps, gradients(head)))
    assert_close(*results)


@every_head
def test_logits_only_gives_the_same_logits_and_runs_the_hooks(case):
    model, features = mlcls.Classifier(nn.Identity(), randomised(case.build())), features_for()
    seen = []
    model.eval().head.register_forward_hook(lambda _, __, out: seen.append(out))
    assert model.logits_only()(features.double()).equal(model(features.double()).logits)
    assert len(seen) == 2


@pytest.mark.parametrize("name", ["avg_pool", "max_pool"])
def test_logits_only_of_a_pooling_head_multiplies_no_more_than_a_linear_layer(name):
    model = mlcls.Classifier(nn.Identity(), mlcls.create_head(name, CHANNELS, 100))
    with FlopCounterMode(display=False) as counter:
        model.logits_only()(features_for(batch=3))
    assert counter.get_total_flops() == 2 * 3 * CHANNELS * 100


@every_case
def test_channels_last_gives_the_same_result(case, device):
    head = randomised(case.build()).to(device).eval()
    features = features_for(device=device, dtype=torch.float64)
    expected = head(features)
    head.to(memory_format=torch.channels_last)
    assert_close(head(features.contiguous(memory_format=torch.channels_last)), expected)


@every_head
def test_copies_and_pickles_agree_with_the_original(case, device):
    head, features = case.build().to(device).eval(), features_for(device=device)
    expected = head(features)
    reloaded = case.build().to(device).eval()
    reloaded.load_state_dict(head.state_dict())
    for twin in (copy.deepcopy(head), pickle.loads(pickle.dumps(head)), reloaded):
        assert_close(twin(features), expected, rtol=0, atol=0)


@every_head
def test_activation_checkpointing_gives_the_same_gradients(case, device):
    head, features = case.build().to(device), features_for(device=device)
    twin = copy.deepcopy(head)
    torch.manual_seed(1)
    documented_loss(head(features)).backward()
    torch.manual_seed(1)
    documented_loss(checkpoint(twin, features, use_reentrant=False)).backward()
    assert_close(gradients(twin), gradients(head))


@every_case
def test_timm_ema_follows_weights_and_buffers(case, device):
    from timm.utils import ModelEmaV3

    head, features = case.build().to(device), features_for(device=device)
    ema = ModelEmaV3(head, decay=0.5)
    documented_loss(head(features)).backward()
    torch.optim.SGD(head.parameters(), 0.1).step()
    expected = {
        name: (ema.module.state_dict()[name] + value) / 2 if value.is_floating_point() else value
        for name, value in head.state_dict().items()
    }
    ema.update(head)
    assert_close(dict(ema.module.state_dict()), expected)
    assert ema(features).logits.isfinite().all()


@every_head
def test_outputs_collate(case):
    out = case.build()(features_for())
    rows = [type(out)(*(field[index] for field in out)) for index in range(3)]
    assert_close(torch.utils.data.default_collate(rows), out)


@every_head
@pytest.mark.parametrize(
    ("shape", "hint"),
    [
        ((2, 7, 7, CHANNELS), "channels-last"),
        ((2, CHANNELS), "pooled"),
        ((2, 49, CHANNELS), "tokens"),
        ((2, 8, 7, 7), "backbone's width"),
    ],
)
def test_wrong_features_name_the_likely_cause(case, shape, hint):
    if (case.name, hint) == ("linear", "pooled"):
        pytest.skip("that is what it reads")
    with pytest.raises(ValueError, match=rf"expected features of shape \(B, 24, H, W\).*{hint}"):
        case.build()(torch.zeros(shape))


@every_head
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"in_channels": 0}, ValueError, "positive integer"),
        ({"num_classes": 0}, ValueError, "num_classes to be a positive integer"),
        ({"num_classes": 2.0}, ValueError, "num_classes to be a positive integer"),
        ({"prior": 1.5}, ValueError, "prior"),
        ({"prior": float("nan")}, ValueError, "prior"),
        ({"prior": [0.1, 0.2]}, ValueError, r"prior of shape \(5,\)"),
        ({"widht": 8}, TypeError, "widht"),
    ],
)
def test_bad_options_are_refused(case, arguments, error, message):
    with pytest.raises(error, match=message):
        mlcls.create_head(case.name, **{"in_channels": 8, "num_classes": 5, **arguments})


def test_unknown_head_suggests_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'add_gcn'"):
        mlcls.create_head("addgcn", 8, 5)


@pytest.mark.parametrize("name", ["add_gcn", "mladg", "ml_gcn"])
def test_dense_graph_heads_refuse_too_many_classes(name):
    with pytest.raises(ValueError, match=r"32,768.*ml_decoder"):
        mlcls.create_head(name, 8, 32_769)
    # Nothing of this size could have been allocated first.
    with pytest.raises(ValueError, match="ml_decoder"):
        mlcls.create_head(name, 8, 10**12)


@pytest.mark.parametrize("name", ["mladg", "ml_gcn"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": torch.ones(4, 4)}, r"graph of shape \(5, 5\)"),
        ({"graph": torch.full((5, 5), torch.nan)}, "NaN"),
        ({"graph": -torch.ones(5, 5)}, "negative"),
        ({"label_vectors": torch.ones(300, 5)}, r"label_vectors of shape \(5, E\)"),
        ({"label_vectors": torch.ones(5, 0)}, "at least one column"),
        ({"label_vectors": torch.eye(5).index_fill(0, torch.tensor(3), torch.nan)}, r"rows \[3\]"),
    ],
)
def test_bad_graphs_and_vectors_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        mlcls.create_head(name, 8, 5, **options)


@pytest.mark.parametrize("name", ["mladg", "ml_gcn"])
def test_graph_and_vectors_are_private_buffers(name):
    graph, vectors = torch.rand(5, 5), torch.randn(5, 7, dtype=torch.float64)
    head = mlcls.create_head(name, CHANNELS, 5, graph=graph, label_vectors=vectors.numpy()).eval()
    features = features_for()
    expected = head(features)
    graph.zero_()
    vectors.zero_()
    assert_close(head(features), expected)
    assert sorted(buffer.shape for buffer in head.buffers()) == [(5, 5), (5, 7)]
