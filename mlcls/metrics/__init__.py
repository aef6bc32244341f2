"""Evaluation: the papers' metrics, thresholds, and a test of whether a gain is real.

Unless a function says otherwise, `scores` are (N, K) logits and `target` is (N, K) in [0, 1], as
tensors or NumPy arrays. A soft target counts as positive from 0.5 up, and one that equals
`ignore_index` is unknown and left out. `class_names` are the K names in class order.
"""

from mlcls.metrics._boxes import Classes as Classes
from mlcls.metrics._boxes import ImageSize as ImageSize
from mlcls.metrics._boxes import checked_corners as checked_corners
from mlcls.metrics._boxes import classes_of_maps as classes_of_maps
from mlcls.metrics._boxes import image_sizes as image_sizes
from mlcls.metrics._boxes import in_pixels as in_pixels
from mlcls.metrics._regions import check_threshold as check_threshold
from mlcls.metrics._regions import is_flat as is_flat
from mlcls.metrics._regions import regions as regions
from mlcls.metrics._regions import require_scipy as require_scipy
from mlcls.metrics._rows import check_scores as check_scores
from mlcls.metrics._rows import check_unit as check_unit
from mlcls.metrics.accumulator import MultiLabelMetrics
from mlcls.metrics.bootstrap import Comparison, paired_bootstrap
from mlcls.metrics.box_accuracy import CorLoc, MaxBoxAccV2, pointing_game
from mlcls.metrics.calibration import Calibration, calibrate
from mlcls.metrics.cuts import predict_labels
from mlcls.metrics.errors import Errors, worst_errors
from mlcls.metrics.inconsistency import attention_inconsistency
from mlcls.metrics.mask_accuracy import MaskIoU, PixelAP
from mlcls.metrics.ranking import average_precision, mean_average_precision, roc_auc, top_k_accuracy
from mlcls.metrics.report import Report
from mlcls.metrics.summary import multilabel_metrics
from mlcls.metrics.thresholds import tune_thresholds

__all__ = [
    "Calibration",
    "Comparison",
    "CorLoc",
    "Errors",
    "MaskIoU",
    "MaxBoxAccV2",
    "MultiLabelMetrics",
    "PixelAP",
    "Report",
    "attention_inconsistency",
    "average_precision",
    "calibrate",
    "mean_average_precision",
    "multilabel_metrics",
    "paired_bootstrap",
    "pointing_game",
    "predict_labels",
    "roc_auc",
    "top_k_accuracy",
    "tune_thresholds",
    "worst_errors",
]
