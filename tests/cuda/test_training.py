"""Whole training runs keep CUDA's rules, on a GPU where there is one. Nothing is downloaded."""

import re

import pytest
import torch
from PIL import Image

import mlcls
from examples.recipes import voc
from mlcls import losses, metrics, transforms
from tests.cuda.rules import BLOCKING_COPY, HOST_READ, CudaRules
from tests.support import no_host_reads

pytestmark = pytest.mark.slow


def squares(count, device):
    """Noise, in which label k is a bright square in channel k."""
    targets = torch.rand(count, 3) < 0.5
    images = torch.randn(count, 3, 32, 32)
    images[..., 8:24, 8:24] += 4 * targets[..., None, None]
    return images.to(device, memory_format=torch.channels_last), targets.to(device)


@pytest.mark.parametrize("head", ["avg_pool", "add_gcn"])
def test_a_model_learns_under_bfloat16_autocast(head, device, tmp_path):
    model = mlcls.create_model("test_resnet", head, num_classes=3, img_size=32)
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.param_groups(3e-3, backbone_lr=3e-3))
    flip = transforms.HorizontalFlip()
    criterion, consistency = losses.AsymmetricLoss(), losses.AttentionConsistencyLoss(flip)

    def backward(images, targets):
        with torch.autocast(device.type, torch.bfloat16):
            out = model(torch.cat([images, flip(images)]))
            loss = criterion(out.logits, targets.repeat(2, 1))
            loss = loss + 0.1 * consistency(*out.maps.chunk(2))
        loss.backward()

    batch = squares(8, device)
    with CudaRules() as rules:
        backward(*batch)
    assert rules.broken == {}
    for _ in range(40):
        batch = squares(8, device)
        optimizer.zero_grad()
        with no_host_reads(device):
            backward(*batch)
        optimizer.step()

    images, targets = squares(64, device)
    model.eval().save_pretrained(tmp_path)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        logits = mlcls.Classifier.from_pretrained(tmp_path).to(device)(images).logits
    assert metrics.mean_average_precision(logits, targets) > 0.9


@pytest.mark.parametrize("words", ["--consistency both", "--head mladg --loss asymmetric"])
def test_the_voc_example_trains_under_the_rules(words, tmp_path, capsys):
    folder = tmp_path / "VOCdevkit" / "VOC2007"
    for part in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    for number, (pet, colour) in enumerate([("cat", "red"), ("dog", "blue")] * 2):
        Image.new("RGB", (80, 60), colour).save(folder / "JPEGImages" / f"{number}.jpg")
        (folder / "Annotations" / f"{number}.xml").write_text(
            f"<annotation><object><name>{pet}</name><difficult>0</difficult></object></annotation>"
        )
    for split in ("trainval", "test"):
        (folder / "ImageSets" / "Main" / f"{split}.txt").write_text("0\n1\n2\n3\n")
    tiny = "--backbone test_resnet --no-pretrained --size 64 --workers 0 --epochs 6 --batch-size 4"
    with CudaRules() as rules:
        folders = ["--root", str(tmp_path), "--out", str(tmp_path / "run")]
        voc.main([*folders, *f"{tiny} --precision bfloat16 {words}".split()])

    # A script loads its photos and prints its results, so it has to wait for the device.
    assert set(rules.broken) <= {HOST_READ, BLOCKING_COPY}
    assert {"_assert_async", "convolution_backward"} <= rules.operators
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first
