import inspect
import json
import pickle
import shutil
from copy import deepcopy
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from mlcls import (
    Backbone,
    Classifier,
    create_head,
    create_model,
    insert_fused_attention,
    list_heads,
)
from mlcls.heads import MLADGHead
from mlcls.heads.registry import registration
from mlcls.layers import FusedAttention
from tests.model.saves import (
    FIXTURES,
    FORMAT_1,
    config_of,
    contents,
    disturbed,
    edit_config,
    round_trip,
    strip_metadata,
    tiny,
)

pytestmark = pytest.mark.filterwarnings("error:the .* cannot be rebuilt")

NAMES = ["cat", "café", "猫", '"$tensor"', "1"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("tried to download or unpickle")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", refuse)
    monkeypatch.setattr(timm.models._factory, "load_model_config_from_hf", refuse)
    monkeypatch.setattr(torch, "load", refuse)
    monkeypatch.setattr(pickle, "loads", refuse)


def label_options(head, num_classes):
    options = {"graph": torch.rand(num_classes, num_classes)}
    options["label_vectors"] = torch.randn(num_classes, 6)
    if head != "ml_decoder":  # whose classes share one bias when they have vectors
        options["prior"] = torch.rand(num_classes)
    return {k: v for k, v in options.items() if k in registration(head).defaults}


@pytest.mark.parametrize("head", [head for head in list_heads() if head != "text_match"])
def test_every_head_comes_back_and_transfers(head, tmp_path):
    model = tiny(head, class_names=NAMES, **label_options(head, 5))
    assert round_trip(model, tmp_path).class_names == NAMES
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert set(config["head"]["options"]) == set(
        list(inspect.signature(type(model.head)).parameters)[2:]
    )

    moved = Classifier.from_pretrained(tmp_path, num_classes=7, **label_options(head, 7))
    assert moved.class_names is None
    assert moved(torch.randn(2, 3, 32, 64)).logits.shape == (2, 7)
    assert_close(moved.backbone.state_dict(), model.backbone.state_dict(), rtol=0, atol=0)


def test_format_1_still_loads():
    model = Classifier.from_pretrained(FORMAT_1)
    expected = load_file(FORMAT_1 / "expected.safetensors")
    output = model(expected["images"])
    assert_close(output.logits, expected["logits"], rtol=1e-4, atol=1e-5)
    assert_close(output.maps, expected["maps"], rtol=1e-4, atol=1e-5)
    assert model.class_names == ["cat", "dog", "crème brûlée"]
    assert not any(module.training for module in model.modules())


def test_format_2_still_loads():
    model = Classifier.from_pretrained(FIXTURES / "format2")
    expected = load_file(FIXTURES / "format2" / "expected.safetensors")
    assert_close(model(expected["images"]).logits, expected["logits"], rtol=1e-4, atol=1e-5)
    assert model.thresholds.tolist() == [0.5, -1.0, torch.inf]
    assert (model.calibration.scale.tolist(), model.calibration.bias.tolist()) == (
        [1, 2, 3],
        [0, 1, 2],
    )
    assert not model.backbone.model.conv1.weight.requires_grad


def test_saving_and_loading_disturb_nothing(tmp_path):
    model = tiny(dropout=0.5)
    model.backbone.model.layer1.eval()
    modes, random_state = [m.training for m in model.modules()], torch.get_rng_state()
    (tmp_path / "README.md").write_text("A model card")
    with torch.inference_mode():
        model.save_pretrained(tmp_path)
        loaded = Classifier.from_pretrained(str(tmp_path))
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.requires_grad and not p.is_inference() for p in loaded.parameters())
    assert sorted(contents(tmp_path)) == ["README.md", "config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_loaded_model_saves_the_same_config(tmp_path):
    model = tiny("ml_gcn", "test_vit", hidden=8, graph=np.eye(5), prior=[0.1] * 5)
    round_trip(round_trip(model, tmp_path / "first"), tmp_path / "a" / "second")
    first, second = (tmp_path / name / "config.json" for name in ("first", "a/second"))
    assert json.loads(first.read_bytes()) == json.loads(second.read_bytes())


def test_backbone_options_and_preprocessing_come_back(tmp_path):
    options = {"in_chans": 1, "drop_path_rate": 0.25, "layers": (1, 2, 1, 1), "act_layer": "gelu"}
    options["block_args"] = {"attn_layer": FusedAttention}
    model = tiny(backbone_kwargs=options)
    model.backbone.mean, model.backbone.std = (0.1,), (0.3,)
    backbone = round_trip(model, tmp_path).backbone
    assert (backbone.input_size, backbone.mean, backbone.std) == ((1, 32, 64), (0.1,), (0.3,))
    assert backbone.model.layer4[0].drop_path.drop_prob == pytest.approx(0.25)


def test_the_saved_preprocessing_keeps_the_whole_photo(tmp_path):
    tiny().save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_bytes())["preprocessing"]
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="uint8"))
    whole = torch.tensor(np.array(photo.resize((64, 32), Image.Resampling.BILINEAR))) / 255
    expected = (whole - torch.tensor(saved["mean"])) / torch.tensor(saved["std"])
    assert_close(timm.data.create_transform(**saved)(photo), expected.permute(2, 0, 1))


