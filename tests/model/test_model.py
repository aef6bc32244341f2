import pickle
from copy import deepcopy

import pytest
import timm
import torch
import torchvision
from timm.optim import param_groups_weight_decay
from torch import nn
from torch.testing import assert_close

from mlcls import Backbone, Classifier, create_head, create_model, insert_fused_attention
from mlcls.layers import FusedAttention


def attention_layers(model):
    return [module for module in model.modules() if isinstance(module, FusedAttention)]


def group_of_each_parameter(model, groups):
    names = {parameter: name for name, parameter in model.named_parameters()}
    pairs = [(names[parameter], group["name"]) for group in groups for parameter in group["params"]]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def test_joins_any_two_modules():
    trunk = torchvision.models.squeezenet1_1().features
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 4))
    model, images = Classifier(trunk, head), torch.randn(2, 3, 48, 48)
    assert torch.equal(model(images), head(trunk(images)))
    assert torch.equal(model.logits_only()(images), model(images))


def test_logits_only_shares_the_weights_and_the_mode():
    model, images = create_model("test_resnet", num_classes=3).eval(), torch.randn(2, 3, 32, 32)
    plain = model.logits_only()
    assert not any(module.training for module in plain.modules())
    assert set(plain.parameters()) == set(model.parameters())
    assert torch.equal(plain(images), model(images).logits)


def test_a_head_gets_the_stages_and_options_it_asks_for():
    model = create_model("test_resnet", "mladg", num_classes=3, node_width=16)
    assert model.backbone.channels == [48, 192, 96]
    assert model.head.join.out_features == 16
    assert model(torch.randn(2, 3, 64, 96)).logits.shape == (2, 3)


def test_the_head_follows_an_existing_model():
    trunk = timm.create_model("test_resnet").double().eval()
    model = create_model(trunk, num_classes=3, fused_attention=True)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
    assert all(module.training for module in model.modules())
    assert not trunk.training
    assert not attention_layers(trunk)


def test_a_backbone_can_take_a_new_head():
    backbone, images = Backbone("test_vit", img_size=(32, 48)), torch.randn(2, 3, 32, 48)
    model = create_model(backbone, "mladg", num_classes=3, width=16)
    assert model.backbone.input_size == (3, 32, 48)
    assert torch.equal(model.backbone(images)[-1], backbone(images))


def test_a_head_class_needs_no_name_and_loads_into_a_given_module(tmp_path):
    class Head(nn.Sequential):
        def __init__(self, in_channels, num_classes, *, bias=True):
            pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
            super().__init__(*pool, nn.Linear(in_channels, num_classes, bias))

    model = create_model("test_resnet", Head, class_names=["cat", "dog"], bias=False).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is a Head.*head=module"):
        Classifier.from_pretrained(tmp_path)
    loaded = Classifier.from_pretrained(tmp_path, head=Head(96, 2, bias=False))
    assert torch.equal(loaded(images := torch.randn(2, 3, 32, 32)), model(images))
    assert loaded.class_names == ["cat", "dog"]


def test_refuses_bad_arguments():
    with pytest.raises(ValueError, match="did you mean 'add_gcn'"):
        create_model("test_resnet", "addgcn", num_classes=3)
    with pytest.raises(ValueError, match="num_classes to be a positive integer"):
        create_model("test_resnet", num_classes=0)
    with pytest.raises(ValueError, match="expected 3 class_names, one per class, got 2"):
        create_model("test_resnet", num_classes=3, class_names=["cat", "dog"])
    for names in ("cat", {"a", "b", "c"}, [0, 1, 2], {"b": 1, "a": 0, "c": 2}):
        with pytest.raises(TypeError, match="list of strings"):
            create_model("test_resnet", num_classes=3, class_names=names)
    with pytest.raises(TypeError, match="create_model builds a model from names"):
        Classifier("resnet18", create_head("avg_pool", 512, 3))
    with pytest.raises(ValueError, match="no negative rate"):
        create_model("test_resnet", num_classes=3).param_groups(1e-3, backbone_lr=-1)


