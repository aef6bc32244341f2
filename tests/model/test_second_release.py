"""What release 0.2 saved and pickled opens whole. Its fixtures never change."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from mlcls import Classifier
from tests.model.saves import FIXTURES

FOLDERS = sorted((FIXTURES / "format2_heads").iterdir())
NAMES = ["cat", "dog", "sofa"]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def pickled():
    return torch.load(FIXTURES / "pickled_by_0.2.pt", weights_only=False)


def assert_is_whole(model, expected):
    photo = Image.fromarray(expected["photo"].numpy())
    output = model(model.transform()(photo)[None])._asdict()
    fields = expected.keys() - {"photo", "predicted", "probabilities"}
    assert_close({f: output[f] for f in fields}, {f: expected[f] for f in fields}, **CLOSE)
    names, probabilities = zip(*model.predict([photo], progress=False)[0], strict=True)
    assert list(names) == [NAMES[k] for k in expected["predicted"]]
    assert_close(torch.tensor(probabilities), expected["probabilities"], **CLOSE)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_folder_predicts_as_it_did_and_saves_again(folder, tmp_path):
    expected = load_file(folder / "expected.safetensors")
    assert_is_whole(model := Classifier.from_pretrained(folder), expected)
    model.save_pretrained(tmp_path)
    assert_is_whole(Classifier.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("name", [folder.name for folder in FOLDERS if "dinov2" not in folder.name])
def test_a_pickled_model_predicts_as_it_did_and_saves(pickled, name, tmp_path):
    model, expected = pickled["models"][name], pickled["expected"][name]
    assert_is_whole(model, expected)
    model.save_pretrained(tmp_path)
    assert_is_whole(Classifier.from_pretrained(tmp_path), expected)


def test_pickled_wrappers_and_transforms(pickled):
    image, expected = pickled["image"], pickled["expected"]["csra"]
    assert_close(pickled["transform"](Image.fromarray(expected["photo"].numpy())), image[0])
    assert_close(pickled["logits_only"](image), expected["logits"], **CLOSE)
    assert_close(pickled["with_loss"](image)["logits"], expected["logits"], **CLOSE)
    assert_close(pickled["cam"](image).maps, pickled["cam_maps"], **CLOSE)
    assert pickled["scale"](image).shape == (1, 3, 32, 48)


def test_pickled_losses_and_metrics(pickled):
    scores, targets = pickled["scores"], pickled["targets"]
    for criterion, value in pickled["losses"]:
        assert_close(criterion(scores, targets), value)
    assert pickled["metrics"].compute()["mAP"] == pytest.approx(pickled["report"]["mAP"])