def test_chosen_preprocessing_survives_a_save_and_a_new_head(tmp_path):
    model = tiny()
    resizing = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}
    model.backbone.mean, model.backbone.resizing = (0.1, 0.2, 0.3), resizing
    backbone = round_trip(create_model(model.backbone, "csra", num_classes=2), tmp_path).backbone
    assert (backbone.mean, backbone.resizing) == ((0.1, 0.2, 0.3), resizing)


def test_an_existing_timm_model_comes_back(tmp_path):
    trunk = timm.create_model("test_vit", depth=2, img_size=48, global_pool="avg", num_classes=9)
    round_trip(tiny(backbone=trunk), tmp_path / "dynamic")
    trunk = timm.create_model("deit_tiny_patch16_224", depth=1, embed_dim=12)
    round_trip(tiny(backbone=trunk), tmp_path / "resized")


def test_a_backbone_from_a_timm_folder_is_saved_by_its_architecture(tmp_path):
    trunk = timm.create_model("test_resnet", output_stride=16)
    timm.models._hub.save_for_hf(trunk, tmp_path / "timm", safe_serialization=True)
    tiny(backbone=f"local-dir:{tmp_path / 'timm'}").save_pretrained(tmp_path / "ours")
    shutil.rmtree(tmp_path / "timm")
    loaded = Classifier.from_pretrained(tmp_path / "ours")
    assert loaded.backbone(torch.randn(1, 3, 32, 64)).shape[2:] == (2, 4)


def test_attention_inserted_later_comes_back(tmp_path):
    round_trip(disturbed(insert_fused_attention(tiny(), gate="sigmoid")), tmp_path)


def test_a_head_from_another_model_comes_back(tmp_path):
    model = tiny()
    model.head = tiny("csra", num_heads=2).head
    round_trip(model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_precision_comes_back(dtype, tmp_path):
    round_trip(tiny().to(dtype), tmp_path)


def test_saves_a_model_as_it_is_trained(device, tmp_path):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(tiny())
    model.to(device, memory_format=torch.channels_last).backbone.bfloat16()
    model.save_pretrained(tmp_path)
    loaded = Classifier.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)


def swap_activation(model):
    model.backbone.model.act1 = nn.Tanh()


def change_stride(model):
    model.backbone.model.maxpool.stride = 1


def add_layer(model):
    model.backbone.model.act1 = nn.PReLU()


def hook_head(model):
    model.head.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))


