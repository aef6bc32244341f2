"""`check_view_transform` passes our transforms, and names the fault in the obvious wrong ones."""

import random

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import v2

from mlcls import transforms as T
from mlcls.testing import check_view_transform

PYTHONS = random.Random(0)


class Own(T.ViewTransform):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@pytest.mark.parametrize(
    "transform",
    [
        T.Compose([T.HorizontalFlip(), T.VerticalFlip(), T.Rotate90(), T.Scale(0.6)]),
        T.Tile(2, 4),
        T.Translate(right=0.3, down=-0.1),
        T.AffineWarp.from_boxes([10, 20, 100, 80], (96, 144), output_size=64),
        Own(lambda images: images.mT),
        Own(lambda images: v2.functional.rotate(images, 25)),
    ],
)
def test_sound_transforms_pass(transform):
    check_view_transform(transform)


def test_a_drawn_warp_passes_on_its_batch(device):
    images = torch.empty(5, 1, 100, 60, device=device)
    random_affine = T.RandomAffine(degrees=45, scale=(0.6, 1.5), crop=(0.3, 1), flip=0.5)
    check_view_transform(random_affine.draw(images), images)


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (v2.RandomAffine(20), "draws random numbers"),
        (v2.RandomHorizontalFlip(0.001), "draws random numbers"),
        (lambda x: x.flip(-1) if PYTHONS.random() < 0.2 else x, "calls differ"),
        (lambda x: 0.8 * x, "always be 0"),
        (lambda x: 1.2 * x, "a value changes"),
        (lambda x: x.flip(-1).clamp(0, 1), "a value changes"),
        (lambda x: x.flip(1), "a value changes"),
        (v2.Normalize([0.5], [0.2]), "zeros do not stay"),
        (lambda x: v2.functional.rotate(x, 25, fill=0.5), "fill with 0"),
        (lambda x: F.pad(x, (2, -2)), "cells apart"),
        (lambda x: x.copy_(x.flip(-1)), "in place"),
        (lambda x: x.detach().flip(-1), "detaches"),
    ],
)
def test_faults_are_named(function, fault):
    with pytest.raises(AssertionError, match=f"Own breaks.*{fault}"):
        check_view_transform(Own(function))


def test_maps_that_stay_behind_are_found():
    class Mirror(T.HorizontalFlip):
        def on_maps(self, maps):
            return maps

    with pytest.raises(AssertionError, match="cells apart"):
        check_view_transform(Mirror())
