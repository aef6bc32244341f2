import inspect
import json
import os
import pickle
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from mlcls import Classifier, create_head, create_model, insert_fused_attention, list_heads
from mlcls.heads._registry import HEADS
from mlcls.layers import FusedAttention

FORMAT_1 = Path(__file__).parent / "fixtures" / "format1"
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


def disturbed(model):
    """The model with weights and statistics that a new one would not have."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        model(torch.randn(2, *model.backbone.input_size).to(parameter))
    return model


def tiny(head="avg_pool", backbone="test_resnet", **options):
    return disturbed(create_model(backbone, head, num_classes=5, img_size=(32, 64), **options))


def label_options(head, num_classes):
    options = {"graph": torch.rand(num_classes, num_classes)}
    options["label_vectors"] = torch.randn(num_classes, 6)
    if head != "ml_decoder":  # whose classes share one bias when they have vectors
        options["prior"] = torch.rand(num_classes)
    return {k: v for k, v in options.items() if k in inspect.signature(HEADS[head]).parameters}


def round_trip(model, folder):
    model.save_pretrained(folder)
    loaded = Classifier.from_pretrained(folder)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    images = torch.randn(2, *model.backbone.input_size).to(next(model.parameters()))
    assert_close(loaded(images), model.eval()(images), rtol=0, atol=0)
    return loaded


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_config(folder, *keys, value):
    config = section = json.loads((folder / "config.json").read_bytes())
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    (folder / "config.json").write_text(json.dumps(config))


def strip_metadata(folder):
    """As a tool that rewrites the weights would."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "saved"))


@pytest.mark.parametrize("head", list_heads())
def test_every_head_comes_back_and_transfers(head, tmp_path):
    model = tiny(head, class_names=NAMES, **label_options(head, 5))
    assert round_trip(model, tmp_path).class_names == NAMES
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert list(config["head"]["options"]) == list(inspect.signature(HEADS[head]).parameters)[2:]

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


@pytest.mark.filterwarnings("error")
def test_transfer_to_as_many_classes_warns_that_they_are_only_renamed(tmp_path):
    tiny(class_names=NAMES).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="only renamed") as caught:
        model = Classifier.from_pretrained(tmp_path, num_classes=5, class_names=iter("abcde"))
    assert model.class_names == list("abcde")
    assert caught[0].filename == __file__
    Classifier.from_pretrained(tmp_path, class_names=list("abcde"))
    Classifier.from_pretrained(tmp_path, num_classes=5, class_names=NAMES)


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


def swap_head(model):
    model.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 5))


def swap_backbone(model):
    model.backbone = nn.Conv2d(3, 96, 1)


def swap_activation(model):
    model.backbone.model.act1 = nn.Tanh()


def change_stride(model):
    model.backbone.model.maxpool.stride = 1


def add_layer(model):
    model.backbone.model.act1 = nn.PReLU()


def hook_head(model):
    model.head.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_head, "options are unknown"),
        (swap_backbone, "not an mlcls.Backbone"),
        (swap_activation, "backbone was changed"),
        (change_stride, "backbone was changed"),
        (add_layer, "act1.weight is absent by the config"),
        (hook_head, "head was changed"),
        (lambda model: model.to("meta"), "meta device"),
        (lambda model: setattr(model, "class_names", ["cat"]), "expected 5 class_names"),
    ],
)
def test_what_would_not_load_is_refused_at_save_time(change, message, saved):
    model, before = tiny(), contents(saved)
    change(model)
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(saved)
    assert contents(saved) == before


def test_a_class_among_the_options_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"JSON cannot hold options\.backbone\.act_layer"):
        tiny(backbone_kwargs={"act_layer": nn.SiLU}).save_pretrained(tmp_path)


def test_a_full_disk_leaves_the_previous_save(saved, monkeypatch):
    def write_half(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    before = contents(saved)
    monkeypatch.setattr("mlcls._saving.save_file", write_half)
    with pytest.raises(OSError, match="No space"):
        tiny().save_pretrained(saved)
    assert contents(saved) == before


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_interrupted_rename_leaves_the_previous_save(name, saved, monkeypatch):
    def interrupt(source, target, replace=os.replace):
        if Path(source).name == name:
            raise KeyboardInterrupt
        replace(source, target)

    before = contents(saved)
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny().save_pretrained(saved)
    assert contents(saved) == before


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
        (["format_version"], 2, "newer format 2; upgrade mlcls"),
        (["format_version"], None, "with a format_version"),
        (["head", "num_classes"], 4, "head.num_classes is 4 by the config but 3"),
        (["head", "options", "threshold"], 0.9, "head.options.threshold is 0.9"),
        (["backbone", "name"], "resnet18", "does not match its weights"),
        (["preprocessing"], {}, "'mean' is missing"),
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
        (["head", "name"], "torch.nn.Linear", "head to be one of"),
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
    state = original.state_dict() | {"head.label_gcn.adjacency": expected}
    assert_close(model.state_dict(), state, rtol=0, atol=0)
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
