"""`text_match` on made-up features. tests/text/test_names.py joins it to its towers."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mlcls import create_head
from mlcls.losses import BCELoss
from mlcls.metrics import mean_average_precision
from tests.support import randomised


def test_matches_a_literal_loop():
    vectors, reference, projection = torch.randn(3, 6), torch.randn(6), torch.randn(6, 8)
    options = {"label_vectors": vectors, "reference": reference, "projection": projection}
    head = randomised(create_head("text_match", [8, 8], 3, **options))
    whole, patches = torch.randn(2, 8, 1, 1).double(), torch.randn(2, 8, 2, 3).double()
    out = head([whole, patches])

    def unit(x):
        return (x := projection.double() @ x) / x.square().mean().sqrt()

    for b, k in itertools.product(range(2), range(3)):
        g, u = unit(whole[b, :, 0, 0]), [unit(x) for x in patches[b].flatten(1).T]
        t = (t := vectors[k].double() - reference.double()) / t.norm()
        a, w = head.trust[k].exp(), 0.05 * head.weight[k]
        context = (0.4 * a[1] * t + w[1]) @ g + w[2] @ sum(u) / 6
        scores = torch.stack([(0.8 * a[0] * t + w[0]) @ x + context for x in u])
        assert_close(out.maps[b, k].flatten(), scores, atol=1e-5, rtol=1e-5)
        pooled = math.log(sum(math.exp(2.5 * s) for s in scores.tolist()) / 6) / 2.5
        assert out.logits[b, k].item() == pytest.approx(pooled + head.bias[k].item(), abs=1e-5)


def scenes(vectors, count):
    """Noise, in which label k shows as its vector at position k."""
    classes, width = vectors.shape
    targets, patches = torch.rand(count, classes) < 0.3, torch.randn(count, width, 16)
    patches[:, :, :classes] += targets[:, None] * vectors.T
    return patches.unflatten(2, (4, 4)), targets


def test_untrained_it_names_and_places_what_is_there():
    vectors = torch.randn(4, 256)
    patches, targets = scenes(vectors, 100)
    out = create_head("text_match", 256, 4, label_vectors=vectors)(patches)
    assert (out.logits > 0).equal(targets)
    assert out.maps.flatten(2).argmax(dim=2)[targets].equal(targets.nonzero()[:, 1])


def test_labels_outweigh_wrong_names():
    vectors = 2 * torch.randn(4, 64)
    (patches, targets), (fresh, truth) = scenes(vectors, 2048), scenes(vectors, 200)
    head = create_head("text_match", 64, 4, label_vectors=torch.randn(4, 64))
    assert mean_average_precision(head(fresh).logits.detach(), truth) < 0.5
    optimizer = torch.optim.AdamW(head.parameters(), 1e-2)
    for batch in torch.randint(2048, (500, 32)):
        optimizer.zero_grad()
        BCELoss()(head(patches[batch]).logits, targets[batch]).backward()
        optimizer.step()
    assert mean_average_precision(head(fresh).logits.detach(), truth) > 0.95


def test_without_maps_no_tensor_holds_them_all():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    head, patches = randomised(create_head("text_match", 4, 10_000)), torch.randn(2, 4, 7, 7)
    with torch.no_grad(), Largest() as largest:
        logits = head(patches.double(), with_maps=False).logits
    expected = head(patches.double())
    assert_close(logits, expected.logits)
    assert largest.size < expected.maps.numel() / 8


@pytest.mark.parametrize(
    "options",
    [
        {"label_vectors": torch.ones(3, 300)},
        {"reference": torch.ones(1)},
        {"projection": torch.ones(8, 4)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_vectors_of_another_space_are_refused(options):
    with pytest.raises(ValueError, match=f"expected {next(iter(options))} of shape"):
        create_head("text_match", 8, 3, **options)
