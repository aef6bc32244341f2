"""The example's head keeps the contract, and its script learns."""

import re
from unittest import mock

import torch
from PIL import Image

import mlcls
from examples import own_head
from mlcls.heads import registry


def test_the_head_keeps_the_contract():
    per_class = ["class_maps.weight", "dynamic.edges.weight", "dynamic.edges.bias"]
    axes = dict.fromkeys([*per_class, "classifier.weight", "classifier.bias"], 0)
    with mock.patch.dict(registry._HEADS):
        register = mlcls.register_head("fused_graph", class_axes=axes | {"graph": (0, 1)})
        register(type("Head", (own_head.FusedGraphHead,), {}))
        mlcls.testing.check_head("fused_graph", graph=torch.rand(5, 5).round())


def test_the_script_learns_two_colours(tmp_path, capsys):
    colours = ["red", "blue"] * 10
    for number, colour in enumerate(colours):
        Image.new("RGB", (40, 30), colour).save(tmp_path / f"{number}.png")
    splits = ["train"] * 12 + ["val"] * 4 + ["test"] * 4
    rows = [f"{n}.png,{colour},{splits[n]}" for n, colour in enumerate(colours)]
    (tmp_path / "tags.csv").write_text("\n".join(["image,tags,split", *rows]))
    files = ["--photos", str(tmp_path), "--table", str(tmp_path / "tags.csv")]
    own_head.main(
        [
            *files,
            *["--backbone", "test_resnet", "--no-pretrained", "--size", "32", "--batch-size", "4"],
        ]
    )
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 2
    assert re.search(r"all +100.0 ", printed), printed


def test_the_maps_of_equal_views_agree_in_training():
    head, features = own_head.FusedGraphHead(8, 3).train(), torch.randn(2, 8, 3, 3)
    assert torch.equal(head(features).maps, head(features).maps)
