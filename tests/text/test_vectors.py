"""`text_vectors`, against the text tower called by hand."""

import unicodedata
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mlcls
from mlcls.labels import text_vectors
from mlcls.text import has_text_tower
from mlcls.text._wording import TEMPLATES
from tests.backbone.tiny_towers import LENGTH, save_tiny_towers, transformers


@pytest.fixture(scope="module", params=["siglip", "clip"])
def towers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_tiny_towers(folder, request.param)
    return transformers.AutoModel.from_pretrained(folder)


@torch.no_grad()
def by_hand(towers, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(towers.name_or_path)
    ids = tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt").input_ids
    embeddings = towers(ids, torch.zeros(1, 3, 32, 32)).text_embeds
    return F.normalize(embeddings.mean(dim=0), dim=0)


def test_a_vector_is_the_mean_direction_of_its_sentences(towers):
    names = ["dog", "park bench", "a", "b", "the fifth, in a second batch"]
    expected = [by_hand(towers, [t.format(name) for t in TEMPLATES]) for name in names]
    for encoder in (towers, towers.name_or_path, f"transformers:{towers.name_or_path}"):
        assert_close(text_vectors(names, encoder), torch.stack(expected))


def test_names_are_read_as_words(towers):
    written = ["traffic_light", "bare-soil", " Short  Sleeve", "LongCoat", "18-60", "{0}", "iPod"]
    read = ["traffic light", "bare soil", "short sleeve", "long coat", "18-60", "{0}", "ipod"]
    expected = torch.stack([by_hand(towers, [f"the {words}"]) for words in read])
    assert_close(text_vectors(written, towers, prompts="The {}"), expected)


def test_descriptions_are_read_in_place_of_the_name(towers):
    vectors = text_vectors(["c1", "c2", "cat"], towers, prompts={"c1": "dog", "c2": ["cup", "mug"]})
    assert_close(vectors[[0, 2]], text_vectors(["dog", "cat"], towers))
    both = [template.format(word) for word in ("cup", "mug") for template in TEMPLATES]
    assert_close(vectors[1], by_hand(towers, both))


def test_the_longest_name_is_read_whole_and_a_longer_one_refused(towers):
    longest = "x" * (LENGTH - 2)
    first, second = text_vectors([longest + "a", longest + "b"], towers, prompts="{}")
    assert not first.equal(second)
    with pytest.raises(ValueError, match=r"at most 64 tokens.*too long.*at 65"):
        text_vectors(["dog", longest + "ab"], towers, prompts="{}")


@pytest.mark.parametrize(
    ("names", "prompts", "message"),
    [
        (["dog", "dog"], None, "distinct"),
        (["猫"], None, "words that the tokenizer"),
        (["__"], None, "words that the tokenizer"),
        (["dog"], ["a dog"], "where the name goes"),
        (["dog"], [], "a text or a list of texts"),
        (["dog"], {"dog": []}, "prompts of 'dog'"),
        (["dog"], {"dog": "a small {}"}, "without {}"),
        (["dog"], {"dogs": "puppy"}, "did you mean 'dog'"),
        (["dog"], {"dog": None}, "for text_match only"),
        (["Turkey", "hen", "turkey"], None, "'Turkey' and 'turkey' alike.*prompts"),
        (["age≤18", "age≥18"], None, "'age≤18' and 'age≥18' alike"),  # Both signs are unknown.
        (["c1", "dog"], {"c1": "Dog"}, "'c1' and 'dog' alike"),
    ],
)
def test_what_cannot_be_read_is_refused(towers, names, prompts, message):
    with pytest.raises(ValueError, match=message):
        text_vectors(names, towers, prompts=prompts)


@pytest.mark.parametrize("name", ["no dog", "No Finding", "NoHat", "non-smoker", "NOT_OK", "none"])
def test_a_negated_name_needs_a_description(towers, name):
    with pytest.raises(ValueError, match=f"denies.*prompts={{'{name}': None"):
        text_vectors(["cat", name], towers)
    assert_close(text_vectors([name], towers, prompts={name: "ox"}), text_vectors(["ox"], towers))


def test_other_names_may_start_with_those_letters(towers):
    names = ["nose", "NOTEBOOK", "NO2", "No. 5", "piano", "forget-me-not"]
    assert len(text_vectors(names, towers).unique(dim=0)) == len(names)


def test_templates_and_descriptions_go_together(towers):
    vectors = text_vectors(["c1", "cat"], towers, prompts=["big {}", "a {}", {"c1": "dog"}])
    assert_close(vectors[0], by_hand(towers, ["big dog", "a dog"]))
    assert_close(vectors[1], by_hand(towers, ["big cat", "a cat"]))


def test_decomposed_text_is_read_as_composed(towers):
    """The tiny tokenizer knows the "e" of a decomposed "é", so the two would differ."""
    cafe, entree = (unicodedata.normalize("NFD", word) for word in ("café", "entrée"))
    vectors = text_vectors(
        [cafe, "piñata"], towers, prompts=[entree + "{}", {"pin\u0303ata": entree}]
    )
    assert_close(
        vectors, torch.stack([by_hand(towers, ["entrée" + w]) for w in ("café", "entrée")])
    )


def test_a_given_model_runs_without_dropout_and_keeps_its_modes(towers):
    training = deepcopy(towers).train()
    training.vision_model.eval()
    training.text_model.encoder.layers[0].self_attn.dropout = 0.5
    modes = [module.training for module in training.modules()]
    assert_close(text_vectors(["dog"], training), text_vectors(["dog"], towers))
    assert [module.training for module in training.modules()] == modes


def test_a_long_list_differs_by_rounding_only(towers):
    names = [f"kind {number}" for number in range(150)]
    exact = text_vectors(names, towers)
    assert_close(exact[-1], by_hand(towers, [template.format(names[-1]) for template in TEMPLATES]))
    cosines = (text_vectors(names, towers.name_or_path) * exact).sum(dim=1)
    assert cosines.min() > 0.999


def test_only_a_whole_model_has_a_text_tower(towers, tmp_path):
    towers.vision_model.save_pretrained(tmp_path)
    assert has_text_tower(towers)
    assert has_text_tower(f"transformers:{towers.name_or_path}")
    for encoder in ("resnet18", towers.vision_model, f"transformers:{tmp_path}"):
        assert not has_text_tower(encoder)
    with pytest.raises(ValueError, match="no text tower"):
        text_vectors(["dog"], tmp_path)


@pytest.mark.slow
def test_a_folder_without_its_tokenizer_is_refused(towers, tmp_path):
    towers.save_pretrained(tmp_path)
    with pytest.raises((OSError, ValueError), match=r"[tT]okenizer"):
        text_vectors(["dog"], tmp_path)


@pytest.mark.parametrize("head", ["mladg", "ml_gcn"])
def test_graph_heads_train_on_them(towers, head):
    built = mlcls.create_head(head, 8, 2, label_vectors=text_vectors(["cat", "dog"], towers))
    built(torch.randn(2, 8, 3, 3)).logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in built.parameters())
