"""What release 0.1 offered and wrote still works. Its fixtures never change."""

import importlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mlcls import Classifier
from tests.model.saves import FIXTURES

PICKLE = FIXTURES / "pickled_by_0.1.pt"
HEADS = "avg_pool max_pool add_gcn cadm mladg interventional ml_gcn csra ml_decoder query2label"


@pytest.fixture
def pickled():
    contents = torch.load(PICKLE, weights_only=False)
    return contents | {"images": F.interpolate(contents["small_images"], scale_factor=4)}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("head", HEADS.split())
def test_a_pickled_model_predicts_saves_and_trains(pickled, head, tmp_path):
    model, images = pickled["models"][head], pickled["images"]
    model.save_pretrained(tmp_path)
    for each in (model, Classifier.from_pretrained(tmp_path)):
        assert_close(list(each(images)), pickled["outputs"][head], rtol=1e-4, atol=1e-4)
        assert each.class_names == list("abc")
    model.train()(images.repeat(2, 1, 1, 1)).logits.sum().backward()
    assert model.backbone.model.layer1[0].fused_attention.spatial_kernel.grad.any()


def test_a_pickled_logits_only(pickled):
    logits = pickled["logits_only"](pickled["images"])
    assert_close(logits, pickled["outputs"]["csra"][0], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_pickle_loads_without_an_import_first():
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", code, PICKLE], check=True, cwd=FIXTURES.parents[1])


@pytest.mark.parametrize(
    "path",
    [
        "backbone.Backbone",
        "cam.CAM",
        "cam.CAMOutput",
        "model.Classifier",
        "model.create_model",
        "model.insert_fused_attention",
        "heads.pooling.AvgPoolHead",
    ],
)
def test_import_paths(path):
    module, name = f"mlcls.{path}".rsplit(".", 1)
    assert getattr(importlib.import_module(module), name).__name__ == name
