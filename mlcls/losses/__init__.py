"""Losses without learnable parameters, computed in at least float32."""

from mlcls.losses.bce import BCELoss, WeightedBCELoss
from mlcls.losses.center import CenterLoss
from mlcls.losses.consistency import AttentionConsistencyLoss
from mlcls.losses.focusing import AsymmetricLoss, FocalLoss, HillLoss
from mlcls.losses.label_correlation import LabelCorrelationLoss
from mlcls.losses.ranking import TwoWayLoss, ZLPRLoss
from mlcls.losses.rejection import LargeLossRejection

__all__ = [
    "AsymmetricLoss",
    "AttentionConsistencyLoss",
    "BCELoss",
    "CenterLoss",
    "FocalLoss",
    "HillLoss",
    "LabelCorrelationLoss",
    "LargeLossRejection",
    "TwoWayLoss",
    "WeightedBCELoss",
    "ZLPRLoss",
]