@pytest.mark.parametrize(
    ("change", "part", "message"),
    [
        (swap_activation, "backbone", "changed after it was built"),
        (change_stride, "backbone", "changed after it was built"),
        (add_layer, "backbone", "act1.weight is absent by the config"),
        (hook_head, "head", "changed after it was built"),
    ],
)
def test_a_changed_part_is_saved_as_weights_and_must_be_given(change, part, message, tmp_path):
    model, fresh, images = tiny().eval(), tiny(), torch.randn(2, 3, 32, 64)
    change(model)
    change(fresh)
    with pytest.warns(UserWarning, match=f"{part} cannot be rebuilt.*{message}") as caught:
        model.save_pretrained(tmp_path)
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=f"{part}=module"):
        Classifier.from_pretrained(tmp_path)
    loaded = Classifier.from_pretrained(tmp_path, **{part: getattr(fresh, part)})
    assert_close(loaded(images), model(images), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.to("meta"), "meta device"),
        (
            lambda model: setattr(model, "head", create_head("csra", 96, 2)),
            "2 class_names",
        ),
        (lambda model: model.head.bias.data.fill_(torch.nan), r"NaN or infinity in head\.bias"),
        (lambda model: model.head.bias.data.fill_(torch.inf), r"NaN or infinity in head\.bias"),
        (lambda model: model.backbone.model.bn1.running_var.fill_(torch.nan), "running_var"),
    ],
)
def test_what_would_be_of_no_use_is_refused_and_replaces_nothing(change, message, saved):
    model, before = tiny(class_names=NAMES), contents(saved)
    change(model)
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(saved)
    assert contents(saved) == before


def test_a_class_among_the_options_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"JSON cannot hold backbone\.options\.act_layer"):
        tiny(backbone_kwargs={"act_layer": nn.SiLU}).save_pretrained(tmp_path)


def test_any_trunk_is_filled_strictly_and_keeps_its_preprocessing(tmp_path):
    def trunk(width=8):
        return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width))

    model, images = Classifier(trunk(), create_head("add_gcn", 8, 5)), torch.randn(2, 3, 9, 9)
    model.backbone.input_size, model.backbone.mean, model.backbone.std = (3, 9, 9), [0.5], [0.25]
    disturbed(model).eval().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is a Sequential.*backbone=module"):
        Classifier.from_pretrained(tmp_path)
    for wrong, message in [(trunk(4), r"0.weight is \(4, 3"), (trunk()[:1], r"1\.\w+ is absent")]:
        before = deepcopy(wrong.state_dict())
        with pytest.raises(ValueError, match=message):
            Classifier.from_pretrained(tmp_path, backbone=wrong)
        assert_close(wrong.state_dict(), before)
    given = trunk()
    loaded = Classifier.from_pretrained(tmp_path, backbone=given)
    assert loaded.backbone is given
    assert (given.input_size, given.std) == ((3, 9, 9), (0.25,))
    assert_close(loaded(images), model(images), rtol=0, atol=0)


@pytest.mark.parametrize("channels", [8, [4, 8]], ids=str)
def test_a_head_on_cached_features_saves_and_transfers(channels, tmp_path):
    model = Classifier(nn.Identity(), MLADGHead(channels, 3, width=8)).double().eval()
    model.save_pretrained(tmp_path)
    loaded = Classifier.from_pretrained(tmp_path, backbone=nn.Identity())
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    moved = Classifier.from_pretrained(tmp_path, backbone=nn.Identity(), num_classes=4)
    assert moved.head.classifier.weight.shape[0] == 4
    assert moved.head.join.weight.equal(model.head.join.weight)


def test_a_head_from_create_head_needs_no_help(tmp_path):
    backbone = Backbone("test_resnet", img_size=32)
    round_trip(disturbed(Classifier(backbone, create_head("csra", 96, 5, num_heads=2))), tmp_path)


def test_an_unregistered_head_and_a_subclass_come_back(tmp_path):
    class Tempered(Classifier):
        def __init__(self, *parts, **options):
            super().__init__(*parts, **options)
            self.temperature = nn.Parameter(torch.rand(1))

    model = Tempered(nn.Identity(), nn.Linear(4, 2))
    model.save_pretrained(tmp_path)
    loaded = Tempered.from_pretrained(tmp_path, backbone=nn.Identity(), head=nn.Linear(4, 2))
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="temperature is absent in a Classifier"):
        Classifier.from_pretrained(tmp_path, backbone=nn.Identity(), head=nn.Linear(4, 2))


