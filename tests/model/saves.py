"""Small models and saved folders, for the tests of saving."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mlcls import Classifier, create_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1 = FIXTURES / "format1"


def disturbed(model):
    """The model with weights and statistics that a new one would not have."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        model(torch.randn(2, *model.backbone.input_size).to(parameter))
    return model


def tiny(head="avg_pool", backbone="test_resnet", **options):
    return disturbed(create_model(backbone, head, num_classes=5, img_size=(32, 64), **options))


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


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())
