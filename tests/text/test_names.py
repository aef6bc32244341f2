"""A tagger from names alone: building, saving, and adding names."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

from mlcls import Backbone, Classifier, create_model, text
from mlcls.labels import text_vectors
from tests.backbone.tiny_towers import save_tiny_towers, transformers
from tests.model.saves import FIXTURES

NAMES = ["dog", "frisbee", "park_bench"]
IMAGES = torch.randn(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))
both_families = pytest.mark.parametrize("name", ["siglip", "clip"], indirect=True)


@pytest.fixture(scope="module")
def name(request, tmp_path_factory):
    return save_tiny_towers(tmp_path_factory.mktemp("towers"), getattr(request, "param", "siglip"))


def whole_model(name):
    return transformers.AutoModel.from_pretrained(name.removeprefix("transformers:"))


def reloaded(folder, name, **options):
    return Classifier.from_pretrained(folder, encoder=name, **options)


def tagger(name, names=NAMES, **options):
    return create_model(name, "text_match", class_names=names, pretrained=True, **options).eval()


def trained(name, folder, **options):
    model = tagger(name, **options)
    with torch.no_grad():
        for parameter in model.head.parameters():
            parameter.add_(torch.randn_like(parameter))
    model.thresholds = torch.tensor([1.0, 2.0, 3.0])
    model.save_pretrained(folder)
    return model


def logits(model):
    return model(IMAGES).logits.detach()


@both_families
def test_the_whole_image_is_the_models_own_embedding(name):
    model, towers = tagger(name), whole_model(name)
    whole = model.backbone(IMAGES)[0].flatten(1)
    if model.head.projection is not None:
        whole = F.linear(whole, model.head.projection)
    own = towers.get_image_features(IMAGES, interpolate_pos_encoding=True).pooler_output
    assert_close(whole, own)
    assert_close(model.head.label_vectors, text_vectors(NAMES, name))


def test_a_siglip_patch_is_what_the_pool_gives_for_it_alone(name):
    vision = whole_model(name).vision_model
    tokens = vision(IMAGES, interpolate_pos_encoding=True).last_hidden_state
    patches = tagger(name).backbone(IMAGES)[1]
    assert_close(patches[:, :, 1, 2], vision.head(tokens[:, [8]]))


@pytest.mark.parametrize("name", ["clip"], indirect=True)
def test_a_clip_patch_is_what_the_last_attention_gives_for_it_alone(name):
    vision = whole_model(name).vision_model
    tokens = vision(IMAGES, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states
    last = vision.encoder.layers[-1]
    alone, _ = last.self_attn(last.layer_norm1(tokens[-2][:, [9]]))
    assert_close(tagger(name).backbone(IMAGES)[1][:, :, 1, 2], vision.post_layernorm(alone[:, 0]))


@both_families
def test_a_score_ignores_the_other_names(name):
    assert_close(logits(tagger(name, ["park bench"])), logits(tagger(name))[:, 2:])


@both_families
def test_a_loaded_model_serves_as_its_name_does(name):
    model = create_model(whole_model(name), "text_match", class_names=NAMES).eval()
    assert_close(logits(model), logits(tagger(name)))
    assert_close(logits(pickle.loads(pickle.dumps(model))), logits(model))


@both_families
def test_every_weight_trains_and_the_last_block_takes_the_pool_along(name):
    model = tagger(name).train()
    model(IMAGES).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    backbone = model.backbone.freeze(trainable=1)
    training = [key for key, p in backbone.model.named_parameters() if p.requires_grad]
    assert all(key.startswith(("encoder.layers.2", "post_", "head.")) for key in training)
    assert {key for key, _ in backbone.model.named_parameters() if "head." in key} <= {*training}


@both_families
def test_it_encodes_predicts_and_locates(name, tmp_path):
    model = tagger(name, prior=0.999)
    photos = [Image.effect_noise((50, 40), 80).convert("RGB") for _ in range(3)]
    features = model.encode(photos, cache=tmp_path / "features")
    expected = model.predict_logits(photos)
    assert_close(model.head(features[[2, 0]]).logits, expected[[2, 0]], atol=0.02, rtol=0)
    assert len(model.locate(photos[:1])[0]["boxes"])


@both_families
def test_a_save_holds_no_text_tower_and_loads_without_one(name, tmp_path, monkeypatch):
    model = trained(name, tmp_path)
    assert not any("text_model" in key or "token_emb" in key for key in model.state_dict())
    monkeypatch.setattr(text.TextTower, "__init__", lambda *_, **__: pytest.fail("fetched"))
    assert logits(Classifier.from_pretrained(tmp_path)).equal(logits(model))
    assert Classifier.from_pretrained(tmp_path, img_size=48).backbone.text_space
    fewer = Classifier.from_pretrained(tmp_path, class_names=["park_bench", "dog"])
    assert_close(logits(fewer), logits(model)[:, [2, 0]])
    assert fewer.thresholds.tolist() == [3, 1]


@both_families
@pytest.mark.parametrize(
    "names", [["cat", *NAMES], ["dog", "cat", "park_bench"], ["cat", "cow", "hen"]], ids=str
)
@pytest.mark.slow
def test_a_new_name_is_a_new_tag_and_leaves_the_others(name, names, tmp_path):
    model = trained(name, tmp_path, prompts="an aerial {}")
    moved = reloaded(tmp_path, name, class_names=names)
    expected = dict(zip(names, logits(tagger(name, names, prompts="an aerial {}")).T, strict=True))
    expected |= dict(zip(NAMES, logits(model).T, strict=True))
    assert_close(logits(moved), torch.stack([expected[key] for key in names], dim=1))
    if "dog" in names:
        assert moved.thresholds.tolist() == [NAMES.index(n) + 1 if n in NAMES else 0 for n in names]
    moved.predict([Image.new("RGB", (9, 9))])  # The thresholds still hold.
    moved.save_pretrained(tmp_path)
    again = reloaded(tmp_path, name, class_names=[*names, "c4"], prompts={"c4": "ox"})
    assert_close(logits(again)[:, :-1], logits(moved))
    assert_close(logits(again)[:, -1:], logits(tagger(name, ["ox"], prompts="an aerial {}")))


def test_a_tower_that_has_moved_or_changed_is_noticed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second, saved = (Path(part) for part in ("first", "second", "saved"))
    trained(save_tiny_towers(first), saved)
    shutil.move(first, second)
    with pytest.raises(OSError, match="pass encoder="):
        Classifier.from_pretrained(saved, class_names=["cat"], local_files_only=True)
    moved = Classifier.from_pretrained(saved, class_names=["cat"], encoder=second)
    assert_close(moved.head.label_vectors, text_vectors(["cat"], second))
    save_tiny_towers(first, seed=1)
    with pytest.raises(ValueError, match="has other weights"):
        Classifier.from_pretrained(saved, class_names=["cat"])


def test_the_tower_is_fetched_at_its_own_revision_with_the_callers_options(
    name, tmp_path, monkeypatch
):
    monkeypatch.chdir(Path(name.removeprefix("transformers:")))
    trained("transformers:.", tmp_path, backbone_kwargs={"revision": "v1", "token": "secret"})
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert "secret" not in str(config)
    seen, construct = [], text.TextTower.__init__
    monkeypatch.setattr(
        text.TextTower, "__init__", lambda *a, **k: seen.append(k) or construct(*a, **k)
    )
    given = {"cache_dir": tmp_path, "token": "mine", "local_files_only": True}
    Classifier.from_pretrained(tmp_path, class_names=["cat"], revision="other", **given)
    assert seen == [given | {"revision": "v1"}]


def test_no_save_holds_the_folder_of_a_text_tower(name, tmp_path):
    trained(name, tmp_path / "new")
    old = FIXTURES / "format3" / "text_match-siglip"
    Classifier.from_pretrained(old).save_pretrained(tmp_path / "old")
    assert "/tmp/towers" in (old / "config.json").read_text(encoding="utf-8")
    for saved, path in [("new", name.removeprefix("transformers:")), ("old", "/tmp/towers")]:
        assert not any(path.encode() in file.read_bytes() for file in (tmp_path / saved).iterdir())
    with pytest.raises(ValueError, match="path is not saved; pass encoder="):
        Classifier.from_pretrained(tmp_path / "new", class_names=["cat"])


def test_a_saved_class_is_reworded_and_keeps_what_it_learned(name, tmp_path):
    model = trained(name, tmp_path)
    reworded = reloaded(tmp_path, name, prompts={"frisbee": "flying disc"})
    with pytest.raises(ValueError, match="tune_decisions"):
        reworded.predict([Image.new("RGB", (9, 9))])
    model.head.label_vectors[1] = text_vectors(["flying disc"], name)[0]
    assert_close(logits(reworded), logits(model))


def test_a_new_name_may_not_read_like_a_saved_one(name, tmp_path):
    trained(name, tmp_path, prompts={"frisbee": "disc"})
    for new, saved in [("Dog", "dog"), ("disc", "frisbee")]:
        with pytest.raises(ValueError, match=f"'{saved}' and '{new}' alike"):
            reloaded(tmp_path, name, class_names=[*NAMES, new])
    with pytest.raises(ValueError, match="denies"):
        reloaded(tmp_path, name, class_names=[*NAMES, "no dog"])


def test_a_class_without_words_starts_silent_and_learns_from_labels(name, tmp_path):
    tagger(name).save_pretrained(tmp_path)
    options = {"prompts": {"no dog": None}}
    for model in (
        tagger(name, ["no dog"], **options),
        reloaded(tmp_path, name, class_names=["no dog", "dog"], **options),
    ):
        assert_close(logits(model)[:, 0], model.head.bias[0].detach().expand(2))
        assert (logits(model)[:, 0] < 0).all()
    optimizer, features = torch.optim.Adam(model.head.parameters(), 0.3), model.backbone(IMAGES)
    for _ in range(100):
        optimizer.zero_grad()
        scores = model.head([part.detach() for part in features]).logits[:, 0]
        F.binary_cross_entropy_with_logits(scores, torch.tensor([1.0, 0.0])).backward()
        optimizer.step()
    assert (logits(model)[:, 0] > 0).tolist() == [True, False]


def test_merging_adapters_of_the_pool_keeps_the_logits(name):
    peft = pytest.importorskip("peft")
    model = tagger(name)
    before = logits(model)
    config = peft.LoraConfig(target_modules=["attention"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    expected = logits(adapted)
    assert not torch.allclose(expected, before, atol=0.01)
    assert_close(logits(adapted.merge_and_unload()), expected)


@both_families
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_it_traces(name):
    model = tagger(name)
    traced = torch.jit.trace(model.logits_only(), IMAGES[:1])
    assert_close(traced(IMAGES), logits(model))


def test_a_half_precision_model_takes_a_new_name(name, tmp_path):
    model = create_model(whole_model(name).bfloat16(), "text_match", class_names=NAMES)
    model.save_pretrained(tmp_path)
    moved = reloaded(tmp_path, name, class_names=[*NAMES, "cat"])
    assert_close(moved(IMAGES.bfloat16()).logits[:, :3], model(IMAGES.bfloat16()).logits)


def test_classes_change_only_by_name(name, tmp_path):
    model = trained(name, tmp_path)
    with pytest.raises(ValueError, match="expected class_names"):
        Classifier.from_pretrained(tmp_path, num_classes=4)
    with pytest.raises(ValueError, match="no new name"):
        Classifier.from_pretrained(tmp_path, prompts="an aerial {}")
    with pytest.raises(ValueError, match="would go on looking for those"):
        model.class_names = ["cat", *NAMES[1:]]


def test_what_cannot_match_text_is_refused(name):
    with pytest.raises(ValueError, match="expected class_names"):
        create_model(name, "text_match", num_classes=3, pretrained=True)
    for pretrained in (None, False):
        with pytest.raises(ValueError, match="pretrained=True"):
            create_model(name, "text_match", class_names=NAMES, pretrained=pretrained)
    towers = whole_model(name)
    for backbone in ("resnet18", towers.vision_model, Backbone(towers)):
        with pytest.raises(ValueError, match=r"no text tower.*lse_pool"):
            create_model(backbone, "text_match", class_names=NAMES)
    towers.name_or_path = ""  # as when it is built from a config
    with pytest.raises(ValueError, match="beside its tokenizer"):
        create_model(towers, "text_match", class_names=NAMES)
    with pytest.raises(TypeError, match="prompts for text_match only"):
        create_model("resnet18", class_names=NAMES, prompts="a {}")
    with pytest.raises(TypeError, match="text tower to give"):
        tagger(name, label_vectors=torch.ones(3, 16))