RESOLVED = [
    ("add_gcn", {}, {"width": 256, "dropout": 0.2}),
    ("add_gcn", {"official": True}, {"width": 1024, "dropout": 0.0}),
    ("ml_decoder", {}, {"num_queries": 100}),
]


@pytest.mark.parametrize(("head", "options", "resolved"), RESOLVED)
def test_options_are_saved_as_resolved_and_format_1_gets_the_same(
    head, options, resolved, tmp_path
):
    tiny(head, **options).save_pretrained(tmp_path)
    assert config_of(tmp_path)["head"]["options"].items() >= resolved.items()
    strip_metadata(tmp_path)
    edit_config(tmp_path, "format_version", value=1)
    for key in resolved:
        edit_config(tmp_path, "head", "options", key, value=None)
    Classifier.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert config_of(tmp_path)["head"]["options"].items() >= resolved.items()


def test_a_resolved_default_does_not_block_a_transfer(tmp_path):
    tiny("ml_decoder").save_pretrained(tmp_path)
    moved = Classifier.from_pretrained(tmp_path, num_classes=7, label_vectors=torch.randn(7, 4))
    assert moved(torch.randn(1, 3, 32, 64)).logits.shape == (1, 7)


def test_saving_and_loading_work_inside_autocast(device, tmp_path):
    model, images = tiny("add_gcn").to(device).eval(), torch.randn(2, 3, 32, 64, device=device)
    given = tiny().backbone.to(device)
    with torch.autocast(device.type, torch.bfloat16):
        expected = model(images)
        given(images)  # fills autocast's cache with the weights that are about to be replaced
        model.save_pretrained(tmp_path)
        for options in ({}, {"backbone": given}):
            loaded = Classifier.from_pretrained(tmp_path, **options).to(device)
            assert_close(loaded(images), expected, rtol=0, atol=0)


def compile_part(path):
    def change(model):
        model.set_submodule(path, torch.compile(model.get_submodule(path), backend="eager"))

    return change


@pytest.mark.parametrize(
    "change",
    [
        timm.utils.freeze,
        lambda model: timm.utils.freeze(model.backbone.model, "layer1"),
        lambda model: model.backbone.compile(backend="eager"),
        *map(compile_part, ["backbone", "backbone.model", "backbone.model.layer2.0", "head"]),
    ],
)
def test_frozen_and_compiled_models_save(change, tmp_path):
    model, images = tiny("interventional", num_maps=2).eval(), torch.randn(2, 3, 32, 64)
    expected = model(images)
    change(model)
    model.save_pretrained(tmp_path)
    assert_close(Classifier.from_pretrained(tmp_path)(images), expected, rtol=0, atol=0)


def test_swin_v2_keeps_its_pretrained_window_sizes(tmp_path):
    options = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
    options["pretrained_window_sizes"] = (3, 2)
    round_trip(tiny(backbone="swinv2_tiny_window8_256", backbone_kwargs=options), tmp_path)


def test_a_save_runs_the_model_once_and_a_load_copies_each_weight_once(tmp_path, monkeypatch):
    model, passes, filled = tiny(), [], []
    model.thresholds = torch.zeros(5)
    model.backbone.register_forward_hook(lambda *_: passes.append(1))
    model.save_pretrained(tmp_path)
    assert len(passes) == 1
    load = nn.Module._load_from_state_dict
    monkeypatch.setattr(
        nn.Module, "_load_from_state_dict", lambda m, *rest: (filled.append(m), load(m, *rest))
    )
    Classifier.from_pretrained(tmp_path)
    assert 0 < len(filled) == len(set(filled))


def test_an_offset_declared_on_one_head_is_saved_and_transferred(tmp_path):
    model = tiny()
    model.head.maps_have_offset = True
    assert round_trip(model, tmp_path).head.maps_have_offset
    assert Classifier.from_pretrained(tmp_path, num_classes=2).head.maps_have_offset


def test_a_dynamic_vit_saves_at_the_size_that_it_is_told(tmp_path):
    model = tiny(backbone="test_vit", backbone_kwargs={"dynamic_img_size": True})
    model.backbone.input_size = (3, 48, 48)
    model(torch.randn(2, 3, 48, 48))
    assert round_trip(model, tmp_path).backbone.input_size == (3, 48, 48)


