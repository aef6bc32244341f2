"""The query heads, against literal loops over their equations."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from mlcls import create_head
from tests.support import randomised

SMALL = {"width": 8, "num_heads": 2, "hidden": 5, "temperature": 0.5}


def attend(layer, state, query, keys, values):
    """One query through a post-norm layer: its new state, and its mean attention."""
    reads, attentions = [], []
    for part in (slice(0, 4), slice(4, 8)):
        scores = torch.stack([layer.query(query)[part] @ layer.key(key)[part] for key in keys])
        attentions.append((scores / (0.5 * math.sqrt(4))).softmax(0))
        reads.append(attentions[-1] @ layer.value(values)[:, part])
    state = layer.attention_norm(state + layer.merge(torch.cat(reads)))
    return layer.mlp_norm(state + layer.mlp(state)), sum(attentions) / 2


@pytest.mark.parametrize(
    ("classes", "num_queries", "group"), [(3, 100, 1), (6, 3, 2), (7, 3, 3), (5, 4, 2), (4, 1, 4)]
)
def test_ml_decoder(classes, num_queries, group):
    head = create_head("ml_decoder", 4, classes, num_queries=num_queries, **SMALL)
    head, features = randomised(head).eval(), torch.randn(2, 4, 2, 3, dtype=torch.float64)
    logits, maps = head(features).logits, head.attention_maps(features)
    assert logits.shape == (2, classes)
    for image, k in itertools.product(range(2), range(classes)):
        tokens = head.embed(features[image].flatten(1).T)
        query = head.query_norm(head.queries[k // group])
        state, attention = attend(head.layer, query, query, tokens, tokens)
        assert_close(logits[image, k], head.weight[k // group, k % group] @ state + head.bias[k])
        assert_close(maps[image, k].flatten(), attention)


def test_ml_decoder_scores_a_label_by_its_vector_alone():
    vectors, features = torch.randn(5, 6), torch.randn(2, 4, 2, 3)
    head = create_head("ml_decoder", 4, 3, label_vectors=vectors[:3], **SMALL).eval()
    everything = head(features, vectors).logits
    assert_close(everything[:, :3], head(features).logits)
    assert_close(everything[:, 3:], head(features, vectors[3:]).logits)


def test_ml_decoder_recognises_labels_that_it_never_trained_on():
    vectors = torch.nn.functional.normalize(torch.randn(120, 8), dim=1)
    options = {"width": 32, "num_heads": 1, "hidden": 64, "dropout": 0, "prior": 0.5}
    head = create_head("ml_decoder", 8, 100, label_vectors=vectors[:100], **options)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(150):
        shown = torch.randint(100, (16,))
        logits = head(vectors[shown, :, None, None]).logits
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, shown).backward()
        optimizer.step()
    logits = head.eval()(vectors[100:, :, None, None], vectors[100:]).logits
    assert (logits.argmax(dim=1) == torch.arange(20)).float().mean() > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_vectors": torch.ones(3, 2), "num_queries": 2}, "leave num_queries out"),
        ({"label_vectors": torch.ones(3, 2), "prior": [0.1, 0.2, 0.3]}, "share a bias"),
        ({"width": 10, "num_heads": 4}, "num_heads=4 divides"),
        ({"temperature": 0}, "temperature above 0"),
    ],
)
def test_ml_decoder_refuses_options_that_conflict(options, message):
    with pytest.raises(ValueError, match=message):
        create_head("ml_decoder", 4, 3, **options)


def test_random_queries_cannot_score_new_labels():
    with pytest.raises(ValueError, match="build and train it with label_vectors"):
        create_head("ml_decoder", 4, 3)(torch.randn(1, 4, 2, 2), torch.randn(3, 256))


def test_query2label():
    head = randomised(create_head("query2label", 4, 3, **SMALL)).eval()
    features = torch.randn(2, 4, 2, 3, dtype=torch.float64)
    logits, maps = head(features).logits, head.attention_maps(features)

    def waves(index, size):
        angles = [2 * math.pi * (index + 1) / size / 10_000 ** (i / 2) for i in range(2)]
        return [*map(math.sin, angles), *map(math.cos, angles)]

    cells = itertools.product(range(2), range(3))
    positions = features.new_tensor([waves(row, 2) + waves(column, 3) for row, column in cells])
    for image, k in itertools.product(range(2), range(3)):
        t = head.embed(features[image].flatten(1).T)
        placed = t + positions
        t = torch.stack([attend(head.encoder[0], t[n], placed[n], placed, t)[0] for n in range(6)])
        state = torch.zeros(8)
        for layer in head.decoder:
            state, attention = attend(layer, state, state + head.queries[k], t + positions, t)
        expected = head.classifier.weight[k] @ head.norm(state) + head.classifier.bias[k]
        assert_close(logits[image, k], expected)
        assert_close(maps[image, k].flatten(), attention)
