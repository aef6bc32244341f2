import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import mlcls
from mlcls import convert
from tests.support import golden

EXACT = {"rtol": 1e-9, "atol": 1e-9}


def test_add_gcn_matches_the_authors_values_and_gradient():
    arrays, state = golden("add_gcn")
    features = arrays["features"].requires_grad_()
    out = convert.add_gcn_head(state)(features)
    out.logits.square().sum().backward()
    for field in ("logits", "map_logits", "graph_logits"):
        assert_close(getattr(out, field), arrays[field], **EXACT)
    assert_close(features.grad, arrays["features_grad"], **EXACT)


def test_interventional_matches_the_authors_values():
    arrays, state = golden("interventional")
    out = convert.interventional_head(state)(arrays["features"])
    assert_close(out.logits, arrays["effect_logits"], **EXACT)
    for field in ("attention", "parts", "factual_logits"):
        assert_close(getattr(out, field), arrays[field], **EXACT)


@pytest.mark.parametrize("name", ["add_gcn", "interventional"])
def test_checkpoints_load_as_training_scripts_save_them(name):
    arrays, state = golden(name)
    load = getattr(convert, f"{name}_head")
    saved = {f"module.{key}": value for key, value in state.items() if "tracked" not in key}
    saved["module.features.0.weight"] = torch.zeros(64, 3, 7, 7)
    head = load({"epoch": 3, "state_dict": saved})
    assert_close(head(arrays["features"]), load(state)(arrays["features"]))


@pytest.mark.slow
def test_a_whole_add_gcn_model_matches_a_torchvision_trunk(tmp_path):
    _, state = golden("add_gcn")
    state = {key: value.float() if value.ndim else value for key, value in state.items()}
    state["fc.weight"] = 0.01 * torch.randn(5, 2048, 1, 1)
    state["conv_transform.weight"] = 0.01 * torch.randn(16, 2048, 1, 1)
    trunk, images = (
        nn.Sequential(*list(torchvision.models.resnet50().children())[:-2]),
        torch.rand(2, 3, 64, 64),
    )
    trunk(images)  # Moves the BatchNorm statistics off their defaults.
    state |= trunk.eval().state_dict(prefix="features.")
    model = convert.add_gcn_model({"state_dict": state})
    expected = convert.add_gcn_head(state)(trunk(images))
    assert_close(model(images), expected)
    assert model.backbone.input_size == (3, 448, 448)
    assert model.backbone.resizing["interpolation"] == "bilinear"
    model = convert.add_gcn_model(state, img_size=64)
    assert model.backbone.input_size == (3, 64, 64)
    model.save_pretrained(tmp_path)
    assert_close(mlcls.Classifier.from_pretrained(tmp_path)(images), expected)


def test_bad_checkpoints_are_refused():
    _, state = golden("add_gcn")
    with pytest.raises(TypeError, match="path or its dict"):
        convert.add_gcn_head(nn.Identity())
    mixed_7c = {"features.17.branch3x3_2a.conv.weight": torch.zeros(1)}
    with pytest.raises(ValueError, match="inception_mixed_7c"):
        convert.interventional_head(golden("interventional")[1] | mixed_7c)
    with pytest.raises(ValueError, match="checkpoint of CAL"):
        convert.interventional_head(state)
    with pytest.raises(ValueError, match="add_gcn_head loads the head alone"):
        convert.add_gcn_model(state)
    with pytest.raises(ValueError, match=r"'last_linear.weight' of shape \(5, 16\)"):
        convert.add_gcn_head(state | {"last_linear.weight": torch.zeros(16, 5, 1)})
    del state["gcn.bn_global.running_var"]
    with pytest.raises(ValueError, match=r"gcn\.bn_global\.running_var"):
        convert.add_gcn_head(state)


@pytest.mark.parametrize("numpy_module", [b"numpy._core", b"numpy.core"])
def test_a_file_may_hold_numpys_arrays_but_no_other_objects(numpy_module, tmp_path):
    arrays, state = golden("interventional")
    logs = {"epoch": 3, "train_acc": np.array([61.5, 88.0]), "loss": np.float32(0.5)}
    file, allowed = tmp_path / "model.ckpt", set(torch.serialization.get_safe_globals())
    torch.save({"logs": logs, "state_dict": state}, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"numpy._core", numpy_module))
    assert_close(convert.interventional_head(file)(arrays["features"]).parts, arrays["parts"])
    assert set(torch.serialization.get_safe_globals()) == allowed
    torch.save({"logs": Fraction(1, 2), "state_dict": state}, file)
    with pytest.raises(pickle.UnpicklingError, match="Fraction"):
        convert.interventional_head(str(file))