def test_a_large_size_loads_only_if_it_was_saved_and_runs_no_large_image(tmp_path):
    sides = []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: sides.append(args[0].shape[-1]) if type(module) is nn.Conv2d else None
    ):
        create_model("test_resnet", num_classes=2, img_size=3000).save_pretrained(tmp_path)
        assert Classifier.from_pretrained(tmp_path).backbone.input_size == (3, 3000, 3000)
        assert 0 < max(sides) < 500
        sides.clear()
        edit_config(tmp_path, "preprocessing", "input_size", value=[3, 2999, 2999])
        with pytest.raises(ValueError, match="limit of 2,048"):
            Classifier.from_pretrained(tmp_path)
    assert not sides


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {}),
        ("deit_tiny_patch16_224", {"depth": 1, "embed_dim": 12}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1)}),
    ],
)
def test_another_img_size_keeps_the_head(name, options, tmp_path):
    model = tiny("csra", name, backbone_kwargs=options, class_names=NAMES)
    model.backbone.mean = (0.1, 0.2, 0.3)
    model.save_pretrained(tmp_path)
    larger = Classifier.from_pretrained(tmp_path, img_size=128)
    assert (larger.backbone.input_size, larger.backbone.mean) == ((3, 128, 128), (0.1, 0.2, 0.3))
    assert_close(larger.head.state_dict(), model.head.state_dict(), rtol=0, atol=0)
    if name.startswith("deit"):
        expected = timm.layers.resample_abs_pos_embed(
            model.backbone.model.pos_embed, [8, 8], [2, 4]
        )
        assert_close(larger.backbone.model.pos_embed, expected)
    assert round_trip(larger, tmp_path).class_names == NAMES


def test_a_gated_repository_is_called_that(monkeypatch):
    gated = GatedRepoError("403", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=gated))
    with pytest.raises(FileNotFoundError, match="'lab/model' is gated; ask for access"):
        Classifier.from_pretrained("lab/model")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_a_truncated_file_is_named(name, share, saved):
    data = (saved / name).read_bytes()
    (saved / name).write_bytes(data[: int(share * len(data))])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        Classifier.from_pretrained(saved)


def test_a_missing_file_or_folder_is_named(saved):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Classifier.from_pretrained(saved / "nowhere")
    (saved / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        Classifier.from_pretrained(saved)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format_version"], 5, "newer format 5; upgrade mlcls"),
        (["format_version"], None, "with a format_version.*pretrained=True"),
        (["head", "num_classes"], 4, "head.num_classes is 4 by the config but 3"),
        (["head", "options", "threshold"], 0.9, "head.options.threshold is 0.9"),
        (["backbone", "name"], "resnet18", "does not match its weights"),
        (["preprocessing"], {}, "missing.*'mean'"),
        (["preprocessing", "std"], [0], "std to hold a finite, positive number"),
        (["preprocessing", "mean"], [float("nan")], "mean to hold a finite number"),
        (["preprocessing", "mean"], [0.1, 0.2], "for each of 1 channels"),
        (["preprocessing", "input_size"], [1, 32, 10**5], "limit of 8,192"),
        (["preprocessing", "input_size"], [1, 0, 32], "a positive integer"),
        (["preprocessing", "input_size"], [32, 32], "channels, height, width"),
        (["preprocessing", "input_size"], [3, 32, 32], "for each of|starts with 1"),
        (["preprocessing", "crop_pct"], 0, "crop_pct from"),
        (["preprocessing", "crop_mode"], "middle", "crop_mode to be one of"),
        (["preprocessing", "interpolation"], "sharp", "an interpolation"),
        (["class_names"], ["cat"], "expected 3 class_names"),
    ],
)
def test_a_wrong_config_is_refused(keys, value, message, saved):
    edit_config(saved, *keys, value=value)
    with pytest.raises(ValueError, match=message):
        Classifier.from_pretrained(saved)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["backbone", "name"], "hf-hub:timm/resnet18.a1_in1k", "architecture of timm"),
        (["backbone", "name"], "local-dir:elsewhere", "architecture of timm"),
        (["backbone", "options", "pretrained"], True, "only options of the architecture"),
        (["backbone", "options", "checkpoint_path"], "a.pt", "only options of the architecture"),
        (["backbone", "options", "pretrained_cfg"], {"file": "a.pt"}, "only options of the"),
        (["head", "name"], "torch.nn.Linear", "'torch.nn.Linear', which is not registered"),
        (["head", "options", "hidden"], 9, r"first.weight is \(9, 4\) by the config but \(8, 4\)"),
    ],
)
def test_a_config_cannot_fetch_or_import(keys, value, message, saved):
    strip_metadata(saved)
    edit_config(saved, *keys, value=value)
    with pytest.raises(ValueError, match=message):
        Classifier.from_pretrained(saved)


