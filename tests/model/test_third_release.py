"""What release 0.3 saved and pickled opens whole. Its fixtures never change."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from mlcls import Classifier
from tests.model.saves import FIXTURES
from tests.model.test_second_release import CLOSE, assert_is_whole

NAMES = sorted(folder.name for folder in (FIXTURES / "format3").iterdir())
ON_TIMM = [name for name in NAMES if "text_match" not in name]
PHOTO = Image.new("RGB", (40, 30))

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def pickled():
    return torch.load(FIXTURES / "pickled_by_0.3.pt", weights_only=False)


def loaded(name):
    return Classifier.from_pretrained(FIXTURES / "format3" / name)


def expected_of(name):
    """Without the image that 0.3 made of the photo, which only some tests need."""
    expected = load_file(FIXTURES / "format3" / name / "expected.safetensors")
    return expected, expected.pop("image")


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_predicts_as_it_did_and_saves_again(name, tmp_path):
    expected, _ = expected_of(name)
    assert_is_whole(model := loaded(name), expected)
    model.save_pretrained(tmp_path)
    assert_is_whole(Classifier.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("name", ON_TIMM)
def test_a_pickled_model_predicts_as_it_did_saves_and_trains(pickled, name, tmp_path):
    model, (expected, image) = pickled["models"][name], expected_of(name)
    assert_is_whole(model, expected)
    model.save_pretrained(tmp_path)
    assert_is_whole(Classifier.from_pretrained(tmp_path), expected)
    model.load_state_dict(model.state_dict())
    model(image).logits.square().sum().backward()
    assert any(p.grad is not None and p.grad.any() for p in model.head.parameters())


@pytest.mark.parametrize("name", ON_TIMM)
def test_a_bare_state_dict_loads_strictly(name):
    model, (expected, image) = loaded(name), expected_of(name)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    model.load_state_dict(torch.load(FIXTURES / "state_dicts_of_0.3.pt")[name], strict=True)
    assert_close(model(image).logits, expected["logits"], **CLOSE)


@pytest.mark.parametrize(
    ("folder", "key", "words"),
    [
        ("stale_decisions", "stale", "tune_decisions"),
        ("several_sizes", "several_sizes", "img_size"),
    ],
)
def test_what_could_not_predict_opens_and_still_asks(pickled, folder, key, words):
    for model in pickled[key], Classifier.from_pretrained(FIXTURES / "format3_unsettled" / folder):
        with pytest.raises(ValueError, match=words):
            model.predict([PHOTO], progress=False)


def test_decisions_that_only_its_fixed_image_vouched_for_are_judged_as_before(tmp_path):
    """0.3 kept no sample of the weights once a class was added. That one is named in NFD."""
    folders = {path.name: path for path in (FIXTURES / "format3_added_class").iterdir()}
    for models in (
        {name: Classifier.from_pretrained(path) for name, path in folders.items()},
        torch.load(FIXTURES / "pickled_by_0.3_added_class.pt", weights_only=False),
    ):
        assert models["held"].class_names[3] == "caf\u00e9"
        (labels,) = models["held"].predict([PHOTO], progress=False)
        assert dict(labels) == pytest.approx({"cat": 0.200539, "sofa": 0.003469}, abs=1e-4)
        models["trained"].save_pretrained(tmp_path)
        for stale in models["trained"], Classifier.from_pretrained(tmp_path):
            with pytest.raises(ValueError, match="tune_decisions"):
                stale.predict([PHOTO], progress=False)


def test_pickled_wrappers_and_transforms(pickled):
    expected, image = expected_of("csra")
    assert_close(pickled["transform"](Image.fromarray(expected["photo"].numpy())), image[0])
    assert_close(pickled["logits_only"](image), expected["logits"], **CLOSE)
    assert_close(pickled["with_loss"](image)["logits"], expected["logits"], **CLOSE)
    assert_close(pickled["cam"](image).maps, pickled["cam_maps"], **CLOSE)
    assert_close(pickled["left_random"](image).logits, pickled["left_random_logits"], **CLOSE)
    for name, (view, viewed) in pickled["views"].items():
        torch.manual_seed(1)
        assert_close((view.draw(image) if name == "affine" else view)(image), viewed, **CLOSE)


def test_a_pickled_text_match_head():
    head = torch.load(FIXTURES / "pickled_by_0.3_text_match_head.pt", weights_only=False)
    expected, image = expected_of("text_match-siglip")
    features = loaded("text_match-siglip").backbone(image)
    assert_close(head(features).logits, expected["logits"], **CLOSE)


def test_pickled_losses_metrics_features_and_tables(pickled):
    for criterion, value in pickled["losses"]:
        assert_close(criterion(pickled["scores"], pickled["targets"]), value)
    assert pickled["metrics"].compute()["mAP"] == pytest.approx(pickled["report"]["mAP"])
    assert_close(pickled["features"][:], pickled["feature_rows"])
    assert pickled["table"].class_names == ["cat", "dog", "sofa"]