def test_param_groups_set_rates_and_decay():
    model = create_model("test_vit", num_classes=3)
    groups = model.param_groups(1e-3, weight_decay=0.05)
    assert [(group["name"], group["lr"], group["weight_decay"]) for group in groups] == [
        ("backbone", 1e-4, 0.05),
        ("backbone_no_decay", 1e-4, 0),
        ("head", 1e-3, 0.05),
        ("head_no_decay", 1e-3, 0),
    ]
    assert model.param_groups(1e-3, backbone_lr=0)[0]["lr"] == 0
    assert group_of_each_parameter(model, groups).keys() == dict(model.named_parameters()).keys()
    no_decay, decay = param_groups_weight_decay(
        model.backbone.model, no_weight_decay_list=model.backbone.model.no_weight_decay()
    )
    assert set(groups[0]["params"]) == set(decay["params"])
    assert set(groups[1]["params"]) == set(no_decay["params"])
    assert model.backbone.model.pos_embed in set(groups[1]["params"])


def test_param_groups_skip_the_frozen_and_hurry_new_attention():
    model = create_model("test_resnet", num_classes=3)
    model.backbone.requires_grad_(False)
    insert_fused_attention(model)
    found = group_of_each_parameter(model, model.param_groups(1e-3))
    assert set(found.values()) == {"head", "head_no_decay"}
    assert len([name for name in found if name.startswith("backbone")]) == 2 * 4


def test_param_groups_read_any_modules_exceptions():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries = nn.Parameter(torch.zeros(2, 2))
            self.table = nn.Linear(2, 2, bias=False)
            self.table_two = nn.Linear(2, 2, bias=False)
            self.norm = nn.LayerNorm((2, 2), bias=False)

        def no_weight_decay(self):
            return {"quer*", "table"}

    model = Classifier(nn.Identity(), Head())
    assert group_of_each_parameter(model, model.param_groups(1.0)) == {
        "head.queries": "head_no_decay",
        "head.table.weight": "head_no_decay",
        "head.table_two.weight": "head",
        "head.norm.weight": "head_no_decay",
    }


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (lambda: timm.create_model("test_resnet"), 4),
        (lambda: timm.create_model("resnetv2_18", width_factor=0.25), 8),
        (lambda: timm.create_model("regnetx_002"), 13),
        (lambda: timm.create_model("test_convnext"), 9),
        (torchvision.models.resnet18, 8),
    ],
)
def test_insertion_keeps_the_output_and_the_keys(build, blocks):
    model, images = build(), torch.randn(2, 3, 64, 64)
    original, random_state = deepcopy(model), torch.get_rng_state()
    assert insert_fused_attention(model) is model
    assert len(attention_layers(model)) == blocks
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    state = {key: value for key, value in model.state_dict().items() if "fused_att" not in key}
    assert_close(state, original.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(images), original(images))


def test_inserted_attention_acts_on_the_sum_of_branch_and_shortcut():
    model = timm.create_model("test_resnet", zero_init_last=False).eval()
    original, features = deepcopy(model.layer1[0]), torch.randn(2, 32, 8, 8)
    insert_fused_attention(model, gate="sigmoid")
    assert torch.equal(model.layer1[0](features), original(features) / 4)


@pytest.mark.parametrize("clone", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_attention(clone):
    model = create_model("test_resnet", num_classes=3, fused_attention=True)
    copy = clone(model)
    copy.backbone.model.set_grad_checkpointing()
    copy(torch.randn(2, 3, 64, 64)).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in copy.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_inserted_attention_compiles_and_exports():
    model = create_model("test_resnet", num_classes=3, fused_attention=True).eval().logits_only()
    for layer in attention_layers(model):
        nn.init.normal_(layer.spatial_kernel)
    example, images = torch.randn(2, 3, 32, 32), torch.randn(3, 3, 32, 32)
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, (example,), dynamic_shapes=shapes).module()
    with torch.no_grad():
        assert_close(exported(images), model(images))
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(images), model(images))


def test_insertion_refuses_transformers_and_a_second_round():
    with pytest.raises(ValueError, match="ResNet-style"):
        create_model("test_vit", num_classes=3, fused_attention=True)
    with pytest.raises(ValueError, match="already inserted"):
        insert_fused_attention(create_model("test_resnet", num_classes=3, fused_attention=True))
