"""The linear probe, freezing, layer-wise learning rates, LoRA and Hugging Face's Trainer."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2, param_groups_layer_decay
from torch import nn
from torch.testing import assert_close

import mlcls
from mlcls import Classifier, create_head, create_model
from tests.backbone.tiny_transformers import FAMILIES, tiny_model, transformers
from tests.model.saves import round_trip
from tests.support import randomised

pytestmark = pytest.mark.filterwarnings("error:the .* cannot be rebuilt")
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TIMM = [
    ("test_resnet", {}),
    ("test_convnext", {}),
    ("test_efficientnet", {}),
    ("test_mambaout", {}),
    ("mobilenetv3_small_050", {}),
    *(("test_vit", {"global_pool": pool, "img_size": 32}) for pool in ("token", "avg", "map")),
    ("test_vit3", {"img_size": 32}),
]


def rates(model, groups):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter].removeprefix("backbone.model."): group.get("lr_scale", group.get("lr"))
        for group in groups
        for parameter in group["params"]
    }


def trainable(backbone):
    return {name for name, p in backbone.model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("name", "options"), TIMM)
def test_the_linear_probe_equals_timms_model(name, options, tmp_path):
    original = randomised(timm.create_model(name, num_classes=3, **options)).eval()
    model = create_model(original, "linear", num_classes=3, img_size=32).eval()
    model.head.classifier.load_state_dict(original.get_classifier().state_dict())
    assert_close(model(IMAGES.double()).logits, original(IMAGES.double()))
    round_trip(model, tmp_path).train()
    model.train()(IMAGES.double()).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_global_pool_chooses_the_embedding_and_is_no_silent_option_elsewhere():
    options = {"num_classes": 3, "img_size": 32, "backbone_kwargs": {"global_pool": "token"}}
    backbone = create_model("test_vit3", "linear", **options | {"backbone_kwargs": {}}).backbone
    assert backbone.model.attn_pool is not None
    backbone = create_model("test_vit", "linear", **options).backbone.eval()
    assert_close(backbone(IMAGES), backbone.model.forward_features(IMAGES)[:, 0])
    with pytest.warns(UserWarning, match='head="linear"'):
        create_model("test_vit", "avg_pool", **options)


@pytest.mark.parametrize("name", ["test_convnext", "test_vit3"])
def test_a_probe_on_a_backbone_that_lost_its_pooling_is_refused(name):
    with pytest.raises(ValueError, match="took them out"):
        create_model(create_model(name, num_classes=3).backbone, "linear", num_classes=3)


@pytest.mark.parametrize("source", ["timm", "resnet", "dinov3"])
def test_a_frozen_backbone_holds_still_in_training_and_is_saved_so(source, tmp_path):
    trunk = tiny_model(source) if source != "timm" else "test_resnet"
    options = {"drop_path_rate": 0.5} if source == "timm" else {}
    model = create_model(
        trunk, num_classes=3, img_size=32, pretrained=False, backbone_kwargs=options
    )
    expected, before = (
        deepcopy(model.backbone).eval()(IMAGES),
        deepcopy(model.backbone.state_dict()),
    )
    assert model.backbone.freeze() is model.backbone
    for each in (model, round_trip(model, tmp_path)):
        each.train()(5 * IMAGES).logits.sum().backward()
        assert each.head.training
        assert not trainable(each.backbone)
        assert_close(each.backbone.state_dict(), before, rtol=0, atol=0)
        assert_close(each.backbone(IMAGES), expected, rtol=0, atol=0)
    model.requires_grad_(True).train()
    assert all(module.training for module in model.modules())
    assert trainable(round_trip(model, tmp_path).backbone) == trainable(model.backbone)


@pytest.mark.parametrize(
    ("trunk", "count", "expected"),
    [
        ("test_resnet", 2, ("layer3.", "layer4.")),
        ("test_convnext", 1, ("stages.3.",)),
        ("test_vit", 2, ("blocks.4.", "blocks.5.", "norm.")),
        ("poolformer_s12", 2, ("stages.2.", "stages.3.")),
        ("dinov2", 1, ("encoder.layer.2.", "layernorm.")),
        ("dinov3", 1, ("model.layer.2.", "norm.")),
        ("vit", 2, ("layers.1.", "layers.2.", "layernorm.")),
        ("clip", 1, ("encoder.layers.2.",)),
        ("siglip", 1, ("encoder.layers.2.", "post_layernorm.")),
        ("resnet", 2, ("encoder.stages.1.", "encoder.stages.2.")),
        ("convnext", 1, ("encoder.stages.2.",)),
    ],
)
def test_the_last_stages_stay_trainable(trunk, count, expected):
    backbone = mlcls.Backbone(tiny_model(trunk) if trunk in FAMILIES else trunk)
    names = dict(backbone.model.named_parameters())
    backbone.freeze().freeze(trainable=count).train()
    assert trainable(backbone) == {name for name in names if name.startswith(expected)} != set()
    for name, module in backbone.model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            assert module.training == name.startswith(expected)
    for wrong in (-1, 99, True, 0.5):
        with pytest.raises(ValueError, match="number of stages or blocks from 0 to"):
            backbone.freeze(wrong)


@pytest.mark.parametrize("head", ["avg_pool", "linear"])
@pytest.mark.parametrize(("name", "options"), TIMM)
def test_layer_decay_gives_timms_scales(name, options, head):
    original = timm.create_model(name, **options)
    expected = rates(original, param_groups_layer_decay(original, layer_decay=0.75))
    model = create_model(original, head, num_classes=3)
    factory = create_optimizer_v2(model, "adamw", lr=1.0, layer_decay=0.75, weight_decay=0.1)
    ours = model.param_groups(1.0, backbone_lr=1.0, layer_decay=0.75, weight_decay=0.1)
    for groups in (ours, factory.param_groups):
        found = rates(model, groups)
        assert len(found) == len(list(model.parameters()))
        assert found == pytest.approx({key: expected.get(key, 1.0) for key in found})
    undecayed = [
        {p for group in groups if not group["weight_decay"] for p in group["params"]}
        for groups in (ours, factory.param_groups)
    ]
    assert undecayed[0] == undecayed[1]


def test_layer_decay_on_transformers_and_on_a_plain_trunk():
    model = create_model(tiny_model("dinov2"), num_classes=3)
    groups = model.param_groups(1.0, backbone_lr=0.1, layer_decay=0.5)
    found = rates(model, groups)
    names = ["embeddings.cls_token", "encoder.layer.0.norm1.bias", "layernorm.bias", "head.bias"]
    assert [found[name] for name in names] == pytest.approx([0.1 / 16, 0.1 / 8, 0.1 / 2, 1])
    assert "backbone.model.embeddings.position_embeddings" in model.no_weight_decay()
    trunk = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    plain = Classifier(trunk, create_head("avg_pool", 4, 3))
    found = rates(plain, plain.param_groups(1.0, layer_decay=0.5))
    assert [found[f"backbone.{layer}.weight"] for layer in (0, 2)] == [0.25, 0.5]
    with pytest.raises(ValueError, match="layer_decay in"):
        plain.param_groups(1.0, layer_decay=75)


@pytest.mark.parametrize("trunk", ["test_vit", "dinov2", "resnet", "convnext"])
@pytest.mark.filterwarnings("error::FutureWarning")
def test_gradient_checkpointing_recomputes_and_changes_no_gradient(trunk):
    model = create_model(
        tiny_model(trunk) if trunk in FAMILIES else trunk, num_classes=3, img_size=32
    )
    model.set_grad_checkpointing()
    twin, calls = deepcopy(model), []
    model.set_grad_checkpointing(False)
    for each in (model, twin):
        inside = (m for name, m in each.named_modules() if ".1." in name and hasattr(m, "weight"))
        [*inside][-1].register_forward_pre_hook(lambda *_, each=each: calls.append(each))
    for each in (model, twin):
        each(IMAGES).logits.sum().backward()
    assert calls == [model, twin, twin]
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])


@pytest.mark.parametrize("trunk", ["test_vit", "dinov2"])
def test_lora_trains_at_the_heads_learning_rate_and_saves(trunk, tmp_path):
    peft = pytest.importorskip("peft")

    def with_lora():
        source = tiny_model(trunk) if trunk in FAMILIES else trunk
        model = create_model(source, num_classes=3, img_size=32, pretrained=False)
        config = peft.LoraConfig(r=2, target_modules="all-linear")
        model.backbone = peft.get_peft_model(model.backbone.freeze(), config)
        return model

    model = with_lora().train()
    before, groups = deepcopy(dict(model.named_parameters())), model.param_groups(1e-2)
    assert {group["lr"] for group in groups} == {1e-2}
    optimizer = torch.optim.AdamW(groups)
    for _ in range(2):
        model(IMAGES).logits.sum().backward()
        optimizer.step()
    moved = {name for name, p in model.named_parameters() if not p.equal(before[name])}
    assert moved == {name for name in before if "lora_" in name or name.startswith("head.")}

    expected = model.eval()(IMAGES)
    model.save_pretrained(tmp_path)
    loaded = Classifier.from_pretrained(tmp_path, backbone=with_lora().backbone)
    assert_close(loaded(IMAGES), expected, rtol=0, atol=0)
    model.backbone = model.backbone.merge_and_unload()
    assert_close(round_trip(model, tmp_path)(IMAGES), expected)


@pytest.mark.parametrize("classes", [3, 40])
def test_lora_reaches_every_linear_layer_of_add_gcn(classes):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear")
    head = peft.inject_adapter_in_model(config, create_head("add_gcn", 8, classes, width=8))
    head(torch.randn(2, 8, 4, 4)).logits.square().sum().backward()
    adapters = [p for name, p in head.named_parameters() if "lora_B" in name]
    assert len(adapters) == 5
    assert all(adapter.grad.any() for adapter in adapters)


@pytest.mark.slow
def test_trainer_reports_metrics_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    targets = torch.eye(3)[[0, 1, 2, 0]]
    data = [{"pixel_values": x, "labels": y} for x, y in zip(IMAGES, targets, strict=True)]

    def trainer(seed):
        torch.manual_seed(seed)
        model = create_model("test_resnet", "csra", num_classes=3, img_size=32)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            gradient_checkpointing=True,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        return model, transformers.Trainer(
            model.with_loss(mlcls.losses.BCELoss()),
            arguments,
            train_dataset=data,
            compute_metrics=lambda found: dict(mlcls.metrics.multilabel_metrics(*found)),
        )

    model, whole = trainer(0)
    untrained = deepcopy(model.head.state_dict())
    whole.train()
    result = whole.predict(data)
    logits = model.eval()(IMAGES).logits.detach()
    assert not model.head.bias.equal(untrained["bias"])
    assert_close(torch.from_numpy(result.predictions), logits)
    assert result.metrics["test_loss"] == pytest.approx(mlcls.losses.BCELoss()(logits, targets))
    assert result.metrics["test_mAP"] == mlcls.metrics.mean_average_precision(logits, targets)
    assert list(whole.model(IMAGES)) == ["logits"]

    resumed_model, resumed = trainer(1)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("single_label", [False, True])
def test_trainer_smooths_single_labels_and_says_that_it_smooths_no_others(single_label, tmp_path):
    pytest.importorskip("accelerate")
    model = create_model("test_resnet", num_classes=3, img_size=32, single_label=single_label)
    logits, labels = model.eval()(IMAGES).logits.detach(), torch.tensor([0, 1, 2, 0])
    criterion = nn.CrossEntropyLoss() if single_label else mlcls.losses.BCELoss()
    labels = labels if single_label else torch.eye(3)[labels]
    data = [{"pixel_values": x, "labels": y} for x, y in zip(IMAGES, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, label_smoothing_factor=0.2, use_cpu=True, report_to=[]
    )
    with nullcontext() if single_label else pytest.warns(UserWarning, match="Disabling label"):
        trainer = transformers.Trainer(model.with_loss(criterion), arguments, train_dataset=data)
    expected = nn.CrossEntropyLoss(label_smoothing=0.2) if single_label else criterion
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(
        expected(logits, labels).item(), 1e-5
    )
    assert trainer.train().global_step == 1
