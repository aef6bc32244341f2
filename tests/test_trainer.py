"""Frozen features, and the loop that trains a head on them."""

import pytest
import torch
from PIL import Image

import mlcls
from examples.recipes.frozen import (
    EncodedSplit,
    cached_features,
    fit_head,
    frozen_settings,
    predict,
)
from examples.recipes.photos import Photos, read_tagged


@pytest.fixture
def splits(tmp_path):
    (tmp_path / "photos").mkdir()
    for colour in ("red", "blue", "white"):
        Image.new("RGB", (40, 30), colour).save(tmp_path / "photos" / f"{colour}.png")
    rows = ["image,split,tags", "red.png,train,dog|cat", "blue.png,val,dog", "white.png,train,"]
    (tmp_path / "tags.csv").write_text("\n".join(rows))
    splits, names = read_tagged(tmp_path)
    assert names == ["cat", "dog"]
    return splits


def test_the_cache_holds_the_features_until_a_photo_changes(splits, tmp_path):
    train, cache = splits["train"], tmp_path / "cache"
    args = frozen_settings("test_resnet", cache, "--no-pretrained", "--size=64", "--workers=0")
    backbone = mlcls.Backbone("test_resnet", pretrained=False, img_size=64).eval()
    features, target = cached_features(train, args, backbone=backbone)[0]
    expected = backbone.cpu()(Photos(train, backbone)[0][0][None])[0]
    torch.testing.assert_close(features, expected, atol=1e-2, rtol=1e-2)
    assert target.tolist() == [1, 1]

    Image.new("RGB", (40, 30), "green").save(train.paths[0])
    assert not cached_features(train, args, backbone=backbone)[0][0].equal(features)


def test_earlier_stages_are_pooled_to_the_last_grid(splits, tmp_path):
    args = frozen_settings("test_resnet", tmp_path / "cache", "--no-pretrained", "--size=64")
    stages, _ = cached_features(splits["train"], args, num_stages=3)[0]
    assert [stage.shape[1:] for stage in stages] == [(2, 2)] * 3


@pytest.fixture
def data():
    targets = (torch.rand(64, 3) < 0.5).float()
    return EncodedSplit([targets[:, :, None, None].repeat(1, 1, 2, 2).half()], targets)


def test_a_head_learns_labels_that_its_features_spell_out(data):
    head = fit_head(mlcls.create_head("avg_pool", 3, 3, prior=0.5), data, 0.3, batch_size=8)
    assert (predict(head, data) > 0).equal(data.targets.bool())


def test_photos_of_weight_zero_are_never_drawn(data):
    seen = {}

    def step(head, features, target, epoch):
        seen.setdefault(epoch, []).extend(target[:, 0].tolist())
        return head(features).logits.sum()

    head = mlcls.create_head("avg_pool", 3, 3)
    fit_head(head, data, 0.1, step, epochs=2, weights=data.targets[:, 0])
    assert seen == {0: [1] * 64, 1: [1] * 64}