def test_a_config_edited_on_windows_loads(saved):
    text = (saved / "config.json").read_text("utf-8").replace("dog", "chien")
    (saved / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert Classifier.from_pretrained(saved).class_names == ["cat", "chien", "crème brûlée"]


def test_transfer_renews_only_the_layers_of_the_classes(tmp_path):
    # Both class counts give 2 groups of 3, so the classifier's weight keeps its shape.
    model = tiny("ml_decoder", num_queries=2)
    model.save_pretrained(tmp_path)
    moved = Classifier.from_pretrained(tmp_path, num_classes=6, class_names=list("abcdef"))
    assert moved.class_names == list("abcdef")
    assert moved.head.weight.shape == model.head.weight.shape
    assert not torch.equal(moved.head.weight, model.head.weight)
    assert_close(moved.head.layer.state_dict(), model.head.layer.state_dict(), rtol=0, atol=0)
    round_trip(moved, tmp_path)


def test_transfer_warns_that_the_old_graph_is_left_out():
    with pytest.warns(UserWarning, match="left out the saved graph, label_vectors") as caught:
        model = Classifier.from_pretrained(FORMAT_1, num_classes=4)
    assert caught[0].filename == __file__
    assert torch.equal(model.head.label_gcn.adjacency, torch.eye(4))


def test_a_new_graph_keeps_the_trained_weights(tmp_path):
    graph, original = torch.ones(3, 3), Classifier.from_pretrained(FORMAT_1)
    model = Classifier.from_pretrained(FORMAT_1, num_classes=3, graph=graph, dropout=0.5)
    expected = create_head("ml_gcn", 8, 3, graph=graph).label_gcn.adjacency
    assert not torch.equal(original.head.label_gcn.adjacency, expected)
    state, trained = model.state_dict(), original.state_dict()
    # The graph is normalised anew, and a GPU rounds that otherwise. The weights are copies.
    assert_close(state.pop("head.label_gcn.adjacency"), expected)
    assert_close(state, {key: trained[key] for key in state}, rtol=0, atol=0)
    assert model.class_names == original.class_names
    assert round_trip(model, tmp_path).head.dropout.p == 0.5


@pytest.mark.parametrize("change", [{"hidden": 9}, {"label_vectors": None}, {"prior": 0.5}])
def test_options_that_would_discard_weights_are_refused(change):
    with pytest.raises(ValueError, match="fit the saved head's weights"):
        Classifier.from_pretrained(FORMAT_1, **change)


def test_a_hub_id_fetches_the_two_files(monkeypatch):
    signature = inspect.signature(snapshot_download)
    calls = []

    def download(*args, **kwargs):
        calls.append(signature.bind(*args, **kwargs).arguments)
        if args[0] != "lab/model":
            raise LocalEntryNotFoundError("not in the cache")
        return str(FORMAT_1)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert Classifier.from_pretrained("lab/model", revision="v1").head.num_classes == 3
    assert calls[0]["allow_patterns"] == ["config.json", "model.safetensors"]
    assert calls[0]["revision"] == "v1"
    with pytest.raises(FileNotFoundError, match="found neither at 'runs/typo'"):
        Classifier.from_pretrained("runs/typo")
