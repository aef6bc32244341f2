import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import mlcls
from mlcls import plot

RED, GREEN = (150, 60, 210, 120), (90, 110, 130, 150)
ONE_VIEW = {"scales": [1], "flip": False, "refine": False}


def colour_finder(**resizing):
    """Its maps are the photo's red, green and blue, and it names those that are bright anywhere."""
    trunk = nn.Identity()
    trunk.input_size, trunk.mean, trunk.std = (3, 96, 128), (0.25,) * 3, (1,) * 3
    trunk.resizing = resizing
    head = mlcls.create_head("max_pool", 3, 3)
    with torch.no_grad():
        head.class_maps.weight.copy_(8 * torch.eye(3))
        head.bias.fill_(-2)
    return mlcls.Classifier(trunk, head, class_names=["red", "green", "blue"])


def photo(size=(330, 210), **boxes):
    picture = Image.new("RGB", size)
    for colour, box in (boxes or {"red": RED, "#0c0": GREEN}).items():
        picture.paste(colour, box)
    return picture


@pytest.mark.parametrize("crop_pct", [0.8, 1.0, 1.3])
@pytest.mark.parametrize("crop_mode", ["squash", "center", "border"])
def test_boxes_are_in_the_photos_pixels_whatever_the_resizing(crop_mode, crop_pct):
    model = colour_finder(crop_mode=crop_mode, crop_pct=crop_pct)
    (found,) = model.locate([photo()], progress=False, **ONE_VIEW)
    assert (found["names"], found["labels"].tolist()) == (["red", "green"], [0, 1])
    # Half a pixel of the smallest resized photo.
    torch.testing.assert_close(found["boxes"], torch.tensor([RED, GREEN]).float(), atol=2, rtol=0)


def test_a_speck_is_dropped_unless_it_is_its_labels_best_box():
    picture = photo((128, 96), **{"#f00": (0, 0, 40, 40), "#e00": (60, 0, 62, 2)})
    picture.paste("#0f0", (90, 90, 92, 92))
    picture.paste("#d00", (60, 50, 80, 70))
    (found,) = colour_finder().locate([picture], progress=False, **ONE_VIEW)
    assert sorted(found["boxes"].tolist()) == [[0, 0, 40, 40], [60, 50, 80, 70], [90, 90, 92, 92]]


def test_padding_holds_no_box():
    model = colour_finder(crop_mode="border")
    model.backbone.mean = (1, 0, 0)  # red padding, brighter than anything in the photo
    model.backbone.register_forward_hook(lambda _, __, image: image + 1)
    dim = photo((300, 100), **{"#800": (0, 0, 150, 100)})
    found = model.locate([dim], progress=False, **ONE_VIEW)[0]
    red = found["boxes"][found["labels"] == 0]
    torch.testing.assert_close(red, torch.tensor([[0.0, 0, 150, 100]]), atol=2, rtol=0)


def test_a_turned_file_gives_the_boxes_and_the_figure_of_the_upright_photo(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    photos = [tmp_path / "turned.png", photo()]
    turned, upright = found = colour_finder().locate(photos, progress=False)
    assert torch.equal(turned["boxes"], upright["boxes"])
    torch.testing.assert_close(turned["boxes"], torch.tensor([RED, GREEN]).float(), atol=3, rtol=0)
    first, second = plot.boxes(photos, found).axes
    assert (first.images[0].get_array() == second.images[0].get_array()).all()
    assert [text.get_text().split()[0] for text in first.texts] == ["red", "green"]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_labels_and_scores_are_those_of_predict(batch_size):
    model = colour_finder().train()
    photos = [photo(blue=GREEN), photo(black=RED), photo()]
    for options, thresholds in [({}, None), ({"top_k": 1}, None), ({}, torch.tensor([9.0, 0, 0]))]:
        model.thresholds = thresholds
        found = model.locate(iter(photos), batch_size=batch_size, progress=False, **options)
        predicted = model.predict(photos, progress=False, **options)
        for boxes, labels in zip(found, predicted, strict=True):
            assert boxes["names"] == [name for name, _ in labels]
            assert boxes["scores"].tolist() == pytest.approx([p for _, p in labels])
    assert found[1]["boxes"].shape == (0, 4)
    assert model.training


def test_a_saved_model_locates_as_it_did(tmp_path, recwarn):
    model = mlcls.create_model("test_resnet", num_classes=3, img_size=64, prior=0.9)
    mlcls.localize.class_maps(model, torch.rand(1, 3, 64, 64), scales=[2])
    model.save_pretrained(tmp_path)
    loaded = mlcls.Classifier.from_pretrained(tmp_path)
    (before,), (after,) = (each.locate([photo()], progress=False) for each in (model, loaded))
    assert len(before["boxes"])
    assert torch.equal(before["boxes"], after["boxes"])
    assert not [warning for warning in recwarn if "input_size" in str(warning.message)]


def test_mistakes_are_named_even_if_no_label_is_found():
    model = mlcls.create_model("test_resnet", head="linear", num_classes=2)
    with pytest.raises(TypeError, match="choose a head that has them"):
        model.locate([photo()], progress=False)
    with pytest.raises(TypeError, match=r"pass \[photo\]"):
        colour_finder().locate("photo.jpg")
    with pytest.raises(ValueError, match="below 1"):
        colour_finder().locate([], threshold=40)
