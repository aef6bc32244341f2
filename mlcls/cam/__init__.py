"""Exact, differentiable class activation maps for an existing timm classifier."""

from mlcls.cam._cam import CAM, CAMOutput

__all__ = ["CAM", "CAMOutput"]
