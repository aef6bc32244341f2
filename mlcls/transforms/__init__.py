"""Views of a batch: transforms of images and their maps, crops guided by attention, and mixup."""

from mlcls.transforms.affine import AffineWarp, RandomAffine
from mlcls.transforms.attention import (
    attention_crop,
    attention_crop_and_erase,
    attention_erase,
    mean_attention_crop,
)
from mlcls.transforms.base import Compose, ViewTransform
from mlcls.transforms.geometric import (
    HorizontalFlip,
    Rotate90,
    Scale,
    Tile,
    Translate,
    VerticalFlip,
)
from mlcls.transforms.mixing import mixup

__all__ = [
    "AffineWarp",
    "Compose",
    "HorizontalFlip",
    "RandomAffine",
    "Rotate90",
    "Scale",
    "Tile",
    "Translate",
    "VerticalFlip",
    "ViewTransform",
    "attention_crop",
    "attention_crop_and_erase",
    "attention_erase",
    "mean_attention_crop",
    "mixup",
]
