"""Exact, differentiable class activation maps for an existing classifier of timm or torchvision."""

from mlcls.cam.cam import CAM, CAMOutput
from mlcls.cam.cam import class_indices as class_indices

__all__ = ["CAM", "CAMOutput"]
